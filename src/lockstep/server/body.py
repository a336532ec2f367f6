"""Reading a request's body: within limits, without its nulls, and refusing the fields that ask for unbuilt things."""

import asyncio
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import msgspec
from starlette.requests import Request

from lockstep.protocol.errors import RequestError
from lockstep.server.errors import HttpError, SchemaViolation

MAX_BODY_BYTES = 32 << 20
MAX_BRACKETS = 1 << 20  # Bounds the lists and objects that a body can make the server allocate.
MAX_NESTING = 64
MAX_UPLOAD_PAUSE_SECONDS = 60

_INLINE_BYTES = 1 << 16  # Smaller bodies decode in less time than it takes to reach a thread.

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
        "return_token_ids return_prompt_token_ids return_cached_tokens_details prompt_logprobs"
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


B = TypeVar("B", bound=Body)
T = TypeVar("T")


def convert(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise SchemaViolation(str(error)) from error


def refuse_unbuilt(fields: Mapping[str, Any], unbuilt: Mapping[str, str] = UNBUILT) -> None:
    for name in sorted(fields.keys() & unbuilt.keys()):
        value = fields[name]
        is_used = any(value) if isinstance(value, list) else bool(value)  # A batch has a value for each prompt.
        if is_used:
            raise RequestError(f"{name}: {unbuilt[name]} is not supported")


async def read_body(request: Request, kind: type[B]) -> B:
    too_large = HttpError(f"the body is above the limit of {MAX_BODY_BYTES} bytes", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    chunks = request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks), MAX_UPLOAD_PAUSE_SECONDS):
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except TimeoutError:
        raise HttpError(f"no part of the body arrived for {MAX_UPLOAD_PAUSE_SECONDS} s", 408) from None
    if len(data) <= _INLINE_BYTES:
        return _decode(data, kind)
    return await asyncio.to_thread(_decode, data, kind)


def read_prompts(value: Any, name: str) -> tuple[list[str | list[int]], bool]:
    """The prompts in a text, a list of ids, or a list of either; and whether it was such a list."""
    if isinstance(value, str):
        return [value], False
    kinds = set(map(type, value))
    if len(kinds) > 1:
        raise RequestError(f"{name} must not mix token ids, texts and lists")
    if not kinds or int in kinds:
        return [value], False
    return value, True


def _decode(data: bytearray, kind: type[B]) -> B:
    too_deep = HttpError(f"the body is nested more than {MAX_NESTING} levels deep")
    num_brackets = data.count(b"[") + data.count(b"{")
    if num_brackets > MAX_BRACKETS:
        raise HttpError(f"the body has {num_brackets} opening brackets, above the limit of {MAX_BRACKETS}")
    try:
        fields = msgspec.json.decode(data)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HttpError(f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise HttpError("the body must be a JSON object")
    if num_brackets > MAX_NESTING and _is_too_deep(fields):
        raise too_deep
    return kind.from_json(fields)


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        items = (item for parent in level for item in (parent.values() if type(parent) is dict else parent))
        level = [item for item in items if type(item) is dict or type(item) is list]
    return bool(level)
