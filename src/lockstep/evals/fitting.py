"""Cutting the middle out of a prompt that is too long, as LongBench does."""

from msgspec import Struct

from lockstep.client.connection import Connection, ServedModel
from lockstep.client.errors import ServerError
from lockstep.protocol.errors import SettingsError

_TEMPLATE_TOKENS = 192  # Room for what the chat template adds.
_MAX_CHARS_PER_TOKEN = 16  # Of whole documents. It spares the server counting text that cannot fit.


class _Tokens(Struct):
    tokens: list[int]


def max_prompt_tokens_of(served: ServedModel, max_output_tokens: int) -> int | None:
    """The prompt tokens that fit in the model's context, if the server says how long that is."""
    if served.max_tokens is None:
        return None
    max_tokens = served.max_tokens - max_output_tokens - _TEMPLATE_TOKENS
    if max_tokens < 1:
        raise SettingsError(f"--max-tokens {max_output_tokens} leaves no room in a context of {served.max_tokens}")
    return max_tokens


async def fit(connection: Connection, prompt: str, max_tokens: int | None, max_chars: int | None) -> str:
    """Characters are cut and the server counts what is left, so no tokenizer is needed here."""
    kept = _cut_middle(prompt, max_chars or len(prompt))
    if max_tokens is None or len(kept.encode()) <= max_tokens:
        return kept
    kept = _cut_middle(kept, max_tokens * _MAX_CHARS_PER_TOKEN)
    while kept:
        num_tokens = await _count(connection, kept)
        if num_tokens <= max_tokens:
            break
        kept = _cut_middle(kept, int(len(kept) * 0.998 * max_tokens / num_tokens))
    return kept


async def _count(connection: Connection, text: str) -> int:
    try:
        reply = await connection.fetch("/tokenize", _Tokens, {"model": connection.served.model, "prompt": text})
    except ServerError as error:
        if error.status not in (404, 405):
            raise
        raise ServerError("the server has no /tokenize to measure prompts: give --max-prompt-chars", 404) from error
    return len(reply.tokens)


def _cut_middle(text: str, num_chars: int) -> str:
    if len(text) <= num_chars:
        return text
    head_chars = num_chars // 2
    tail_chars = num_chars - head_chars
    return text[:head_chars] + text[len(text) - tail_chars :]
