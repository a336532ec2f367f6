"""What agents send back: every part of it reaches the prompt, and adding to it leaves the prompt's start alone."""

import importlib.util
import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from lockstep.chat.dialect import ChatSettings, Dialect
from lockstep.chat.formats.content import IMAGE_NOTE
from lockstep.chat.template import Template
from lockstep.chat.tokenizer import Tokenizer
from lockstep.protocol.errors import RequestError
from tests.formats.samples import (
    DECLARED,
    FIND,
    TOYS,
    assistant,
    call,
    parse,
    result,
    system,
    tool,
    user,
    write_calls,
)

TOKENIZER = Tokenizer(TOYS / "deepseek-v3")
TOOLS = [tool("find", FIND), tool("done")]
THINK = {"thinking": {"type": "enabled"}}

# Each of these has a habit of a published template. All move system text to the start, or keep only the last.
_START = "{{ bos_token }}{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | join }}"
_LAST_SYSTEM = "{{ (messages | selectattr('role', '==', 'system') | list | last or {}).content }}"
_TURNS = """{% set seen = namespace(call=false) %}{% for m in messages if m.role != 'system' %}<{{ m.role }}>ASSISTANT\
{% endfor %}<assistant>"""
_CALLS = "<｜tool▁calls▁begin｜>{% for c in m.tool_calls %}{{ '```json' + c.function.arguments }}{% endfor %}"
HABITS = {
    "calls only without content": _START
    + _TURNS.replace("ASSISTANT", "{% if m.content is none %}" + _CALLS + "{% else %}{{ m.content }}{% endif %}"),
    "fails on null": _LAST_SYSTEM + _TURNS.replace("ASSISTANT", "{{ m.content.split('</think>')[-1] }}" + _CALLS),
    "text only beside the first calls": _START
    + _TURNS.replace(
        "ASSISTANT",
        "{% if not (m.tool_calls and seen.call) %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}{% set seen.call = true %}" + _CALLS + "{% endif %}",
    ),
}
# Other people's templates, which the package trl has copies of, and the parser that each needs.
PUBLISHED = {
    **dict.fromkeys(["deepseekv3", "deepseekv3_v2", "deepseekv3_v3", "deepseekv3_v4"], "deepseekv3"),
    **dict.fromkeys(["deepseek_r1_distill", "deepseek_r1_distill_v2"], "deepseekv3"),
    **dict.fromkeys(["deepseekv3_v5", "deepseekv3_v6"], "deepseekv31"),
    **dict.fromkeys(["llama3_1", "llama3_2"], "llama3"),
    **dict.fromkeys(["qwen2_5", "qwen3"], "qwen25"),
}


def published_template(name):
    package = importlib.util.find_spec("trl")
    file = Path(package.origin).parent / "chat_templates" / f"{name}.jinja" if package else None
    if file is None or not file.exists():
        pytest.skip("the published templates come with trl, which is not installed or lacks this one")
    return file


def dialect_of(template):
    return Dialect(ChatSettings(chat_template=template and str(template)), {"model_type": "any"}, TOKENIZER)


