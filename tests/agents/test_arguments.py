"""A call's arguments as an object or a text, whatever the model wrote and however it was split."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jiter import from_json  # Anthropic's SDK parses a stream's arguments with it.

from lockstep.server.routes.blocks.arguments import FreeTextArgument, ObjectArguments

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**19), 10**19) | st.floats(-1e9, 1e9) | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)
OBJECTS = st.dictionaries(st.text(max_size=3), VALUES, max_size=4)
EXAMPLES = settings(max_examples=100, derandomize=True, database=None, deadline=None)


def passed_on(arguments, written, size, *, is_cut=False):
    pieces = [arguments.add(written[start : start + size]) for start in range(0, len(written), size)]
    return [*pieces, arguments.finish(is_cut=is_cut)]


@EXAMPLES
@given(OBJECTS, st.booleans(), st.integers(1, 9), st.integers(0, 60), st.sampled_from(['"', "\\", "}", ",", "\n", "x"]))
def test_the_sdk_can_parse_every_piece_and_ends_with_the_same_object(value, ascii_only, size, place, damage):
    whole = json.dumps(value, ensure_ascii=ascii_only)
    for written, is_cut in ((whole, False), (whole[:place], True), (whole[:place] + damage + whole[place:], False)):
        arguments = ObjectArguments()
        so_far = ""
        parsed = {}
        for piece in filter(None, passed_on(arguments, written, size, is_cut=is_cut)):
            so_far += piece
            parsed = from_json(so_far.encode(), partial_mode=True)
        assert parsed == arguments.value
        assert so_far == "".join(passed_on(ObjectArguments(), written, 1000, is_cut=is_cut))
        if written == whole:
            assert (so_far, parsed) == (whole, value)
        elif is_cut:
            with pytest.raises(json.JSONDecodeError):
                json.loads(so_far)


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("Oslo", {}),
        ("[1]", {}),
        ('{"city": "Oslo", "days": [1,,]}', {"city": "Oslo"}),
        ('{"days": 1e999}', {}),
        ('{"deep": ' + "[" * 60 + "]" * 60 + "}", {}),
    ],
)
def test_broken_arguments_reach_the_client_as_written(written, kept):
    assert json.loads("".join(passed_on(ObjectArguments(), written, 3))) == kept | {"arguments": written}


@EXAMPLES
@given(st.text(), st.booleans(), st.integers(1, 9))
def test_free_text_comes_out_as_it_went_in(text, ascii_only, size):
    written = json.dumps({"input": text}, ensure_ascii=ascii_only)
    *pieces, rest = passed_on(FreeTextArgument(), written, size)
    assert ("".join(pieces), rest) == (text, "")


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"input": "a\nb \\d"}', "a\nb \\d"),
        ('{"one": "a", "two": "b"}', '{"one": "a", "two": "b"}'),
        ("just text", "just text"),
        ("{}", ""),
    ],
)
def test_free_text_that_the_model_wrapped_in_another_way(written, text):
    assert "".join(passed_on(FreeTextArgument(), written, 2)) == text
