"""A full context: the errors that agents act on, shortened replies, and `--allow-auto-truncate`."""

import re
from itertools import pairwise

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.chat.formats import DeepseekV4Format, DeepseekV32Format, read_conversation
from lockstep.frontend.truncation import truncate_chat
from tests.frontend.chats import (
    CHAT,
    COMPLETE,
    FIND,
    ask,
    assistant,
    call_and_result,
    chunks,
    refusal,
    system,
    user,
)

LONG = "the fox ran " * 2000
# What opencode and LiteLLM look for, and what Claude Code reads its counts from.
SGLANGS_WORDS = "requested token count exceeds the model's maximum context length"
COUNTS = re.compile(r"prompt is too long: (\d+) tokens > (\d+) maximum")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", [LONG, LONG * 8], ids=["long", "far too long"])
def test_a_chat_that_does_not_fit_gets_its_counts(scripted, text, stream):
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none", max_retries=0)
    with client, pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="m", messages=[user(text)], max_tokens=32000, stream=stream)
    count = scripted.http.post("/tokenize", json={"messages": [user(text)]}).json()["count"]
    assert raised.value.code == "context_length_exceeded"
    assert COUNTS.search(raised.value.message).groups() == (str(count), "2047")
    assert SGLANGS_WORDS in raised.value.message.lower()


