"""Whether a value fits a JSON schema, for the few calls that no grammar has bound.

Both the schema and the value come from outside, and this runs in the front end. The libraries take exponential time on
some schemas and patterns. Here the work is limited, and patterns run on RE2. `format` is not checked.
"""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import re2

from lockstep.chat import schemas
from lockstep.chat.schemas import Schema

_MAX_STEPS = 1 << 15
_PATTERN_STEPS = 256  # What compiling a pattern counts as.
_TYPES: Mapping[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_NUMBER_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZE_WORDS: Mapping[type, str] = {str: "Length", list: "Items", dict: "Properties"}


class _TooMuchWorkError(Exception):
    pass


def fits(value: Any, schema: Schema) -> bool:
    """False also where that cannot be told, since the schema is malformed or too much work."""
    try:
        return type(value) in _TYPES and _Validator(schema).fits(value, schema)
    except (_TooMuchWorkError, RecursionError, TypeError, AttributeError, ArithmeticError, re2.error):
        return False


class _Validator:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._num_steps = 0
        self._patterns: dict[str, Any] = {}

    def fits(self, value: Any, schema: Any) -> bool:
        self._num_steps += 1
        if self._num_steps > _MAX_STEPS:
            raise _TooMuchWorkError
        if isinstance(schema, bool):
            return schema
        return all(self._checks(value, schema))

    def _checks(self, value: Any, schema: Schema) -> Iterator[bool]:
        if "type" in schema:
            yield any(name in schemas.listed(schema["type"]) for name in _TYPES[type(value)])
        if "enum" in schema or "const" in schema:
            yield any(_are_equal(value, allowed) for allowed in schema.get("enum", [schema.get("const")]))
        if "$ref" in schema:
            yield self.fits(value, schemas.resolve(schema["$ref"], self._root))
        yield all(self.fits(value, part) for part in schema.get("allOf", ()))
        for keyword in schema.keys() & {"anyOf", "oneOf"}:  # A strict schema's `oneOf` has no branches that overlap.
            yield any(self.fits(value, branch) for branch in schema[keyword])
        if size := _SIZE_WORDS.get(type(value)):
            yield schema.get(f"min{size}", 0) <= len(value) <= schema.get(f"max{size}", len(value))

        if isinstance(value, dict):
            yield from self._object_checks(value, schema)
        elif isinstance(value, list):
            yield from self._array_checks(value, schema)
        elif isinstance(value, str):
            yield "pattern" not in schema or self._matches(schema["pattern"], value)
        elif type(value) in (int, float):
            yield all(holds(value, schema[bound]) for bound, holds in _NUMBER_BOUNDS.items() if bound in schema)
            yield "multipleOf" not in schema or round(value / schema["multipleOf"], 9) % 1 == 0

    def _object_checks(self, value: Mapping[str, Any], schema: Schema) -> Iterator[bool]:
        yield all(key in value for key in schemas.required_keys(schema))
        for key, item in value.items():
            yield self.fits(key, schema.get("propertyNames", True))
            patterns = schema.get("patternProperties", {})
            parts = [part for pattern, part in patterns.items() if self._matches(pattern, key)]
            if key in schema.get("properties", {}):
                parts.append(schema["properties"][key])
            yield all(self.fits(item, part) for part in parts or [schema.get("additionalProperties", True)])

    def _array_checks(self, value: list[Any], schema: Schema) -> Iterator[bool]:
        first_items = schema.get("prefixItems", [])
        other_items = schema.get("items", True)
        if isinstance(other_items, list):  # As the older drafts have it.
            first_items = other_items
            other_items = schema.get("additionalItems", True)
        for index, item in enumerate(value):
            yield self.fits(item, first_items[index] if index < len(first_items) else other_items)

    def _matches(self, pattern: str, text: str) -> bool:
        self._num_steps += 1
        if pattern not in self._patterns:
            self._num_steps += _PATTERN_STEPS
            options = re2.Options()
            options.log_errors = False
            options.max_mem = 1 << 18
            self._patterns[pattern] = re2.compile(pattern, options)
        if self._num_steps > _MAX_STEPS:
            raise _TooMuchWorkError
        return self._patterns[pattern].search(text) is not None


def _are_equal(one: Any, other: Any) -> bool:
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)
