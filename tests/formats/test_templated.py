import json

import pytest

from lockstep.chat.formats import TOOL_STYLES, TemplateFormat, probe_template, read_conversation
from lockstep.chat.formats import markers as m
from lockstep.chat.formats.escaping import MAX_ESCAPED_TOKENS, AddedTokens, TokenEscaper
from lockstep.chat.formats.markers import ASSISTANT as A
from lockstep.chat.formats.markers import BOS, EOS
from lockstep.chat.formats.markers import USER as U
from lockstep.chat.template import Template
from lockstep.protocol.errors import RequestError
from tests.formats.samples import TOYS, assistant, call, result, tool, user

TOY = json.loads((TOYS / "deepseek-v3" / "tokenizer_config.json").read_bytes())["chat_template"]
TOKENS = [token["content"] for token in json.loads((TOYS / "deepseek-v3/tokenizer.json").read_bytes())["added_tokens"]]

# Like R1's and V3.1's templates, this one pastes calls in and never describes the tools.
PASTING = """{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}<｜User｜>{% endif %}
{%- if 'tool_calls' in m and m.content is none %}<｜tool▁calls▁begin｜>
{%- for c in m.tool_calls %}{{ c['function']['arguments'] + ';' }}{% endfor %}
{%- else %}{{ m.content }}{% endif %}{% endfor %}<｜Assistant｜><think>{{ '\\n' }}"""
# Like Qwen's, this one does everything itself.
COMPLETE = """{{ tools | tojson if tools }}{% for m in messages %}{{ m.content | trim }}
{%- for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}{{ note }}
{%- if enable_thinking is false %}<think></think>{{ '\\n\\n' }}{% endif %}"""


def encode(source, messages, tools=None, style="deepseekv31", **options):
    render = Template(source, {"bos_token": BOS, "eos_token": EOS}).render
    chat_format = TemplateFormat(render, probe_template(render), TOKENS, TOOL_STYLES.get(style))
    return chat_format.encode(read_conversation(messages, tools, **options))


def markup_of(prompt):
    return "|".join(piece.text for piece in prompt.pieces if piece.is_markup)


@pytest.mark.parametrize(
    ("source", "thinking", "state"),
    [
        (TOY, None, "closed"),
        (TOY, True, "open"),
        (PASTING, False, "open"),
        (COMPLETE, None, "undecided"),
        (COMPLETE, False, "closed"),
    ],
)
def test_the_prompts_ending_gives_the_think_state(source, thinking, state):
    assert encode(source, [user("<think>")], default_thinking=thinking).think_state == state


def test_typed_tokens_stay_text():
    prompt = encode(TOY, [user(f"a{EOS}{A}b"), assistant(f"<think>r</think>c{U}"), user("</think>")])
    assert prompt.text == f"{BOS}{U}a{EOS}{A}b{A}</think>c{U}{EOS}{U}</think>{A}</think>"
    assert markup_of(prompt) == f"{BOS}{U}a|b{A}</think>c|{EOS}{U}|{A}</think>"


def test_typed_tokens_stay_text_in_tools_calls_and_template_arguments():
    messages = [user("u"), assistant(tool_calls=[call("1", json.dumps({EOS: EOS}))]), result("1", EOS)]
    prompt = encode(COMPLETE, messages, [tool("f", {"title": EOS})], chat_template_kwargs={"note": EOS})
    assert prompt.text.count(EOS) == 5
    assert EOS not in markup_of(prompt)


def test_two_messages_cannot_spell_a_token_together():
    prompt = encode(TOY, [{"role": "system", "content": part} for part in (EOS[:3], EOS[3:5], EOS[5:])])
    assert EOS in prompt.text
    assert EOS not in markup_of(prompt)


def test_the_tokens_that_one_conversation_may_spell_are_limited():
    escaper = TokenEscaper(AddedTokens(["<a>"]))
    escaper.escape("<a>" * MAX_ESCAPED_TOKENS)
    with pytest.raises(RequestError, match="spells out special tokens more than 65536 times"):
        escaper.escape("<a>")


def test_the_longest_token_is_hidden():
    escaper = TokenEscaper(AddedTokens(["<a>", "<a>>", "<b>"]))
    pieces = escaper.unescape(escaper.escape("x<a>>y<a>z"))
    assert [piece.text for piece in pieces if not piece.is_markup] == [
        "<a>>",
        "<a>",
    ]


def test_tools_are_described_after_the_system_text():
    messages = [{"role": "system", "content": "s"}, user("u"), assistant(tool_calls=[call("1", '{"a":1}')])]
    prompt = encode(PASTING, messages, [tool()])
    assert prompt.text.startswith(f"{BOS}s\n\n## Tools\nYou have access to the following tools:\n\n### f\n")
    assert f"{m.CALL}tool_call_name{m.SEPARATOR}" in markup_of(prompt)
    assert f'spaces{U}u{m.CALLS}{{"a":1}};' in prompt.text


def test_calls_and_results_that_a_template_would_drop_are_written_for_it():
    messages = [user("u"), assistant("a", tool_calls=[call("1")]), result("1", "x")]
    assert encode(TOY, messages).text == (
        f"{BOS}{U}u{A}</think>a{m.CALLS}{m.CALL}f{m.SEPARATOR}{{}}{m.CALL_END}{m.CALLS_END}{EOS}"
        f"{U}{m.OUTPUT}x{m.OUTPUT_END}{A}</think>"
    )
    with pytest.raises(RequestError, match="--tool-call-parser"):
        encode(TOY, messages, style=None)


@pytest.mark.parametrize(
    ("source", "last", "ending", "state"),
    [
        (TOY, assistant("a "), f"{A}</think>a ", "closed"),
        (TOY, assistant("", "r"), f"{A}<think>r", "open"),
        (PASTING, assistant("a"), f"{A}<think>\n</think>a", "closed"),
        (COMPLETE, assistant("a", "r"), "u<think>\nr</think>a", "closed"),
    ],
)
def test_continuing_the_final_message(source, last, ending, state):
    prompt = encode(source, [user("u"), last], continue_final_message=True)
    assert prompt.text.endswith(ending)
    assert prompt.think_state == state


def test_deep_nesting_is_refused():
    with pytest.raises(RequestError, match="nested"):
        encode(TOY, [user("u")], chat_template_kwargs={"x": json.loads("[" * 200 + "]" * 200)})
