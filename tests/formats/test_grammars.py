import json
import random
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from lockstep.chat.formats.fields import to_json
from lockstep.chat.formats.markers import GRANITE_CALLS, LLAMA_CALLS, QWEN_CALL, QWEN_CALL_END
from lockstep.chat.formats.tools import read_tools
from lockstep.chat.grammar import GrammarCompiler
from lockstep.chat.reply_grammar import AnswerSpec, ToolChoice, plan_reply
from lockstep.protocol.errors import RequestError
from tests.formats.samples import FIND, TOYS, calls_of, declare, each_format, parse, tool, write_calls

EOS_ID = 1
SCHEMAS = {
    "book": {
        "type": "object",
        "properties": {
            "place": {"type": "string", "description": "Where"},
            "guests": {"type": "integer", "minimum": 1, "maximum": 9},
            "meal": {"$ref": "#/$defs/meal"},
            "note": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 5}, {"type": "null"}]},
            "code": {"type": ["string", "boolean"], "pattern": "^[a-c]{2}$"},
            "meals": {"type": "array", "items": {"$ref": "#/$defs/meal"}, "maxItems": 2},
        },
        "required": ["place", "guests"],
        "$defs": {"meal": {"type": "string", "enum": ["tea", "tea time", 'a "late" one']}},
    },
    "book_tree": {
        "type": "object",
        "properties": {"children": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}},
    },
    "ping": None,
}
TOOLS = declare(**SCHEMAS)
BOOKING = ("book", {"place": "A </b>\n", "guests": 2, "meal": "tea time", "note": "ab", "meals": ["tea"]})


class Vocabulary:
    """The toy tokenizer. Checkpoints differ in whether the markers are special tokens, or tokens at all."""

    def __init__(self, kind):
        spec = json.loads((TOYS / "deepseek-v4" / "tokenizer.json").read_bytes())
        if kind == "markers special":
            spec["added_tokens"] = [token | {"special": True} for token in spec["added_tokens"]]
        if kind == "no markers":
            spec["added_tokens"] = [token for token in spec["added_tokens"] if token["special"]]
        self.tokenizer = Tokenizer.from_str(json.dumps(spec))
        if kind == "markers special":
            self.tokenizer.add_special_tokens([QWEN_CALL, QWEN_CALL_END, LLAMA_CALLS, GRANITE_CALLS])
        self._guide = LLTokenizer(self.tokenizer.to_str(), eos_token=EOS_ID)
        self._compiler = GrammarCompiler(self.tokenizer.to_str(), [EOS_ID])

    def matcher(self, tool_format, tools=TOOLS, answer=None, mode="required", **choice):
        spec = plan_reply(tools, ToolChoice(mode, **choice), answer, tool_format, self.tokenizer.token_to_id)
        return LLMatcher(self._guide, self._compiler.compile("tools", to_json(spec)), log_level=0)

    def accepts(self, matcher, text):
        ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        matcher = matcher.deep_copy()
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.fixture(
    scope="module", params=["as shipped", "markers special", pytest.param("no markers", marks=pytest.mark.slow)]
)
def vocabulary(request):
    return Vocabulary(request.param)


@pytest.fixture(scope="module")
def toy():
    return Vocabulary("as shipped")


def strict(schema, name="f"):
    declared = tool(name, schema)
    declared["function"]["strict"] = True
    return read_tools([declared], "tools")


def answer(schema, strict=True):
    return AnswerSpec(schema, strict, "response_format", drops_repeats=True)


def sample(tokenizer, matcher, rng):
    """A random text that the grammar allows. It favours the tokens that end a value, so that it ends."""
    closers = {token for text in ('"', "<", "/", "｜DSML｜") for token in tokenizer.encode(text).ids[1:]}
    endings = [tokenizer.encode(f"</｜DSML｜{gap}parameter>").ids[1:] for gap in ("", " ")]
    ids = []
    while True:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask).tolist()
        ending = rng.choice(endings)
        if rng.random() < 0.3 and matcher.validate_tokens(ending) == len(ending):
            step = ending
        else:
            favoured = sorted(closers.intersection(allowed)) if rng.random() < 0.3 else []
            step = [rng.choice(favoured or allowed)]
        if step == [EOS_ID]:
            assert matcher.is_accepting(), matcher.get_error()
            return tokenizer.decode(ids, skip_special_tokens=False)
        assert matcher.consume_tokens(step), matcher.get_error()
        ids += step


