import random
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.chat.formats import markers as m
from lockstep.chat.formats.tools import read_tools
from lockstep.chat.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS, CallDelta, Delta
from lockstep.chat.parsers.scanner import Scanner
from tests.formats.samples import (
    DECLARED,
    FIND,
    TOOL_FORMATS,
    calls_of,
    declare,
    each_format,
    parse,
    parser,
    read,
    tool,
    write_calls,
)

TAGS = m.V4_TAGS
CALLS = [
    ("book_table", {"place": 'The "Blue"\n门 \\ </x>', "guests": 4, "extras": [{"}": None}], "paid": False}),
    ("ping", {}),
]


@pytest.mark.parametrize(
    ("name", "state", "text", "reasoning", "content"),
    [
        ("deepseek-v3", "open", " r\n</think>\na</think>", " r\n", "\na</think>"),
        ("deepseek-v3", "closed", " a<think>b</think>", "", " a<think>b</think>"),
        ("deepseek-v4", "open", "cut short</thi", "cut short</thi", ""),
        ("deepseek-v4", "undecided", "<think>r</think>a", "r", "a"),
        ("deepseek-r1", "open", "r</think>\n\na", "r", "a"),
        ("deepseek-r1", "undecided", "r</think>a", "r", "a"),
        ("deepseek-r1", "undecided", "<think>\nr</think>a", "r", "a"),
        ("deepseek-r1", "closed", "a", "", "a"),
        ("qwen3", "undecided", "<think>\nr\n</think>\n\n a", "r\n", " a"),
        ("qwen3", "undecided", "<thin", "", "<thin"),
        (None, "open", "r</think>a", "", "r</think>a"),
    ],
)
def test_reasoning(name, state, text, reasoning, content):
    assert parse(text, None, name, state) == parse(list(text), None, name, state) == Delta(reasoning, content)


@each_format
def test_calls_follow_reasoning_and_content(tools):
    block = write_calls(tools, CALLS)
    reply = parse(f"may I {block}?</think>Booking.{block}", tools, "deepseek-v4", "open")
    assert (reply.reasoning, reply.content, calls_of(reply)) == (f"may I {block}?", "Booking.", CALLS)


@each_format
def test_arguments_stream(tools):
    text = write_calls(tools, [("write", {"text": "x" * 50})])
    reader = parser(tools)
    (first,) = reader.feed(text[: text.index("x" * 50) + 10]).calls
    assert first == CallDelta(0, "write", '{"text": "' + "x" * 10)
    assert reader.feed("x") == Delta(calls=(CallDelta(0, None, "x"),))


@each_format
def test_markers_inside_json_strings_are_text(tools):
    calls = [("f", {"texts": [m.CALL_END, TAGS.parameter_end, m.QWEN_CALL_END, "```", "\\"]})]
    assert calls_of(parse(write_calls(tools, calls), tools)) == calls


OSLO = ("find", {"city": "Oslo"})


@each_format
@pytest.mark.parametrize(
    ("reasoning", "state", "opening"), [("deepseek-v4", "open", ""), ("qwen3", "undecided", "<think>\n")]
)
def test_calls_end_reasoning_that_is_never_closed(tools, reasoning, state, opening):
    draft, block = write_calls(tools, [("done", {})]), write_calls(tools, [OSLO, ("done", {})])

    def reply_to(text, **options):
        reply = read(opening + text, tools, reasoning, state, **options)
        return reply.reasoning, reply.content, calls_of(reply)

    made = [OSLO, ("done", {})]
    assert reply_to(f"I need the tool.{block}") == ("I need the tool.", "", made)
    assert reply_to(f"I need the tool.{block}\nSent.") == ("I need the tool.", "\nSent.", made)
    assert reply_to(f"Maybe{draft} No, this.{block}") == (f"Maybe{draft} No, this.", "", made)
    assert reply_to(f"Maybe{block}</think>No.") == (f"Maybe{block}", "No.", [])
    assert reply_to(f"Maybe{block}", cut_short=True) == (f"Maybe{block}", "", [])
    mention = f"I could write {TOOL_CALL_PARSERS[tools].block} but will not."
    assert reply_to(mention) == (mention, "", [])


@each_format
def test_reasoning_streams_again_after_a_draft(tools):
    text = f"Maybe{write_calls(tools, [OSLO])}\n" + "No, that would be wrong.\n" * 12 + "So"
    reader = parser(tools, "deepseek-v4", "open", DECLARED)
    assert (reader.feed(text).reasoning, reader.in_reasoning) == (text, True)
    assert (reader.feed("</think>"), reader.in_reasoning) == (Delta(), False)


@each_format
def test_a_draft_is_no_call_where_reasoning_is_left_in_the_content(tools):
    thought = f"Maybe{write_calls(tools, [('done', {})])}</think>"
    reply = read(thought + write_calls(tools, [OSLO]), tools, None, "open")
    assert (reply.content, calls_of(reply)) == (thought, [OSLO])


