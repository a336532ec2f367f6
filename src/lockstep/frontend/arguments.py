"""The arguments of `lockstep.Engine`'s methods: their types, and checking them."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Generic, Literal, TypedDict, TypeVar, cast, get_type_hints

import msgspec

from lockstep.frontend.params import SamplingParams
from lockstep.frontend.query import ChatQuery, Query, ToolChoice
from lockstep.frontend.text import FrontendSettings, TextModel
from lockstep.protocol.errors import RequestError, SettingsError
from lockstep.protocol.messages import LogprobQuery
from lockstep.protocol.settings import Settings

T = TypeVar("T")

Prompt = str | list[int]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Mapping[str, Any] | None
EachParams = Params | Iterable[Params]  # One for all prompts, or one for each.

_END = object()
_READ_BY_THE_DIALECT = ("tools", "chat_template_kwargs")  # It checks them, and names the part that is wrong.


class Options(TypedDict, total=False):
    """What every method takes. Each holds for all the prompts of a batch."""

    top_logprobs: int
    token_ids_logprob: Sequence[int]
    return_routed_experts: bool
    routed_experts_start_len: int
    priority: int | None
    routed_dp_rank: int | None
    cache_salt: str
    use_tqdm: bool | None  # Whether a batch shows a progress bar. None shows it on a terminal.


class GenerateOptions(Options, total=False):
    prompt_logprobs: bool


class ChatOptions(GenerateOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"]
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool
    add_generation_prompt: bool


@dataclass(frozen=True)
class Batch(Generic[T]):
    """One argument of a call, or several side by side."""

    entries: Iterable[T]
    form: Literal["single", "list", "iterator"]
    length: int | None  # None for an iterator.


def split_settings(given: dict[str, Any]) -> tuple[Settings, FrontendSettings]:
    known = {field.name for kind in (Settings, FrontendSettings) for field in dataclasses.fields(kind)}
    unknown = sorted(given.keys() - known)
    if unknown:
        raise SettingsError(f"unknown settings: {', '.join(unknown)}")
    try:
        values = msgspec.to_builtins(given, enc_hook=os.fspath)
        return msgspec.convert(values, Settings), msgspec.convert(values, FrontendSettings)
    except (TypeError, msgspec.ValidationError) as error:
        raise SettingsError(f"invalid settings: {error}") from error


# One or many


def prompt_batch(value: Any) -> Batch[Any]:
    """A text and a list of ids are single prompts. So is an empty list, which is then refused as an empty prompt."""
    if isinstance(value, Iterator):
        return Batch(value, "iterator", None)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return single(value)
    entries = value.tolist() if hasattr(value, "tolist") else list(value)
    if not any(map(_is_prompt, entries)):
        return single(entries)
    return Batch(entries, "list", len(entries))


def conversation_batch(value: Any) -> Batch[Any]:
    """A list of messages is a single conversation."""
    if isinstance(value, Iterator):
        return Batch(value, "iterator", None)
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return single(value)
    entries = list(value)
    if not any(isinstance(entry, list | tuple) for entry in entries):
        return single(entries)
    return Batch(entries, "list", len(entries))


def params_batch(value: Any) -> Batch[Any]:
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        return single(value)
    return Batch(value, "list", len(value)) if isinstance(value, Sized) else Batch(value, "iterator", None)


def single(value: T) -> Batch[T]:
    return Batch([value], "single", 1)


def paired(prompts: Batch[Any], others: Batch[Any], name: str) -> Batch[tuple[Any, Any]]:
    """Each prompt with its entry of the argument `name`, or with that argument's single value."""
    if others.form == "single":
        (other,) = others.entries
        return Batch(zip(prompts.entries, repeat(other)), prompts.form, prompts.length)
    if prompts.length is not None and others.length is not None and prompts.length != others.length:
        raise RequestError(f"{name} has {others.length} entries for {prompts.length} prompts")
    return Batch(_pairs(prompts.entries, iter(others.entries), name), prompts.form, prompts.length)


def with_continuations(prompts: Batch[Any], continuations: Batch[Any]) -> Batch[tuple[Any, Any]]:
    """A single prompt may have many continuations, as in a question with several answers."""
    if prompts.form == "single":
        (prompt,) = prompts.entries
        return Batch(zip(repeat(prompt), continuations.entries), continuations.form, continuations.length)
    return paired(prompts, continuations, "continuation")


def _is_prompt(entry: object) -> bool:
    """As opposed to a token id, which may be a tensor without axes."""
    return type(entry) is not int and isinstance(entry, Iterable) and getattr(entry, "ndim", 1) > 0


def _pairs(prompts: Iterable[Any], others: Iterator[Any], name: str) -> Iterator[tuple[Any, Any]]:
    """`others` may be endless. A prompt that is left without one gets an error in its place."""
    for prompt in prompts:
        other = next(others, _END)
        yield prompt, RequestError(f"{name} has no entry for it") if other is _END else other


# Checking


def checked(value: object, kind: Any, name: str) -> Any:
    """A copy of `value`, of the right type all the way down: the worker takes nothing else."""
    if isinstance(value, RequestError):
        raise value
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=_from_array), kind)
    except (TypeError, msgspec.ValidationError) as error:
        raise RequestError(f"{name} is invalid: {error}") from error


def checked_options(options: Mapping[str, Any], kind: type[T]) -> T:
    types = get_type_hints(kind)
    copies = {}
    for name, value in options.items():
        if name not in types:
            raise TypeError(f"unexpected keyword argument {name!r}; the options are {', '.join(types)}")
        copies[name] = value if name in _READ_BY_THE_DIALECT else checked(value, types[name], name)
    return cast(T, copies)


def generate_query(params: Params, options: GenerateOptions) -> Query:
    start = options.get("routed_experts_start_len", 0)
    return Query(
        params=SamplingParams() if params is None else checked(params, SamplingParams, "params"),
        logprobs=LogprobQuery(
            prompt_start=0 if options.get("prompt_logprobs") else None,
            num_top=options.get("top_logprobs", 0),
            token_ids=tuple(options.get("token_ids_logprob", ())),
        ),
        routed_experts_start=start if options.get("return_routed_experts") else None,
        priority=options.get("priority"),
        routed_dp_rank=options.get("routed_dp_rank"),
        cache_salt=options.get("cache_salt", ""),
        field_names={"top_logprobs_num": "top_logprobs"},
    )


def chat_query(text: TextModel, messages: object, params: Params, options: ChatOptions) -> ChatQuery:
    """Without `params`, the model's sampling defaults apply, and no length limit."""
    if not isinstance(messages, list | tuple):
        raise RequestError(f"messages must be a list, not {type(messages).__name__}")
    if params is None:
        params = SamplingParams(max_new_tokens=None, **text.chat_sampling)
    allowed_tools = options.get("allowed_tools")
    choice = ToolChoice(
        options.get("tool_choice", "auto"),
        allowed=None if allowed_tools is None else tuple(allowed_tools),
        parallel=options.get("parallel_tool_calls", True),
    )
    conversation = text.dialect.read(
        list(messages),
        list(options.get("tools") or ()),
        options.get("chat_template_kwargs"),
        continue_final_message=options.get("continue_final_message", False),
        add_generation_prompt=options.get("add_generation_prompt", True),
    )
    return ChatQuery(conversation=conversation, tool_choice=choice, **vars(generate_query(params, options)))


def _from_array(value: Any) -> Any:
    """NumPy's and PyTorch's arrays and numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"Lockstep cannot take a {type(value).__name__}")
    return value.tolist()
