"""One sequence's reply, built from the core's updates.

Tokens are committed one at a time, so a reply ends where plain decoding would end it, however speculation grouped
them. Text, ids, logprobs, usage and the speculation counters all derive from that one list.
"""

import time
from dataclasses import dataclass
from typing import Literal

from lockstep.chat.formats.markers import THINK_END
from lockstep.chat.tokenizer import Detokenizer, Tokenizer
from lockstep.frontend.acceptance import Acceptance
from lockstep.frontend.endings import TextWatcher
from lockstep.frontend.field_names import rename_fields
from lockstep.frontend.job import Job, Thinking
from lockstep.frontend.provenance import Provenance
from lockstep.frontend.routed_experts import RoutedExperts
from lockstep.protocol.errors import LockstepError
from lockstep.protocol.messages import Draft, Finish, Scored, Update

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, kw_only=True, slots=True)
class ReplyStep:
    """What one step of the engine added to a reply."""

    num_tokens: int
    verified: bool
    num_drafts: int
    num_accepted: int
    seconds: float  # Since the step before it, or since the request arrived.
    looked_up: bool


@dataclass(frozen=True)
class Unread:
    """What a reply has gained since it was last read."""

    text: str
    tokens: list[Scored]
    is_first: bool
    finish_reason: FinishReason | None  # None for a reply that failed, since its error follows.


