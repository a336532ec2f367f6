"""Reading a request's body: within limits, without its nulls, and refusing the fields that ask for unbuilt things."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self, TypeVar

import msgspec
from starlette.requests import Request

from lockstep.frontend import limits
from lockstep.frontend.budget import Account
from lockstep.frontend.threads import SMALL_REQUEST_BYTES, giving_way
from lockstep.protocol.errors import RequestError
from lockstep.server.errors import HttpError, SchemaViolation

MAX_BODY_BYTES = 32 << 20
MAX_BRACKETS = 1 << 20  # Bounds the lists and objects that a body can make the server allocate.
MAX_COMMAS = 1 << 20  # Outside the fields of `_Prompts`. Bounds the other values, which cost far more than token ids.
MAX_NESTING = 64
MAX_UPLOAD_PAUSE_SECONDS = 60
_DP_RANK_HEADER = "X-Data-Parallel-Rank"

# What a request may hold until it ends, for each byte of its body: the decoded values, the prompt and its token ids.
# Ids such as "300," come closest, with 48 bytes for 4. Only empty lists and objects take more, and they are limited.
_MEMORY_PER_BYTE = 16

# Fields that would change the reply. Other unknown fields pass, as they do in SGLang.
_UNBUILT_NAMES = {
    "image, audio and video input": "image_data video_data audio_data audio",
    "embeddings as input": "input_embeds positional_embed_overrides",
    "LoRA": "lora_path lora_id",
    "running code from a request": "custom_logit_processor chat_template",
    "keeping sessions": "session_id session_params",
    "prefill and decode on separate servers": "bootstrap_host bootstrap_room",
    "watermarking": "watermark",
    "beam search": "beam_width use_beam_search",
    "fill-in-the-middle": "suffix",
    "the old function-calling API (use tools)": "functions function_call",
    "this extra output": (
        "return_hidden_states return_routed_experts return_indexer_topk return_sampling_mask return_entropy "
        "return_token_ids return_prompt_token_ids prompt_logprobs"
    ),
    "this vLLM extension": (
        "guided_json guided_regex guided_choice guided_grammar structured_outputs bad_words allowed_token_ids "
        "truncate_prompt_tokens include_stop_str_in_output"
    ),
}
UNBUILT = {name: feature for feature, names in _UNBUILT_NAMES.items() for name in names.split()}


class Body(msgspec.Struct, kw_only=True):
    """In every body, a null field is the same as a missing one."""

    unbuilt: ClassVar[Mapping[str, str]] = UNBUILT

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        refuse_unbuilt(fields, cls.unbuilt)
        return convert({name: value for name, value in fields.items() if value is not None}, cls)


class RoutableBody(Body, kw_only=True):
    """That of a request which may name its DP rank."""

    routed_dp_rank: int | None = None
    data_parallel_rank: int | None = None  # Its name before SGLang 1.0, which `sglang-router --dp-aware` sends.

    @property
    def dp_rank(self) -> int | None:
        return self.data_parallel_rank if self.routed_dp_rank is None else self.routed_dp_rank

    def take_header(self, headers: Mapping[str, str]) -> None:
        """The header overrides both fields."""
        if (value := headers.get(_DP_RANK_HEADER)) is None:
            return
        try:
            self.routed_dp_rank = int(value)
        except ValueError:
            raise RequestError(f"the header {_DP_RANK_HEADER} must be an integer") from None


class _Prompts(msgspec.Struct):
    """The fields that may be millions of values long, as their JSON."""

    text: msgspec.Raw = msgspec.Raw()
    input_ids: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    tokens: msgspec.Raw = msgspec.Raw()


B = TypeVar("B", bound=Body)
T = TypeVar("T")


def convert(value: Any, kind: type[T]) -> T:
    try:
        with giving_way():
            return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise SchemaViolation(str(error)) from error


def refuse_unbuilt(fields: Mapping[str, Any], unbuilt: Mapping[str, str] = UNBUILT) -> None:
    for name in sorted(fields.keys() & unbuilt.keys()):
        value = fields[name]
        is_used = any(value) if isinstance(value, list) else bool(value)  # A batch has a value for each prompt.
        if is_used:
            raise RequestError(f"{name}: {unbuilt[name]} is not supported")


async def receive_body(request: Request, account: Account) -> bytearray:
    """Bytes are reserved as they arrive, so a client that only announces a large body holds nothing."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    data = bytearray()
    chunks = request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks), MAX_UPLOAD_PAUSE_SECONDS):
            if len(data) + len(chunk) > MAX_BODY_BYTES:
                raise _too_large()
            await account.reserve(len(chunk))
            data += chunk
    except TimeoutError:
        raise HttpError(f"no part of the body arrived for {MAX_UPLOAD_PAUSE_SECONDS} s", 408) from None
    return data


async def decode_body(data: bytearray, kind: type[B], account: Account) -> B:
    """Waits until the budget has room for the request. It empties `data`."""
    await account.reserve((_MEMORY_PER_BYTE - 1) * len(data))
    if len(data) <= SMALL_REQUEST_BYTES:  # It decodes in less time than it takes to reach a thread.
        return _decode(data, kind)
    return await asyncio.to_thread(_decode, data, kind)


def read_prompts(value: Any, name: str) -> tuple[list[str | list[int]], bool]:
    """The prompts in a text, a list of ids, or a list of either; and whether it was such a list."""
    if isinstance(value, str):
        return [value], False
    with suppress(TypeError):
        sum(value)  # Only ids add up, and no other way to look at millions of them is as quick.
        return [value], False
    if not isinstance(value[0], int):
        limits.at_most(f"{name}: the number of prompts", len(value), limits.MAX_SEQUENCES)
    if isinstance(value[0], int) or len(set(map(type, value))) > 1:
        raise RequestError(f"{name} must not mix token ids, texts and lists")
    return value, True


def _too_large() -> HttpError:
    return HttpError(f"the body is above the limit of {MAX_BODY_BYTES} bytes", 413)


def _too_deep() -> HttpError:
    return HttpError(f"the body is nested more than {MAX_NESTING} levels deep")


def _decode(data: bytearray, kind: type[B]) -> B:
    num_brackets = data.count(b"[") + data.count(b"{")
    if num_brackets > MAX_BRACKETS:
        raise HttpError(f"the body has {num_brackets} opening brackets, above the limit of {MAX_BRACKETS}")
    try:
        _check_commas(data)
        with giving_way():
            fields = msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HttpError(f"the body is not valid JSON: {error}") from error
    data.clear()
    if not isinstance(fields, dict):
        raise HttpError("the body must be a JSON object")
    if num_brackets > MAX_NESTING and _is_too_deep(fields):
        raise _too_deep()
    return kind.from_json(fields)


def _check_commas(data: bytearray) -> None:
    num_commas = data.count(b",")
    if num_commas > MAX_COMMAS:
        for prompt in map(bytes, msgspec.structs.astuple(msgspec.json.decode(data, type=_Prompts))):
            num_commas -= prompt.count(b",")
            num_texts = (prompt.count(b'"') - prompt.count(b'\\"')) // 2  # Millions would take a second to decode.
            limits.at_most("the number of prompts", num_texts, limits.MAX_SEQUENCES)
    if num_commas > MAX_COMMAS:
        raise HttpError(f"the body has {num_commas} commas outside its prompts, above the limit of {MAX_COMMAS}")


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        items = (item for parent in level for item in (parent.values() if type(parent) is dict else parent))
        level = [item for item in items if type(item) is dict or type(item) is list]
    return bool(level)
