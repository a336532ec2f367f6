"""What goes into the step loop and what comes out. Token ids only: text is the front end's business."""

import math
import struct
from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from lockstep.protocol.errors import EngineError, LockstepError, PriorityError, RequestError
from lockstep.protocol.settings import Settings

MAX_BIASES = 1024  # Entries of `logit_bias` plus, while `min_new_tokens` holds, the stop tokens.
MAX_TOP_LOGPROBS = 128
MAX_TOKEN_IDS_LOGPROB = 1024
LOGPROB_PAIR = struct.Struct("<if")  # A token and its logprob, as `Scored` packs them.

# Logits are float32. These bounds keep a finite logit finite, so no penalty or bias leaves a row without a token.
_LARGEST_BIAS = 1e9
_SMALLEST_REPETITION_PENALTY = 1e-20


class Grammar(Struct, frozen=True):
    """Constrains the output. Stop tokens become legal where the grammar may end."""

    source: str  # An llguidance grammar.
    after_token: int | None = None  # The output is free until it has held this token.


class ThinkingBudget(Struct, frozen=True):
    """Limits the reasoning. Once it has `max_tokens` tokens, `end_token` is the only token that may follow."""

    max_tokens: int
    end_token: int
    start_token: int | None = None  # The reasoning begins after this token. None: the prompt has already begun it.


class SamplerFields(Struct, frozen=True, kw_only=True):
    """How to choose a token. A field that is declared here reaches every route, `SamplingParams` and the step loop.

    Penalties count output tokens only, as SGLang's do.
    """

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = -1  # -1 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}


class Sampling(SamplerFields, frozen=True, kw_only=True):
    """How to choose tokens and when to end, in token ids alone."""

    max_new_tokens: int = 128  # 0 is prefill only.
    min_new_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # All of them: the front end adds the end-of-sequence tokens.
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    seed: int | None = None
    choice: int = 0  # Which of a request's `n` choices this is; it keys the noise together with `seed`.


class LogprobQuery(Struct, frozen=True, kw_only=True):
    """Which logprobs to return. They are the model's own: before temperature, penalties and bias."""

    prompt_start: int | None = None  # Score the prompt tokens after this position; None scores none.
    num_top: int = 0
    token_ids: tuple[int, ...] = ()

    @property
    def is_detailed(self) -> bool:
        return bool(self.num_top or self.token_ids)

    @property
    def entries_per_position(self) -> int:
        return 1 + self.num_top + len(self.token_ids)


class Request(Struct, frozen=True, kw_only=True):
    id: str
    input_ids: list[int]
    sampling: Sampling = Sampling()
    logprobs: LogprobQuery = LogprobQuery()
    return_first_draft: bool = False
    routed_experts_start: int | None = None  # Return the experts of the positions from this one on.
    priority: int | None = None  # A higher one is served first, unless the settings say otherwise.
    cache_salt: str = ""  # Only requests with the same salt share cached prefixes.
    routed_dp_rank: int | None = None  # Under DP attention, the DP rank that must serve it.

    # The last two are for checking the promise within one engine. Neither changes the reply.
    # `depth` fixes the number of drafts to verify, up to the engine's depth. At depth 0 the drafter may skip the
    # output altogether, and would then draft badly for a later request that reused these pages.
    depth: int | None = None
    chunk_tokens: int | None = None  # Prefill at most this many tokens a step.


class Scored(Struct, frozen=True, array_like=True, gc=False):
    """A token with its logprob, and the (token, logprob) pairs that the request's query asks for at its position.

    A position may have over a thousand pairs. They stay packed until they are read, at 8 bytes each instead of 120.
    """

    token: int
    logprob: float
    packed_top: bytes = b""
    packed_asked: bytes = b""

    @property
    def top(self) -> tuple[tuple[int, float], ...]:
        return tuple(LOGPROB_PAIR.iter_unpack(self.packed_top))

    @property
    def asked(self) -> tuple[tuple[int, float], ...]:
        return tuple(LOGPROB_PAIR.iter_unpack(self.packed_asked))


