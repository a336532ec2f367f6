"""A chat request's messages, tools and thinking switches, checked and put in one shape."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Self

from lockstep.chat.formats.content import ToolReferences, read_content
from lockstep.chat.formats.fields import check_choice, expect, optional
from lockstep.chat.formats.tools import Call, Tool, read_call, read_tools
from lockstep.protocol.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NUMERIC_EFFORTS = range(1, 101)
TASKS = ("action", "query", "authority", "domain", "title", "read_url")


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
    attachment_error: str | None = None  # Names the first image or file that has become a note in `content`.


@dataclass(frozen=True)
class Conversation:
    """Built by `read_conversation`. Tool results directly follow their calls, in the order of the calls."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()  # Described after the system text.
    deferred_tools: tuple[Tool, ...] = ()  # Described in the messages that refer to them.
    referenced: frozenset[str] = frozenset()  # The names of the tools that a message refers to.
    thinking: bool | None = None  # None is the format's default: off for DeepSeek's models.
    effort: str | int | None = None
    unfinished: Message | None = None  # The assistant's message to continue. It is not among `messages`.
    add_generation_prompt: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def listed_tools(self) -> tuple[Tool, ...]:
        """Every tool that is not deferred."""
        return self.tools + tuple(tool for message in self.messages for tool in message.tools)

    @property
    def all_tools(self) -> tuple[Tool, ...]:
        """Every tool that the model may call."""
        return self.listed_tools + self.deferred_tools

    @property
    def reply_thinks(self) -> bool | None:
        """Whether the reply opens with reasoning. One that has already begun has settled that."""
        if self.unfinished and (self.unfinished.reasoning or self.unfinished.content):
            return bool(self.unfinished.reasoning)
        return self.thinking

    def describing(self, names: Collection[str]) -> Self:
        """The same, with those of these tools listed that are deferred and that no message describes."""
        missing = set(names) - self.referenced
        return replace(
            self,
            tools=self.tools + tuple(tool for tool in self.deferred_tools if tool.name in missing),
            deferred_tools=tuple(tool for tool in self.deferred_tools if tool.name not in missing),
        )


@dataclass(frozen=True, kw_only=True)
class ReadingRules:
    """Where models differ in how their requests are read."""

    part_separator: str = " "  # Joins a message's text parts. The default is SGLang's.
    takes_numeric_effort: bool = False
    has_vision: bool = False  # The model could read images, so a client that sends one counts on that.


DEFAULT_RULES = ReadingRules()


def read_conversation(
    messages: Sequence[Any],
    tools: Sequence[Any] | None = None,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    thinking: Mapping[str, Any] | None = None,
    reasoning_effort: str | int | None = None,
    continue_final_message: bool = False,
    add_generation_prompt: bool = True,
    note_new_images: bool = False,
    default_thinking: bool | None = None,
    default_effort: str | int | None = None,
    rules: ReadingRules = DEFAULT_RULES,
) -> Conversation:
    """Read the request fields of these names, given as decoded JSON. Raises RequestError naming a bad one.

    The two defaults are the server's. Without `add_generation_prompt` the prompt stops where the last message ends.
    Images and files become notes. One in the newest user turn is refused instead, unless `note_new_images` is set and
    the model has no vision.
    """
    if not expect(messages, list, "messages"):
        raise RequestError("messages must not be empty")
    declared = read_tools(tools, "tools")
    references = ToolReferences(declared)
    read = [_read_message(message, f"messages[{index}]", references, rules) for index, message in enumerate(messages)]
    for index, message in enumerate(read):
        if message.role == "system":
            declared += read_tools(messages[index].get("tools"), f"messages[{index}].tools")
    # A deferred tool is found by calling another. If there is no other, it has to be listed.
    listed = tuple(tool for tool in declared if not tool.deferred) or declared

    unfinished = None
    if continue_final_message and read[-1].role == "assistant":
        unfinished = read.pop()
        if unfinished.calls:
            raise RequestError("continue_final_message cannot continue a message that has tool_calls")
    if rules.has_vision or not note_new_images:
        _refuse_new_attachments(read)

    kwargs = chat_template_kwargs or {}
    ordered = _order_results(read)
    if optional(kwargs.get("system_first"), bool, "chat_template_kwargs.system_first"):
        ordered.sort(key=lambda message: message.role != "system")
    effort = _read_effort(kwargs.get("reasoning_effort") if reasoning_effort in (None, "") else reasoning_effort, rules)
    return Conversation(
        messages=tuple(ordered),
        tools=listed,
        deferred_tools=tuple(tool for tool in declared if tool.deferred) if len(listed) < len(declared) else (),
        referenced=frozenset(references.described),
        thinking=_decide_thinking(kwargs, thinking, effort, default_thinking),
        effort=effort or default_effort,
        unfinished=unfinished,
        add_generation_prompt=add_generation_prompt or unfinished is not None,
        template_kwargs=kwargs,
    )


