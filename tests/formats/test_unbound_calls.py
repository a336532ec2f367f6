"""Calls that no grammar has bound, to tools whose arguments were promised to fit."""

import json
from dataclasses import replace

import jsonschema
import pytest

from lockstep.chat.formats.markers import DSML
from lockstep.chat.validation import fits
from tests.formats.samples import FIND, TOOL_FORMATS, calls_of, declare, parser, read, write_calls

STRICT = [replace(declared, strict=True) for declared in declare(find=FIND)]
GOOD = ("find", {"city": "Oslo", "days": 3})
BAD = ("find", {"days": 3})


@pytest.mark.parametrize("tools", TOOL_FORMATS)
def test_a_call_in_reasoning_counts_only_if_it_fits(tools):
    def reply_to(*calls):
        return read("Hm." + write_calls(tools, calls), tools, "deepseek-v4", "open", STRICT)

    assert calls_of(reply_to(GOOD)) == [GOOD]
    assert (reply_to(BAD).reasoning, reply_to(BAD).calls) == ("Hm." + write_calls(tools, [BAD]), ())
    assert calls_of(reply_to(BAD, GOOD)) == [GOOD]
    assert BAD not in calls_of(reply_to(GOOD, BAD))


@pytest.mark.parametrize(("tools", "marker"), [("deepseekv4", DSML), ("llama3", "<|python_tag|>")])
def test_a_call_without_its_marker_is_content_unless_it_fits(tools, marker):
    def reply_to(call, **options):
        return read(write_calls(tools, [call]).replace(marker, ""), tools, declared=STRICT, **options)

    assert calls_of(reply_to(GOOD)) == [GOOD]
    for reply, call in ((reply_to(BAD), BAD), (reply_to(GOOD, allowed=["done"]), GOOD)):
        assert (json.loads(reply.content), reply.calls) == ({"name": "find", "arguments": call[1]}, ())


def test_a_bound_call_streams():
    text = write_calls("deepseekv4", [GOOD])
    delta = parser("deepseekv4", declared=STRICT).feed(text[: text.index("slo")])
    assert delta.calls[0].arguments == '{"city": "O'


SCHEMAS = [
    {"type": ["integer", "null"], "minimum": 1, "exclusiveMaximum": 4},
    {"type": "number", "multipleOf": 0.5},
    {"enum": [1, "ab"]},
    {"const": True},
    {"type": "string", "pattern": "^a", "maxLength": 2},
    {"anyOf": [{"type": "boolean"}, {"$ref": "#/$defs/list"}], "$defs": {"list": {"type": "array", "minItems": 1}}},
    {"allOf": [{"prefixItems": [{"type": "string"}]}, {"items": {"type": ["string", "integer"]}}]},
    {"properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False},
    {"patternProperties": {"^b": {"type": "null"}}, "propertyNames": {"maxLength": 1}},
]
VALUES = [None, True, 0, 1, 4, 2.5, 2.2, "ab", "abc", "b", [], ["a", 1], [1], ["a", None]]
VALUES += [{}, {"a": 1}, {"a": "1"}, {"a": 1, "b": None}, {"b": 1}, {"cc": 1}]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_value_fits_as_the_reference_library_says(schema):
    reference = jsonschema.Draft202012Validator(schema)
    assert [fits(value, schema) for value in VALUES] == [reference.is_valid(value) for value in VALUES]


def test_nothing_fits_a_schema_that_is_malformed_or_endless():
    doubling = {str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)} | {"40": {}}
    for schema in ({"$ref": "#"}, {"$ref": "#/$defs/0", "$defs": doubling}, {"pattern": "("}, {"maxLength": "a"}):
        assert not fits("a", schema)
