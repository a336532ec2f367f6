"""Turns a client's JSON schema into one that llguidance compiles.

Some keywords that llguidance lacks can be said in other words. Any other is found by trying to compile it. It is then
left out, or refused by name if the schema is strict.
"""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from lockstep.chat import schemas
from lockstep.protocol.errors import RequestError

Node = dict[str, Any]

_MAX_CAUSE_CHARS = 200
# These formats describe how a string is used. Any string has them.
_UNCHECKED_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
_HEX = "[0-9a-fA-F]"
_BASE64 = "^([{0}]{{4}})*([{0}]{{2}}==|[{0}]{{3}}=)?$"
_FORMAT_PATTERNS: Mapping[str, str] = {
    **{f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$" for n in range(1, 9)},
    "byte": _BASE64.format("A-Za-z0-9+/"),
    "base64": _BASE64.format("A-Za-z0-9+/"),
    "base64url": _BASE64.format("A-Za-z0-9_-"),
}
# llguidance has all of these, so one that fails is malformed.
_BASIC_KEYWORDS = ("type", "enum", "const", "properties", "required", "items", "additionalProperties")
# These are left out of a schema that is tried alone, since they lead to other schemas.
_LINKS = ("$ref", "$id", "id", *schemas.DEFINITIONS, *schemas.COMBINERS)


def make_enforceable(schema: Node, subject: str, *, strict: bool, drops_repeats: bool) -> None:
    """Changes `schema` in place. `subject` begins any error.

    No grammar can keep an array's items distinct. `drops_repeats` says that the reply's parser will see to that.
    """
    if not _problem(schema):
        return

    def give_up(keyword: str, cause: str) -> None:
        if strict:
            raise RequestError(f"{subject} is strict, but its keyword {keyword!r} cannot be enforced: {cause}")

    for node in schemas.subschemas(schema):
        _reword_format(node)
        _reword_property_names(node, schema)
        _reword_unique_items(node, drops_repeats)
        if "$ref" in node and not str(node["$ref"]).startswith("#"):
            give_up("$ref", "it refers to another document")
            del node["$ref"]
        _drop_unsupported(node, give_up)

    # What still fails does so only in combination with other parts of the schema.
    first_cause = _problem(schema)
    if not first_cause:
        return
    for keyword in ("oneOf", "allOf", "$ref", "anyOf") if _may_be_valid(schema, first_cause) else ():
        for node in list(schemas.subschemas(schema)):
            _loosen(node, keyword)
        if not _problem(schema):
            give_up(keyword, first_cause)
            return
    raise RequestError(f"{subject} is invalid: {first_cause}")


def _reword_format(node: Node) -> None:
    name = node.get("format")
    if name in _UNCHECKED_FORMATS:
        del node["format"]
    elif isinstance(name, str) and name in _FORMAT_PATTERNS and "pattern" not in node:
        node["pattern"] = _FORMAT_PATTERNS[node.pop("format")]


def _reword_property_names(node: Node, root: Node) -> None:
    """Keys from a list become properties, and keys of one pattern become `patternProperties`."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and "$ref" in names:
        names = schemas.resolve(names["$ref"], root)
    if not isinstance(names, dict):
        return
    constraints = {key: value for key, value in names.items() if key not in ("type", *schemas.NOTES)}
    if constraints and node.keys() & schemas.NAMED_PART_KEYWORDS:
        return
    values = node.get("additionalProperties", {})
    match list(constraints.items()):
        case []:
            pass
        case [("const", str(key))]:
            node.update(properties={key: values}, additionalProperties=False)
        case [("enum", [*keys])] if all(isinstance(key, str) for key in keys):
            node.update(properties=dict.fromkeys(keys, values), additionalProperties=False)
        case [("pattern", str(pattern))]:
            node.update(patternProperties={pattern: values}, additionalProperties=False)
        case _:
            return
    del node["propertyNames"]


def _reword_unique_items(node: Node, drops_repeats: bool) -> None:
    # Dropping repeats leaves at least one item, but could leave fewer than a higher minimum.
    is_seen_to = drops_repeats and node.get("minItems", 0) in (0, 1)
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1) or is_seen_to:
        node.pop("uniqueItems", None)


def _drop_unsupported(node: Node, give_up: Callable[[str, str], None]) -> None:
    """Tries the node's keywords without its subschemas, adding one at a time."""
    alone = {
        key: _without_subschemas(key, value) for key, value in node.items() if key not in (*_LINKS, *schemas.NOTES)
    }
    if not _problem(alone):
        return
    kept: Node = {}
    for keyword in sorted(alone, key=lambda keyword: keyword not in _BASIC_KEYWORDS):
        cause = _problem(kept | {keyword: alone[keyword]})
        if not cause:
            kept[keyword] = alone[keyword]
        elif keyword not in _BASIC_KEYWORDS and not _is_unsatisfiable(cause):
            give_up(keyword, cause)
            del node[keyword]
            if keyword == "patternProperties":  # Or the keys that it allowed would now count as additional ones.
                node.pop("additionalProperties", None)


def _without_subschemas(keyword: str, value: Any) -> Any:
    if keyword in schemas.NAMED_PART_KEYWORDS and isinstance(value, dict):
        return dict.fromkeys(value, True)
    if keyword in schemas.PART_KEYWORDS and isinstance(value, dict | list):
        return [True] * len(value) if isinstance(value, list) else True
    return value


def _may_be_valid(schema: Node, cause: str) -> bool:
    """A schema that is malformed, or that nothing fits, is the client's mistake and is not loosened."""
    for node in schemas.subschemas(schema):
        if "$ref" in node and schemas.resolve(node["$ref"], schema) is None:
            return False
        basics = {key: _without_subschemas(key, node[key]) for key in _BASIC_KEYWORDS if key in node}
        if (problem := _problem(basics)) and not _is_unsatisfiable(problem):
            return False
    return not _is_unsatisfiable(cause)


def _loosen(node: Node, keyword: str) -> None:
    value = node.pop(keyword, None)
    if keyword == "oneOf" and value is not None:  # Where the branches do not overlap, this changes nothing.
        node.setdefault("anyOf", value)


def _is_unsatisfiable(cause: str) -> bool:
    return cause.startswith("Unsatisfiable")


def _problem(schema: Node) -> str:
    """Why llguidance cannot compile `schema`, or ""."""
    return _problem_of_text(json.dumps(schema))


@lru_cache(maxsize=1024)
def _problem_of_text(text: str) -> str:
    return grammar_problem(LLMatcher.grammar_from_json_schema(text))


def grammar_problem(grammar: str) -> str:
    """Why llguidance cannot compile `grammar`, or ""."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if not is_error:
        return ""
    cause = " ".join(messages[0].split()).partition(". Enable ")[0]  # No client can set llguidance's options.
    return cause[:_MAX_CAUSE_CHARS]
