"""`/tokenize` and `/detokenize`."""

import asyncio
from functools import partial

from msgspec import Struct

from lockstep.frontend import limits
from lockstep.protocol.errors import RequestError
from lockstep.server.body import Body
from lockstep.server.chat import ChatRequest, MessageJson
from lockstep.server.endpoint import Call
from lockstep.server.generate import read_prompts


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


async def tokenize(call: Call, body: TokenizeRequest) -> TokenizeReply:
    """Turn a text, a list of texts or a conversation into token ids."""
    if (body.prompt is None) == (not body.messages):
        raise RequestError("give either prompt or messages")
    call.admit()
    text, max_model_len = call.frontend.text, call.frontend.info.max_request_tokens
    on_thread = call.frontend.prepare.on_thread
    texts = body.prompt if isinstance(body.prompt, list) else [body.prompt or ""]
    limits.at_most("the number of prompts", len(texts), limits.MAX_SEQUENCES)
    limits.at_most("the number of characters", sum(map(len, texts)), limits.MAX_PROMPT_CHARS)
    if body.messages:
        prompt = await asyncio.to_thread(text.dialect.render, await body.conversation(call))
        limits.at_most("the number of characters", prompt.num_chars, limits.MAX_PROMPT_CHARS)
        encoded = [await on_thread(prompt.num_chars, lambda: text.dialect.tokenize(prompt))]
    else:
        encode = partial(text.tokenizer.encode, add_special_tokens=body.add_special_tokens)
        encoded = await on_thread(sum(map(len, texts)), lambda: list(map(encode, texts)))
    if isinstance(body.prompt, list):
        return TokenizeReply([*encoded], list(map(len, encoded)), max_model_len)
    return TokenizeReply([*encoded[0]], len(encoded[0]), max_model_len)


async def detokenize(call: Call, body: DetokenizeRequest) -> DetokenizeReply:
    """Turn token ids, or a list of lists of them, into text."""
    call.admit()
    tokenizer, on_thread = call.frontend.text.tokenizer, call.frontend.prepare.on_thread
    size = max(tokenizer.size, call.frontend.info.vocab_size)
    sequences, is_batch = read_prompts(body.tokens, "tokens")
    limits.at_most("the number of token lists", len(sequences), limits.MAX_SEQUENCES)

    def decode(ids: list[int]) -> str:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise RequestError(f"tokens holds {token}, outside the vocabulary of {size}")
        return tokenizer.decode(ids, skip_special_tokens=body.skip_special_tokens)

    texts = [await on_thread(len(ids), partial(decode, ids)) for ids in sequences if isinstance(ids, list)]
    return DetokenizeReply(texts if is_batch else texts[0])
