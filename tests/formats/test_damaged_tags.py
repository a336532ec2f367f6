"""Replies with one damaged tag. Each tag of a reply is damaged in every way that is listed here."""

import re
from itertools import islice, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.chat.formats.markers import DSML
from lockstep.chat.parsers.spelling import OTHER_BRACKETS
from tests.formats.samples import DECLARED, DSML_FORMATS, TOOL_FORMATS, calls_of, each_format, parse, read, write_calls

CALLS = [("find", {"city": "Oslo", "days": 3}), ("done", {}), ("note", {"tags": ["x"], "text": "Ja </b>"})]
TAG = re.compile(rf"</?{DSML}[^>]*>|<｜tool[^>]*>|</?tool_call>|<\|\w+\|>")
MARKUP = re.compile(r"[｜|▁]|DSML|</?(?!b>)\w*$|<(?!/b>)|invoke|param|tool|call|name=|string=|```|python")
RESPELLINGS = [
    # Another release's.
    ("tool_calls", "function_calls"),
    ("function_calls", "tool_calls"),
    (DSML, DSML + " "),
    (DSML + " ", DSML),
    ("<|tool_call|>", "<tool_call>"),
    ("<tool_call>", "<|tool_call|>"),
    ("tool_call>", "function_call>"),
    ("▁calls▁", "▁call▁"),
    ("▁call▁", "▁calls▁"),
    # Misspelt.
    (DSML, ""),
    (DSML, f"｜{DSML}｜"),
    (DSML, "|DSML|"),
    (DSML, "DSML｜"),
    (DSML, "｜DSML"),
    (DSML, "｜dsml｜"),
    (DSML, "｜DMSL｜"),
    (DSML, "dsml:"),
    (DSML, "｜ DSML ｜"),
    (DSML, "｜DSMLL｜"),
    (f"/{DSML}", "｜/DSML｜"),
    ("</", "<//"),
    (">", "\n>"),
    ("parameter>", "parameter>>"),
    ("invoke>", "invoke>>"),
    ("end｜>", "end｜>>"),
    (f"/{DSML}", f"{DSML}/"),
    ("｜", "|"),
    ("▁", "_"),
    ("▁", " "),
    ("_", ""),
    ("_", "-"),
    ("_", " "),
    ("calls", "call"),
    ("calls", "cals"),
    ("call", "Call"),
    ("call>", "calls>"),
    ("tool", "tol"),
    ("invoke", "invok"),
    ("invoke", "INVOKE"),
    ("invoke", "invocation"),
    ("invoke", "function"),
    ("invoke", "tool_call"),
    ("parameter", "paramter"),
    ("parameter", "parameters"),
    ("parameter", "param"),
    ("parameter", "arg"),
    (f"</{DSML}parameter", f"</{DSML}invoke"),
    (f"</{DSML}invoke", f"</{DSML}parameter"),
    ("</", "<"),
    ("<", ""),
    ("<", "< "),
    (f"<{DSML}", f"</{DSML}"),
    (">", " >"),
    # With odd attributes.
    (">", ' id="1">'),
    ('"', "'"),
    ('"', ""),
    ('"', '\\"'),
    ('="', "="),
    ('">', ">"),
    ('" ', " "),
    ('" ', '"'),
    ('" ', '", '),
    ('" ', '"\n  '),
    ("=", " = "),
    ("=", ":"),
    ("=", ""),
    (" name=", "="),
    (" name=", "  Name="),
    (" name=", " nme="),
    (" name=", ' id="1" name='),
    (' string="true"', ""),
    (' string="false"', ""),
    ("string=", "str="),
    ("string=", "type="),
    ("true", "True"),
    ("true", "false"),
    ("false", "true"),
    ('"true">', '"true"/>'),
]


def respelt(tag):
    """Versions of a tag that leave no doubt about what was meant."""
    versions = {tag.replace(old, new) for old, new in RESPELLINGS}
    versions.add(re.sub(r'"(\w+)"', r"“\1”", tag))
    versions.add(re.sub(r'( name="\w+")( string="\w+")', r"\2\1", tag))
    return sorted(versions - {tag})


