"""Gathering a client's blocks into the messages and tools of a chat, in the shape of `/v1/chat/completions`.

Every protocol reaches the prompt through that one shape, so the same conversation gives the same tokens in each.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from lockstep.chat.formats.tools import TOOL_NAME
from lockstep.server.routes.blocks.node import Node

Json = dict[str, Any]

_PART_PATH = re.compile(r"messages\[(\d+)\]\.content\[(\d+)\]")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def attachment(kind: Literal["image", "file"], block: Node) -> Json:
    """The chat format writes a note in place of this part, or refuses it."""
    return {"type": kind, "path": block.path}


def hosted_note(block_type: str) -> Json:
    """Stands for the work of a tool that another server ran, earlier in the conversation."""
    return text_part(f"[{block_type} omitted]")


def tool_reference(name: str) -> Json:
    """A deferred tool is described where this part stands, which leaves the start of the prompt as it was."""
    return {"type": "tool_reference", "tool_name": name}


def checked_tool_name(name: str, node: Node) -> str:
    if not TOOL_NAME.fullmatch(name):
        raise node.error("name", 'must be 1 to 256 printable characters other than " < > \\')
    return name


def chat_tool(
    name: str,
    description: str | None,
    parameters: Json | None,
    *,
    strict: bool,
    deferred: bool,
    text_grammar: str | None = None,
) -> Json:
    function: Json = {"name": name, "description": description, "parameters": parameters}
    if strict:
        function["strict"] = True
    if deferred:
        function["defer_loading"] = True
    if text_grammar:
        function["text_grammar"] = text_grammar
    return {"type": "function", "function": function}


@dataclass
class _Turn:
    role: str
    parts: list[Json] = field(default_factory=list)
    endings: dict[int, list[str]] = field(default_factory=dict)  # More text for some of `parts`, by index.
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)  # The tool messages that answer `calls`.

    def message(self) -> Json:
        parts = list(self.parts)
        for index, ending in self.endings.items():
            parts[index] = text_part("".join([parts[index]["text"], *ending]))
        message: Json = {"role": self.role, "content": parts or ""}
        if self.reasoning:
            message["reasoning_content"] = "\n\n".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class History:
    """Consecutive blocks of the assistant make one message. A result goes right after the message with its call."""

    def __init__(self, *, drops_old_reasoning: bool) -> None:
        self._drops_old_reasoning = drops_old_reasoning  # At each user message.
        self.effort: Any = None  # The last one that the client set. The chat checks it.
        self.has_only_system_text = True
        self._effort_field = "reasoning_effort"
        self._turns: list[_Turn] = []
        self._open_turn: _Turn | None = None  # The assistant's, while more blocks may join it.
        self._callers: dict[str, _Turn] = {}  # By call id.
        self._reasoning_turns: list[_Turn] = []
        self._follows_call = False

    @property
    def is_empty(self) -> bool:
        return not self._turns

    @property
    def ends_in_assistant_text(self) -> bool:
        return self._open_turn is not None and not self._open_turn.calls

    def messages(self) -> list[Json]:
        return [message for turn in self._turns for message in (turn.message(), *turn.results)]

    def in_clients_words(self, error: str) -> str:
        """An error about `messages()` or the effort, with the client's own name for the field."""
        if error.startswith("reasoning_effort"):
            return self._effort_field + error.removeprefix("reasoning_effort")
        if path := _PART_PATH.match(error):
            part = self.messages()[int(path[1])]["content"][int(path[2])]
            return str(part.get("path", path[0])) + error[path.end() :]
        return error

    def set_effort(self, effort: Any, field_name: str) -> None:
        if effort is not None:
            self.effort = effort
            self._effort_field = field_name

    def add_message(self, role: str, parts: list[Json]) -> None:
        """What the user or the system says."""
        while role == "user" and self._drops_old_reasoning and self._reasoning_turns:
            self._reasoning_turns.pop().reasoning.clear()
        self._append(_Turn(role, parts))
        self._open_turn = None

    def add_reasoning(self, text: str) -> None:
        turn = self._assistant_turn()
        if text:
            turn.reasoning.append(text)
            self._reasoning_turns.append(turn)

    def add_answer(self, parts: list[Json]) -> None:
        turn = self._assistant_turn()
        for part in parts:
            if self._follows_call and turn.parts and "text" in turn.parts[-1] and "text" in part:
                # A stream splits the text of one reply around its calls, and a whole reply does not.
                turn.endings.setdefault(len(turn.parts) - 1, []).append(part["text"])
            else:
                turn.parts.append(part)
            self._follows_call = False

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        turn = self._assistant_turn()
        turn.calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        self._callers[call_id] = turn
        self._follows_call = True

    def add_result(self, result: Node, id_key: str, parts: list[Json]) -> None:
        """`result` names its call under `id_key`."""
        call_id = result.required(id_key, str)
        if call_id not in self._callers:
            raise result.bad_value(id_key, "which matches no earlier tool call")
        self._callers[call_id].results.append({"role": "tool", "tool_call_id": call_id, "content": parts})
        self._open_turn = None

    def _assistant_turn(self) -> _Turn:
        if self._open_turn is None:
            self._open_turn = _Turn("assistant")
            self._append(self._open_turn)
        return self._open_turn

    def _append(self, turn: _Turn) -> None:
        self._turns.append(turn)
        if turn.role != "system":
            self.has_only_system_text = False
