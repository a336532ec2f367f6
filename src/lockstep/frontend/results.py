"""What `lockstep.Engine` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lockstep.frontend.events import ReplyEvent
from lockstep.frontend.reply import Reply
from lockstep.frontend.truncation import Truncation
from lockstep.protocol.messages import LogprobQuery, Scored


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    name: str
    arguments: str  # JSON.


@dataclass(frozen=True, kw_only=True)
class ToolCallPart:
    """The next part of a streamed call."""

    index: int  # Among the reply's calls.
    name: str | None  # Set in a call's first part.
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Score:
    """Some tokens of a sequence, each with its logprob given all the tokens before it."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None = None  # At each position, the likeliest tokens, best first.
    token_ids_logprobs: list[dict[int, float]] | None = None  # And the tokens that the request named.
    routed_experts: NDArray[np.int32] | None = field(default=None, compare=False, repr=False)
    weight_version: str = field(default="", compare=False)  # This and the next name the weights that made it.
    fingerprint: str = field(default="", compare=False, repr=False)

    @property
    def total_logprob(self) -> float:
        return math.fsum(self.logprobs)

    @property
    def is_greedy(self) -> bool | None:
        """Whether greedy decoding would write these tokens. None unless `top_logprobs` was asked for."""
        if self.top_logprobs is None:
            return None
        return all(next(iter(top)) == token for token, top in zip(self.token_ids, self.top_logprobs, strict=True))


@dataclass(frozen=True, kw_only=True)
class _Generated:
    """What a whole reply and a part of one share."""

    text: str
    token_ids: list[int]
    logprobs: list[float]  # The model's own, one per token: before temperature, penalties and bias.
    finish_reason: Literal["stop", "length", "abort"] | None
    seed: int  # As `sampling_seed`, it gives this reply again.
    truncation: Truncation | None = None  # What `allow_auto_truncate` took out of the prompt.
    reasoning: str = ""  # A chat's reasoning and calls are not part of `text`.
    top_logprobs: list[dict[int, float]] | None = None  # This and the next are as in `Score`.
    token_ids_logprobs: list[dict[int, float]] | None = None
    prompt_token_ids: list[int] = field(default_factory=list, repr=False)
    prompt_score: Score | None = field(default=None, repr=False)  # Of every prompt token but the first.
    routed_experts: NDArray[np.int32] | None = field(default=None, compare=False, repr=False)
    weight_version: str = field(default="", compare=False)  # This and the next name the weights that made it.
    fingerprint: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Completion(_Generated):
    """A whole reply. `token_ids` includes the token that stopped it; `text` leaves out the stop."""

    finish_reason: Literal["stop", "length", "abort"]
    matched_stop: str | int | None
    prompt_tokens: int
    cached_tokens: int
    verify_passes: int
    accepted_drafts: int
    reasoning_tokens: int = 0
    tool_calls: tuple[ToolCall, ...] = ()
    other_choices: tuple["Completion", ...] = ()

    @property
    def choices(self) -> list["Completion"]:
        """All `n` replies to the prompt. The first is this one."""
        return [self, *self.other_choices]


@dataclass(frozen=True, kw_only=True)
class Chunk(_Generated):
    """The next part of a streamed reply. The chunks of one `choice` add up to its `Completion`.

    The first has what concerns the prompt. The last has the `finish_reason` and the `routed_experts`.
    """

    choice: int = 0
    tool_calls: tuple[ToolCallPart, ...] = ()


def completion_of(event: ReplyEvent) -> Completion:
    reply = event.reply
    assert event.finish_reason is not None
    return Completion(
        **vars(_generated(event)),
        matched_stop=reply.matched_stop,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        verify_passes=reply.acceptance.num_passes,
        accepted_drafts=reply.acceptance.num_accepted,
        reasoning_tokens=reply.reasoning_tokens,
        tool_calls=tuple(ToolCall(name=call.name or "", arguments=call.arguments) for call in event.calls),
    )


def chunk_of(event: ReplyEvent) -> Chunk:
    calls = tuple(ToolCallPart(index=call.index, name=call.name, arguments=call.arguments) for call in event.calls)
    return Chunk(**vars(_generated(event)), choice=event.reply.index, tool_calls=calls)


def score_of(reply: Reply, *, with_experts: bool) -> Score:
    """The scored part of the prompt."""
    positions = reply.prompt_logprobs
    query = reply.job.request.logprobs
    return Score(
        token_ids=[scored.token for scored in positions],
        logprobs=[scored.logprob for scored in positions],
        top_logprobs=_top_logprobs(positions, query),
        token_ids_logprobs=_named_logprobs(positions, query),
        routed_experts=_routed_experts(reply) if with_experts else None,
        weight_version=reply.provenance.weights.version,
        fingerprint=reply.provenance.weights.fingerprint,
    )


def _generated(event: ReplyEvent) -> _Generated:
    reply = event.reply
    request = reply.job.request
    has_prompt_score = event.is_first and request.logprobs.prompt_start is not None
    return _Generated(
        text=event.content,
        token_ids=[scored.token for scored in event.tokens],
        logprobs=[scored.logprob for scored in event.tokens],
        finish_reason=event.finish_reason,
        seed=reply.seed,
        truncation=reply.job.truncation,
        reasoning=event.reasoning,
        top_logprobs=_top_logprobs(event.tokens, request.logprobs),
        token_ids_logprobs=_named_logprobs(event.tokens, request.logprobs),
        prompt_token_ids=list(request.input_ids) if event.is_first else [],
        prompt_score=score_of(reply, with_experts=False) if has_prompt_score else None,
        routed_experts=_routed_experts(reply) if event.finish_reason else None,
        weight_version=reply.provenance.weights.version,
        fingerprint=reply.provenance.weights.fingerprint,
    )


def _routed_experts(reply: Reply) -> NDArray[np.int32] | None:
    experts = reply.routed_experts
    if experts is None:
        return None
    return np.frombuffer(experts.packed, "<i2").astype(np.int32).reshape(-1, *experts.shape)


def _top_logprobs(positions: Sequence[Scored], query: LogprobQuery) -> list[dict[int, float]] | None:
    return [dict(scored.top) for scored in positions] if query.num_top else None


def _named_logprobs(positions: Sequence[Scored], query: LogprobQuery) -> list[dict[int, float]] | None:
    return [dict(scored.asked) for scored in positions] if query.token_ids else None
