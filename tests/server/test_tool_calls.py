"""What models really write and what agents really send, through the chat route of a real engine."""

import json
import re

import pytest

from lockstep.chat.formats.markers import DSML
from lockstep.frontend.text import FrontendSettings
from tests.agents.stand_in import StandIn, dsml
from tests.frontend.chats import DONE, FIND, ask, assistant, call_and_result, refusal, said, system, tool, user
from tests.server.process import NEXTN, SMALL, SUM, V4, Server

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
TOOLS = {"tools": [FIND, DONE], "temperature": 0, "max_tokens": 300}
OSLO = dsml(("find", {"city": "Oslo", "days": 3}))
FOUND = [("find", {"city": "Oslo", "days": 3})]


@pytest.fixture(scope="module")
def toy():
    with Server(V4, *SMALL, *NEXTN, "--enable-cache-report") as running:
        yield running.ready()
        assert "Traceback" not in running.log


def token_id(server, text):
    (id,) = server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    return id


def saying(server, text):
    """A grammar that makes the model write `text`, with its markers as tokens."""
    parts = filter(None, re.split(f"({DSML}|</?think>)", text))
    markers = (DSML, "<think>", "</think>")
    return "start: " + " ".join(f"<[{token_id(server, p)}]>" if p in markers else json.dumps(p) for p in parts)


@both_ways
@pytest.mark.parametrize(
    ("text", "reasoning", "calls"),
    [
        (dsml(("done", {})).replace(f">\n</{DSML}invoke>", "/>"), "", [("done", {})]),
        (OSLO.replace(f"Oslo</{DSML}parameter>", "Oslo"), "", FOUND),
        (f"<think>I need the tool.{OSLO}", "I need the tool.", FOUND),
        (dsml(("find", {"arguments": {"city": "Oslo", "days": 3}})), "", FOUND),
    ],
    ids=["a tag closes itself", "a closing tag is lost", "the reasoning is not closed", "arguments are too deep"],
)
def test_a_damaged_call_is_read(toy, stream, text, reasoning, calls):
    reply = said(toy, stream=stream, **TOOLS, ebnf=saying(toy, text))
    assert (reply.reasoning, reply.content, reply.finish_reason) == (reasoning, "", "tool_calls")
    assert reply.parsed_calls == calls


@both_ways
def test_a_call_ends_the_reasoning_that_the_prompt_opened(stream):
    """A grammar waits for `</think>`, so only a script can leave it out here."""
    block = dsml(("find", {"city": "Oslo", "days": 3}), block="function_calls")
    with StandIn("deepseek-v32") as server:
        server.play(f"I need the tool.{block}", f"Perhaps{block}</think>No.", f"Perhaps{block} or else")
        made = said(server, stream=stream, **TOOLS, enable_thinking=True)
        drafted = said(server, stream=stream, **TOOLS, enable_thinking=True)
        cut = said(
            server, stream=stream, tools=[FIND], max_tokens=len(server.encode(f"Perhaps{block}")), enable_thinking=True
        )
    assert (made.reasoning, made.parsed_calls, made.finish_reason) == ("I need the tool.", FOUND, "tool_calls")
    assert (drafted.reasoning, drafted.content, drafted.calls) == (f"Perhaps{block}", "No.", [])
    assert (cut.reasoning, cut.calls, cut.finish_reason) == (f"Perhaps{block}", [], "length")


@both_ways
def test_a_call_that_was_cut_short_goes_back_in(toy, stream):
    grammar = saying(toy, OSLO)
    tokens = [
        entry["token"] for entry in ask(toy, **TOOLS, ebnf=grammar, logprobs=True)["choices"][0]["logprobs"]["content"]
    ]
    max_tokens = next(count for count in range(len(tokens)) if "Osl" in "".join(tokens[: count + 1]))
    cut = said(toy, stream=stream, **TOOLS | {"max_tokens": max_tokens}, ebnf=grammar)
    ((_, arguments),) = cut.calls
    assert (arguments[:10], cut.finish_reason) == ('{"city": "', "length")

    body = {"messages": [user("Hi"), *call_and_result(arguments, "Bad JSON.")], "tools": [FIND]}
    assert said(toy, stream=stream, **body, max_tokens=1).finish_reason in ("length", "stop")
    assert arguments in toy.post("/detokenize", tokens=toy.post("/tokenize", **body)["tokens"])["text"]


def test_a_system_message_on_every_turn_keeps_the_earlier_turns_cached(toy):
    messages = [system("Be brief.")]
    num_previous_tokens = 0
    for turn in range(4):
        messages += [user(f"Turn {turn}. {SUM * 20}"), system(f"{9 - turn} steps remain.")]
        usage = ask(toy, messages=messages, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= num_previous_tokens - 256
        num_previous_tokens = usage["prompt_tokens"]
        tokens = toy.post("/tokenize", messages=messages)["tokens"]
        assert tokens[-2:] == [token_id(toy, "<｜Assistant｜>"), token_id(toy, "</think>")]
        messages.append(assistant("Yes."))
    assert num_previous_tokens > 1500


@both_ways
@pytest.mark.parametrize("content", ["", None])
def test_a_template_that_searches_the_content_gets_a_bare_call(tmp_path, stream, content):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{% if m.role == 'assistant' and '</think>' in m['content'] %}"
        "{{ m['content'].split('</think>')[-1] }}{% elif m['content'] is not none %}{{ m['content'] }}{% endif %}"
        "{% for call in m.tool_calls or [] %}<｜tool▁calls▁begin｜>{{ call.function.name }} "
        "{{ call.function.arguments }}{% endfor %}"
        "{% if m.role == 'tool' %}<｜tool▁outputs▁end｜>{% endif %}{% endfor %}"
    )
    messages = [user("Hi"), *call_and_result('{"city": "Oslo"}', "Sun.", content=content)]
    with StandIn("deepseek-v3", frontend=FrontendSettings(chat_template=str(template))) as server:
        assert said(server, stream=stream, messages=messages, tools=[FIND]).finish_reason == "stop"
    assert re.search("find .*Oslo.*Sun", server.prompt)


