"""From text to token ids, off the event loop, and without tokenising all of a text that is far too long."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from lockstep.chat.formats import Conversation, Prompt, ThinkState
from lockstep.frontend import limits
from lockstep.frontend.context import prompt_too_long, text_too_long
from lockstep.frontend.text import TextModel
from lockstep.frontend.truncation import Truncation, truncate_chat
from lockstep.protocol.messages import EngineInfo

T = TypeVar("T")

_LONG_TEXT_CHARS = 1 << 16
_NUM_LONG_TEXT_THREADS = 2
# A prompt that is too long still gets its exact count, which agents use, if it is within either of these.
_COUNTED_CHARS = 1 << 18
_COUNTED_CHARS_PER_CONTEXT_TOKEN = 8


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    truncation: Truncation | None = None
    think_state: ThinkState = "undecided"


class PromptEncoder:
    def __init__(self, text: TextModel, info: EngineInfo) -> None:
        self._text = text
        self._info = info
        # Threads of their own, so that long texts cannot take all of those that short requests need.
        self._long_texts = ThreadPoolExecutor(_NUM_LONG_TEXT_THREADS, "lockstep-long-text")

    def close(self) -> None:
        self._long_texts.shutdown(wait=False, cancel_futures=True)

    async def on_thread(self, num_chars: int, work: Callable[[], T]) -> T:
        """Run work whose cost grows with a text of `num_chars` characters."""
        threads = self._long_texts if num_chars > _LONG_TEXT_CHARS else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def raw(self, prompt: str | list[int], *, truncate: bool) -> EncodedPrompt:
        """With `truncate`, a prompt that leaves no room for a token loses its end, as in SGLang."""
        if isinstance(prompt, str):
            _check_num_chars(len(prompt))
            if not truncate:
                await self._refuse_if_hopeless(prompt)
            ids = await self.on_thread(len(prompt), lambda: self._text.tokenizer.encode(prompt))
        else:
            ids = prompt
        max_tokens = self._info.max_request_tokens - 1
        if truncate and len(ids) > max_tokens:
            return EncodedPrompt(ids[:max_tokens], Truncation(dropped_tokens=len(ids) - max_tokens))
        return EncodedPrompt(ids)

    async def chat(self, conversation: Conversation, *, truncate: bool, reply_tokens: int | None) -> EncodedPrompt:
        """With `truncate`, a conversation that leaves no room for a token is shortened, with room for the reply."""
        prompt = await self._render(conversation)
        if not truncate:
            await self._refuse_if_hopeless(prompt.text)
        ids = await self._tokenize(prompt)
        if not truncate or len(ids) < self._info.max_request_tokens:
            return EncodedPrompt(ids, think_state=prompt.think_state)
        return await self.on_thread(prompt.num_chars, lambda: self._truncated(conversation, len(ids), reply_tokens))

    async def whole_chat(self, conversation: Conversation) -> list[int]:
        """A conversation's prompt, whether or not it fits the context."""
        return await self._tokenize(await self._render(conversation))

    async def _render(self, conversation: Conversation) -> Prompt:
        prompt = await asyncio.to_thread(self._text.dialect.render, conversation)
        _check_num_chars(prompt.num_chars)
        return prompt

    async def _tokenize(self, prompt: Prompt) -> list[int]:
        return await self.on_thread(prompt.num_chars, lambda: self._text.dialect.tokenize(prompt))

    async def _refuse_if_hopeless(self, text: str) -> None:
        context_tokens = self._info.max_request_tokens
        if len(text) <= max(_COUNTED_CHARS, _COUNTED_CHARS_PER_CONTEXT_TOKEN * context_tokens):
            return
        if await self.on_thread(len(text), lambda: self._text.tokenizer.exceeds(text, context_tokens)):
            raise text_too_long(self._info, len(text))

    def _truncated(self, conversation: Conversation, num_tokens: int, reply_tokens: int | None) -> EncodedPrompt:
        dialect = self._text.dialect
        context_tokens = self._info.max_request_tokens

        def encode(candidate: Conversation) -> list[int] | None:
            prompt = dialect.render(candidate)
            if prompt.num_chars > _LONG_TEXT_CHARS and dialect.tokenizer.exceeds(prompt.text, context_tokens):
                return None
            return dialect.tokenize(prompt)

        result = truncate_chat(
            conversation, encode, num_tokens=num_tokens, context_tokens=context_tokens, reply_tokens=reply_tokens
        )
        if result is None:
            raise prompt_too_long(self._info, num_tokens)
        shortened, truncation = result
        prompt = dialect.render(shortened)
        return EncodedPrompt(dialect.tokenize(prompt), truncation, prompt.think_state)


def _check_num_chars(num_chars: int) -> None:
    limits.at_most("the number of characters in the prompt", num_chars, limits.MAX_PROMPT_CHARS)
