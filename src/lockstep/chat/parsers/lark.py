"""Builds grammars in llguidance's dialect of Lark."""

import re
from collections.abc import Mapping
from typing import Any

from lockstep.chat.formats.fields import to_json
from lockstep.chat.schemas import DEFINITIONS, NOTES

# Free white space would let a model pad for ever. These are the separators that it saw in training.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LarkBuilder:
    """Collects rules. Each method returns an expression to use in others."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self.token_ids = token_ids
        self._token = re.compile(f"({'|'.join(map(re.escape, token_ids)) or '(?!)'})")
        self._names: dict[str, str] = {}

    def text(self, text: str) -> str:
        """Fixed text. Its markers are forced as tokens, where the vocabulary has them, and never spelt out."""
        parts = filter(None, self._token.split(text))
        return " ".join(f"<[{self.token_ids[part]}]>" if part in self.token_ids else to_json(part) for part in parts)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {to_json({**schema, 'x-guidance': JSON_LAYOUT})}")

    def arguments(self, schema: Mapping[str, Any] | None) -> str:
        """A tool's arguments as one JSON object. Without a schema, any object in any layout."""
        if schema is None:
            return self.rule('%json {"type": "object"}')
        schema = dict(schema)
        # Where a tool lists its parameters, invented ones are of no use to it.
        if lists_its_parameters(schema):
            schema.setdefault("additionalProperties", False)
        return self.json(schema | {"type": "object"})

    def rule(self, expression: str) -> str:
        return self._names.setdefault(expression, f"rule_{len(self._names)}")

    def lexeme(self, expression: str) -> str:
        return self._names.setdefault(expression, f"LEXEME_{len(self._names)}")

    def source(self, start: str) -> str:
        return f"start: {start}\n" + "".join(f"{name}: {expression}\n" for expression, name in self._names.items())


def lists_its_parameters(schema: Mapping[str, Any]) -> bool:
    """Whether `properties` and `required` say all there is to say about an object."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.keys() <= {"type", "properties", "required", "additionalProperties", *NOTES, *DEFINITIONS}
        and schema.get("type", "object") == "object"
        and schema.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )
