"""From text to token ids, off the event loop, and without tokenising all of a text that is far too long."""

import asyncio
from dataclasses import dataclass

from lockstep.chat.formats import Conversation, Prompt, ThinkState
from lockstep.chat.formats.markers import THINK, THINK_END
from lockstep.chat.tokenizer import Segment, Text
from lockstep.frontend import limits
from lockstep.frontend.context import prompt_too_long, text_too_long
from lockstep.frontend.text import TextModel
from lockstep.frontend.threads import LONG_CALL, working_on
from lockstep.frontend.token_cache import TokenCache
from lockstep.frontend.truncation import Truncation, truncate_chat
from lockstep.protocol.messages import EngineInfo

# A prompt that is too long still gets its exact count, which agents use, if it is within either of these.
_COUNTED_CHARS = 1 << 18
_COUNTED_CHARS_PER_CONTEXT_TOKEN = 8
_MIN_CACHED_CHARS = 512  # Shorter prompts take no time, and a large batch of them would only fill the token cache.


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    truncation: Truncation | None = None
    think_state: ThinkState = "undecided"


class PromptEncoder:
    """A `salt` is the request's `cache_salt`, which partitions the token cache."""

    def __init__(self, text: TextModel, info: EngineInfo, cache: TokenCache) -> None:
        self._text = text
        self._info = info
        self._cache = cache

    async def raw(self, prompt: str | list[int], salt: str, *, truncate: bool) -> EncodedPrompt:
        """With `truncate`, a prompt that leaves no room for a token loses its end, as in SGLang."""
        if isinstance(prompt, str):
            _check_num_chars(len(prompt))
            ids = await self._encode([Text(prompt, "opening")], len(prompt), salt, must_fit=not truncate)
        else:
            ids = prompt
        max_tokens = self._info.max_request_tokens - 1
        if truncate and len(ids) > max_tokens:
            return EncodedPrompt(ids[:max_tokens], Truncation(dropped_tokens=len(ids) - max_tokens))
        return EncodedPrompt(ids)

    async def continuation(self, text: str | list[int], salt: str) -> list[int]:
        """Without the tokens that open a prompt."""
        if not isinstance(text, str):
            return text
        _check_num_chars(len(text))
        return await self._encode([Text(text, "raw")], len(text), salt, must_fit=True)

    async def rendered_chat(self, ids: list[int]) -> EncodedPrompt:
        """A chat whose client has made the prompt itself."""
        return EncodedPrompt(ids, think_state=await asyncio.to_thread(self.think_state, ids))

    def think_state(self, ids: list[int]) -> ThinkState:
        """As the last tag of the last turn leaves it."""
        tokenizer = self._text.tokenizer
        states: dict[int | None, ThinkState] = dict.fromkeys(self._text.eos_ids, "undecided")
        states[tokenizer.token_id(THINK)] = "open"
        states[tokenizer.token_id(THINK_END)] = "closed"
        return next((states[token] for token in reversed(ids) if token in states), "undecided")

    async def chat(
        self, conversation: Conversation, salt: str, *, truncate: bool, reply_tokens: int | None
    ) -> EncodedPrompt:
        """With `truncate`, a conversation that leaves no room for a token is shortened, with room for the reply."""
        prompt, segments = await asyncio.to_thread(self._render, conversation)
        ids = await self._encode(segments, prompt.num_chars, salt, must_fit=not truncate)
        if not truncate or len(ids) < self._info.max_request_tokens:
            return EncodedPrompt(ids, think_state=prompt.think_state)
        with working_on(LONG_CALL):
            return await asyncio.to_thread(self._truncated, conversation, salt, len(ids), reply_tokens)

    async def whole_chat(self, conversation: Conversation, salt: str) -> list[int]:
        """A conversation's prompt, whether or not it fits the context."""
        _, segments = await asyncio.to_thread(self._render, conversation)
        return await self._cache.encode(segments, salt)

    def _render(self, conversation: Conversation) -> tuple[Prompt, list[Segment]]:
        prompt = self._text.dialect.render(conversation)
        _check_num_chars(prompt.num_chars)
        return prompt, self._text.dialect.segments(prompt)

    async def _encode(self, segments: list[Segment], num_chars: int, salt: str, *, must_fit: bool) -> list[int]:
        context_tokens = self._info.max_request_tokens
        if num_chars < _MIN_CACHED_CHARS:
            return await asyncio.to_thread(self._text.tokenizer.encode_segments, segments)
        if not must_fit or num_chars <= max(_COUNTED_CHARS, _COUNTED_CHARS_PER_CONTEXT_TOKEN * context_tokens):
            return await self._cache.encode(segments, salt)
        min_tokens = -(-num_chars // self._text.tokenizer.max_token_chars)
        if min_tokens <= context_tokens:
            ids = await self._cache.encode(segments, salt, max_tokens=context_tokens)
            if len(ids) <= context_tokens:
                return ids
            min_tokens = len(ids)
        raise text_too_long(self._info, num_chars, min_tokens)

    def _truncated(
        self, conversation: Conversation, salt: str, num_tokens: int, reply_tokens: int | None
    ) -> EncodedPrompt:
        context_tokens = self._info.max_request_tokens

        def encode(candidate: Conversation) -> list[int] | None:
            _, segments = self._render(candidate)
            ids = self._cache.encode_blocking(segments, salt, max_tokens=context_tokens)
            return ids if len(ids) <= context_tokens else None

        result = truncate_chat(
            conversation, encode, num_tokens=num_tokens, context_tokens=context_tokens, reply_tokens=reply_tokens
        )
        if result is None:
            raise prompt_too_long(self._info, num_tokens)
        shortened, truncation = result
        prompt, segments = self._render(shortened)
        return EncodedPrompt(self._cache.encode_blocking(segments, salt), truncation, prompt.think_state)


def _check_num_chars(num_chars: int) -> None:
    limits.at_most("the number of characters in the prompt", num_chars, limits.MAX_PROMPT_CHARS)