class Reply:
    def __init__(self, job: Job, tokenizer: Tokenizer | None, *, rid: str, index: int, arrived_at: float) -> None:
        self.job = job
        self.rid = rid
        self.index = index  # Among the replies to its request.
        self.tokens: list[Scored] = []
        self.prompt_logprobs: list[Scored] = []
        self.routed_experts = RoutedExperts(job.routed_shape) if job.routed_shape else None
        self.steps: list[ReplyStep] = []
        self.acceptance = Acceptance()
        self.provenance = Provenance()
        self.reasoning_tokens = 0  # The tags count.
        self.cached_tokens = 0
        self.cached_tokens_by_tier = {"device": 0, "host": 0, "storage": 0}
        self.num_retractions = 0
        self.dp_rank = job.request.routed_dp_rank  # Otherwise known from its first update, under DP attention.
        self.first_draft: Draft | None = None
        self.finish_reason: FinishReason | None = None
        self.matched_stop: str | int | None = None
        self.error: LockstepError | None = None  # Why the reply was aborted, unless its client asked for that.
        self.queue_seconds: float | None = None
        self.latency_seconds = 0.0

        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, job.skipped)
        self._watcher = TextWatcher(job)
        self._is_thinking = bool(job.thinking and job.thinking.is_open)
        self._pieces: list[str] = []
        self._num_read_pieces = 0
        self._num_read_tokens = 0
        self._arrived_at = arrived_at
        self._last_step_at = arrived_at

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def token_ids(self) -> list[int]:
        return [scored.token for scored in self.tokens]

    @property
    def prompt_tokens(self) -> int:
        return len(self.job.request.input_ids)

    @property
    def seed(self) -> int:
        return self.job.seed

    @property
    def is_cut_short(self) -> bool:
        """Whether the reply has ended before the model was done with it."""
        return self.finish_reason in ("length", "abort") or isinstance(self.matched_stop, str)

    @property
    def num_unread_tokens(self) -> int:
        return len(self.tokens) - self._num_read_tokens

    def is_due(self, interval: int) -> bool:
        """Whether a stream that sends `interval` tokens at a time has enough to send. The first token never waits."""
        return self.num_unread_tokens >= (interval if self._num_read_tokens else 1)

    def read(self) -> Unread:
        unread = Unread(
            text="".join(self._pieces[self._num_read_pieces :]),
            tokens=self.tokens[self._num_read_tokens :],
            is_first=self._num_read_tokens == 0,
            finish_reason=None if self.error else self.finish_reason,
        )
        self._num_read_pieces = len(self._pieces)
        self._num_read_tokens = len(self.tokens)
        return unread

    def apply(self, update: Update, step_began_at: float) -> ReplyStep | None:
        """Take the update's tokens, up to the first that stops the reply. Returns None if it had none."""
        assert self.finish_reason is None
        if self.queue_seconds is None:
            self.queue_seconds = max(step_began_at - self._arrived_at, 0.0)
        if update.dp_rank is not None:
            self.dp_rank = update.dp_rank
        self.prompt_logprobs += update.prompt
        if self.routed_experts:
            self.routed_experts.add(update.routed_experts)
        if update.cached_tokens > self.cached_tokens:
            self.cached_tokens = update.cached_tokens
            self.cached_tokens_by_tier = {
                "device": update.cached_tokens - update.cached_host_tokens - update.cached_storage_tokens,
                "host": update.cached_host_tokens,
                "storage": update.cached_storage_tokens,
            }
        self.num_retractions = max(self.num_retractions, update.num_retractions)
        self.first_draft = self.first_draft or update.first_draft

        num_tokens = 0
        while num_tokens < len(update.output) and not self.finish_reason:
            self._commit(update.output[num_tokens])
            num_tokens += 1
        if update.finish and not self.finish_reason:
            self._finish_as_told(update.finish)
        return self._record_step(update, num_tokens) if num_tokens else None

    def abort(self, error: LockstepError | None = None) -> None:
        self.error = error
        self._finish("abort")

    def _commit(self, scored: Scored) -> None:
        self.tokens.append(scored)
        token = scored.token
        sampling = self.job.request.sampling
        was_thinking = self._is_thinking
        if self.job.thinking:
            self._count_reasoning(token, self.job.thinking)
        ends_reasoning = was_thinking and not self._is_thinking
        may_stop = len(self.tokens) >= sampling.min_new_tokens
        if token in sampling.stop_token_ids:
            if self.job.stops.keep:
                self._pieces += (self._watcher.flush(), self._detokenizer.push(token))
            self._finish("stop", token)
        elif self._tokenizer and token in self.job.skipped:
            spelling = self._tokenizer.token_text(token)  # It leaves no text, but may be a stop string.
            if may_stop and spelling in self.job.stops.strings and not self._watcher.in_reasoning:
                self._finish("stop", spelling)
        elif may_stop and ends_reasoning and THINK_END in self.job.stops.strings:  # A client wants the reasoning alone.
            self._pieces.append(self._watcher.flush())
            if self.job.stops.keep:
                self._pieces.append(THINK_END)
            self._finish("stop", THINK_END)
        else:
            self._pieces.append(self._watcher.push(self._detokenizer.push(token), may_stop=may_stop))
            if self._watcher.matched_stop is not None:
                self._finish("stop", self._watcher.matched_stop)
            elif may_stop and self._watcher.has_made_its_call:
                self._finish("stop")

    def _count_reasoning(self, token: int, thinking: Thinking) -> None:
        """Only reasoning that opens the reply counts."""
        if token == thinking.start and not self.reasoning_tokens and not self.text.strip():
            self._is_thinking = True
        if self._is_thinking:
            self.reasoning_tokens += 1
        if token == thinking.end:
            self._is_thinking = False

    def _record_step(self, update: Update, num_tokens: int) -> ReplyStep:
        # A pass yields its accepted drafts and one token more; drafts beyond a stop were never part of the reply.
        num_accepted = min(update.num_accepted, num_tokens - 1)
        if update.verified:
            self.acceptance.add(update.num_drafts, num_accepted)
        now = time.monotonic()
        step = ReplyStep(
            num_tokens=num_tokens,
            verified=update.verified,
            num_drafts=update.num_drafts,
            num_accepted=num_accepted,
            seconds=now - self._last_step_at,
            looked_up=update.looked_up,
        )
        self._last_step_at = now
        self.steps.append(step)
        return step

    def _finish_as_told(self, finish: Finish) -> None:
        if finish.reason == "error":
            error = finish.error()
            rename_fields(error, self.job.field_names)
            self.abort(error)
        else:
            self._finish(finish.reason)

    def _finish_routed_experts(self) -> None:
        """Clients expect them up to the last token but one. A reply that is aborted within its prompt has none."""
        start = self.job.request.routed_experts_start or 0
        num_positions = max(self.prompt_tokens + len(self.tokens) - 1 - start, 0)
        if self.routed_experts and not self.routed_experts.cut_to(num_positions):
            self.routed_experts = None

    def _finish(self, reason: FinishReason, matched: str | int | None = None) -> None:
        if self._watcher.matched_stop is None:
            self._pieces += (self._watcher.flush(), self._detokenizer.flush())
        self._finish_routed_experts()
        self.finish_reason = reason
        self.matched_stop = matched
        self.latency_seconds = time.monotonic() - self._arrived_at
