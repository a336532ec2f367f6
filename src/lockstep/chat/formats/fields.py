"""Checks on a request's decoded JSON. `where` is the path of a field, with which its error begins."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

from lockstep.protocol.errors import RequestError

T = TypeVar("T")


def expect(value: Any, kind: type[T], where: str) -> T:
    if not isinstance(value, kind):
        names: dict[type, str] = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}
        raise RequestError(f"{where} must be {names[kind]}")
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
