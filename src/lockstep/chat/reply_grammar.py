"""The grammar of a chat's reply, from the request's tools, its tool choice and the format of its answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # Or "none" or "required".
    name: str | None = None  # The one tool that a required call must use.
    parallel: bool = True
    allowed: tuple[str, ...] | None = None  # The only tools that may be called. The prompt still shows them all.


@dataclass(frozen=True)
class AnswerFormat:
    """The JSON that a reply must be, unless it calls tools."""

    schema: Mapping[str, Any] | str  # A JSON schema, or its text.
    strict: bool = True  # A keyword that cannot be enforced is an error. Otherwise it is left out.
    field: str = "response_format"  # The request's field, for errors.
