"""What surrounds the choices of a completion or a chat: its id, its model and its usage."""

import time
import uuid
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Generic, TypeVar

from msgspec import UNSET, Struct, UnsetType

from lockstep.frontend.group import ReplyGroup
from lockstep.frontend.reply import Reply
from lockstep.server.endpoint import RequestContext
from lockstep.server.long_json import long_list, long_text
from lockstep.server.meta_info import SpecDetails, spec_details
from lockstep.server.routes.openai.chat_request import ChatRequest
from lockstep.server.routes.openai.request import OpenAIRequest, StreamOptions

C = TypeVar("C")


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    reasoning_tokens: int
    prompt_tokens_details: dict[str, int] | None
    completion_tokens_details: dict[str, int]


class Extensions(Struct):
    spec_tokens_details: SpecDetails | list[SpecDetails | None] | UnsetType | None = UNSET
    cached_tokens_details: dict[str, int] | UnsetType = UNSET  # By tier.
    routed_experts: str | UnsetType = UNSET  # The envelope has those of the first choice.
    input_ids: list[int] | UnsetType = UNSET
    output_ids: list[list[int]] | UnsetType = UNSET  # For each choice.


class Envelope(Struct, Generic[C], kw_only=True):
    """A whole reply, or one event of a stream."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    seed: int | list[int]  # What a request must send to get these choices again. A list has one for each prompt.
    choices: list[C]
    usage: Usage | None = None
    metadata: dict[str, str] | UnsetType = UNSET
    sglext: Extensions | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET  # A chat's, where vLLM has them. In a stream, in the first event.


class EnvelopeWriter:
    """Wraps the choices of one request. `kind` is the value of the envelopes' `object` field."""

    def __init__(self, context: RequestContext, body: OpenAIRequest, group: ReplyGroup, kind: str) -> None:
        self._service = context.service
        self._body = body
        self._group = group
        self._kind = kind
        self._options = body.stream_options or StreamOptions()
        self._id = body.rid or uuid.uuid4().hex
        self._created = int(time.time())
        self._chat = body if isinstance(body, ChatRequest) else None
        self._owes_prompt_ids = self._chat is not None and body.returns_prompt_ids
        self._experts_in_meta_info = self._chat is not None and self._chat.return_meta_info

    def rids(self, num_prompts: int) -> list[str]:
        """Every sequence is named after the envelopes' id, so that a client can abort them by it."""
        return [self._id] * (num_prompts * self._group.num_choices)

    def own_seed(self, reply: Reply) -> int | UnsetType:
        """The seed that gives `reply` to a request for one choice of its prompt, unless this is such a request."""
        return reply.seed if len(self._group.replies) > 1 else UNSET

    def own_extensions(self, reply: Reply) -> Extensions | UnsetType:
        """For one of several choices, when it ends."""
        if len(self._group.replies) == 1:
            return UNSET
        experts = self._routed_experts(reply)
        return UNSET if experts is UNSET else Extensions(routed_experts=experts)

    def whole(self, choices: list[C]) -> Envelope[C]:
        envelope = self._envelope(choices, self._usage())
        envelope.metadata = {"weight_version": self._group.provenance.weights.version}
        envelope.sglext = self._extensions()
        return envelope

    async def stream(self, choices: AsyncIterator[C]) -> AsyncIterator[Envelope[C]]:
        """An envelope for each choice. One without choices follows, if the client asked for what goes in it."""
        async for choice in choices:
            yield self._envelope([choice], self._usage() if self._options.continuous_usage_stats else None)
        last: Envelope[C] = self._envelope([], self._usage() if self._options.include_usage else None)
        last.sglext = self._extensions()
        if last.usage or last.sglext:
            yield last

    def _envelope(self, choices: list[C], usage: Usage | None) -> Envelope[C]:
        envelope = Envelope(
            id=self._id,
            object=self._kind,
            created=self._created,
            model=self._body.model or self._service.model_name,
            system_fingerprint=self._group.provenance.weights.fingerprint,
            seed=self._seed,
            choices=choices,
            usage=usage,
        )
        if self._owes_prompt_ids:
            self._owes_prompt_ids = False
            envelope.prompt_token_ids = long_list(self._group.replies[0].job.request.input_ids)
        return envelope

    @cached_property
    def _seed(self) -> int | list[int]:
        seeds = [reply.seed for reply in self._group.replies[:: self._group.num_choices]]
        return seeds[0] if len(set(seeds)) == 1 else seeds

    def _usage(self) -> Usage:
        replies = self._group.replies
        first_choices = replies[:: self._group.num_choices]  # A prompt counts once, however many choices it has.
        prompt_tokens = sum(reply.prompt_tokens for reply in first_choices)
        completion_tokens = sum(len(reply.tokens) for reply in replies)
        reasoning_tokens = sum(reply.reasoning_tokens for reply in replies)
        details = {"cached_tokens": sum(reply.cached_tokens for reply in first_choices)}
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=prompt_tokens + completion_tokens,
            reasoning_tokens=reasoning_tokens,
            prompt_tokens_details=details if self._service.settings.enable_cache_report else None,
            completion_tokens_details={"reasoning_tokens": reasoning_tokens},
        )

    def _extensions(self) -> Extensions | UnsetType:
        extensions = Extensions()
        replies = self._group.replies
        if self._body.return_spec_tokens_details:
            details = list(map(spec_details, replies))
            extensions.spec_tokens_details = details[0] if len(details) == 1 else details
        if self._body.return_cached_tokens_details:
            by_tier = [reply.cached_tokens_by_tier for reply in replies[:: self._group.num_choices]]
            extensions.cached_tokens_details = {tier: sum(each[tier] for each in by_tier) for tier in by_tier[0]}
        extensions.routed_experts = self._routed_experts(replies[0])
        if self._chat and self._chat.return_input_ids_in_sglext:
            extensions.input_ids = long_list(replies[0].job.request.input_ids)
        if self._chat and self._chat.return_output_ids_in_sglext:
            extensions.output_ids = [long_list(scored.token for scored in reply.tokens) for reply in replies]
        return UNSET if extensions == Extensions() else extensions

    def _routed_experts(self, reply: Reply) -> str | UnsetType:
        if reply.routed_experts is None or self._experts_in_meta_info:
            return UNSET
        return long_text(reply.routed_experts.base64_parts())
