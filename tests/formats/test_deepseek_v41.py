import json
import random

import pytest

from lockstep.chat.dialect import ChatSettings, Dialect
from lockstep.chat.formats.content import IMAGE_NOTE
from lockstep.chat.formats.markers import ASSISTANT as A
from lockstep.chat.formats.markers import BOS, EOS
from lockstep.chat.formats.markers import SYSTEM as S
from lockstep.chat.formats.markers import USER as U
from lockstep.chat.parsers import Selection
from lockstep.chat.tokenizer import Tokenizer
from lockstep.protocol.errors import RequestError
from tests.formats.samples import FIND, TOYS, assistant, call, result, system, tool, user

TOY = TOYS / "deepseek-v41"
V41 = Dialect(ChatSettings(), json.loads((TOY / "config.json").read_bytes()), Tokenizer(TOY))
IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


def prompt(messages, tools=None, **options):
    return V41.render(V41.read(messages, tools, **options)).text


def effort_line(number):
    return f"Reasoning Effort: {number} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"


def test_the_format_and_the_parsers_are_chosen_unaided():
    assert V41.selection == Selection("deepseek-v41", "deepseek-v41", "deepseekv41")


@pytest.mark.parametrize(
    ("effort", "number"),
    [(None, 75), ("minimal", 50), ("low", 50), ("medium", 75), ("high", 75), ("xhigh", 75), ("max", 100), (1, 1)],
)
def test_thinking_opens_with_the_effort(effort, number):
    text = prompt([system("s"), user("u")], reasoning_effort=effort, thinking={"type": "enabled"})
    assert text == f"{BOS}{S}{effort_line(number)}s{U}u{A}<think>"


@pytest.mark.parametrize("effort", [0, 101, True, 1.5, "75"])
def test_an_effort_off_the_scale_is_refused(effort):
    with pytest.raises(RequestError, match=r"reasoning_effort .* from 1 to 100"):
        prompt([user("u")], reasoning_effort=effort)


def test_the_system_marker_opens_every_system_message_and_nothing_else():
    assert prompt([user("u")]) == prompt([user("u")], reasoning_effort="none") == f"{BOS}{U}u{A}</think>"
    messages = [system("a"), system("b"), user("u"), assistant("x", "dropped"), system("c")]
    assert prompt(messages, reasoning_effort="low") == (
        f"{BOS}{S}{effort_line(50)}a{S}b{U}u{A}</think>x{EOS}{S}c{A}<think>"
    )


def test_tools_and_calls():
    calls = [call("1", '{"city": "Oslo", "days": 3}', "find"), call("2", "{}", "done")]
    text = prompt([user("u"), assistant(tool_calls=calls), result("1", "x"), result("2", "y")], [tool("done")])
    assert text.startswith(f"{BOS}{S}\n\n## Tools\n\n")
    assert '\n\n{"name": "done", "description": "d", "parameters": {}}\n\n' in text
    assert text.replace("｜DSML｜", "§").endswith(
        '</think>\n\n<§ calls>\n<§ invoke name="find">\n<§ parameter name="city" string="true">Oslo</§ parameter>\n'
        '<§ parameter name="days" string="false">3</§ parameter>\n</§ invoke>\n'
        f'<§ invoke name="done">\n\n</§ invoke>\n</§ calls>{EOS}'
        f"{U}<tool_result>x</tool_result>\n\n<tool_result>y</tool_result>{A}</think>"
    )


def test_a_new_image_is_refused_on_every_protocol_and_an_old_one_is_not():
    with pytest.raises(RequestError, match=r"messages\[0\].content\[0\] .* image input is not supported"):
        prompt([user(IMAGE)], note_new_images=True)
    assert IMAGE_NOTE in prompt([user(IMAGE), assistant("a"), user("u")])
    assert IMAGE_NOTE in prompt([user("u"), assistant(tool_calls=[call("1")]), result("1", IMAGE)])


def random_request(rng):
    def content():
        return rng.choice(["a", " b\n", "门 <c>", [{"type": "text", "text": text} for text in "de"]])

    def late_system():
        return [system(rng.choice([content(), ""])) for _ in range(rng.choice([0, 0, 1, 2]))]

    messages = [*late_system(), user(content()), *late_system()]
    for turn in range(rng.randrange(4)):
        arguments = ["{}", '{"city": "Å\\n", "days": 3}', '{"a": [{"b": null}], "c": 1.5}', '{"city": "', "[1]"]
        calls = [call(f"{turn}.{index}", rng.choice(arguments)) for index in range(rng.randrange(3))]
        text = rng.choice([content(), "", None]) if calls else content()
        messages.append(assistant(text, rng.choice(["r", None]), **({"tool_calls": calls} if calls else {})))
        messages += [result(made["id"], content()) for made in rng.sample(calls, len(calls))]
        messages += late_system()
        messages += [user(content()) for _ in range(rng.randrange(3) if calls else rng.randrange(1, 3))]
    bare = {"type": "function", "function": {"parameters": FIND, "strict": False, "name": "bare"}}
    return {
        "messages": messages,
        "tools": rng.choice([None, [tool("f", FIND)], [bare, tool("f", FIND)]]),
        "reasoning_effort": rng.choice(["none", "minimal", "low", "medium", "high", "xhigh", "max"]),
    }


def test_prompts_equal_those_of_deepseeks_own_package(seeds=range(300)):
    recipe = pytest.importorskip("deepseek_recipe", reason="deepseek-recipe is not installed")
    for seed in seeds:
        request = random_request(random.Random(seed))
        converted = recipe.ChatCompletionRequest({"model": "DeepSeek-V4.1-Flash", **request}).convert(
            recipe.ConversionOptions()
        )
        assert prompt(**request) == recipe.DeepseekV41Encoding().render_conversation(converted.conversation).prompt, (
            seed
        )
