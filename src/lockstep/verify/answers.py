"""Asking an OpenAI-compatible server for a greedy completion, and reading its logprobs."""

import math
from collections.abc import Mapping

from msgspec import Struct

from lockstep.client.connection import Connection, with_retries
from lockstep.client.errors import ServerError
from lockstep.client.generation import COMPLETIONS

_NUM_TOP_LOGPROBS = 5  # OpenAI's limit.
_NUM_RETRIES = 2


class Token(Struct, frozen=True):
    text: str
    logprob: float
    top: dict[str, float]  # The likeliest tokens at this position, with their logprobs.


class Answer(Struct, frozen=True):
    text: str
    tokens: list[Token] | None  # None if the server gives no logprobs.


class _ChatLogprob(Struct):
    token: str
    logprob: float | None
    top_logprobs: "list[_ChatLogprob]" = []


class _Logprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None
    content: list[_ChatLogprob] | None = None  # The chat API's shape, which llama.cpp uses for completions too.

    def read(self) -> list[Token]:
        tokens = []
        if self.content:
            for entry in self.content:
                alternatives = {other.token: other.logprob for other in entry.top_logprobs}
                tokens.append(_token(entry.token, entry.logprob, alternatives))
        else:
            tops = self.top_logprobs or [None] * len(self.tokens)
            for text, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=False):
                tokens.append(_token(text, logprob, top or {}))
        return tokens


class _Choice(Struct):
    text: str
    logprobs: _Logprobs | None = None


class _Reply(Struct):
    choices: list[_Choice]


async def ask(server: Connection, prompt: str, max_new_tokens: int) -> Answer:
    body = {
        "model": server.served.model,
        "prompt": prompt,
        "max_tokens": max_new_tokens,
        "temperature": 0,
        "logprobs": _NUM_TOP_LOGPROBS,
    }
    try:
        reply = await with_retries(lambda: server.fetch(COMPLETIONS, _Reply, body), _NUM_RETRIES)
    except ServerError as error:
        raise ServerError(f"{server.address.url}: {error}", error.status) from error
    if not reply.choices:
        raise ServerError(f"{server.address.url}: the reply has no choices")

    choice = reply.choices[0]
    if choice.logprobs is None:
        return Answer(choice.text, None)
    tokens = choice.logprobs.read()
    if choice.text and not tokens:  # The server sent the field, but left it empty.
        return Answer(choice.text, None)
    return Answer(choice.text, tokens)


def _token(text: str, logprob: float | None, top: Mapping[str, float | None]) -> Token:
    """JSON has null for a logprob that is not finite."""
    finite_top = {other: value for other, value in top.items() if value is not None}
    return Token(text, math.nan if logprob is None else logprob, finite_top)
