import json
import random

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from lockstep.chat.formats import read_conversation
from lockstep.chat.parsers import TOOL_CALL_PARSERS
from lockstep.protocol.errors import RequestError
from tests.formats.samples import TOOL_FORMATS, TOYS, calls_of, parse, tool, user, write_calls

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
TOOLS = read_conversation([user("u")], [tool(name, schema) for name, schema in SCHEMAS.items()]).tools
BOOKING = ("book", {"place": "A </b>\n", "guests": 2, "meal": "tea time", "note": "ab", "meals": ["tea"]})
each_format = pytest.mark.parametrize("tools", TOOL_FORMATS)


@pytest.fixture(scope="module", params=["as shipped", "markers special", "no markers"])
def vocabulary(request):
    """The toy tokenizer. Checkpoints differ in whether the markers are special tokens, or tokens at all."""
    spec = json.loads((TOYS / "deepseek-v4" / "tokenizer.json").read_bytes())
    if request.param == "markers special":
        spec["added_tokens"] = [token | {"special": True} for token in spec["added_tokens"]]
    if request.param == "no markers":
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["special"]]
    return Tokenizer.from_str(json.dumps(spec)), LLTokenizer(json.dumps(spec), eos_token=EOS_ID)


def matcher_for(vocabulary, tools, **choice):
    tokenizer, guide = vocabulary
    matcher = LLMatcher(guide, TOOL_CALL_PARSERS[tools].grammar(TOOLS, tokenizer.token_to_id, **choice), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(vocabulary, tools, calls, **choice):
    ids = vocabulary[0].encode(write_calls(tools, calls), add_special_tokens=False).ids
    matcher = matcher_for(vocabulary, tools, **choice)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def sample(tokenizer, matcher, rng):
    """A random text that the grammar allows. It favours the tokens that end a value, so that it ends."""
    closers = {token for text in ('"', "<", "/", "｜DSML｜") for token in tokenizer.encode(text).ids[1:]}
    ending = tokenizer.encode("</｜DSML｜parameter>").ids[1:]
    ids = []
    while True:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask).tolist()
        if rng.random() < 0.2 and matcher.validate_tokens(ending) == len(ending):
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
def test_whatever_the_grammar_allows_parses_into_valid_calls(vocabulary, tools, seeds=range(12)):
    jsonschema = pytest.importorskip("jsonschema")
    for seed in seeds:
        name, parallel = [None, "book"][seed % 2], seed % 4 < 2
        matcher = matcher_for(vocabulary, tools, name=name, parallel=parallel)
        text = sample(vocabulary[0], matcher, random.Random(seed))
        reply = parse(text, tools)
        assert reply.content == "", text
        assert len(reply.calls) >= 1 if parallel else len(reply.calls) == 1, text
        for called, arguments in calls_of(reply):
            assert name in (None, called)
            jsonschema.validate(arguments, SCHEMAS[called] or {"const": {}})


@each_format
def test_the_grammar_allows_the_models_own_way_of_writing(vocabulary, tools):
    assert accepts(vocabulary, tools, [BOOKING, ("ping", {})])
    assert accepts(vocabulary, tools, [BOOKING], name="book", parallel=False)
    assert not accepts(vocabulary, tools, [BOOKING, BOOKING], parallel=False)
    assert not accepts(vocabulary, tools, [BOOKING], name="ping")
    assert not accepts(vocabulary, tools, [("book", {"place": "A"})])
    assert not accepts(vocabulary, tools, [("book", {"place": "A", "guests": 10})])
    assert not accepts(vocabulary, tools, [])


def test_shared_definitions_do_not_multiply_the_grammars_size():
    schema = {
        "properties": {f"p{index}": {"items": {"$ref": "#/$defs/big"}, "maxItems": index} for index in range(300)},
        "$defs": {"big": {"enum": list(range(1000))}},
    }
    tools = read_conversation([user("u")], [tool("f", schema)]).tools
    assert len(TOOL_CALL_PARSERS["deepseekv4"].grammar(tools, {}.get)) < 2 * len(json.dumps(schema))


@each_format
def test_an_impossible_choice_is_refused(tools):
    grammar = TOOL_CALL_PARSERS[tools].grammar
    with pytest.raises(RequestError, match="'nope', which is not in tools"):
        grammar(TOOLS, {}.get, name="nope")
    with pytest.raises(RequestError, match="type object"):
        grammar(read_conversation([user("u")], [tool("f", {"type": "string"})]).tools, {}.get)