@each_format
def test_whatever_the_grammar_allows_parses_into_valid_calls(vocabulary, tools, seeds=range(4)):
    for seed in seeds:
        name, parallel = [None, "book"][seed % 2], seed % 4 < 2
        text = sample(
            vocabulary.tokenizer, vocabulary.matcher(tools, name=name, parallel=parallel), random.Random(seed)
        )
        reply = parse(text, tools, declared=TOOLS)
        assert reply.content == "", text
        assert len(reply.calls) >= 1 if parallel else len(reply.calls) == 1, text
        for called, arguments in calls_of(reply):
            assert name in (None, called)
            jsonschema.validate(arguments, SCHEMAS[called] or {"const": {}})


@each_format
def test_the_grammar_allows_the_models_own_way_of_writing(vocabulary, tools):
    def accepts(calls, **choice):
        return vocabulary.accepts(vocabulary.matcher(tools, **choice), write_calls(tools, calls))

    assert accepts([BOOKING, ("ping", {})])
    assert accepts([BOOKING], name="book", parallel=False)
    assert not accepts([BOOKING, BOOKING], parallel=False)
    assert not accepts([BOOKING], name="ping")
    assert not accepts([BOOKING], allowed=("ping", "book_tree"))
    assert not accepts([("book", {"place": "A"})])
    assert not accepts([("book", {"place": "A", "guests": 10})])
    assert not accepts([])


@each_format
def test_under_auto_only_the_call_of_a_strict_tool_is_bound(vocabulary, tools):
    matcher = vocabulary.matcher(tools, strict(FIND, "find") + declare(loose=FIND), mode="auto")
    good, bad = {"city": "Oslo", "days": 3}, {"days": "many", "x": [1]}
    for text in ("", "a < b, {and} [\n\n<so> on"):
        assert vocabulary.accepts(matcher, text)
        assert vocabulary.accepts(matcher, text + write_calls(tools, [("find", good), ("loose", bad), ("loose", {})]))
        assert not vocabulary.accepts(matcher, text + write_calls(tools, [("find", bad)]))
        assert not vocabulary.accepts(matcher, text + write_calls(tools, [("loose", good), ("find", bad)]))


@pytest.mark.parametrize(("tools", "marker"), [("llama3", LLAMA_CALLS), ("granite", GRANITE_CALLS)])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_call_without_its_optional_marker_is_bound_too(vocabulary, tools, marker, mode):
    matcher = vocabulary.matcher(tools, strict(FIND, "find"), mode=mode)
    assert vocabulary.accepts(matcher, write_calls(tools, [("find", {"city": "Oslo"})] * 2).removeprefix(marker))
    assert not vocabulary.accepts(matcher, write_calls(tools, [("find", {"city": 1})]).removeprefix(marker))
    assert vocabulary.accepts(matcher, '{"name": "finder"}') == (mode == "auto")


def test_granites_own_spelling_of_its_marker_opens_a_bound_call(vocabulary):
    matcher = vocabulary.matcher("granite", strict(FIND, "find"), mode="auto")

    def accepts(arguments):
        text = "Hi." + write_calls("granite", [("find", arguments)]).replace(GRANITE_CALLS, QWEN_CALL)
        ids = [id for char in text for id in vocabulary.tokenizer.encode(char, add_special_tokens=False).ids]
        return matcher.deep_copy().try_consume_tokens(ids) == len(ids)

    assert accepts({"city": "Oslo"})
    assert not accepts({"city": 1})


def test_free_text_may_hold_any_token(toy):
    mask = toy.matcher("deepseekv4", strict(FIND), mode="auto").compute_bitmask()
    assert np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: toy.tokenizer.get_vocab_size()].all()


