"""A chat request's messages, tools and thinking switches, checked and put in one shape."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeVar

from lockstep.protocol.errors import RequestError

T = TypeVar("T")

ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
TASKS = ("action", "query", "authority", "domain", "title", "read_url")
# No tool-call format has a way to escape these characters in a name.
TOOL_NAME = re.compile(r'[^"<>\\\x00-\x1f\ud800-\udfff]{1,256}')


@dataclass(frozen=True)
class Tool:
    name: str
    function: Mapping[str, Any]  # As the client wrote it: the key order shows in the prompt.

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The JSON schema of the arguments."""
        return self.function.get("parameters") or {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Call:
    """A tool call in an earlier turn."""

    id: str | None
    name: str
    arguments: Mapping[str, Any]
    arguments_json: str


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # The call that a tool message answers.
    name: str | None = None
    tools: tuple[Tool, ...] = ()  # Those of a developer message, which are described after its text.
    task: str | None = None  # V4's one-shot task, asked about this message.


@dataclass(frozen=True)
class Conversation:
    """Built by `read_conversation`. Tool results follow their calls, in the order of the calls."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()  # Described after the system text.
    thinking: bool | None = None  # None is the format's default: off for DeepSeek's models.
    effort: str | None = None
    unfinished: Message | None = None  # The assistant's message to continue. It is not among `messages`.
    add_generation_prompt: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def all_tools(self) -> tuple[Tool, ...]:
        """Every tool that the model may call."""
        return self.tools + tuple(tool for message in self.messages for tool in message.tools)

    @property
    def reply_thinks(self) -> bool | None:
        """Whether the reply opens with reasoning. One that has already begun has settled that."""
        if self.unfinished and (self.unfinished.reasoning or self.unfinished.content):
            return bool(self.unfinished.reasoning)
        return self.thinking


def read_conversation(
    messages: Sequence[Any],
    tools: Sequence[Any] | None = None,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    thinking: Mapping[str, Any] | None = None,
    reasoning_effort: str | None = None,
    continue_final_message: bool = False,
    add_generation_prompt: bool = True,
    default_thinking: bool | None = None,
    default_effort: str | None = None,
) -> Conversation:
    """Read the request fields of these names, given as decoded JSON. Raises RequestError naming a bad one.

    The two defaults are the server's. Without `add_generation_prompt` the prompt stops where the last message ends.
    """
    if not _expect(messages, list, "messages"):
        raise RequestError("messages must not be empty")
    read = [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    declared = _read_tools(tools, "tools")
    for index, message in enumerate(read):
        if message.role == "system":
            declared += _read_tools(messages[index].get("tools"), f"messages[{index}].tools")

    unfinished = None
    if continue_final_message and read[-1].role == "assistant":
        unfinished = read.pop()
        if unfinished.calls:
            raise RequestError("continue_final_message cannot continue a message that has tool_calls")

    kwargs = chat_template_kwargs or {}
    effort = _optional(reasoning_effort or kwargs.get("reasoning_effort"), str, "reasoning_effort")
    _check_choice(effort, EFFORTS, "reasoning_effort")
    return Conversation(
        messages=_order_results(read),
        tools=declared,
        thinking=_decide_thinking(kwargs, thinking, effort, default_thinking),
        effort=effort or default_effort,
        unfinished=unfinished,
        add_generation_prompt=add_generation_prompt or unfinished is not None,
        template_kwargs=kwargs,
    )


def to_json(value: Any) -> str:
    """JSON as the models saw it in training."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise RequestError("a tool's schema or arguments are nested too deeply") from None


def _decide_thinking(
    kwargs: Mapping[str, Any], thinking: Mapping[str, Any] | None, effort: str | None, default: bool | None
) -> bool | None:
    for key in ("thinking", "enable_thinking"):
        switch = _optional(kwargs.get(key), bool, f"chat_template_kwargs.{key}")
        if switch is not None:
            return switch
    kind = (_optional(thinking, dict, "thinking") or {}).get("type")
    if kind is not None:
        _check_choice(kind, ("enabled", "adaptive", "disabled"), "thinking.type")
        return bool(kind != "disabled")
    if effort is not None:
        return effort != "none"
    return default


def _read_message(value: Any, where: str) -> Message:
    message = _expect(value, dict, where)

    def string(key: str) -> str | None:
        return _optional(message.get(key), str, f"{where}.{key}")

    role = _expect(message.get("role"), str, f"{where}.role")
    _check_choice(role, ROLES, f"{where}.role")
    _check_choice(string("task"), TASKS, f"{where}.task")
    if message.get("content") is None and role == "user":
        raise RequestError(f"{where}.content is required in a user message")
    calls = _optional(message.get("tool_calls"), list, f"{where}.tool_calls") or []
    if calls and role != "assistant":
        raise RequestError(f"{where}.tool_calls is allowed only in an assistant message")
    # With tools of its own, a developer message is DeepSeek's kind of user turn. Without, it is OpenAI's system text.
    tools = _read_tools(message.get("tools"), f"{where}.tools") if role == "developer" else ()
    return Message(
        role="system" if role == "developer" and not tools else role,
        content=_read_content(message.get("content"), f"{where}.content"),
        reasoning=string("reasoning_content") or string("reasoning") or "",
        calls=tuple(_read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)),
        call_id=string("tool_call_id"),
        name=string("name"),
        tools=tools,
        task=string("task"),
    )