def shortened(tag):
    return [tag[:length] for length in range(len(tag))]


def slipped(tag):
    """Every version of a tag with one slip, except in the letters of a name, which could then mean another."""
    name = re.search(r'(?<=name=")\w+', tag)
    in_name = range(name.start(), name.end()) if name else ()
    versions = {opening + tag[1:-1] + closing for opening, closing in OTHER_BRACKETS}
    for place in range(1, len(tag)):
        before, rest = tag[:place], tag[place:]
        is_beside_name = place in in_name or place - 1 in in_name
        versions.update(before + added + rest for added in ('\n<>"/ ' if is_beside_name else 'x\n<>"/ '))
        if not is_beside_name:
            versions.add(before[:-1] + rest[0] + before[-1] + rest[1:])
        if place not in in_name and len(rest) > 1:
            versions.add(before + rest[1:])
            if not is_beside_name and place + 1 not in in_name:
                versions.update(before + other + rest[1:] for other in "x\n>")
    # A value may well end in "<", or begin with ">".
    return sorted(versions - {tag, "<" + tag, tag + ">"})


def damaged(text, damage):
    for tag in TAG.finditer(text):
        for version in damage(tag[0]):
            yield tag[0], version, text[: tag.start()] + version + text[tag.end() :]


@each_format
def test_a_misspelt_tag_changes_nothing(tools):
    for _, version, text in damaged("Hi." + write_calls(tools, CALLS), respelt):
        reply = parse(text, tools, declared=DECLARED)
        assert (reply.content.strip(), calls_of(reply)) == ("Hi.", CALLS), version


@each_format
def test_a_tag_that_is_missing_or_cut_short_changes_nothing(tools):
    for tag, version, text in damaged("Hi." + write_calls(tools, CALLS), shortened):
        expected = CALLS
        if '"done"' in tag and '"d' not in version:  # Nothing is left to tell which tool that was.
            expected = [CALLS[0], CALLS[2]]
        reply = parse(text, tools, declared=DECLARED)
        assert (reply.content.strip(), calls_of(reply)) == ("Hi.", expected), (tag, version)


@each_format
@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_one_slip_anywhere_in_a_tag_changes_nothing(tools, stride):
    for _, version, text in islice(damaged("Hi." + write_calls(tools, CALLS), slipped), 0, None, stride):
        reply = parse(text, tools, declared=DECLARED)
        assert (reply.content.strip(), calls_of(reply)) == ("Hi.", CALLS), version


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from(DSML_FORMATS))
def test_the_marker_never_gets_out_whatever_replaces_a_stretch_of_a_tag(data, tools):
    text = "Hi." + write_calls(tools, CALLS)
    tag = data.draw(st.sampled_from(list(TAG.finditer(text))))
    start = data.draw(st.integers(tag.start() + tag[0].index(DSML) + len(DSML), tag.end()))
    end = data.draw(st.integers(start, tag.end()))
    reply = read(text[:start] + data.draw(st.text('ab_ \n<>/="', max_size=4)) + text[end:], tools)
    assert "DSML" not in repr(reply), text[start:end]


values = st.text("xyZ1 \n\"'\\{}[]é>", max_size=6)
call_lists = st.lists(
    st.tuples(st.just("find"), st.fixed_dictionaries({"city": values}, optional={"days": st.integers(0, 9)}))
    | st.tuples(st.just("note"), st.fixed_dictionaries({"tags": st.lists(values, max_size=2), "text": values}))
    | st.just(("done", {})),
    min_size=1,
    max_size=3,
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from(TOOL_FORMATS), call_lists)
def test_no_markup_gets_out_under_any_one_damaged_tag_and_any_chunking(data, tools, calls):
    text = "Hi." + write_calls(tools, calls)
    tag = data.draw(st.sampled_from(list(TAG.finditer(text))))
    damage = data.draw(st.sampled_from([respelt, shortened, slipped]))
    text = text[: tag.start()] + data.draw(st.sampled_from(damage(tag[0]))) + text[tag.end() :]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
    reply = parse([text[start:end] for start, end in pairwise([0, *cuts, len(text)])], tools, declared=DECLARED)
    assert reply == parse(text, tools, declared=DECLARED)
    assert not MARKUP.search(reply.content + "".join(made.name + made.arguments for made in reply.calls)), text


