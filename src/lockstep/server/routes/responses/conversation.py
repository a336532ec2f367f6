"""The input and tools of a Responses request, as the messages and tools of a chat."""

from lockstep.chat.formats.tools import FREE_TEXT_KEY
from lockstep.frontend import limits
from lockstep.protocol.errors import RequestError
from lockstep.server.routes.blocks.history import Json, attachment, hosted_note, text_part, tool_reference
from lockstep.server.routes.blocks.node import Node, nodes
from lockstep.server.routes.responses import packed_reasoning
from lockstep.server.routes.responses.request import ROLES, ResponsesRequest
from lockstep.server.routes.responses.tools import TOOL_SEARCH, Toolbox, called_name

_HOSTED_ITEM_ENDINGS = ("_call", "_call_output", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response")
_STORED_ITEMS = ("item_reference", "compaction", "compaction_trigger")


class ResponsesReader:
    """Reads a whole request when it is built. Raises RequestError, naming the field."""

    def __init__(self, body: ResponsesRequest) -> None:
        self.history = body.new_history()
        self.toolbox = Toolbox(nodes(body.tools, "tools"))
        if body.instructions:
            self.history.add_message("system", [text_part(body.instructions)])
        if isinstance(body.input, str):
            self.history.add_message("user", [text_part(body.input)])
        else:
            limits.at_most("input: the number of items", len(body.input), limits.MAX_MESSAGES)
            for item in nodes(body.input, "input"):
                self._read_item(item)
        if self.history.is_empty:
            raise RequestError("input must hold at least one message")
        self.tool_choice = self.toolbox.choose(body.tool_choice, parallel=body.parallel_tool_calls)

    def _read_item(self, item: Node) -> None:
        history = self.history
        item_type = _item_type(item)
        match item_type:
            case "message":
                self._read_message(item)
            case "agent_message":
                author = item.optional("author", str)
                heading = [text_part(f"Message from {author}:")] if author else []
                history.add_message("user", [*heading, *_parts(item, "content")])
            case "reasoning":
                history.add_reasoning(_reasoning(item))
            case "function_call":
                history.add_call(item.required("call_id", str), called_name(item), item.arguments("arguments"))
            case "custom_tool_call":
                arguments = {FREE_TEXT_KEY: item.optional("input", str) or ""}
                history.add_call(item.required("call_id", str), called_name(item), arguments)
            case "function_call_output" | "custom_tool_call_output":
                history.add_result(item, "call_id", _parts(item, "output"))
            case "tool_search_call" if call_id := item.optional("call_id", str):  # A hosted search has no call id.
                history.add_call(call_id, TOOL_SEARCH, item.arguments("arguments"))
            case "tool_search_output" if item.optional("call_id", str):
                history.add_result(item, "call_id", self._load_tools(item) or [text_part("No tools were found.")])
            case "tool_search_output" | "additional_tools":
                self._read_added_tools(item)
            case "configuration_update":
                self._read_update(item)
            case _ if item_type in _STORED_ITEMS:
                raise item.error("type", f"is {item_type}, which needs stored state: send the items themselves")
            case _ if item_type.endswith(_HOSTED_ITEM_ENDINGS):
                history.add_answer([hosted_note(item_type)])
            case _:
                raise item.bad_value("type", "which is not supported")

    def _read_message(self, item: Node) -> None:
        role = item.one_of("role", ROLES)
        parts = _parts(item, "content")
        if role == "assistant":
            self.history.add_answer(parts)
        else:
            self.history.add_message("user" if role == "user" else "system", parts)

    def _read_added_tools(self, item: Node) -> None:
        if self.history.has_only_system_text:
            for tool in item.children("tools"):
                self.toolbox.declare(tool, is_late=False)
        elif references := self._load_tools(item):
            self.history.add_message("system", references)

    def _load_tools(self, item: Node) -> list[Json]:
        """The parts that describe an item's tools where it stands."""
        names = [name for tool in item.children("tools") for name in self.toolbox.declare(tool, is_late=True)]
        return [tool_reference(name) for name in names]

    def _read_update(self, item: Node) -> None:
        for key in ("text", "tools"):
            if item.fields.get(key):
                raise item.error(key, f"is not supported: set {key} in the request itself")
        reasoning = item.child("reasoning")
        self.history.set_effort(reasoning.fields.get("effort"), f"{reasoning.path}.effort")


def _item_type(item: Node) -> str:
    """Messages and references may leave their type out."""
    is_reference = "id" in item.fields and "role" not in item.fields and "content" not in item.fields
    return item.optional("type", str) or ("item_reference" if is_reference else "message")


def _reasoning(item: Node) -> str:
    """The fullest form of it that the client sent back."""
    if text := "".join(part.required("text", str) for part in item.content("content", "reasoning_text")):
        return text
    packed = item.optional("encrypted_content", str) or ""
    try:
        text = packed_reasoning.unpack(packed)
    except ValueError:
        raise item.error("encrypted_content", "is damaged: send it back as it came") from None
    return text or "\n\n".join(part.required("text", str) for part in item.content("summary", "summary_text"))


def _parts(item: Node, key: str) -> list[Json]:
    return [_part(part) for part in item.content(key, "input_text")]


def _part(part: Node) -> Json:
    match part.required("type", str):
        case "input_text" | "output_text" | "text":
            return text_part(part.required("text", str))
        case "refusal":
            return text_part(part.required("refusal", str))
        case "encrypted_content":  # One of Codex's agents wrote it for another, and nothing here encrypted it.
            return text_part(part.required("encrypted_content", str))
        case "input_image":
            return attachment("image", part)
        case "input_file" | "input_audio" | "input_video":
            return attachment("file", part)
    raise part.bad_value("type", "which is not supported")
