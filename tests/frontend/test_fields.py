"""Every field that a client sends is honoured, harmless, or refused under the name that it was sent by."""

import asyncio
import dataclasses
import json
import pickle
from contextlib import closing

import msgspec
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from lockstep.frontend.params import SamplingParams
from lockstep.frontend.prepare import Preparer
from lockstep.frontend.token_cache import TokenCache
from lockstep.frontend.turns import Turns
from lockstep.protocol.messages import Finish, ThinkingBudget
from lockstep.server.routes.openai.chat_request import ChatRequest
from lockstep.server.routes.openai.completions import CompletionRequest
from tests.agents.stand_in import Script
from tests.frontend.chats import CHAT, COMPLETE, FIND, ask, assistant, chunks, refusal, said, user

THINK = 757
THINK_END = 758
# They ask for bookkeeping or for speed, and change no reply.
HARMLESS = {
    *("metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("safety_identifier", "service_tier", "store", "user"),
}


class DeepSeekR1ThinkingBudgetLogitProcessor:
    """SGLang's clients send their class of this name."""


PROCESSOR = json.dumps({"callable": pickle.dumps(DeepSeekR1ThinkingBudgetLogitProcessor).hex()})


@pytest.mark.parametrize(
    ("sdk", "body"), [(chat_create_params, ChatRequest), (completion_create_params, CompletionRequest)]
)
def test_every_parameter_of_the_sdk_is_accounted_for(sdk, body):
    assert set(sdk.CompletionCreateParamsBase.__annotations__) <= {*body.__struct_fields__, *body.unbuilt, *HARMLESS}


@pytest.mark.parametrize(
    ("body", "thinks", "hard"),
    [
        ({}, False, False),
        ({"enable_thinking": True}, True, False),
        ({"enable_thinking": False, "reasoning_effort": "high"}, False, False),
        ({"enable_thinking": True, "chat_template_kwargs": {"thinking": False}}, False, False),
        ({"reasoning": {"effort": "high"}}, True, True),
        ({"reasoning": {"effort": "none"}}, False, False),
        ({"reasoning": {"enabled": True}}, True, False),
        ({"reasoning": {"enabled": False, "effort": "high"}}, False, False),
        ({"reasoning": {"max_tokens": 9}}, True, False),
        ({"thinking": {"type": "enabled", "effort": "high"}}, True, True),
        ({"thinking": {"type": "disabled", "budget_tokens": 9}}, False, False),
        ({"thinking_token_budget": 9}, False, False),
    ],
    ids=str,
)
def test_switches_and_efforts_reach_the_prompt(scripted, body, thinks, hard):
    ask(scripted, **body)
    assert (scripted.prompt.endswith("<think>"), "Reasoning Effort" in scripted.prompt) == (thinks, hard)


@pytest.mark.parametrize(
    "body",
    [
        {"max_thinking_tokens": 7},
        {"thinking_token_budget": 7},
        {"thinking_budget": 7},
        {"custom_params": {"thinking_budget": 7}, "custom_logit_processor": PROCESSOR},
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
        {"reasoning": {"max_tokens": 7}},
        {"chat_template_kwargs": {"thinking_budget": 7}},
        {"thinking_budget": 9, "thinking_token_budget": 7, "max_thinking_tokens": -1},
    ],
    ids=lambda body: "+".join(body),
)
def test_a_budget_in_any_spelling_reaches_the_engine(scripted, body):
    ask(scripted, enable_thinking=True, **body)
    assert scripted.requests[-1].sampling.thinking_budget == ThinkingBudget(7, THINK_END)


@pytest.mark.parametrize("budget", [-1, 10**30])
def test_a_budget_that_cannot_bind_is_none(scripted, budget):
    ask(scripted, enable_thinking=True, thinking_token_budget=budget)
    assert scripted.requests[-1].sampling.thinking_budget is None


@pytest.mark.parametrize(("prompt", "start"), [("a<think>\n", None), ("<think>a</think>b", THINK), ("a", THINK)])
def test_a_raw_prompts_budget_counts_from_where_its_reasoning_opens(scripted, prompt, start):
    ask(scripted, COMPLETE, prompt=prompt, thinking_token_budget=7)
    ask(scripted, "/generate", text=prompt, max_thinking_tokens=7)
    ask(scripted, "/generate", text=prompt, sampling_params={"custom_params": {"thinking_budget": 7}})
    budgets = {request.sampling.thinking_budget for request in scripted.requests[-3:]}
    assert budgets == {ThinkingBudget(7, THINK_END, start)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [{"reasoning": {"exclude": True}}, {"include_reasoning": False}])
def test_reasoning_can_be_left_out_of_the_reply(scripted, body, stream):
    scripted.play("Hm.</think>Yes.")
    reply = said(scripted, stream=stream, enable_thinking=True, **body)
    assert (reply.reasoning, reply.content) == ("", "Yes.")


def test_usage_has_the_details_of_the_completion(scripted):
    details = {"reasoning_tokens": len(scripted.encode("Hm.</think>"))}
    scripted.play("Hm.</think>Yes.", "Hm.</think>Yes.")
    assert ask(scripted, enable_thinking=True)["usage"]["completion_tokens_details"] == details
    last = chunks(scripted, enable_thinking=True, stream_options={"include_usage": True})[-1]
    assert last["usage"]["completion_tokens_details"] == details


def test_thinking_and_refusal_parts_reach_the_prompt(scripted):
    parts = [{"type": "thinking", "thinking": "It is rude."}, {"type": "refusal", "refusal": "I will not."}]
    ask(scripted, messages=[user("Swear."), assistant(parts), user("Why?")], tools=[FIND], enable_thinking=True)
    assert "<think>It is rude.</think>I will not." in scripted.prompt


@pytest.mark.parametrize("path", [CHAT, COMPLETE, "/generate"])
def test_priorities_and_salts_reach_the_engine(scripted, path):
    salts = [{}, {"cache_salt": "ab"}, {"extra_key": "ab"}]
    salts += [{"cache_salt": "a", "extra_key": "bc"}, {"cache_salt": "ab", "extra_key": "c"}]
    for salt in salts:
        ask(scripted, path, **salt)
    assert len({request.cache_salt for request in scripted.requests[-len(salts) :]}) == len(salts)
    assert scripted.requests[-1].priority is None
    ask(scripted, path, priority=-3)
    assert (scripted.requests[-1].priority, scripted.requests[-1].cache_salt) == (-3, "")


@pytest.mark.parametrize(("path", "field"), [(COMPLETE, "prompt"), ("/generate", "text")])
def test_a_batch_takes_a_salt_for_each_prompt(scripted, path, field):
    ask(scripted, path, **{field: ["a", "b"]}, cache_salt=["x", "y"])
    assert [request.cache_salt for request in scripted.requests[-2:]] == ["x", "y"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"max_tokens": -1}, "max_tokens"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
        (CHAT, {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"top_logprobs": 999}, "top_logprobs"),
        (CHAT, {"logit_bias": {"5": 1e30}}, "logit_bias"),
        (CHAT, {"stop": [""]}, "stop"),
        (CHAT, {"priority": 2**63}, "priority"),
        (CHAT, {"cache_salt": "x" * 2000}, "cache_salt"),
        (CHAT, {"extra_key": "x" * 2000}, "extra_key"),
        (CHAT, {"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        (CHAT, {"reasoning": {"max_tokens": -2}}, "reasoning.max_tokens"),
        (CHAT, {"thinking": {"budget_tokens": "9"}}, "thinking.budget_tokens"),
        (CHAT, {"thinking_token_budget": -2}, "thinking_token_budget"),
        (CHAT, {"custom_logit_processor": "{}"}, "custom_logit_processor"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {"type": "colour"}}}, "response_format"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "response_format"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (CHAT, {"tool_choice": "required", "tools": [FIND], "regex": "a"}, "tool_choice"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"moderation": {}}, "moderation"),
        (CHAT, {"verbosity": "low"}, "verbosity"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
        (COMPLETE, {"logprobs": -1}, "logprobs"),
        (COMPLETE, {"prompt": [99999]}, "prompt"),
        (COMPLETE, {"seed": [1, 2]}, "seed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_field_that_was_sent(scripted, path, body, param):
    error = refusal(scripted, path, **body)
    assert error["message"].startswith(param)
    assert error["param"] == param


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"max_tokens": "many"}, "max_tokens"),
        ({"messages": [5]}, "messages[0]"),
        ({"messages": None}, "messages"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"tool_choice": {"type": "custom"}}, "tool_choice.type"),
        ({"custom_params": {"a": 1}}, "custom_params"),
    ],
)
def test_a_wrong_type_has_its_param(scripted, body, param):
    assert refusal(scripted, **body)["param"] == param


def test_an_error_from_the_engine_is_in_the_clients_words_too(scripted):
    scripted.play(Script("a", ending=Finish("error", "min_new_tokens is 9: lower min_new_tokens", "request")))
    assert refusal(scripted)["message"] == "min_tokens is 9: lower min_tokens"


def test_random_seed_fixes_the_seeds_that_are_drawn(scripted):
    info = scripted.service.frontend.info

    async def draw(random_seed):
        settings = dataclasses.replace(info.settings, random_seed=random_seed)
        text = scripted.service.frontend.text
        seeded = msgspec.structs.replace(info, settings=settings)
        with closing(Preparer(text, seeded, TokenCache(text, 0), Turns(), truncate=False)) as prepare:
            return [(await prepare.completion([5], SamplingParams())).seed for _ in range(3)]

    first, again, other, unfixed = (asyncio.run(draw(random_seed)) for random_seed in (1, 1, 2, None))
    assert first == again
    assert len({*first, *other, *unfixed}) == 9
