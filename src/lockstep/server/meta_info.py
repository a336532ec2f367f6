"""SGLang's `meta_info`: what is known about one reply."""

from collections.abc import Sequence
from typing import Any, Literal, Required, TypedDict, cast

from lockstep.chat.tokenizer import Tokenizer
from lockstep.frontend.events import ReplyEvent
from lockstep.frontend.provenance import VersionSpan
from lockstep.frontend.reply import Reply
from lockstep.frontend.truncation import Truncation
from lockstep.protocol.messages import Draft, LogprobQuery, Scored
from lockstep.server.long_json import LongList, long_text

LogprobEntry = tuple[float | None, int, str | None]  # Logprob, token, text.


class SpecDetails(TypedDict, total=False):
    spec_verify_ct: int
    spec_accept_length: float
    spec_accept_rate: float
    spec_num_correct_drafts: int
    spec_num_proposed_drafts: int
    spec_correct_drafts_histogram: list[int]


class MetaInfo(SpecDetails, total=False):
    id: Required[str]
    finish_reason: Required[dict[str, Any] | None]
    weight_version: Required[str]
    weight_versions: list[VersionSpan]  # If there were several.
    system_fingerprint: Required[str]
    num_retractions: Required[int]
    prompt_tokens: Required[int]
    completion_tokens: Required[int]
    cached_tokens: Required[int]
    cached_tokens_details: Required[dict[str, int]]  # By tier.
    reasoning_tokens: Required[int]
    sampling_seed: Required[int]
    truncation_details: Truncation
    dp_rank: int
    e2e_latency: float
    first_draft: Draft
    routed_experts: str
    # The last three of `SpecDetails`, as SGLang named them before 1.0.
    spec_accept_token_num: int
    spec_draft_token_num: int
    spec_accept_histogram: list[int]
    input_token_logprobs: list[LogprobEntry]
    output_token_logprobs: list[LogprobEntry]
    input_top_logprobs: list[list[LogprobEntry] | None]
    output_top_logprobs: list[list[LogprobEntry] | None]
    input_token_ids_logprobs: list[list[LogprobEntry] | None]
    output_token_ids_logprobs: list[list[LogprobEntry] | None]


def meta_info(event: ReplyEvent) -> MetaInfo:
    """Everything but the logprobs."""
    reply = event.reply
    weights = reply.provenance.weights
    meta = MetaInfo(
        id=reply.rid,
        finish_reason=_finish_reason(event),
        weight_version=weights.version,
        system_fingerprint=weights.fingerprint,
        num_retractions=reply.num_retractions,
        prompt_tokens=reply.prompt_tokens,
        completion_tokens=len(reply.tokens),
        cached_tokens=reply.cached_tokens,
        cached_tokens_details=reply.cached_tokens_by_tier,
        reasoning_tokens=reply.reasoning_tokens,
        sampling_seed=reply.seed,
    )
    if reply.provenance.has_several:
        meta["weight_versions"] = reply.provenance.spans(len(reply.tokens))
    if reply.job.truncation:
        meta["truncation_details"] = reply.job.truncation
    if reply.dp_rank is not None:
        meta["dp_rank"] = reply.dp_rank
    if reply.first_draft:
        meta["first_draft"] = reply.first_draft
    if not event.finish_reason:
        return meta
    meta["e2e_latency"] = reply.latency_seconds
    if reply.routed_experts:
        meta["routed_experts"] = long_text(reply.routed_experts.base64_parts())
    spec = spec_details(reply)
    if spec is None:
        return meta
    return {
        **meta,
        **spec,
        "spec_accept_token_num": spec["spec_num_correct_drafts"],
        "spec_draft_token_num": spec["spec_num_proposed_drafts"],
        "spec_accept_histogram": spec["spec_correct_drafts_histogram"],
    }


def spec_details(reply: Reply) -> SpecDetails | None:
    acceptance = reply.acceptance
    if not acceptance.num_passes:
        return None
    return SpecDetails(
        spec_verify_ct=acceptance.num_passes,
        spec_accept_length=len(reply.tokens) / acceptance.num_passes,
        spec_accept_rate=acceptance.rate,
        spec_num_correct_drafts=acceptance.num_accepted,
        spec_num_proposed_drafts=acceptance.num_proposed,
        spec_correct_drafts_histogram=acceptance.by_accepted,
    )


def _finish_reason(event: ReplyEvent) -> dict[str, Any] | None:
    reply = event.reply
    match event.finish_reason:
        case "stop":
            return {"type": "stop", "matched": reply.matched_stop}
        case "length":
            return {"type": "length", "length": len(reply.tokens)}
        case "abort":
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    return None


class LogprobLists:
    """The logprob lists of one side of a reply, prompt or output. A position is converted only when it is sent.

    With `repeated`, the lists can be sent again and again as they grow.
    """

    def __init__(self, query: LogprobQuery, tokenizer: Tokenizer | None, *, repeated: bool) -> None:
        self._query = query
        self._tokenizer = tokenizer
        self._chosen = LongList(kept=repeated)
        self._top = LongList(query.num_top, kept=repeated)
        self._asked = LongList(len(query.token_ids), kept=repeated)

    def add_unscored(self, token: int) -> None:
        self._chosen.extend([self._entry(token, None)])
        self._top.extend([None])
        self._asked.extend([None])

    def add(self, positions: Sequence[Scored]) -> None:
        self._chosen.extend(self._entry(scored.token, scored.logprob) for scored in positions)
        if self._query.num_top:
            self._top.extend(self._entries(scored.top) for scored in positions)
        if self._query.token_ids:
            self._asked.extend(self._entries(scored.asked) for scored in positions)

    def fields(self, side: Literal["input", "output"]) -> MetaInfo:
        lists = {f"{side}_token_logprobs": self._chosen}
        if self._query.num_top:
            lists[f"{side}_top_logprobs"] = self._top
        if self._query.token_ids:
            lists[f"{side}_token_ids_logprobs"] = self._asked
        return cast(MetaInfo, lists)

    def _entries(self, pairs: Sequence[tuple[int, float]]) -> list[LogprobEntry]:
        return [self._entry(token, logprob) for token, logprob in pairs]

    def _entry(self, token: int, logprob: float | None) -> LogprobEntry:
        return logprob, token, self._tokenizer.token_text(token) if self._tokenizer else None
