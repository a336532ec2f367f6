"""Reading and writing JSON, and checking a request's fields. `where` is a field's path, which begins its error."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

from lockstep.protocol.errors import RequestError

T = TypeVar("T")

NOT_JSON: Any = object()
_MAX_DEPTH = 100
_KIND_NAMES: dict[type, str] = {
    str: "a string",
    int: "an integer",
    list: "a list",
    dict: "an object",
    bool: "true or false",
}


def expect(value: Any, kind: type[T], where: str) -> T:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise RequestError(f"{where} must be {_KIND_NAMES[kind]}")
    return value


def optional(value: Any, kind: type[T], where: str) -> T | None:
    return None if value is None else expect(value, kind, where)


def check_choice(value: Any, choices: Sequence[str], where: str) -> None:
    if value is not None and value not in choices:
        raise RequestError(f"{where} must be one of: {', '.join(choices)}")


def to_json(value: Any) -> str:
    """JSON as the models saw it in training."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise RequestError("a tool's schema or arguments are nested too deeply") from None


def parse_json(text: str) -> Any:
    """The value, or NOT_JSON. A value can be walked by recursion, and written as JSON in UTF-8 again."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # An escape may spell half a character.
    except (ValueError, RecursionError):
        return NOT_JSON
    level = [value]
    for _ in range(_MAX_DEPTH):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        level = [item for container in containers for item in container]
        if not level:
            return value
    return NOT_JSON
