"""The messages and tools of a Messages request, as those of a chat."""

from lockstep.chat.formats.fields import to_json
from lockstep.frontend import limits
from lockstep.protocol.errors import RequestError
from lockstep.server.routes.blocks.history import (
    Json,
    attachment,
    chat_tool,
    checked_tool_name,
    hosted_note,
    text_part,
    tool_reference,
)
from lockstep.server.routes.blocks.node import Node, content_nodes, nodes
from lockstep.server.routes.messages.client_tools import client_tool
from lockstep.server.routes.messages.request import ROLES, CountRequest

# Claude Code's first line. It differs between conversations, which would then share no cached prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"
_HOSTED_BLOCK_ENDINGS = ("_tool_use", "_tool_result", "container_upload")


class MessagesReader:
    """Reads a whole request when it is built. Raises RequestError, naming the field."""

    def __init__(self, body: CountRequest) -> None:
        self.history = body.new_history()
        self.tools: list[Json] = []
        self.skipped_tools: list[str] = []  # Those that only Anthropic's servers or models know.
        if body.output_config:
            if body.output_config.task_budget:
                raise RequestError("output_config.task_budget: a budget across requests is not supported")
            self.history.set_effort(body.output_config.effort, "output_config.effort")
        self._read_tools(nodes(body.tools, "tools"), body.chosen_tools.name)
        self._read_system(content_nodes(body.system, "system", "text"))
        self._read_messages(nodes(body.messages, "messages"))

    def _read_tools(self, tools: list[Node], forced_name: str | None) -> None:
        types = [tool.optional("type", str) or "custom" for tool in tools]
        # Without the hosted search that was meant to load them, deferred tools must be shown from the start.
        may_defer = not any(tool_type.startswith("tool_search_tool") for tool_type in types)
        for tool, tool_type in zip(tools, types, strict=True):
            built_in = client_tool(tool_type)
            description = _description(tool)
            schema = tool.optional("input_schema", dict)
            if built_in and schema is None:
                schema = built_in.schema
                description = f"{built_in.description}\n\n{description or ''}".rstrip()
            if tool_type != "custom" and schema is None:
                self.skipped_tools.append(tool.optional("name", str) or tool_type)
                continue
            name = checked_tool_name(tool.required("name", str), tool)
            strict = bool(tool.optional("strict", bool))
            deferred = bool(tool.optional("defer_loading", bool)) and may_defer
            self.tools.append(chat_tool(name, description, schema, strict=strict, deferred=deferred))
        if forced_name in self.skipped_tools:
            raise RequestError(f"tool_choice names {forced_name!r}, a built-in tool that this server does not have")

    def _read_system(self, blocks: list[Node]) -> None:
        parts = []
        for block in blocks:
            block.one_of("type", ("text",))
            text = block.required("text", str)
            if text.startswith(_BILLING_HEADER):
                text = text.partition("\n")[2]
            if text:
                parts.append(text_part(text))
        if parts:
            self.history.add_message("system", parts)

    def _read_messages(self, messages: list[Node]) -> None:
        limits.at_most("messages: their number", len(messages), limits.MAX_MESSAGES)
        if not messages:
            raise RequestError("messages must not be empty")
        roles = [message.one_of("role", ROLES) for message in messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        for index, (message, role) in enumerate(zip(messages, roles, strict=True)):
            if role == "user":
                self._read_user(message)
            elif role == "assistant":
                self._read_assistant(message)
            else:
                self._read_later_system(message, has_later_user=index < last_user)

    def _read_user(self, message: Node) -> None:
        """A turn of results alone is not a new user message, at which V3.2 would drop its reasoning."""
        if message.fields.get("content") is None:
            raise message.error("content", "is required")
        parts = []
        has_results = False
        for block in message.content("content", "text"):
            if block.required("type", str) == "tool_result":
                self.history.add_result(block, "tool_use_id", _result_parts(block))
                has_results = True
            else:
                parts += _parts(block)
        if not has_results or any(part != text_part("") for part in parts):
            self.history.add_message("user", parts)

    def _read_assistant(self, message: Node) -> None:
        self.history.add_answer([])  # A reply that was cut before its first block is still a turn.
        for block in message.content("content", "text"):
            match block.required("type", str):
                case "thinking":  # Signatures are never checked.
                    self.history.add_reasoning(block.optional("thinking", str) or "")
                case "redacted_thinking":  # Only the server that wrote it can read it.
                    pass
                case "tool_use":
                    name = checked_tool_name(block.required("name", str), block)
                    self.history.add_call(block.required("id", str), name, block.arguments("input"))
                case _:
                    self.history.add_answer(_parts(block))

    def _read_later_system(self, message: Node, *, has_later_user: bool) -> None:
        config = message.child("output_config")
        self.history.set_effort(config.fields.get("effort"), f"{config.path}.effort")
        if has_later_user and message.optional("clear_at", str) == "next_user_message":
            return
        if parts := _all_parts(message.content("content", "text")):
            self.history.add_message("system", parts)


def _description(tool: Node) -> str | None:
    description = tool.optional("description", str)
    examples = tool.optional("input_examples", list)
    if not examples:
        return description
    return f"{description or ''}\n\nExamples of input: {to_json(examples)}".lstrip()


def _result_parts(result: Node) -> list[Json]:
    parts = _all_parts(result.content("content", "text"))
    if result.optional("is_error", bool):
        return [text_part("Error:"), *parts]
    return parts


def _all_parts(blocks: list[Node]) -> list[Json]:
    return [part for block in blocks for part in _parts(block)]


def _parts(block: Node) -> list[Json]:
    """What a block that is neither reasoning, a call nor a result puts into the prompt."""
    block_type = block.required("type", str)
    match block_type:
        case "text":
            return [text_part(block.required("text", str))]
        case "image":
            return [attachment("image", block)]
        case "document":
            return [*_headings(block, "title", "context"), *_document_parts(block)]
        case "search_result":
            return [*_headings(block, "title", "source"), *_all_parts(block.content("content", "text"))]
        case "tool_reference":
            return [tool_reference(block.required("tool_name", str))]
        case "tool_addition":
            tool = block.child("tool")
            tool.one_of("type", ("tool_reference",))
            return [tool_reference(tool.required("name", str))]
    if block_type.endswith(_HOSTED_BLOCK_ENDINGS):
        return [hosted_note(block_type)]
    raise block.bad_value("type", "which is not supported here")


def _headings(block: Node, *keys: str) -> list[Json]:
    return [text_part(f"{text}\n") for key in keys if (text := block.optional(key, str))]


def _document_parts(document: Node) -> list[Json]:
    source = document.child("source")
    match source.optional("type", str):
        case "text":
            return [text_part(source.required("data", str))]
        case "content":
            return _all_parts(source.content("content", "text"))
    return [attachment("file", document)]
