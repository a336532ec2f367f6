"""Questions about a client's JSON schema. Any JSON is taken: what is not a schema says nothing."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

# Keywords that constrain nothing.
NOTES = ("$schema", "$comment", "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly")
DEFINITIONS = ("$defs", "definitions")
COMBINERS = ("allOf", "anyOf", "oneOf")
# The keywords that describe the parts of a value. Each holds a schema, a list of them, or schemas by name.
PART_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties")
NAMED_PART_KEYWORDS = ("properties", "patternProperties")

_INDEX = re.compile("[0-9]{1,9}")
_TYPE_NAMES: Mapping[type, str] = {str: "string", type(None): "null"}


def resolve(reference: Any, root: Schema) -> Any:
    """What a `$ref` points to within `root`, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and _INDEX.fullmatch(key) and int(key) < len(target):
            target = target[int(key)]
        else:
            target = target.get(key) if isinstance(target, dict) else None
    return target


def alternatives(schemas: Iterable[Any], root: Schema) -> Iterator[dict[str, Any]]:
    """The schemas that may describe one value: `schemas`, and those that they refer to or combine."""
    return _reachable(schemas, root, with_parts=False)


def subschemas(root: Schema) -> Iterator[dict[str, Any]]:
    """Every schema that `root` uses, itself first. Each may be changed before the next is asked for."""
    return _reachable([root], root, with_parts=True)


def declared_parameters(schema: Schema) -> dict[str, Any]:
    """The schema of each property that an object's schema names."""
    choices: dict[str, list[Any]] = {}
    for node in alternatives([schema], schema):
        for key, value in _named(node, "properties").items():
            choices.setdefault(key, []).append(value)
    return {key: {"anyOf": values} for key, values in choices.items()}


def required_keys(schema: Schema) -> list[str]:
    required = schema.get("required")
    return [key for key in required if isinstance(key, str)] if isinstance(required, list) else []


def has_keys_of(value: Any, schema: Schema) -> bool:
    """Whether `value` is an object with all the keys that `schema` requires, and none that it does not declare."""
    return isinstance(value, dict) and set(required_keys(schema)) <= value.keys() <= declared_parameters(schema).keys()


def types_of(schema: Any, root: Schema) -> set[str] | None:
    """The types that a value may have, or None if the schema does not say."""
    types: set[str] = set()
    for node in alternatives([schema], root):
        values = [node["const"]] if "const" in node else node.get("enum")
        if "type" in node:
            types.update(map(str, listed(node["type"])))
        elif isinstance(values, list):
            types.update(_TYPE_NAMES.get(type(value), "other") for value in values)
        elif resolve(node.get("$ref"), root) is None and not node.keys() & COMBINERS:
            return None
    is_valid = types <= {"string", "null", "other", "boolean", "integer", "number", "array", "object"}
    return types if types and is_valid else None


def has_sets(schema: Schema) -> bool:
    return any(node.get("uniqueItems") is True for node in subschemas(schema))


def without_repeats(value: Any, root: Schema, schemas: Iterable[Any] | None = None) -> Any:
    """`value`, with only the first of equal items in each array that has `uniqueItems`."""
    if not isinstance(value, dict | list):
        return value
    nodes = list(alternatives([root] if schemas is None else schemas, root))
    if isinstance(value, dict):
        return {key: without_repeats(item, root, _of_property(nodes, key)) for key, item in value.items()}
    items = [without_repeats(item, root, _of_item(nodes, index)) for index, item in enumerate(value)]
    if any(node.get("uniqueItems") is True for node in nodes):
        return list({json.dumps(item, sort_keys=True): item for item in items}.values())
    return items


def _of_property(nodes: Iterable[Schema], key: str) -> Iterator[Any]:
    for node in nodes:
        if key in _named(node, "properties"):
            yield node["properties"][key]
        else:
            yield node.get("additionalProperties")
            yield from _named(node, "patternProperties").values()


def _of_item(nodes: Iterable[Schema], index: int) -> Iterator[Any]:
    for node in nodes:
        first_items = node.get("prefixItems", node.get("items"))
        if isinstance(first_items, list) and index < len(first_items):
            yield first_items[index]
        else:
            yield from (node.get("items"), node.get("additionalItems"))


def _reachable(schemas: Iterable[Any], root: Schema, *, with_parts: bool) -> Iterator[dict[str, Any]]:
    waiting = list(schemas)[::-1]
    seen: dict[int, Any] = {}  # Holds on to each schema, so that its id stays its own.
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        yield node
        children = [resolve(node.get("$ref"), root)]
        for keyword in (*COMBINERS, *PART_KEYWORDS) if with_parts else COMBINERS:
            children += listed(node.get(keyword))
        for keyword in NAMED_PART_KEYWORDS if with_parts else ():
            children += _named(node, keyword).values()
        waiting += reversed(children)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _named(node: Schema, keyword: str) -> Schema:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}
