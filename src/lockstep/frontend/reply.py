"""One sequence's reply, built from the core's updates.

Tokens are committed one at a time, so a reply ends where plain decoding would end it, however speculation grouped
them. Text, ids, logprobs, usage and the speculation counters all derive from that one list.
"""

import time
from dataclasses import dataclass, field
from typing import Literal

from lockstep.chat.stops import Stops, StopScanner
from lockstep.chat.tokenizer import Detokenizer, Tokenizer
from lockstep.protocol.errors import LockstepError
from lockstep.protocol.messages import Draft, Request, Scored, Update

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Thinking:
    """The tokens around a reply's reasoning."""

    start: int | None
    end: int
    is_open: bool  # The reply begins inside the block.


@dataclass(frozen=True, kw_only=True)
class Job:
    """A checked request, and how to turn its tokens into text."""

    request: Request
    stops: Stops
    skipped: frozenset[int]  # Tokens that leave no text.
    thinking: Thinking | None = None


@dataclass
class Acceptance:
    """Verify passes, counted by how many drafts they were given and how many they accepted."""

    by_proposed: list[int] = field(default_factory=list)
    by_accepted: list[int] = field(default_factory=list)

    def add(self, num_drafts: int, num_accepted: int) -> None:
        for histogram, count in ((self.by_proposed, num_drafts), (self.by_accepted, num_accepted)):
            histogram += [0] * (count + 1 - len(histogram))
            histogram[count] += 1

    @property
    def num_passes(self) -> int:
        return sum(self.by_proposed)

    @property
    def num_proposed(self) -> int:
        return sum(count * passes for count, passes in enumerate(self.by_proposed))

    @property
    def num_accepted(self) -> int:
        return sum(count * passes for count, passes in enumerate(self.by_accepted))

    @property
    def rate(self) -> float:
        return self.num_accepted / self.num_proposed if self.num_proposed else 0.0

    @property
    def tokens_per_pass(self) -> float | None:
        return 1 + self.num_accepted / self.num_passes if self.num_passes else None


@dataclass(frozen=True)
class Block:
    """What one update committed."""

    num_tokens: int
    verified: bool
    num_drafts: int
    num_accepted: int
    seconds: float  # Since the block before it, or since the request arrived.
    looked_up: bool = False


@dataclass(frozen=True)
class Delta:
    """What a reply has gained since it was last read."""

    text: str
    tokens: list[Scored]
    is_first: bool


class Reply:
    def __init__(self, job: Job, tokenizer: Tokenizer | None, *, rid: str, index: int, arrived_at: float) -> None:
        self.job, self.rid, self.index = job, rid, index
        self.tokens: list[Scored] = []
        self.prompt_logprobs: list[Scored] = []
        self.blocks: list[Block] = []  # Those with tokens.
        self.acceptance = Acceptance()
        self.reasoning_tokens = 0  # The tags count.
        self.cached_tokens = 0
        self.num_retractions = 0
        self.first_draft: Draft | None = None
        self.finish_reason: FinishReason | None = None
        self.matched_stop: str | int | None = None
        self.error: LockstepError | None = None  # Why the reply was aborted, unless its client asked for that.
        self.queue_seconds: float | None = None
        self.latency_seconds = 0.0

        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, job.skipped)
        self._scanner = StopScanner(job.stops)
        self._is_thinking = bool(job.thinking and job.thinking.is_open)
        self._pieces: list[str] = []
        self._num_read_pieces = self._num_read_tokens = 0
        self._arrived_at = self._updated_at = arrived_at

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def token_ids(self) -> list[int]:
        return [scored.token for scored in self.tokens]

    @property
    def prompt_tokens(self) -> int:
        return len(self.job.request.input_ids)

    def is_due(self, interval: int) -> bool:
        """Whether a stream that sends `interval` tokens at a time has enough to send."""
        return len(self.tokens) - self._num_read_tokens >= (interval if self._num_read_tokens else 1)

    def read(self) -> Delta:
        text, tokens = "".join(self._pieces[self._num_read_pieces :]), self.tokens[self._num_read_tokens :]
        is_first = not self._num_read_tokens
        self._num_read_pieces, self._num_read_tokens = len(self._pieces), len(self.tokens)
        return Delta(text, tokens, is_first)

    def apply(self, update: Update, step_began_at: float) -> Block:
        assert self.finish_reason is None
        if self.queue_seconds is None:
            self.queue_seconds = max(step_began_at - self._arrived_at, 0.0)
        self.prompt_logprobs += update.prompt
        self.cached_tokens = max(self.cached_tokens, update.cached_tokens)
        self.num_retractions = max(self.num_retractions, update.num_retractions)
        self.first_draft = self.first_draft or update.first_draft

        num_tokens = 0
        while num_tokens < len(update.output) and not self.finish_reason:
            self._commit(update.output[num_tokens])
            num_tokens += 1
        if (finish := update.finish) and not self.finish_reason:
            if finish.reason == "error":
                self.abort(finish.error())
            else:
                self._finish(finish.reason)

        if not num_tokens:
            return Block(0, False, 0, 0, 0.0)
        # A pass yields its accepted drafts and one token more; drafts beyond a stop were never part of the reply.
        num_accepted = min(update.num_accepted, num_tokens - 1)
        if update.verified:
            self.acceptance.add(update.num_drafts, num_accepted)
        before, self._updated_at = self._updated_at, time.monotonic()
        seconds = self._updated_at - before
        block = Block(num_tokens, update.verified, update.num_drafts, num_accepted, seconds, update.looked_up)
        self.blocks.append(block)
        return block

    def abort(self, error: LockstepError | None = None) -> None:
        self.error = error
        self._finish("abort")

    def _commit(self, scored: Scored) -> None:
        self.tokens.append(scored)
        token, sampling, stops = scored.token, self.job.request.sampling, self.job.stops
        if thinking := self.job.thinking:
            self._is_thinking |= token == thinking.start and not self.reasoning_tokens and not self.text.strip()
            self.reasoning_tokens += self._is_thinking
            self._is_thinking &= token != thinking.end
        may_stop = len(self.tokens) >= sampling.min_new_tokens
        if token in sampling.stop_token_ids:
            if stops.keep:
                self._pieces += (self._scanner.flush(), self._detokenizer.push(token))
            self._finish("stop", token)
        elif self._tokenizer and token in self.job.skipped:
            if may_stop and (text := self._tokenizer.token_text(token)) in stops.strings:
                self._finish("stop", text)
        else:
            self._pieces.append(self._scanner.push(self._detokenizer.push(token), may_stop=may_stop))
            if self._scanner.matched is not None:
                self._finish("stop", self._scanner.matched)

    def _finish(self, reason: FinishReason, matched: str | int | None = None) -> None:
        if self._scanner.matched is None:
            self._pieces += (self._scanner.flush(), self._detokenizer.flush())
        self.finish_reason, self.matched_stop = reason, matched
        self.latency_seconds = time.monotonic() - self._arrived_at