def mail_tool(**function):
    properties = {"to": {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 8}, "urgent": {"enum": [1, 2]}}
    made = tool("mail", properties, **function)
    made["function"]["parameters"]["required"] = ["to", "urgent"]
    return made


@both_ways
def test_a_keyword_that_cannot_be_enforced_leaves_the_rest_in_force(toy, stream):
    body = TOOLS | {"tools": [mail_tool()], "tool_choice": "required", "parallel_tool_calls": False}
    ((name, arguments),) = said(toy, stream=stream, **body).parsed_calls
    assert (name, arguments["urgent"] in (1, 2), len(arguments["to"]) <= 8) == ("mail", True, True)


def test_a_strict_schema_that_cannot_be_enforced_is_refused_by_name(toy):
    message = refusal(toy, tools=[DONE, mail_tool(strict=True)])["message"]
    assert ("mail" in message, "pattern" in message) == (True, True)
    schema = {"type": "integer", "minimum": 1, "maximum": 1, "not": {"const": 2}}
    formats = [{"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}} for strict in (True, False)]
    error = refusal(toy, response_format=formats[0])
    assert (error["param"], "'not'" in error["message"]) == ("response_format", True)
    assert said(toy, stream=False, response_format=formats[1]).content == "1"


PICK = tool("pick", {"n": {"enum": [7]}})
PICK["function"]["parameters"]["required"] = ["n"]


def urge_to_call(server):
    """Makes the toy, which never calls by itself, open a call wherever it may."""
    return {"logit_bias": {token_id(server, "<"): 60, token_id(server, DSML): 100}, "parallel_tool_calls": False}


@both_ways
def test_tools_and_a_response_format_allow_a_call_or_an_answer(toy, stream):
    answer = {"type": "json_schema", "json_schema": {"schema": {"const": {"ok": True}}}}
    body = TOOLS | {"tools": [PICK], "response_format": answer}
    answered = said(toy, stream=stream, **body, logit_bias={token_id(toy, "{"): 100})
    assert (answered.content, answered.calls) == ('{"ok": true}', [])
    assert said(toy, stream=stream, **body, **urge_to_call(toy)).parsed_calls == [("pick", {"n": 7})]
    forced = said(toy, stream=stream, **body, tool_choice="required", parallel_tool_calls=False)
    assert forced.parsed_calls == [("pick", {"n": 7})]


def test_a_strict_tool_leaves_an_answer_free(toy):
    strict = PICK | {"function": PICK["function"] | {"strict": True}}
    body = {"messages": [user(SUM)], "temperature": 0, "max_tokens": 20, "tools": [strict]}
    ids = toy.post("/tokenize", **body)["tokens"]
    free = toy.post("/generate", input_ids=ids, sampling_params={"temperature": 0, "max_new_tokens": 20})
    assert said(toy, stream=False, **body).content == free["text"]


@both_ways
@pytest.mark.parametrize("mode", ["strict", "auto", "required"])
def test_a_call_that_opens_keeps_to_strict_and_allowed_tools(toy, stream, mode):
    body = TOOLS | {"tools": [PICK | {"function": PICK["function"] | {"strict": True}}]}
    if mode != "strict":
        body["tools"] = [DONE, *body["tools"], FIND]
        body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("pick")]}}
    assert said(toy, stream=stream, **body, **urge_to_call(toy)).parsed_calls == [("pick", {"n": 7})]
    assert (
        ask(toy, **body | {"max_tokens": 0})["usage"]["prompt_tokens"]
        == toy.post("/tokenize", messages=[user("Hi")], tools=body["tools"])["count"]
    )


def test_ignore_eos_goes_with_a_strict_tool(toy):
    body = TOOLS | {"tools": [PICK | {"function": PICK["function"] | {"strict": True}}], "ignore_eos": True}
    assert said(toy, stream=False, **body | {"max_tokens": 40}).num_tokens == 40
    assert said(toy, stream=False, **body, **urge_to_call(toy)).parsed_calls == [("pick", {"n": 7})]


def test_a_strict_answer_holds_a_set(toy):
    schema = {"type": "array", "items": {"enum": ["a"]}, "minItems": 1, "maxItems": 3, "uniqueItems": True}
    answer = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    bias = {token_id(toy, "]"): -50}
    replies = [said(toy, stream=stream, response_format=answer, logit_bias=bias) for stream in (False, True)]
    assert [json.loads(reply.content) for reply in replies] == [["a"], ["a"]]


def test_a_single_call_has_the_same_tokens_at_any_depth(server, plain):
    call = "<｜tool▁call▁begin｜>done<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    ids = server.post("/tokenize", prompt=f"<｜tool▁calls▁begin｜>{call * 2}", add_special_tokens=False)["tokens"]
    body = TOOLS | {"ebnf": "start: " + " ".join(f"<[{id}]>" for id in ids), "logprobs": True}
    fast, slow = (ask(each, **body, parallel_tool_calls=False)["choices"][0] for each in (server, plain))
    assert fast["logprobs"] == slow["logprobs"]
    assert "".join(entry["token"] for entry in fast["logprobs"]["content"]) == f"<｜tool▁calls▁begin｜>{call}"
    assert (len(fast["message"]["tool_calls"]), fast["finish_reason"]) == (1, "tool_calls")