def _read_effort(effort: Any, rules: ReadingRules) -> str | int | None:
    if effort is None or (isinstance(effort, str) and effort in EFFORTS):
        return effort
    if rules.takes_numeric_effort and type(effort) is int and effort in NUMERIC_EFFORTS:
        return effort
    numbers = ", or a whole number from 1 to 100" if rules.takes_numeric_effort else ""
    raise RequestError(f"reasoning_effort must be one of: {', '.join(EFFORTS)}{numbers}")


def _decide_thinking(
    kwargs: Mapping[str, Any], thinking: Mapping[str, Any] | None, effort: str | int | None, default: bool | None
) -> bool | None:
    for key in ("thinking", "enable_thinking"):
        switch = optional(kwargs.get(key), bool, f"chat_template_kwargs.{key}")
        if switch is not None:
            return switch
    kind = (optional(thinking, dict, "thinking") or {}).get("type")
    if kind is not None:
        check_choice(kind, ("enabled", "adaptive", "disabled"), "thinking.type")
        return bool(kind != "disabled")
    if effort is not None:
        return effort != "none"
    return default


def _read_message(value: Any, where: str, references: ToolReferences, rules: ReadingRules) -> Message:
    message = expect(value, dict, where)

    def string(key: str) -> str | None:
        return optional(message.get(key), str, f"{where}.{key}")

    role = expect(message.get("role"), str, f"{where}.role")
    check_choice(role, ROLES, f"{where}.role")
    check_choice(string("task"), TASKS, f"{where}.task")
    if message.get("content") is None and role == "user":
        raise RequestError(f"{where}.content is required in a user message")
    calls = optional(message.get("tool_calls"), list, f"{where}.tool_calls") or []
    if calls and role != "assistant":
        raise RequestError(f"{where}.tool_calls is allowed only in an assistant message")
    # With tools of its own, a developer message is DeepSeek's kind of user turn. Without, it is OpenAI's system text.
    tools = read_tools(message.get("tools"), f"{where}.tools") if role == "developer" else ()

    # Some clients send the same reasoning or refusal both as a field and as a part.
    content = read_content(message.get("content"), f"{where}.content", role, references)
    reasoning = string("reasoning_content") or string("reasoning")
    if reasoning and reasoning != "".join(content.thoughts):
        content.thoughts.insert(0, reasoning)
    refusal = string("refusal")
    if refusal and refusal not in content.texts:
        content.texts.append(refusal)
    return Message(
        role="system" if role == "developer" and not tools else role,
        content=rules.part_separator.join(content.texts),
        reasoning="\n\n".join(content.thoughts),
        calls=tuple(read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)),
        call_id=string("tool_call_id"),
        name=string("name"),
        tools=tools,
        task=string("task"),
        attachment_error=next(iter(content.attachment_errors), None),
    )


def _refuse_new_attachments(messages: Sequence[Message]) -> None:
    """A turn with tool results is exempt: agents pass on a tool's image in a user message after its result."""
    last_reply = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=-1)
    newest_turn = messages[last_reply + 1 :]
    if any(message.role == "tool" for message in newest_turn):
        return
    for message in newest_turn:
        if message.attachment_error:
            raise RequestError(message.attachment_error)


def _order_results(messages: Sequence[Message]) -> list[Message]:
    """Prompts carry no call ids, so only its place ties a result to its call. System messages make way for it."""
    ordered: list[Message] = []
    for _, group in groupby(enumerate(messages), key=lambda item: item[1].role in ("tool", "system")):
        run = dict(group)
        results = {index: message for index, message in run.items() if message.role == "tool"}
        if results:
            ordered += _in_order_of_calls(results, ordered[-1].calls if ordered else ())
        ordered += [message for index, message in run.items() if index not in results]
    return ordered


def _in_order_of_calls(results: Mapping[int, Message], calls: Sequence[Call]) -> list[Message]:
    """`results` are keyed by their index in the request. They stay as they are unless all have ids, like the calls."""
    if not calls:
        raise RequestError(f"messages[{min(results)}] is a tool result, but follows no message with tool_calls")
    if not all(call.id for call in calls) or not all(result.call_id for result in results.values()):
        return list(results.values())
    places = {call.id: place for place, call in enumerate(calls)}
    for index, result in results.items():
        if result.call_id not in places:
            raise RequestError(f"messages[{index}].tool_call_id matches none of the calls before it")
    return sorted(results.values(), key=lambda result: places[result.call_id])