def _read_content(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        if _expect(part, dict, f"{where}[{index}]").get("type") != "text":
            raise RequestError(f"{where}[{index}].type must be text: the model reads nothing else")
        texts.append(_expect(part.get("text"), str, f"{where}[{index}].text"))
    return " ".join(texts)  # As SGLang joins them.


def _read_tools(value: Any, where: str) -> tuple[Tool, ...]:
    tools = []
    for index, tool in enumerate(_optional(value, list, where) or []):
        name, function = _read_function(tool, f"{where}[{index}]")
        _optional(function.get("description"), str, f"{where}[{index}].function.description")
        _optional(function.get("parameters"), dict, f"{where}[{index}].function.parameters")
        tools.append(Tool(name, {key: item for key, item in function.items() if item is not None}))
    return tuple(tools)


def _read_call(call: Any, where: str) -> Call:
    name, function = _read_function(call, where)
    given = function.get("arguments") or {}
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{where}.function.arguments is not valid JSON: {error}") from None
    _expect(arguments, dict, f"{where}.function.arguments")
    text = given if isinstance(given, str) else to_json(given)
    return Call(_optional(call.get("id"), str, f"{where}.id"), name, arguments, text)


def _read_function(value: Any, where: str) -> tuple[str, dict[str, Any]]:
    _check_choice(_expect(value, dict, where).get("type"), ("function",), f"{where}.type")
    function = _expect(value.get("function"), dict, f"{where}.function")
    name = _expect(function.get("name"), str, f"{where}.function.name")
    if not TOOL_NAME.fullmatch(name):
        raise RequestError(f'{where}.function.name must be 1 to 256 printable characters other than " < > \\')
    return name, function


def _order_results(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Prompts carry no call ids, so only its place ties a result to its call."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            calls = ordered[-1].calls if ordered else ()
            ordered += _in_order_of_calls(list(group), calls, first_index=len(ordered))
        else:
            ordered += group
    return tuple(ordered)


def _in_order_of_calls(results: list[Message], calls: Sequence[Call], first_index: int) -> list[Message]:
    """Results stay as they are unless every call and every result has an id."""
    if not calls:
        raise RequestError(f"messages[{first_index}] is a tool result, but follows no message with tool_calls")
    if not all(call.id for call in calls) or not all(result.call_id for result in results):
        return results
    places = {call.id: place for place, call in enumerate(calls)}
    for index, result in enumerate(results, first_index):
        if result.call_id not in places:
            raise RequestError(f"messages[{index}].tool_call_id matches none of the calls before it")
    return sorted(results, key=lambda result: places[result.call_id])


def _expect(value: Any, kind: type[T], where: str) -> T:
    if not isinstance(value, kind):
        names: dict[type, str] = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}
        raise RequestError(f"{where} must be {names[kind]}")
    return value


def _optional(value: Any, kind: type[T], where: str) -> T | None:
    return None if value is None else _expect(value, kind, where)


def _check_choice(value: Any, choices: Sequence[str], where: str) -> None:
    if value is not None and value not in choices:
        raise RequestError(f"{where} must be one of: {', '.join(choices)}")