@each_format
@pytest.mark.parametrize(
    "written",
    [
        {"arguments": {"city": "Oslo"}},
        {"input": {"city": "Oslo"}},
        {"arguments": '{"city": "Oslo"}'},
        {"arguments": {"parameters": '{"city": "Oslo"}'}},
        {"name": "find", "arguments": {"city": "Oslo"}},
    ],
)
def test_arguments_one_level_too_deep_are_unwrapped(tools, written):
    assert calls_of(read(write_calls(tools, [("find", written), ("done", {"input": {}})]), tools)) == [
        OSLO,
        ("done", {}),
    ]


@each_format
@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"properties": {"arguments": {}, "city": {}}}, {"arguments": {"city": "Oslo"}}),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"input": {}, "city": {}}}}}, {"input": {"city": "Oslo"}}),
        ({"type": "object"}, {"input": {"city": "Oslo"}}),
        (FIND, {"arguments": {"city": "Oslo"}, "days": 3}),
        (FIND, {"arguments": "Oslo"}),
    ],
)
def test_what_may_be_no_wrapper_is_left_alone(tools, schema, written):
    assert calls_of(read(write_calls(tools, [("f", written)]), tools, declared=declare(f=schema))) == [("f", written)]


@each_format
def test_a_strict_tools_sets_lose_their_repeats(tools):
    schema = {"properties": {"set": {"items": {"uniqueItems": True}}, "list": {}}}
    text = write_calls(tools, [("f", {"set": [[1, 2, 1], [1, 2, 1]], "list": [1, 1]})])
    strict = read_tools([tool("f", schema) | {"strict": True}], "tools")
    assert calls_of(read(text, tools, declared=strict)) == [("f", {"set": [[1, 2], [1, 2]], "list": [1, 1]})]


@each_format
def test_a_single_call_ends_the_reply(tools):
    text = write_calls(tools, [OSLO, ("done", {})]) + "Sent."
    assert read(text, tools, single_call=True) == Delta(calls=(CallDelta(0, "find", '{"city": "Oslo"}'),))
    reader = parser(tools, declared=DECLARED, single_call=True)
    fed = ""
    while not reader.num_closed_calls:
        reader.feed(text[len(fed)])
        fed += text[len(fed)]
    assert "Oslo" in fed
    assert "done" not in fed


@pytest.mark.parametrize(
    ("tools", "text", "content"),
    [
        ("llama3", '{"name": "find", "parameters": {"city": "Oslo"}}', ""),
        ("llama3", ' {"type": "function", "name": "find", "parameters": {"city": "Oslo"}}\n', ""),
        ("llama3", 'Here:\n\n{"name": "find", "parameters": {"city": "Oslo"}}', "Here:"),
        ("granite", '<tool_call>[{"arguments": {"city": "Oslo"}, "name": "find"}]', ""),
        ("granite", '[\n  {\n    "name": "find",\n    "arguments": {"city": "Oslo"}\n  }\n]', ""),
        ("qwen25", "<tool_call>{'name': 'find', 'arguments': {'city': 'Oslo'}}</tool_call>", ""),
        ("qwen25", '<tool_call>\n{"name": "find", "arguments": {"city": "Oslo"}\n</tool_call>', ""),
        ("qwen25", '<tool_call>\n{"name": "find", "arguments": {"city": "Oslo"}}}\n</tool_call>', ""),
        ("deepseekv3", write_calls("deepseekv31", [OSLO]), ""),
        ("deepseekv31", write_calls("deepseekv3", [OSLO]), ""),
        ("deepseekv31", f'{m.CALL}find{m.SEPARATOR}"{{\\"city\\": \\"Oslo\\"}}"{m.CALL_END}', ""),
    ],
)
def test_other_ways_of_writing_a_json_call(tools, text, content):
    reply = read(text, tools)
    assert (reply.content, calls_of(reply)) == (content, [OSLO])


@pytest.mark.parametrize("tools", ["deepseekv3", "qwen25"])
@pytest.mark.parametrize(("written", "slip"), [("\\n", "\n"), ('b"', "b")], ids=["raw newline", "lost quote"])
def test_a_slip_in_a_json_string_stays_within_its_call(tools, written, slip):
    reply = read(write_calls(tools, [("note", {"text": "a\n<i> }` b"}), OSLO]).replace(written, slip, 1), tools)
    broken, whole = reply.calls
    assert (reply.content, whole.arguments) == ("", '{"city": "Oslo"}')
    assert "<i> }` b" in broken.arguments
    assert "call" not in broken.arguments


def dsml(body):
    return f'{TAGS.invoke}f">\n{body}\n{TAGS.invoke_end}'


