"""The tools of a Responses request. The model sees each as a function with one flat name."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from lockstep.chat.formats.tools import FREE_TEXT_KEY
from lockstep.frontend.query import ToolChoice
from lockstep.server.routes.blocks.history import Json, chat_tool, checked_tool_name
from lockstep.server.routes.blocks.node import Node

TOOL_SEARCH = "tool_search"  # The model's name for a client's search for deferred tools, which has none of its own.


@dataclass(frozen=True)
class ToolAddress:
    """How the client knows a tool."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        return _flatten(self.name, self.namespace)


def called_name(node: Node) -> str:
    """The flat name of the tool that a call or a `tool_choice` names."""
    return checked_tool_name(_flatten(node.required("name", str), node.optional("namespace", str)), node)


class Toolbox:
    def __init__(self, tools: list[Node]) -> None:
        self.accepted: list[Json] = []  # As the client sent them, without the hosted ones.
        self._tools: dict[str, Json] = {}  # In the chat's shape. This and the next are keyed by flat name.
        self._addresses: dict[str, ToolAddress] = {}
        self._namesakes: dict[str, list[ToolAddress]] = defaultdict(list)  # By name, whatever the namespace.
        # Without a search that the client runs, nothing could load a deferred tool.
        self._may_defer = any(map(_is_client_search, tools))
        for tool in tools:
            if self.declare(tool, is_late=False):
                self.accepted.append(tool.fields)

    @property
    def chat_tools(self) -> list[Json]:
        return list(self._tools.values())

    def declare(self, tool: Node, *, is_late: bool) -> list[str]:
        """Add a tool or a namespace, and return the flat names. A late tool stays out of the prompt's start."""
        members = [tool]
        namespace = None
        preface = None
        if tool.required("type", str) == "namespace":
            members = tool.children("tools")
            namespace = tool.required("name", str)
            preface = tool.optional("description", str)
        names = []
        for member in members:
            if address := _address(member, namespace):
                deferred = is_late or (self._may_defer and bool(member.optional("defer_loading", bool)))
                names.append(self._add(member, address, preface, deferred=deferred))
                preface = None  # A namespace is described once, with the first of its tools.
        return names

    def address(self, name: str) -> ToolAddress:
        """A call that leaves out the namespace still reaches its tool, if only one has that name."""
        if name in self._addresses:
            return self._addresses[name]
        namesakes = self._namesakes.get(name, [])
        return namesakes[0] if len(namesakes) == 1 else ToolAddress("function", name)

    def choose(self, choice: str | dict[str, Any], *, parallel: bool) -> ToolChoice:
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=parallel)
        node = Node(choice, "tool_choice")
        if node.required("type", str) == "allowed_tools":
            allowed = tuple(name for tool in node.children("tools") if (name := self._chosen_name(tool)))
            return ToolChoice(node.one_of("mode", ("auto", "required")), parallel=parallel, allowed=allowed)
        name = self._chosen_name(node)
        if name is None:
            raise node.bad_value("type", "a built-in tool that this server does not have")
        return ToolChoice("required", name, parallel=False)

    def _chosen_name(self, reference: Node) -> str | None:
        """None for a hosted tool."""
        kind = reference.required("type", str)
        if kind == "tool_search" and TOOL_SEARCH in self._tools:
            return TOOL_SEARCH
        if kind == "namespace":
            raise reference.error("type", "must name a function or a custom tool, with its namespace beside it")
        if kind not in ("function", "custom"):
            return None
        name = self.address(called_name(reference)).flat_name
        if name not in self._tools:
            raise reference.bad_value("name", "which is not in tools")
        return name

    def _add(self, tool: Node, address: ToolAddress, preface: str | None, *, deferred: bool) -> str:
        """A tool that comes again keeps its first description, so that the prompt keeps its start."""
        name = checked_tool_name(address.flat_name, tool)
        if name not in self._tools:
            self._tools[name] = _as_function(tool, name, preface, deferred=deferred)
            self._addresses[name] = address
            self._namesakes[address.name].append(address)
        elif self._addresses[name] != address:
            raise tool.error("name", f"makes the name {name!r}, which another tool has")
        return name


def _flatten(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def _is_client_search(tool: Node) -> bool:
    return tool.required("type", str) == "tool_search" and tool.optional("execution", str) == "client"


def _address(tool: Node, namespace: str | None) -> ToolAddress | None:
    """None for a hosted tool."""
    match tool.required("type", str):
        case "function":
            return ToolAddress("function", tool.required("name", str), namespace)
        case "custom":
            return ToolAddress("custom", tool.required("name", str), namespace)
    return ToolAddress("tool_search", TOOL_SEARCH) if _is_client_search(tool) else None


def _as_function(tool: Node, name: str, preface: str | None, *, deferred: bool) -> Json:
    description = tool.optional("description", str)
    if preface:
        description = f"{preface}\n\n{description or ''}".rstrip()
    if tool.required("type", str) == "custom":
        return _free_text_tool(name, description, tool.child("format"), deferred=deferred)
    strict = bool(tool.optional("strict", bool))
    return chat_tool(name, description, tool.optional("parameters", dict), strict=strict, deferred=deferred)


def _free_text_tool(name: str, description: str | None, text_format: Node, *, deferred: bool) -> Json:
    """A regex becomes the pattern of a strict string. A Lark grammar is shown to the model, and kept as it is."""
    text = {"type": "string", "description": "The whole input of the tool, as plain text."}
    grammar = None
    if text_format.optional("type", str) == "grammar":
        definition = text_format.required("definition", str)
        if text_format.one_of("syntax", ("lark", "regex")) == "regex":
            text["pattern"] = f"^(?:{definition})$"
        else:
            text["description"] += f" It must follow this Lark grammar:\n{definition}"
            grammar = definition
    parameters = {"type": "object", "properties": {FREE_TEXT_KEY: text}, "required": [FREE_TEXT_KEY]}
    return chat_tool(name, description, parameters, strict="pattern" in text, deferred=deferred, text_grammar=grammar)
