"""`/tokenize` and `/detokenize`."""

import asyncio

from msgspec import Struct

from lockstep.chat.tokenizer import Text
from lockstep.frontend import limits
from lockstep.frontend.decoding import TextDecoder
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import check_token_ids
from lockstep.server.body import Body, read_prompts
from lockstep.server.endpoint import RequestContext
from lockstep.server.long_json import long_list
from lockstep.server.routes.openai.chat_request import ChatRequest, MessageJson

_CHECKED_IDS = 1 << 16  # At a time, since a check holds the GIL.


class TokenizeRequest(ChatRequest, kw_only=True):
    """Give `prompt`, or `messages` to get the prompt that `/v1/chat/completions` would run."""

    prompt: str | list[str] | None = None
    add_special_tokens: bool = True
    messages: list[MessageJson] = []  # noqa: RUF012


class TokenizeReply(Struct):
    tokens: list[int | list[int]]
    count: int | list[int]
    max_model_len: int


class DetokenizeRequest(Body, kw_only=True):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


class DetokenizeReply(Struct):
    text: str | list[str]


async def tokenize(context: RequestContext, body: TokenizeRequest) -> TokenizeReply:
    """Turn a text, a list of texts or a conversation into token ids."""
    has_prompt = body.prompt is not None
    if has_prompt == bool(body.messages):
        raise RequestError("give either prompt or messages")
    context.admit()
    max_model_len = context.frontend.info.max_request_tokens
    if isinstance(body.prompt, list):
        encoded = await _encode_texts(context, body, body.prompt)
        return TokenizeReply([long_list(ids) for ids in encoded], [len(ids) for ids in encoded], max_model_len)
    if body.prompt is None:
        ids = await context.frontend.prepare.chat_ids(await body.conversation(context), body.chosen_tools, body.salt)
    else:
        (ids,) = await _encode_texts(context, body, [body.prompt])
    return TokenizeReply(long_list(ids), len(ids), max_model_len)


async def detokenize(context: RequestContext, body: DetokenizeRequest) -> DetokenizeReply:
    """Turn token ids, or a list of lists of them, into text."""
    context.admit()
    tokenizer = context.frontend.text.tokenizer
    vocab_size = max(tokenizer.size, context.frontend.info.vocab_size)
    sequences, is_batch = read_prompts(body.tokens, "tokens")
    decoder = TextDecoder(tokenizer, "tokens")
    texts = []
    for ids in sequences:
        assert isinstance(ids, list)
        await asyncio.to_thread(_check_ids, ids, vocab_size)
        texts.append(await decoder.decode(ids, skip_special_tokens=body.skip_special_tokens))
    return DetokenizeReply(texts if is_batch else texts[0])


def _check_ids(ids: list[int], vocab_size: int) -> None:
    for start in range(0, len(ids), _CHECKED_IDS):
        check_token_ids("tokens", ids[start : start + _CHECKED_IDS], vocab_size)


async def _encode_texts(context: RequestContext, body: TokenizeRequest, texts: list[str]) -> list[list[int]]:
    limits.at_most("the number of prompts", len(texts), limits.MAX_SEQUENCES)
    limits.at_most("the number of characters", sum(map(len, texts)), limits.MAX_PROMPT_CHARS)
    cache = context.frontend.token_cache
    return [
        await cache.encode([Text(text, "opening" if body.add_special_tokens else "raw")], body.salt) for text in texts
    ]