@each_format
@pytest.mark.parametrize("before", ["", pytest.param("Hi.", marks=pytest.mark.slow)])
def test_a_reply_cut_anywhere_leaks_nothing_and_passes_for_no_other_call(tools, before):
    text = before + write_calls(tools, CALLS)
    whole = parse(text, tools, declared=DECLARED).calls
    for length in range(len(before), len(text)):
        reply = parse(text[:length], tools, declared=DECLARED, cut_short=True)
        assert reply.content.strip() == before, text[:length]
        for made, full in zip(reply.calls, whole, strict=False):
            assert made.name == full.name, text[:length]
            assert full.arguments.startswith(made.arguments), text[:length]


QUOTES = [
    "a < b and b > c <",
    "</",
    "> quoted <",
    "[a]\n/",
    "<td>\ncalls>\n</td>",
    "<b>\n</b>\n",
    "\n indented\n\n",
    "</parameter>",
    '<invoke name="find">\n<parameter name="days">3</parameter>\n</invoke>\n',
    '<tool_call>\n{"name": "done", "arguments": {}}\n</tool_call>',
    "<｜tool▁call▁end｜> ``` </think>",
    f"the {DSML} token",
    "open with <§tool_calls> and close with </§tool_calls> always",
    'write <§invoke name="done"> and then </§invoke>',
    'write <§parameter name="x" string="true"> first',
    "close with `</§parameter>` always",
    'so: <§parameter name="x" string="true">1</§parameter> is one',
    'An example:\n<§tool_calls>\n<§invoke name="find">\n<§parameter name="tags" string="true">x</§parameter>\n'
    "</§invoke>\n</§tool_calls>\n",
]


@pytest.mark.parametrize("tools", ["deepseekv3", "deepseekv4", "deepseekv41", "qwen25", "llama3"])
def test_a_value_that_quotes_tags_stays_intact(tools):
    for quote in QUOTES:
        value = quote.replace("§", DSML)
        calls = [("note", {"text": value, "tags": [value]}), ("done", {})]
        reply = read(write_calls(tools, calls), tools)
        assert (reply.content, calls_of(reply)) == ("", calls)


@each_format
@pytest.mark.parametrize(
    "text",
    [
        "x < y, <b>z</b> <\n<tools> <param name='a'>1</param>\n\n",
        f"Write `<{DSML}tool_calls>` or <｜tool▁calls▁begin｜> or <tool_call> or <|python_tag|> to call.",
        f'The tag <{DSML}invoke name="done"> opens a call.',
        '```xml\n<tool_calls>\n<invoke name="done">\n</invoke>\n</tool_calls>\n```',
        '```json\n{"name": "done", "arguments": {}}\n```',
        '{"name": "Bob", "arguments": {"a": [{"name": 1}]}}',
        '[{"name": "find", "age": 3}, {"type": "x"}] and {',
    ],
    ids=range(7),
)
def test_content_that_speaks_of_calls_stays_intact(tools, text):
    reply = read(text, tools)
    assert (reply.content, reply.calls) == (text, ())


OSLO = '<§parameter name="city" string="true">Oslo'
DAYS = '<§parameter name="days" string="false">3</§parameter>'
BOTH = ("find", {"city": "Oslo", "days": 3})


