"""The grammar of one DSML call, from a tool's JSON schema."""

from typing import Any

from lockstep.chat.formats.fields import to_json
from lockstep.chat.formats.markers import DSML, JSON_VALUE, RAW_VALUE, DsmlTags
from lockstep.chat.formats.tools import FREE_TEXT_KEY, TOOL_NAME
from lockstep.chat.parsers.lark import LarkBuilder, lists_its_parameters
from lockstep.chat.schemas import DEFINITIONS, NOTES, Schema

MAX_COPIED_CHARS = 1 << 20  # Each parameter that refers to a definition gets its own copy of them all.
_REFERENCE = '"$ref": "'
_NUM_JSON_TYPES = 7


def invoke_rule(lark: LarkBuilder, tags: DsmlTags, name: str, schema: Schema | None) -> str:
    """Parameters come in the schema's order. A schema that cannot be split by parameter gets one JSON object."""
    head = lark.text(f'{tags.invoke}{name}">\n')
    end = lark.text(tags.invoke_end)
    if tags.no_parameters:
        end = f"{lark.text(tags.no_parameters)}? {end}"
    if schema is None:
        return f"{head} {_any_parameter_rule(lark, tags)}* {end}"
    if not _can_split_by_parameter(schema):
        return " ".join([head, lark.arguments(schema), lark.text("\n" + tags.invoke_end)])
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    required = set(schema.get("required", ()))
    parameters = [
        _parameter_rule(lark, tags, key, value, definitions) + ("" if key in required else "?")
        for key, value in schema["properties"].items()
    ]
    return " ".join([head, *parameters, end])


def text_invoke_rule(lark: LarkBuilder, tags: DsmlTags, name: str, grammar: str) -> str:
    """A call whose one value is raw text that follows a Lark grammar."""
    head = lark.text(f'{tags.invoke}{name}">\n{tags.parameter}{FREE_TEXT_KEY}{RAW_VALUE}')
    value = lark.rule(f"%lark {{\n{grammar}\n}}")
    # The lexer never backs up, so a grammar that ends in free text takes the start of the closing tag as its own.
    bracket, marker, rest = tags.parameter_end.partition(DSML)
    return " ".join([head, value, f"{lark.text(bracket)}?", lark.text(f"{marker}{rest}\n{tags.invoke_end}")])


def _any_parameter_rule(lark: LarkBuilder, tags: DsmlTags) -> str:
    key = lark.lexeme(r'/[^"\n]+/')
    kind = f"({lark.text(RAW_VALUE)} | {lark.text(JSON_VALUE)})"
    return lark.rule(f"{lark.text(tags.parameter)} {key} {kind} {_raw_value(lark, tags, {})}")


def _can_split_by_parameter(schema: Schema) -> bool:
    if not lists_its_parameters(schema):
        return False
    text = to_json(schema)
    num_references = text.count(_REFERENCE)
    return (
        # A reference to anything but a definition would lose its target in a parameter's own schema.
        num_references == sum(text.count(f"{_REFERENCE}#/{key}/") for key in DEFINITIONS)
        and num_references * len(text) <= MAX_COPIED_CHARS
        and all(TOOL_NAME.fullmatch(key) and isinstance(value, dict) for key, value in schema["properties"].items())
    )


def _parameter_rule(lark: LarkBuilder, tags: DsmlTags, key: str, schema: Schema, definitions: Schema) -> str:
    """Strings are raw text, as the model is used to. Other values, and strings with a pattern or format, are JSON."""
    choices = []
    others = []
    for branch in _branches(schema, definitions):
        raw = _raw_value(lark, tags, branch)
        if raw:
            choices.append(f"{lark.text(tags.parameter + key + RAW_VALUE)} {raw}")
        else:
            others.append(branch)
    if others:
        value = lark.json({"anyOf": others, **(definitions if _REFERENCE in to_json(others) else {})})
        choices.append(
            " ".join([lark.text(tags.parameter + key + JSON_VALUE), value, lark.text(tags.parameter_end + "\n")])
        )
    return lark.rule(" | ".join(choices))


def _branches(schema: Schema, definitions: Schema) -> list[Any]:
    """Alternatives that together allow what `schema` does, so that the strings among them can be seen."""
    schema = _resolve(schema, definitions)
    if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
        return [_resolve(branch, definitions) if isinstance(branch, dict) else branch for branch in schema["anyOf"]]
    kinds = schema.get("type")
    if isinstance(kinds, list) and 0 < len(kinds) <= _NUM_JSON_TYPES and not schema.keys() & {"enum", "const"}:
        return [{**schema, "type": kind} for kind in kinds]
    return [schema]


def _resolve(schema: Schema, definitions: Schema) -> Schema:
    """Follow one reference, and leave out what constrains nothing."""
    if schema.keys() - NOTES == {"$ref"} and isinstance(schema["$ref"], str):
        section, _, name = schema["$ref"].removeprefix("#/").partition("/")
        targets = definitions.get(section)
        if isinstance(targets, dict) and isinstance(targets.get(name), dict):
            schema = targets[name]
    return {key: value for key, value in schema.items() if key not in NOTES}


def _raw_value(lark: LarkBuilder, tags: DsmlTags, schema: Any) -> str | None:
    """The raw text that `schema` allows and the closing tag, if raw text can express the schema."""
    if not isinstance(schema, dict) or schema.get("type", "string") != "string":
        return None
    keywords = schema.keys() - {"type"}
    if keywords in ({"enum"}, {"const"}):
        values = schema.get("enum", [schema.get("const")])
        if not (values and isinstance(values, list) and all(isinstance(v, str) and DSML not in v for v in values)):
            return None
        body = " | ".join(map(to_json, values))
    elif keywords <= {"minLength", "maxLength"}:
        least = schema.get("minLength", 0)
        most = schema.get("maxLength", "")
        if not all(type(schema[keyword]) is int for keyword in keywords):
            return None
        body = f"/(?s:.{{{least},{most}}})/ & ~/(?s:.*){DSML}(?s:.*)/"
    else:
        return None
    # llguidance's lexer is greedy and never backs up, so the value's lexeme must hold the text that ends it.
    closer = tags.parameter_end + "\n"
    cut = closer.index(DSML) if DSML in lark.token_ids else len(closer)
    lexeme = lark.lexeme(f"({body}) {to_json(closer[:cut])}")
    return f"{lexeme} {lark.text(closer[cut:])}"
