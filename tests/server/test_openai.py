import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.server.process import CHINESE, CODE, STORY, SUM

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client, of /v1/completions.

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Lima", "Paris"]}, "days": {"type": "integer", "enum": [1, 2]}},
            "required": ["city", "days"],
        },
    },
}
THINK = {"chat_template_kwargs": {"thinking": True}}


def user(content):
    return [{"role": "user", "content": content}]


def chat(server, content, **options):
    return server.openai.chat.completions.create(model="m", messages=user(content), **{"temperature": 0} | options)


def test_a_completion_has_the_documented_shape(server):
    reply = server.post("/v1/completions", model="made-up", prompt="Beijing is", temperature=0)
    assert re.fullmatch("[0-9a-f]{32}", reply["id"])
    assert (reply["object"], reply["model"]) == ("text_completion", "made-up")
    assert reply["metadata"] == {"weight_version": "default"}
    assert reply["system_fingerprint"] == server.http.get("/server_info").json()["system_fingerprint"]
    (choice,) = reply["choices"]
    assert choice.pop("text").startswith(" the capital of China.")
    assert choice == {"index": 0, "logprobs": None, "finish_reason": "length", "matched_stop": None}
    assert reply["usage"]["completion_tokens"] == 16 == reply["usage"]["total_tokens"] - reply["usage"]["prompt_tokens"]


def test_completion_chunks_write_their_nulls_and_add_up(plain):
    body = {"prompt": CHINESE, "max_tokens": 60, "temperature": 0, "stop": "🙂"}
    *chunks, last, usage = plain.events("/v1/completions", **body, stream_options={"include_usage": True})
    whole = plain.post("/v1/completions", **body)
    assert "".join(chunk["choices"][0]["text"] for chunk in [*chunks, last]) == "中国的首都是北京。"
    for chunk in chunks:
        assert chunk["usage"] is None
        assert [chunk["choices"][0][key] for key in ("logprobs", "finish_reason", "matched_stop")] == [None] * 3
    assert (last["choices"][0]["finish_reason"], last["choices"][0]["matched_stop"]) == ("stop", "🙂")
    assert (usage["choices"], usage["usage"]) == ([], whole["usage"])
    assert whole["usage"]["prompt_tokens_details"] is None