class Draft(Struct, frozen=True):
    ids: list[int]
    logprobs: list[float]
    confidences: list[float]


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "abort", "error"]
    message: str = ""
    fault: Literal["engine", "request"] = "engine"  # Whose fault an error is.

    @classmethod
    def of(cls, error: LockstepError) -> "Finish":
        return cls("error", str(error), "request" if isinstance(error, RequestError) else "engine")

    def error(self) -> LockstepError:
        return RequestError(self.message) if self.fault == "request" else EngineError(self.message)


class Update(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one step added to one request. A stop token is part of `output`."""

    id: str
    output: list[Scored] = []
    prompt: list[Scored] = []  # The next scored prompt tokens, in order from `prompt_start + 1`.
    routed_experts: bytes = b""  # Of the next positions, as int16 [positions, *EngineInfo.routed_shape].
    verified: bool = False  # The step was a verify pass, even if the drafter had nothing to propose.
    num_drafts: int = 0
    num_accepted: int = 0
    looked_up: bool = False  # The drafts may be from n-gram lookup, and then say nothing about the drafter.
    cached_tokens: int = 0  # This and the next three are totals so far.
    cached_host_tokens: int = 0  # Of `cached_tokens`, those from host memory,
    cached_storage_tokens: int = 0  # and those from the disk.
    num_retractions: int = 0
    first_draft: Draft | None = None
    finish: Finish | None = None
    dp_rank: int | None = None  # Under DP attention, the one that serves the request.


class EngineInfo(Struct, frozen=True, kw_only=True):
    """Facts that are fixed once the engine has started."""

    settings: Settings  # With every "auto" and computed value filled in.
    model_type: str
    architectures: list[str]
    vocab_size: int
    max_request_tokens: int  # Prompt plus output: the context length, or the pool if that is smaller.
    weight_bytes: int  # On the device.
    cache_bytes: int
    fingerprint: str  # Names everything that the promise is conditional on.
    routed_shape: tuple[int, int] | None = None  # The layers, and the experts that each chooses, if they are kept.
    tokenizer_checksum: int | None = None  # CRC-32 of the tokenizer.json that grammars use, if there is one.

    def describe_request_limit(self) -> str:
        """`max_request_tokens` and what sets it, for error messages."""
        if self.max_request_tokens == self.settings.context_length:
            return f"the context length of {self.max_request_tokens} tokens"
        return f"the cache pool (--max-total-tokens) of {self.max_request_tokens} tokens"


class OffloadStats(Struct, frozen=True, kw_only=True):
    """The first rank's experts. A *read* is an expert that one pass of its layer needs, for however many rows."""

    num_experts: int
    num_host_experts: int
    host_bytes: int
    num_reads: int  # This and the rest are totals since the start, up to two steps ago.
    num_host_reads: int
    num_cpu_reads: int  # The host reads that the CPU computed. The others crossed the bus.
    host_read_bytes: int
    num_swaps: int


class TierStats(Struct, frozen=True, kw_only=True):
    """The prefix cache below the device. A page of windows counts for as many tokens as a page of tokens."""

    host_used_tokens: int
    host_total_tokens: int
    stored_tokens: int  # This and the rest are totals since the start: from the device to the host,
    loaded_tokens: int  # from the host to the device,
    read_tokens: int  # and from the disk to the host.


class EngineStats(Struct, frozen=True, kw_only=True):
    num_running: int
    num_waiting: int
    used_tokens: int  # Pool tokens held by running requests.
    evictable_tokens: int  # Pool tokens held by the prefix cache alone.
    num_steps: int
    num_preemptions: int
    offload: OffloadStats | None = None
    tiers: TierStats | None = None
    dp_ranks: "list[EngineStats]" = []  # Under DP attention, each one's. The fields above are then their sums.

    @property
    def by_dp_rank(self) -> "list[EngineStats]":
        return self.dp_ranks or [self]


def check_request(request: Request, info: EngineInfo) -> None:
    """Raise `RequestError` unless the engine can serve `request`."""
    num_prompt = len(request.input_ids)
    num_new = request.sampling.max_new_tokens
    if not num_prompt:
        raise RequestError("the prompt is empty")
    check_sampling(request.sampling, info.vocab_size)
    if num_prompt + num_new > info.max_request_tokens:
        raise RequestError(
            f"the prompt's {num_prompt} tokens plus {num_new} new tokens exceed {info.describe_request_limit()}"
        )
    check_token_ids("input_ids", request.input_ids, info.vocab_size)
    _check_logprob_query(request.logprobs, num_prompt, info.vocab_size)
    if request.routed_experts_start is not None:
        if not info.settings.enable_return_routed_experts:
            raise RequestError("return_routed_experts needs an engine that runs with --enable-return-routed-experts")
        _check_range("routed_experts_start_len", request.routed_experts_start, 0, num_prompt)
    if request.priority is not None:
        _check_priority(request.priority, info.settings)
    if request.routed_dp_rank is not None:
        _check_range("routed_dp_rank", request.routed_dp_rank, 0, info.settings.attn_dp_size - 1)
    if request.depth is not None:
        _check_range("depth", request.depth, 0, info.settings.speculative_num_steps or 0)
    if request.chunk_tokens is not None:
        _check_range("chunk_tokens", request.chunk_tokens, 1, math.inf)


def check_token_ids(name: str, ids: Collection[int], vocab_size: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(f"{name} holds token {token}, outside the vocabulary of {vocab_size}")


def check_sampling(sampling: Sampling, vocab_size: int) -> None:
    _check_range("max_new_tokens", sampling.max_new_tokens, 0, math.inf)
    _check_range("min_new_tokens", sampling.min_new_tokens, 0, sampling.max_new_tokens)
    _check_range("temperature", sampling.temperature, 0, 1e6)
    if not 0 < sampling.top_p <= 1:
        raise RequestError(f"top_p must be in (0, 1], not {sampling.top_p}")
    if sampling.top_k < 1 and sampling.top_k != -1:
        raise RequestError(f"top_k must be -1 (off) or at least 1, not {sampling.top_k}")
    _check_range("min_p", sampling.min_p, 0, 1)
    _check_range("frequency_penalty", sampling.frequency_penalty, -2, 2)
    _check_range("presence_penalty", sampling.presence_penalty, -2, 2)
    _check_range("repetition_penalty", sampling.repetition_penalty, _SMALLEST_REPETITION_PENALTY, 2)
    if sampling.seed is not None:
        _check_range("sampling_seed", sampling.seed, -(2**63), 2**64 - 1)
    for bias in sampling.logit_bias.values():
        _check_range("logit_bias: each value", bias, -_LARGEST_BIAS, _LARGEST_BIAS)

    if budget := sampling.thinking_budget:
        _check_range("the thinking budget", budget.max_tokens, 0, 2**63 - 1)
        check_token_ids("the thinking budget", (budget.end_token, budget.start_token or 0), vocab_size)

    check_token_ids("stop_token_ids", sampling.stop_token_ids, vocab_size)
    check_token_ids("logit_bias", sampling.logit_bias, vocab_size)
    banned = set(sampling.stop_token_ids) if sampling.min_new_tokens else set()
    _check_range(
        "logit_bias: the number of biased and stop tokens", len(banned.union(sampling.logit_bias)), 0, MAX_BIASES
    )
    if len(banned) == vocab_size:
        raise RequestError("min_new_tokens cannot be met: stop_token_ids covers the whole vocabulary")


def _check_priority(priority: int, settings: Settings) -> None:
    _check_range("priority", priority, -(2**63), 2**63 - 1)
    if settings.abort_on_priority_when_disabled and not settings.enable_priority_scheduling:
        raise PriorityError("this server takes no priority (--abort-on-priority-when-disabled): leave it out")


def _check_logprob_query(query: LogprobQuery, num_prompt: int, vocab_size: int) -> None:
    check_token_ids("token_ids_logprob", query.token_ids, vocab_size)
    _check_range("top_logprobs_num: the number of top logprobs", query.num_top, 0, min(MAX_TOP_LOGPROBS, vocab_size))
    _check_range("token_ids_logprob: its length", len(query.token_ids), 0, MAX_TOKEN_IDS_LOGPROB)
    if query.prompt_start is not None:
        _check_range("logprob_start_len", query.prompt_start, 0, num_prompt)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too.
        allowed = f"at least {low}" if high == math.inf else f"in [{low}, {high}]"
        raise RequestError(f"{name} must be {allowed}, not {value}")