@pytest.mark.parametrize(
    ("path", "body", "start"),
    [
        (CHAT, {"messages": [user(LONG * 50)]}, "prompt is too long: "),
        (CHAT, {"min_tokens": 3000}, "min_tokens is 3000"),
        (COMPLETE, {"prompt": [5] * 2048}, "prompt is too long: 2048 tokens > 2047"),
        (COMPLETE, {"prompt": [5] * 2000, "max_tokens": 49}, "max_tokens is 49, but the prompt's 2000 tokens"),
        ("/generate", {"text": LONG}, "prompt is too long"),
        ("/generate", {"sampling_params": {"max_new_tokens": 2048}}, "max_new_tokens is 2048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_overflow_has_the_words_and_the_code(scripted, path, body, start):
    error = refusal(scripted, path, **body)
    error = error.get("error", error)
    assert error["message"].startswith(start)
    assert SGLANGS_WORDS in error["message"].lower()
    assert error["code"] == "context_length_exceeded"


def test_a_prompt_that_is_not_counted_gets_a_lower_bound(scripted):
    message = refusal(scripted, messages=[user(LONG * 50)])["message"]
    assert 2048 < int(COUNTS.search(message)[1]) <= 50 * len(scripted.encode(LONG))


def test_what_just_fits_is_served(scripted):
    assert ask(scripted, COMPLETE, prompt=[5] * 2047, max_tokens=1)["usage"]["total_tokens"] == 2048
    assert ask(scripted, COMPLETE, prompt=[5] * 2048, max_tokens=0)["usage"]["total_tokens"] == 2048


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_chats_reply_is_shortened_to_fit(scripted, field):
    scripted.play(LONG)
    reply = ask(scripted, **{field: 10**30})
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (2048, "length")


def turns(count):
    pairs = ([user(f"Question {n}. " + "the fox ran " * 9), assistant(f"Answer {n}.")] for n in range(count))
    return [message for pair in pairs for message in pair]


def test_truncation_keeps_the_start_and_the_question_and_says_what_went(truncating):
    body = {"messages": [system("Be brief."), *turns(99), user("And now?")], "tools": [FIND], "max_tokens": 32000}
    whole = truncating.http.post("/tokenize", json=body).json()["count"]
    reply = ask(truncating, **body, return_meta_info=True)
    prompt = truncating.prompt
    assert prompt.startswith("<｜begin▁of▁sentence｜>Be brief.")
    assert '"name": "find"' in prompt
    assert prompt.endswith("Answer 98.<｜end▁of▁sentence｜><｜User｜>And now?<｜Assistant｜></think>")
    assert truncating.requests[-1].sampling.max_new_tokens > 200

    report = {
        "dropped_tokens": whole - reply["usage"]["prompt_tokens"],
        "dropped_messages": 2 * (99 - prompt.count("Question")),
        "shortened_messages": 0,
    }
    assert prompt.count("Question") == prompt.count("Answer ")
    assert reply["choices"][0]["truncation_details"] == reply["choices"][0]["meta_info"]["truncation_details"] == report
    assert chunks(truncating, **body)[-1]["choices"][0]["truncation_details"] == report


def test_a_chat_that_fits_is_left_whole(truncating):
    assert "truncation_details" not in ask(truncating, messages=[*turns(3), user("?")], max_tokens=9999)["choices"][0]
    assert "Question 0" in truncating.prompt


@pytest.mark.parametrize("as_result", [False, True])
def test_one_huge_message_keeps_both_its_ends(truncating, as_result):
    text = f"Start. {LONG * 5} End?"
    messages = [user("Look it up."), *call_and_result("{}", text)] if as_result else [user(text)]
    (choice,) = ask(truncating, messages=messages, max_tokens=100)["choices"]
    assert re.search(r"Start\. the .*\n\[\d+ characters left out\]\n.* End\?.*<｜Assistant｜>", truncating.prompt, re.S)
    assert 1700 < len(truncating.requests[-1].input_ids) <= 1948
    assert choice["truncation_details"]["shortened_messages"] == 1


def test_system_text_is_never_cut(truncating):
    assert refusal(truncating, messages=[system(LONG), user("Hi")])["code"] == "context_length_exceeded"


def test_a_raw_prompt_reports_its_cut_and_echoes_what_was_read(truncating):
    report = {"dropped_tokens": len(truncating.encode(LONG)) + 1 - 2047, "dropped_messages": 0, "shortened_messages": 0}
    assert ask(truncating, "/generate", text=LONG)["meta_info"]["truncation_details"] == report
    (choice,) = ask(truncating, COMPLETE, prompt=LONG, echo=True, max_tokens=0)["choices"]
    assert choice["truncation_details"] == report
    assert choice["text"] == truncating.tokenizer.decode(truncating.requests[-1].input_ids)


class Cutter:
    """Truncates in a real format, with a token for every four characters."""

    def __init__(self, chat_format, context_tokens):
        self.format = chat_format
        self.context_tokens = context_tokens
        self.num_renderings = 0

    def encode(self, conversation):
        self.num_renderings += 1
        return [0] * (self.format.encode(conversation).num_chars // 4)

    def cut(self, conversation):
        num_tokens = len(self.encode(conversation))
        if num_tokens < self.context_tokens:
            return conversation
        options = {"num_tokens": num_tokens, "context_tokens": self.context_tokens, "reply_tokens": None}
        return truncate_chat(conversation, self.encode, **options)[0]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["question", "call", "reminder"]), st.integers(0, 4000)), max_size=25),
    st.sampled_from([DeepseekV4Format(), DeepseekV32Format()]),
)
def test_whatever_is_kept_is_a_conversation_that_fits(steps, chat_format):
    messages = [system("Be brief."), user("q0")]
    for n, (kind, size) in enumerate(steps, 1):
        if kind == "question":
            messages += [assistant("Yes."), user(f"q{n}" + "." * size)]
        else:
            messages += call_and_result("{}", "r" * size, id=str(n))
        if kind == "reminder":
            messages.append(system(f"{n} steps are gone."))
    conversation = read_conversation(messages, [FIND])
    cutter = Cutter(chat_format, 1000)
    kept = cutter.cut(conversation)

    assert len(cutter.encode(kept)) < 1000
    assert (kept.messages[0], kept.tools) == (conversation.messages[0], conversation.tools)
    others = [message for message in kept.messages if message.role != "system"]
    assert others[0].role == "user"
    questions = [message.content[:3] for message in others if message.role == "user"]
    assert questions[-1] == [message["content"][:3] for message in messages if message["role"] == "user"][-1]
    assert kept.messages[-1].role == messages[-1]["role"]
    for before, after in pairwise(others):
        assert [call.id for call in before.calls] == ([after.call_id] if after.role == "tool" else [])


def test_a_growing_conversation_is_cut_in_the_same_place_for_many_turns():
    cutter = Cutter(DeepseekV4Format(), 4000)
    messages = [system("Be brief."), user("Fix the bug.")]
    prompts = []
    for n in range(150):
        messages += call_and_result("{}", f"Result {n}. " + "r" * 200, id=str(n))
        prompts.append(cutter.format.encode(cutter.cut(read_conversation(messages, [FIND]))).text)
    assert "Fix the bug." in prompts[-1]
    assert "Result 0." not in prompts[50]
    num_misses = sum(not after.startswith(before) for before, after in pairwise(prompts[50:]))
    assert num_misses <= 6


def test_the_number_of_renderings_is_logarithmic():
    cutter = Cutter(DeepseekV4Format(), 1000)
    cutter.cut(read_conversation([*turns(4000), user("And now?")]))
    assert cutter.num_renderings <= 16
