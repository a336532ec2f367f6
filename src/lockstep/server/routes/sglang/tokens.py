"""`/tokenize` and `/detokenize`."""

from functools import partial

from msgspec import Struct

from lockstep.frontend import limits
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import check_token_ids
from lockstep.server.body import Body, read_prompts
from lockstep.server.endpoint import RequestContext
from lockstep.server.routes.openai.chat_request import ChatRequest, MessageJson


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
        encoded = await _encode_texts(context, body.prompt, body.add_special_tokens)
        return TokenizeReply([*encoded], [len(ids) for ids in encoded], max_model_len)
    if body.prompt is None:
        ids = await context.frontend.prepare.chat_ids(await body.conversation(context), body.chosen_tools)
    else:
        (ids,) = await _encode_texts(context, [body.prompt], body.add_special_tokens)
    return TokenizeReply([*ids], len(ids), max_model_len)


async def detokenize(context: RequestContext, body: DetokenizeRequest) -> DetokenizeReply:
    """Turn token ids, or a list of lists of them, into text."""
    context.admit()
    frontend = context.frontend
    tokenizer = frontend.text.tokenizer
    vocab_size = max(tokenizer.size, frontend.info.vocab_size)
    sequences, is_batch = read_prompts(body.tokens, "tokens")
    limits.at_most("the number of token lists", len(sequences), limits.MAX_SEQUENCES)

    def decode(ids: list[int]) -> str:
        check_token_ids("tokens", ids, vocab_size)
        return tokenizer.decode(ids, skip_special_tokens=body.skip_special_tokens)

    texts = []
    for ids in sequences:
        assert isinstance(ids, list)
        texts.append(await frontend.prepare.on_thread(len(ids), partial(decode, ids)))
    return DetokenizeReply(texts if is_batch else texts[0])


async def _encode_texts(context: RequestContext, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    num_chars = sum(map(len, texts))
    limits.at_most("the number of prompts", len(texts), limits.MAX_SEQUENCES)
    limits.at_most("the number of characters", num_chars, limits.MAX_PROMPT_CHARS)
    encode = partial(context.frontend.text.tokenizer.encode, add_special_tokens=add_special_tokens)
    return await context.frontend.prepare.on_thread(num_chars, lambda: [encode(text) for text in texts])
