"""A chat request in no protocol's shape. Every chat route and `lockstep.Engine` builds one, and then runs it:

with frontend.admit(num_choices=n) as group:
    conversation = await frontend.prepare.conversation(messages, tools, reasoning_effort=...)
    job = await frontend.prepare.chat(ChatQuery(conversation=conversation, params=...))
    frontend.submit(group, [job])
    async for event in stream_events(group): ...
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.chat.formats import Conversation
from lockstep.chat.reply_grammar import AnswerFormat as AnswerFormat
from lockstep.chat.reply_grammar import ToolChoice as ToolChoice
from lockstep.frontend import limits
from lockstep.frontend.field_names import FieldNames
from lockstep.frontend.params import SamplingParams
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import LogprobQuery


@dataclass(frozen=True, kw_only=True)
class Query:
    """What any request may ask for, beside its prompt."""

    params: SamplingParams
    answer_format: AnswerFormat | None = None
    logprobs: LogprobQuery = field(default_factory=LogprobQuery)
    routed_experts_start: int | None = None  # Return the experts from this position on. -1 is the prompt's last.
    priority: int | None = None
    routed_dp_rank: int | None = None
    cache_salt: str = ""
    field_names: FieldNames = field(default_factory=dict)

    def check(self) -> None:
        """What can be refused without looking at the prompt."""
        self.params.check_sizes()
        limits.at_most("cache_salt: its length", len(self.cache_salt), limits.MAX_NAME_CHARS)
        try:
            self.cache_salt.encode()
        except UnicodeEncodeError:
            raise RequestError("cache_salt is not valid Unicode") from None


@dataclass(frozen=True, kw_only=True)
class ChatQuery(Query):
    """A `params.max_new_tokens` beyond what the context has left is lowered to that."""

    conversation: Conversation
    input_ids: list[int] | None = None  # The prompt as the client has rendered it. It is never truncated.
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    separate_reasoning: bool = True
    truncate: bool | None = None  # Whether to shorten a conversation that does not fit. None leaves it to the flag.

    @property
    def strict_schema(self) -> Mapping[str, Any] | None:
        """The schema of a strict answer format. The reply's parser drops the repeats in its sets."""
        answer = self.answer_format
        return answer.schema if answer and answer.strict and not isinstance(answer.schema, str) else None


def joint_salt(cache_salt: str, extra_key: str) -> str:
    """SGLang has two fields that partition the cache. Requests share prefixes only if they agree in both."""
    for name, salt in {"cache_salt": cache_salt, "extra_key": extra_key}.items():
        limits.at_most(f"{name}: its length", len(salt), limits.MAX_NAME_CHARS)
    if not extra_key:
        return cache_salt
    return hashlib.sha256(json.dumps([cache_salt, extra_key]).encode()).hexdigest()


def per_prompt(name: str, value: object, num_prompts: int) -> list[Any]:
    """A batch's field, which has one value for all prompts or a list with one for each."""
    if not isinstance(value, list):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise RequestError(f"{name} has {len(value)} entries for {num_prompts} prompts")
    return value