@pytest.fixture(
    scope="module",
    params=[
        *("deepseek-v32", "deepseek-v4", "deepseek-v41", "toy", *HABITS, *PUBLISHED),
        pytest.param("granite", marks=pytest.mark.hub),
    ],
)
def dialect(request, tmp_path_factory):
    name = request.param
    if name == "toy":
        return Dialect(ChatSettings(), {"model_type": "deepseek_v3"}, TOKENIZER)
    if name in HABITS:
        file = tmp_path_factory.mktemp("template") / "chat.jinja"
        file.write_text(HABITS[name])
        return dialect_of(file)
    if name == "granite":
        chosen = dialect_of(hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer_config.json"))
    else:
        chosen = dialect_of(published_template(name) if name in PUBLISHED else name)
    assert chosen.selection.tool_call_parser == PUBLISHED.get(name, name.replace("-", ""))
    return chosen


def prompt(dialect, messages, tools=TOOLS, **options):
    return dialect.render(dialect.read(messages, tools, **options)).text


def in_order(text, words):
    places = [text.find(word) for word in words]
    return -1 not in places and places == sorted(places)


def test_every_turns_text_calls_and_results_reach_the_prompt(dialect):
    for num_calls in (1, 2):
        for texts in ([None, "", "text2"], ["text0", "text1", None]):
            messages = [system("first0"), system("second0"), user("question0")]
            words = ["first0", "second0", "question0"]
            for turn, text in enumerate(texts):
                ids = [f"{turn}x{index}" for index in range(num_calls)]
                messages.append(assistant(text, tool_calls=[call(id, f'{{"city": "city{id}"}}', "find") for id in ids]))
                messages += [result(id, f"result{id}") for id in ids]
                words += [*filter(None, [text]), *(f"city{id}" for id in ids), *(f"result{id}" for id in ids)]
            text = prompt(dialect, messages)
            assert in_order(text, words), text
            assert "None" not in text


def test_r1_0528s_bare_call_is_rendered_as_its_template_renders_empty_content():
    file = published_template("deepseekv3_v2")
    messages = [user("u"), {"role": "assistant", "content": "", "tool_calls": [call("1")]}, result("1", "x")]
    template = Template(file.read_text(), TOKENIZER.named_tokens)
    expected = template.render({"messages": messages, "add_generation_prompt": True})
    for content in ("", None):
        messages[1]["content"] = content
        assert prompt(dialect_of(file), messages, None) == expected


def test_a_system_message_on_every_turn_leaves_the_earlier_turns_alone(dialect):
    messages = [system("rules"), user("question"), system("9 remain.")]
    for turn in range(4):
        before = prompt(dialect, messages)
        note = system(f"{turn} remain.")
        if turn == 0:
            messages += [assistant(tool_calls=[call("1")]), result("1", "found"), note]
        elif turn == 1:
            messages += [assistant(tool_calls=[call("2"), call("3")]), note, result("2", "x"), result("3", "found2")]
        elif turn == 2:
            messages += [assistant("answer"), note | {"role": "developer"}, user("onward")]
        else:
            messages += [assistant("answer"), note]
        after = prompt(dialect, messages)
        assert after.startswith(before[: before.rindex("remain.")]), after
        assert after.count("remain.") == turn + 2
    assert in_order(
        after, ["question", "9 remain.", "found", "0 remain.", "found2", "1 remain.", "2 remain.", "onward"]
    )
    reply_opening = prompt(dialect, [user("question")]).rpartition("question")[2]
    assert after.endswith("3 remain." + reply_opening)


def test_results_and_system_text_are_no_new_user_turn_to_v32():
    messages = [user("u"), assistant(None, "thought", tool_calls=[call("1")]), result("1", "x"), system("9 remain.")]
    assert "<think>thought</think>" in prompt(dialect_of("deepseek-v32"), messages, **THINK)


def test_a_deferred_tool_is_described_once_where_it_is_referred_to(dialect):
    deferred = tool("hidden", {"title": "its schema"}) | {"defer_loading": True}
    reference = {"type": "tool_reference", "tool_name": "hidden"}
    messages = [user("question"), assistant(tool_calls=[call("1")]), result("1", [reference, reference])]
    before = prompt(dialect, messages[:1])
    assert prompt(dialect, messages[:1], [deferred, *TOOLS]) == before
    after = prompt(dialect, messages, [TOOLS[0], deferred, TOOLS[1]])
    assert after.startswith(before[: before.rindex("question")])
    assert after.count("its schema") == 1
    assert "hidden" in [made.name for made in dialect.read(messages, [deferred, *TOOLS]).all_tools]


def test_a_string_and_a_list_of_one_part_are_alike(dialect):
    def conversation(wrap):
        calls = assistant(wrap("a"), tool_calls=[call("1")])
        return [system(wrap("s")), user(wrap("u")), calls, result("1", wrap("x")), system(wrap("t"))]

    def as_list(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    assert prompt(dialect, conversation(as_list)) == prompt(dialect, conversation(str))


@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": "',
        "[1]",
        "null",
        "Oslo",
        '{"a": "\\ud800"}',
        '{"a": NaN}',
        "[" * 5000,
        '{"a":' * 200 + "1" + "}" * 200,
    ],
    ids=range(8),
)
def test_no_arguments_end_a_conversation(dialect, arguments):
    text = prompt(dialect, [user("u"), assistant(tool_calls=[call("1", arguments)]), result("1", "x")])
    assert arguments in text or json.dumps(arguments) in text


def test_a_reply_cut_anywhere_is_accepted_back(dialect):
    tools = dialect.selection.tool_call_parser
    text = "Hm.</think>Hi." + write_calls(tools, [("find", {"city": 'Å"', "days": [3]}), ("done", {})])
    replies = {
        parse(text[:length], tools, "deepseek-v4", "open", DECLARED, cut_short=True) for length in range(len(text) + 1)
    }
    for reply in replies:
        calls = [call(str(made.index), made.arguments, made.name) for made in reply.calls]
        answer = assistant(reply.content or None, reply.reasoning, tool_calls=calls)
        history = [user("u"), answer, *(result(made["id"], "failed") for made in calls), user("Again.")]
        assert in_order(prompt(dialect, history, **THINK), [*(["failed"] if calls else []), "Again."])


def test_thinking_and_refusal_parts_are_kept():
    v4 = dialect_of("deepseek-v4")
    parts = [{"type": "thinking", "thinking": "r"}, {"type": "refusal", "refusal": "No."}]
    expected = prompt(v4, [user("u"), assistant("No.", "r"), user("v")], **THINK)
    for message in (assistant(parts), assistant(parts, "r", refusal="No."), assistant(None, "r", refusal="No.")):
        assert prompt(v4, [user("u"), message, user("v")], **THINK) == expected


def test_an_image_becomes_a_note_unless_it_is_what_is_being_asked_about():
    v4 = dialect_of("deepseek-v4")
    image = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    looked = [user("u"), assistant(tool_calls=[call("1")])]
    for messages in (
        [user(image), assistant("a"), user("u")],
        [*looked, result("1", image)],
        [*looked, result("1", "attached"), user(image)],
    ):
        assert f"See {IMAGE_NOTE}" in prompt(v4, messages)
    assert IMAGE_NOTE in prompt(v4, [user(image)], note_new_images=True)
    with pytest.raises(RequestError, match=r"messages\[2\].content\[1\] is an image"):
        prompt(v4, [user("u"), assistant("a"), user(image), system("s")])