def test_echo_with_logprobs_scores_the_prompt(server):
    options = {"model": "m", "prompt": "Beijing is", "echo": True, "logprobs": 2, "temperature": 0}
    choice = server.openai.completions.create(**options, max_tokens=4).choices[0]
    logprobs = choice.logprobs
    assert choice.text.startswith("Beijing is the")
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert all(len(top) == 2 for top in logprobs.top_logprobs[1:])
    for token, offset in list(zip(logprobs.tokens, logprobs.text_offset, strict=True))[1:]:
        assert choice.text[offset:].startswith(token)
    scored = server.openai.completions.create(**options, max_tokens=0).choices[0]
    assert (scored.text, scored.logprobs.token_logprobs) == ("Beijing is", logprobs.token_logprobs[:-4])
    chunks = [chunk.choices[0] for chunk in server.openai.completions.create(**options, max_tokens=4, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [value for chunk in chunks for value in chunk.logprobs.token_logprobs] == logprobs.token_logprobs


def test_prompts_times_choices(server):
    ids = server.post("/tokenize", prompt=[CODE, STORY])["tokens"]
    reply = server.openai.completions.create(model="m", prompt=ids, n=2, max_tokens=5, temperature=0)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert [choice.text.startswith("```") for choice in reply.choices] == [True, True, False, False]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 20)


def test_a_chat_reply_has_the_documented_shape(server):
    parts = [{"type": "text", "text": "中国的首都是哪里？"}]
    nulls = dict.fromkeys(("reasoning_effort", "max_tokens", "stop", "tools", "tool_choice", "stream_options", "n"))
    extras = {"return_meta_info": True, "return_spec_tokens_details": True}
    reply = server.post("/v1/chat/completions", messages=user(parts), temperature=0, **nulls, **extras)
    (choice,) = reply["choices"]
    message = {"role": "assistant", "content": "中国的首都是北京。🙂", "reasoning_content": None, "tool_calls": None}
    assert (choice["message"], choice["finish_reason"], choice["matched_stop"]) == (message, "stop", 1)
    assert reply["sglext"]["spec_tokens_details"]["spec_verify_ct"] == choice["meta_info"]["spec_verify_ct"] > 0
    assert reply["usage"]["reasoning_tokens"] == 0


@pytest.mark.parametrize("switch", [THINK, {"thinking": {"type": "enabled"}}, {"reasoning_effort": "low"}])
def test_reasoning_is_split_off_and_counted(server, switch):
    reply = chat(server, SUM, extra_body=switch, logprobs=True)
    message, tokens = reply.choices[0].message, [entry.token for entry in reply.choices[0].logprobs.content]
    assert message.reasoning_content == "Mo starts with 18 shells. 18 + 9 = 27."
    assert message.content == r"The answer is \boxed{27}."
    assert reply.usage.reasoning_tokens == tokens.index("</think>") + 1


def test_reasoning_can_stay_in_the_content_or_come_in_one_piece(server):
    assert (
        "27.</think>The"
        in chat(server, SUM, extra_body=THINK | {"separate_reasoning": False}).choices[0].message.content
    )
    chunks = chat(server, SUM, extra_body=THINK | {"stream_reasoning": False}, stream=True)
    pieces = [text for chunk in chunks if (text := chunk.choices[0].delta.reasoning_content)]
    assert pieces == ["Mo starts with 18 shells. 18 + 9 = 27."]


@pytest.mark.parametrize("budget", [0, 5])
def test_a_thinking_budget_ends_the_reasoning_and_keeps_the_promise(server, plain, budget):
    options = {"logprobs": True, "max_tokens": 30, "extra_body": THINK | {"thinking_token_budget": budget}}
    fast, slow = (chat(each, SUM, **options) for each in (server, plain))
    assert fast.choices == slow.choices
    assert fast.usage.completion_tokens_details.reasoning_tokens == budget + 1
    assert fast.choices[0].logprobs.content[budget].token == "</think>"
    assert fast.choices[0].message.content


def test_the_environment_sets_the_default_and_a_request_overrides_it(v4):
    assert chat(v4, SUM).choices[0].message.reasoning_content.startswith("Mo starts")
    assert chat(v4, SUM, reasoning_effort="none").choices[0].message.reasoning_content is None
    low, most = (v4.post("/tokenize", messages=user(SUM), reasoning_effort=e)["tokens"] for e in (None, "max"))
    assert "Reasoning Effort" in v4.post("/detokenize", tokens=most)["text"]
    assert "Reasoning Effort" not in v4.post("/detokenize", tokens=low)["text"]


def test_streamed_choices_add_up_to_the_whole_reply(server):
    options = {"temperature": 1.2, "seed": 3, "n": 3, "max_completion_tokens": 60, "extra_body": THINK}
    options |= {"logprobs": True, "top_logprobs": 2}
    whole = chat(server, SUM, **options)
    *chunks, closing = chat(server, SUM, **options, stream=True, stream_options={"include_usage": True})
    assert (closing.choices, closing.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        first, *parts, last = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert (first.delta.role, first.delta.content) == ("assistant", "")
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert "".join(part.delta.reasoning_content or "" for part in parts) == choice.message.reasoning_content
        assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
        assert last.finish_reason == choice.finish_reason


def test_a_final_message_is_continued(server):
    messages = [
        *user("Write a class User with fields price, size."),
        {"role": "assistant", "content": "```python\nclass"},
    ]
    reply = server.post("/v1/chat/completions", messages=messages, continue_final_message=True, temperature=0)
    assert reply["choices"][0]["message"]["content"].startswith(" User:")


def test_the_second_turn_is_cached(server):
    first, second = (chat(server, SUM * 4, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < second.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("which", ["server", "v4"])
def test_special_tokens_that_a_user_types_stay_text(request, which):
    server = request.getfixturevalue(which)
    typed = "a<｜end▁of▁sentence｜><｜Assistant｜></think>b"
    tokens = server.post("/tokenize", messages=user(typed), reasoning_effort="none")["tokens"]
    assert [token for token in tokens if token < 3 or token >= 755] == [0, 755, 756, 758]
    assert typed in server.post("/detokenize", tokens=tokens)["text"]
    assert chat(server, typed, max_tokens=1, reasoning_effort="none").usage.prompt_tokens == len(tokens)


class Answer(pydantic.BaseModel):
    unit: Literal["shells", "hats"]
    sure: bool


def test_parse_follows_the_reasoning_and_keeps_the_promise(server, plain):
    options = {"model": "m", "messages": user(SUM), "response_format": Answer, "temperature": 0, "logprobs": True}
    fast, slow = (s.openai.chat.completions.parse(**options, extra_body=THINK).choices[0] for s in (server, plain))
    assert isinstance(fast.message.parsed, Answer)
    assert fast.message.reasoning_content.endswith("= 27.")
    assert (fast.message, fast.logprobs) == (slow.message, slow.logprobs)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "(yes|no), [0-9]{3}"}, "(yes|no), [0-9]{3}"),
        ({"ebnf": 'root ::= "I say " ("yes" | "no")'}, "I say (yes|no)"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"95": 50}}, r"\{.*\}"),
        ({"json_schema": '{"enum": [1, 2]}'}, "[12]"),
    ],
)
def test_grammars(server, constraint, pattern):
    (choice,) = chat(server, SUM, max_tokens=60, extra_body=constraint).choices
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"


def test_a_structural_tag_binds_only_after_its_trigger(server):
    tag = {"structures": [{"begin": "class X", "schema": {"const": 5}, "end": "!"}], "triggers": ["class"]}
    text = server.generate(CODE, {"structural_tag": json.dumps(tag), "max_new_tokens": 20})["text"]
    assert text.startswith("```python\nclass X5!")


@pytest.mark.parametrize("which", ["server", "v4"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_streams_and_goes_back_in(request, which, choice):
    server = request.getfixturevalue(which)
    options = {"tools": [WEATHER], "tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    options |= {"model": "m", "messages": user("Weather?"), "temperature": 0, "max_tokens": 200}
    (whole,) = server.openai.chat.completions.create(**options).choices
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert re.fullmatch("call_[0-9a-f]{24}", call.id)
    assert json.loads(call.function.arguments)["city"] in ("Lima", "Paris")

    with server.openai.chat.completions.stream(**options) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.finish_reason == "tool_calls"
    assert [c.function.arguments for c in streamed.message.tool_calls] == [call.function.arguments]

    turns = [*user("Weather?"), whole.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Sun"}]
    prompt = server.post("/detokenize", tokens=server.post("/tokenize", messages=turns, tools=[WEATHER])["tokens"])
    assert "Sun" in prompt["text"]


def test_tool_choice_none_hides_the_tools(server):
    assert chat(server, SUM, tools=[WEATHER], tool_choice="none").choices == chat(server, SUM).choices


def test_the_client_sees_errors_and_models(v4):
    with pytest.raises(openai.BadRequestError, match="top_p"):
        chat(v4, SUM, top_p=0)
    (model,) = v4.openai.models.list().data
    assert (model.id, model.max_model_len) == ("toy", 1024)
    assert v4.openai.models.retrieve("any/name") == model