@pytest.mark.parametrize("tools", DSML_FORMATS)
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('<§tool_calls>\n<§invoke name="done"/>\n<§invoke name="done" />\n</§tool_calls>', "", [("done", {})] * 2),
        (f'<§invoke name="find">\n{OSLO}\n{DAYS}\n</§invoke>', "", [BOTH]),
        (f'<§invoke name="find">\n{DAYS}\n{OSLO}</§parameter name="city">\n</§invoke name="find">', "", [BOTH]),
        (f'<§invoke name="find">\n{DAYS}\n{OSLO}</§parameter name="city" string="true">\n</§invoke>', "", [BOTH]),
        (f'<§invoke name="find">{OSLO}{DAYS}</§invoke>', "", [BOTH]),
        (f'<§invoke name="find">\r\n  {OSLO}\r\n  {DAYS}\r\n</§invoke>\r\n', "", [BOTH]),
        (f'<§invoke name="find">\n{DAYS}\n{OSLO}', "", [BOTH]),
        (f'<§invoke name="find">\n{DAYS}\n{OSLO}\n</§tool_calls>', "", [BOTH]),
        (f'<§invoke name="find">\n{DAYS}\n{OSLO}\n<§invoke name="done">', "", [BOTH, ("done", {})]),
        (f'<§invoke name="find">\n{DAYS}\n{OSLO}</§city>\n</§invoke>\nSent.', "\nSent.", [BOTH]),
        (f'<§invoke name="find">\n{DAYS}\n{OSLO}</city>\n</§invoke>', "", [BOTH]),
        (f'<§invoke name="find">\n{DAYS}\n{OSLO}</§parameter></§parameter>\n</§invoke></§invoke>', "", [BOTH]),
        (f'<§invoke name="find">\n<§parameter name="city" value="Oslo"/>\n{DAYS}\n</§invoke>', "", [BOTH]),
        (f"<§tool_calls>\n<§find>\n<§city>Oslo</§city>\n{DAYS}\n</§find>\n</§tool_calls>", "", [BOTH]),
        (f'<§invoke name="find">\n{OSLO}</§parameter>\n{DAYS}'.replace("§", "|DSML|"), "", [BOTH]),
        (f'<§calls>\n<§invoke name="find">\n{OSLO}</§parameter>\n{DAYS}'.replace("§", ""), "", [BOTH]),
        (
            '<§calls>\nFirst this.\n<§invoke name="done">\n</§invoke>\nNo more.\n</§calls>',
            "\nFirst this.\nNo more.",
            [("done", {})],
        ),
        (f'<§invoke name="find"><§invoke name="find">\n{DAYS}\n{OSLO.removesuffix("Oslo")}{OSLO}', "", [BOTH]),
        (f'ool_calls>\nvoke name="find">\nrameter name="city" string="true">Oslo</§parameter>\n{DAYS}', "", [BOTH]),
        (f'<§invoke name="find">\n{DAYS}\nstring="true">Oslo</§parameter>\n</§invoke>\n§', "", [BOTH]),
        (f'<§invoke name="find">\n<§parameter name="city" string="Oslo"/>\n{DAYS}\n</§invoke>', "", [BOTH]),
        (f'<§invoke name="find">\n<§parameter name="city" string="yes">Oslo</§parameter>\n{DAYS}', "", [BOTH]),
        (f'<§invoke name="find">\n<§parameter name="" string="true">Oslo</§parameter>\n{DAYS}', "", [BOTH]),
        (f'<§invoke name="find">\n<§parameter name="input">\n{OSLO}</§parameter>\n{DAYS}\n</§parameter>', "", [BOTH]),
        ('<§invoke name="find">\n<§arguments>{"city": "Oslo", "days": 3}</§arguments>\n</§invoke>', "", [BOTH]),
        ('<§invoke name="find">\n```json\n{"city": "Oslo", "days": 3}\n```\n</§invoke>', "", [BOTH]),
        (f"<§tool_calls>\n{DAYS}\n</§invoke>\n</§tool_calls>", '{"days": 3}', []),
    ],
)
def test_dsml_whose_meaning_is_plain(tools, text, content, calls):
    reply = read(text.replace("§", DSML), tools)
    assert (reply.content, calls_of(reply)) == (content, calls)


@pytest.mark.parametrize("tools", ["deepseekv3", "deepseekv31", "deepseekv4", "qwen25"])
def test_a_json_string_that_has_lost_its_quote_swallows_no_tag(tools):
    reply = read(write_calls(tools, [("note", {"tags": ["x"]})]).replace('"x"', '"x'), tools)
    assert (reply.content, reply.calls[0].name) == ("", "note")
    assert not re.search("[<｜]", reply.calls[0].arguments)