@pytest.mark.parametrize(
    ("tools", "text", "content", "arguments"),
    [
        ("deepseekv4", dsml('{"a": 1}'), "", {"a": 1}),
        ("deepseekv4", dsml(""), "", {}),
        ("deepseekv4", dsml(f"{TAGS.parameter}a{m.JSON_VALUE}5 o'clock{TAGS.parameter_end}"), "", {"a": "5 o'clock"}),
        ("deepseekv4", dsml(f'{TAGS.parameter}a">1{TAGS.parameter_end}'), "", {"a": "1"}),
        ("deepseekv4", dsml(f"oops{TAGS.parameter}a{m.JSON_VALUE}1{TAGS.parameter_end}"), "\noops", {"a": 1}),
        ("deepseekv4", f'<{m.DSML}tool_calls>{TAGS.invoke}f"></{m.DSML}tool_calls>after', "after", {}),
        ("deepseekv31", f"{m.CALL}f{m.SEPARATOR}{m.CALL_END}", "", {}),
        ("deepseekv3", f'{m.CALL}function{m.SEPARATOR}f\n{{"a": 1}}{m.CALL_END}', "", {"a": 1}),
        ("qwen25", '<tool_call>{"arguments": {"a": {}}, "name": "f"}</tool_call>', "", {"a": {}}),
        ("qwen25", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", {"a": 1}),
        ("qwen25", '<tool_call>\n{"name": "f"}\n</tool_call>', "", {}),
    ],
)
def test_slips_that_still_make_a_call(tools, text, content, arguments):
    reply = parse(text, tools)
    assert (reply.content, calls_of(reply)) == (content, [("f", arguments)])


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        ("deepseekv4", f"Write\n\n<{m.DSML}tool_calls> to call a tool."),
        ("qwen25", '<tool_call>{"name": 3}</tool_call>'),
        ("qwen25", '<tool_call>{"arguments": ' + "[" * 5000 + "</tool_call>"),
    ],
    ids=range(3),
)
def test_what_is_no_call_is_content(tools, text):
    assert parse(text, tools) == Delta(content=text)


strings = st.text('ab"\\\n {}<>/`门🙂', max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | strings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(strings, inner, max_size=2),
    max_leaves=4,
)
call_lists = st.lists(st.tuples(st.just("f"), st.dictionaries(st.sampled_from("abc"), values)), min_size=1, max_size=2)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(call_lists)
def test_parsers_invert_the_encoders(calls):
    for tools in TOOL_FORMATS:
        reply = parse(write_calls(tools, calls), tools)
        assert (reply.content, calls_of(reply)) == ("", calls)


def damaged_reply(rng, tools):
    """A reply with parts cut, repeated and moved, and with unique words that must all come out."""
    text = f"<think>\nr</think>\n\na{write_calls(tools, CALLS)}"
    parts = re.findall(r"<[^<>]*>|.", text, re.DOTALL) if rng.random() < 0.7 else list(text)
    for _ in range(rng.randrange(6)):
        at, other = rng.randrange(len(parts) + 1), rng.randrange(len(parts) + 1)
        parts[at : at + rng.choice([0, 1, 5])] = parts[other : other + rng.choice([0, 1, 20])]
    words = [f"WORD{index}W" for index in range(rng.randrange(4))]
    for word in words:
        parts.insert(rng.randrange(len(parts) + 1), word)
    return "".join(parts), words


def split(text, cuts):
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from(TOOL_FORMATS), st.sampled_from([None, *REASONING_PARSERS]))
def test_any_split_gives_the_same_reply(data, tools, reasoning):
    text, _ = damaged_reply(data.draw(st.randoms(use_true_random=False)), tools)
    state = data.draw(st.sampled_from(["open", "closed", "undecided"]))
    chunks = split(text, data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
    assert parse(chunks, tools, reasoning, state) == parse(text, tools, reasoning, state)


@each_format
def test_damaged_replies_lose_nothing(tools, seeds=range(60)):
    for seed in seeds:
        rng = random.Random(seed)
        text, words = damaged_reply(rng, tools)
        options = tools, rng.choice([None, *REASONING_PARSERS]), rng.choice(["open", "closed", "undecided"])
        reply = parse(text, *options)
        assert parse(list(text), *options) == reply, seed
        kept = reply.reasoning + reply.content + "".join(made.name + made.arguments for made in reply.calls)
        in_markup = "".join(re.findall(r"<[^<>\n]*>?|[\w｜▁]*>|` ?\w*", text))
        assert all(word in kept + in_markup for word in words), seed
        assert [made.index for made in reply.calls] == list(range(len(reply.calls))), seed


@each_format
def test_no_text_is_scanned_over_and_over(tools, monkeypatch):
    """Wherever a reply stalls, the scanner keeps less than a window of it, so the work is linear."""
    backlogs = []
    extend = Scanner.extend

    def measured(self, text, **ending):
        extend(self, text, **ending)
        backlogs.append(len(self._text) - len(text))

    monkeypatch.setattr(Scanner, "extend", measured)
    text = write_calls(tools, CALLS[:1])
    for length in range(0, len(text), 67):
        for filler in ("<", "\n", " ", "\\", '"', "{", TOOL_CALL_PARSERS[tools].block):
            parse([text[:length], *[filler * 700] * 2], tools, "deepseek-r1")
    assert max(backlogs) < 600
