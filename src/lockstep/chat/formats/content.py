"""A message's content, given as a string or as a list of parts, turned into text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.chat.formats.fields import expect, to_json
from lockstep.chat.formats.tools import Tool
from lockstep.protocol.errors import RequestError

IMAGE_NOTE = "[An image is left out here: this model reads only text.]"
FILE_NOTE = "[A file is left out here: this model reads only text.]"


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    # For each part that has become a note, the error that would refuse it instead.
    attachment_errors: list[str] = field(default_factory=list)


class ToolReferences:
    """Describes a tool where a part first refers to it. A conversation's messages are read with one of these."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self.described: set[str] = set()

    def text(self, name: str) -> str:
        if name not in self._tools:
            return f"[The tool {name} is not available.]"
        if name in self.described:
            return f"[The tool {name} is described above.]"
        self.described.add(name)
        return f"This tool can now be called: {to_json(self._tools[name].function)}\n"


def read_content(value: Any, where: str, role: str, tools: ToolReferences) -> Content:
    if value is None or isinstance(value, str):
        return Content(texts=[value] if value else [])
    if not isinstance(value, list):
        raise RequestError(f"{where} must be a string or a list of parts")
    content = Content()
    for index, part in enumerate(value):
        _read_part(content, expect(part, dict, f"{where}[{index}]"), f"{where}[{index}]", role, tools)
    return content


def _read_part(content: Content, part: dict[str, Any], where: str, role: str, tools: ToolReferences) -> None:
    def string(key: str) -> str:
        return expect(part.get(key), str, f"{where}.{key}")

    match part.get("type"):
        case "text" | "input_text" | "output_text":
            content.texts.append(string("text"))
        case "refusal":
            content.texts.append(string("refusal"))
        case "thinking" | "reasoning" as kind:
            thought = string(kind if kind in part else "text")
            # Only the assistant's turns have a place for reasoning.
            (content.thoughts if role == "assistant" else content.texts).append(thought)
        case "image" | "image_url" | "input_image":
            content.texts.append(IMAGE_NOTE)
            content.attachment_errors.append(f"{where} is an image, and image input is not supported: send only text")
        case "file" | "input_file" | "document":
            content.texts.append(FILE_NOTE)
            content.attachment_errors.append(f"{where} is a file, and file input is not supported: send only text")
        case "tool_reference":
            content.texts.append(tools.text(string("tool_name")))
        case _:
            raise RequestError(f"{where}.type must be text, thinking or refusal: the model reads nothing else")
