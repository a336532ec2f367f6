"""Reading the free-form parts of a body, with errors that name the field as the client wrote it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from lockstep.chat.formats.fields import check_choice, optional, to_json
from lockstep.protocol.errors import RequestError

T = TypeVar("T")

_MAX_QUOTED_CHARS = 80


@dataclass(frozen=True)
class Node:
    """A JSON object, and where it stands in the body. Null is the same as missing, and unknown keys pass."""

    fields: dict[str, Any]
    path: str  # Such as "messages[2].content[0]".

    def optional(self, key: str, kind: type[T]) -> T | None:
        return optional(self.fields.get(key), kind, f"{self.path}.{key}")

    def required(self, key: str, kind: type[T]) -> T:
        value = self.optional(key, kind)
        if value is None:
            raise self.error(key, "is required")
        return value

    def one_of(self, key: str, choices: tuple[str, ...]) -> str:
        value = self.required(key, str)
        check_choice(value, choices, f"{self.path}.{key}")
        return value

    def child(self, key: str) -> "Node":
        """The object at `key`, or an empty one."""
        return Node(self.optional(key, dict) or {}, f"{self.path}.{key}")

    def children(self, key: str) -> list["Node"]:
        return nodes(self.optional(key, list) or [], f"{self.path}.{key}")

    def content(self, key: str, text_type: str) -> list["Node"]:
        return content_nodes(self.fields.get(key), f"{self.path}.{key}", text_type)

    def arguments(self, key: str) -> dict[str, Any] | str:
        """Those of an earlier call. Whatever they are, they must not end the conversation."""
        value = self.fields.get(key)
        if value is None:
            return {}
        return value if isinstance(value, dict | str) else to_json(value)

    def error(self, key: str, problem: str) -> RequestError:
        return RequestError(f"{self.path}.{key} {problem}")

    def bad_value(self, key: str, problem: str) -> RequestError:
        """An error that also quotes the string at `key`."""
        return self.error(key, f"is {self.fields[key][:_MAX_QUOTED_CHARS]!r}, {problem}")


def nodes(values: Iterable[Any], path: str) -> list[Node]:
    found = []
    for index, value in enumerate(values):
        if not isinstance(value, dict):
            raise RequestError(f"{path}[{index}] must be an object")
        found.append(Node(value, f"{path}[{index}]"))
    return found


def content_nodes(content: Any, path: str, text_type: str) -> list[Node]:
    """A string is short for one block of the type `text_type`, so that both spellings give the same prompt."""
    if isinstance(content, str):
        return [Node({"type": text_type, "text": content}, path)]
    if content is not None and not isinstance(content, list):
        raise RequestError(f"{path} must be a string or a list")
    return nodes(content or [], path)
