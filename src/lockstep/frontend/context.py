"""Fitting a request into the context."""

from msgspec import Struct

from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import EngineInfo


class Truncation(Struct, frozen=True, kw_only=True):
    """What `--allow-auto-truncate` took out of a prompt."""

    dropped_tokens: int
    dropped_messages: int = 0
    shortened_messages: int = 0


class ContextOverflowError(RequestError):
    """The request does not fit the context. Agents recognise the wording, and shorten their conversations."""

    def __init__(self, info: EngineInfo, prompt_tokens: int, new_tokens: int = 0) -> None:
        self.prompt_tokens = prompt_tokens
        self.new_tokens = new_tokens  # 0 if the prompt alone is too long.
        self.max_tokens = info.max_request_tokens
        super().__init__(
            f"prompt is too long: {prompt_tokens} tokens > {self.max_tokens - 1} maximum. "
            f"The request exceeds the model's maximum context length of {self.max_tokens} tokens"
        )