@each_format
def test_allowed_tools_under_auto(vocabulary, tools):
    for allowed in (("ping",), ()):
        matcher = vocabulary.matcher(tools, mode="auto", allowed=allowed)
        assert vocabulary.accepts(matcher, "Hi.")
        assert vocabulary.accepts(matcher, "Hi." + write_calls(tools, [("ping", {})])) == bool(allowed)
        assert not vocabulary.accepts(matcher, "Hi." + write_calls(tools, [BOOKING]))


@each_format
def test_beside_an_answer_format_a_reply_is_calls_or_that_answer(vocabulary, tools):
    for mode in ("auto", "required"):
        matcher = vocabulary.matcher(tools, answer=answer({"type": "object"}), mode=mode)
        assert vocabulary.accepts(matcher, write_calls(tools, [BOOKING]))
        assert vocabulary.accepts(matcher, '{"name": "b"}') == (mode == "auto")
        assert not vocabulary.accepts(matcher, "Hi.")


def test_nothing_is_constrained_unasked():
    assert plan_reply(TOOLS, ToolChoice(), None, "deepseekv4", {}.get) is None
    assert plan_reply(strict(FIND), ToolChoice("none"), None, "deepseekv4", {}.get) is None


# A keyword that llguidance lacks, a value that fits, and one that breaks the rest of the schema.
LACKING = [
    ("pattern", {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 3}, "abc", "abcd"),
    ("pattern", {"type": "array", "items": {"type": "string", "pattern": r"\bx\b"}}, ["x"], [1]),
    ("format", {"type": "string", "format": "uri-reference", "minLength": 2}, "/a", "a"),
    ("uniqueItems", {"type": "array", "uniqueItems": True, "minItems": 2}, [1, 2], [1]),
    ("not", {"type": "integer", "not": {"const": 3}, "maximum": 5}, 4, 6),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number", "maximum": 3}]}, 5, "a"),
    ("if", {"type": "integer", "if": {"minimum": 3}, "then": {"maximum": 5}}, 4, "a"),
    ("contains", {"type": "array", "contains": {"const": 1}, "maxItems": 1}, [1], [1, 1]),
    (
        "maxProperties",
        {"type": "object", "properties": {"a": {"const": 1}, "b": {}, "c": {}}, "maxProperties": 2},
        {"a": 1},
        {"a": 2},
    ),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}, {}, 1),
    (
        "patternProperties",
        {"type": "object", "patternProperties": {"a": {}, "b": {}}, "additionalProperties": False},
        {"a": 1},
        1,
    ),
    ("maximum", {"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 1, -1),
    ("$ref", {"type": "integer", "$ref": "other.json"}, 1, "a"),
    ("not", {"$ref": "#/$defs/odd"}, 1, "a"),
]


@pytest.mark.parametrize("tools", ["deepseekv31", "deepseekv4"])
@pytest.mark.parametrize(("keyword", "value_schema", "good", "bad"), LACKING)
def test_a_lacking_keyword_is_relaxed_alone_or_refused_by_name(toy, tools, keyword, value_schema, good, bad):
    # The property is named like a keyword, and has a keyword beside it that must stay.
    properties = {"not": value_schema, "code": {"type": "integer", "minimum": 7}}
    schema = {"type": "object", "properties": properties, "$defs": {"odd": {"type": "integer", "not": {"const": 2}}}}
    matcher = toy.matcher(tools, declare(f=schema))
    assert toy.accepts(matcher, write_calls(tools, [("f", {"not": good, "code": 7})]))
    assert not toy.accepts(matcher, write_calls(tools, [("f", {"not": bad, "code": 7})]))
    assert not toy.accepts(matcher, write_calls(tools, [("f", {"not": good, "code": 6})]))
    assert toy.accepts(toy.matcher(tools, (), answer(schema, strict=False), mode="auto"), json.dumps({"not": good}))

    for mode in ("auto", "required"):
        with pytest.raises(RequestError) as error:
            toy.matcher(tools, strict(schema, "mail"), mode=mode)
        assert str(error.value).startswith(f"tools: the schema of 'mail' is strict, but its keyword {keyword!r} ")
    with pytest.raises(RequestError) as error:
        toy.matcher(tools, (), answer(schema), mode="auto")
    assert str(error.value).startswith(f"response_format is strict, but its keyword {keyword!r} ")


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


class Everything(pydantic.BaseModel, extra="forbid"):
    path: Path
    id: pydantic.UUID4
    data: bytes
    secret: pydantic.SecretStr
    names: set[str]
    letters: set[Literal["a", "b"]]
    counts: dict[Literal["x", "y"], int]
    only: dict[Literal["x"], int]
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


@pytest.mark.parametrize("tools", ["deepseekv31", "deepseekv4", None])
def test_pydantics_types_hold_under_strict(toy, tools):
    schema = Everything.model_json_schema()
    for seed in range(4):
        if tools:
            matcher = toy.matcher(tools, strict(schema), parallel=False)
            reply = parse(sample(toy.tokenizer, matcher, random.Random(seed)), tools, declared=strict(schema))
            written = reply.calls[0].arguments
        else:
            matcher = toy.matcher(None, (), answer(schema), mode="auto")
            written = parse(sample(toy.tokenizer, matcher, random.Random(seed)), answer_schema=schema).content
        Everything.model_validate_json(written)
        jsonschema.validate(json.loads(written), schema)


def test_a_set_is_refused_where_no_parser_drops_its_repeats():
    compiler = GrammarCompiler((TOYS / "deepseek-v4" / "tokenizer.json").read_text(), [EOS_ID])
    with pytest.raises(RequestError, match=r"json_schema .* 'uniqueItems'"):
        compiler.compile("json_schema", '{"type": "array", "uniqueItems": true}')


def test_shared_definitions_do_not_multiply_the_grammars_size():
    schema = {
        "properties": {f"p{index}": {"items": {"$ref": "#/$defs/big"}, "maxItems": index} for index in range(300)},
        "$defs": {"big": {"enum": list(range(1000))}},
    }
    spec = plan_reply(declare(f=schema), ToolChoice("required"), None, "deepseekv4", {}.get)
    assert len(spec.lark()) < 2 * len(json.dumps(schema))


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        (TOOLS, {"name": "nope"}, "'nope', which is not in tools"),
        (TOOLS, {"mode": "auto", "allowed": ("nope",)}, "'nope', which is not in tools"),
        (TOOLS, {"allowed": ()}, "allows no tool"),
        ((), {}, "needs tools"),
        (declare(f={"type": "string"}), {}, "'f' must be of type object"),
        (declare(f={"properties": {"a": {"type": "colour"}}}), {}, "'f' is invalid: Invalid type: colour"),
        (declare(f={"properties": {"a": {"anyOf": [{"type": "colour"}]}}}), {}, "'f' is invalid"),
        (declare(f={"properties": {"a": {"$ref": "#/nope"}}}), {}, "'f' is invalid"),
    ],
)
def test_an_impossible_choice_is_refused(toy, tools, choice, cause):
    with pytest.raises(RequestError, match=cause):
        toy.matcher("deepseekv4", tools, **choice)


PATCH_GRAMMAR = r"""
start: "*** Begin Patch" LF hunk+ "*** End Patch" LF?
hunk: "*** Add File: " /(.+)/ LF line+
line: "+" /(.*)/ LF -> added

%import common.LF
"""


def with_text_grammar(grammar):
    declared = tool("patch", {"properties": {"input": {"type": "string"}}})
    declared["function"]["text_grammar"] = grammar
    return read_tools([declared], "tools")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_tools_own_grammar_binds_its_text(toy, mode):
    def accepts(grammar, text):
        matcher = toy.matcher("deepseekv4", with_text_grammar(grammar), mode=mode)
        return toy.accepts(matcher, write_calls("deepseekv4", [("patch", {"input": text})]))

    patch = '*** Begin Patch\n*** Add File: a.html\n+<b>"x"</b>\n*** End Patch'
    assert accepts(PATCH_GRAMMAR, patch)
    assert accepts(PATCH_GRAMMAR, patch + "\n")
    assert not accepts(PATCH_GRAMMAR, patch.replace("+", ""))
    assert accepts('start: "Say " /(.|\\n)*/', "Say </b> it")
    with pytest.raises(RequestError, match="the grammar of 'patch' is invalid"):
        accepts("start: nothing", "")
