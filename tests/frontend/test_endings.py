"""Stop strings skip the reasoning, and `parallel_tool_calls: false` ends a reply with its call."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.chat.parsers import REASONING_PARSERS
from lockstep.chat.stops import Stops
from lockstep.frontend.endings import TextWatcher
from lockstep.frontend.job import Job, Parsing
from lockstep.protocol.messages import Request
from tests.agents.stand_in import Script, dsml
from tests.frontend.chats import DONE, FIND, said

THINK = {"reasoning_effort": "low"}
both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
@pytest.mark.parametrize("stop", [{"stop": "fox"}, {"stop_regex": "f.x"}, {"stop": ["fox", "think", "n</"]}])
def test_a_stop_matches_in_the_answer_alone(scripted, stream, stop):
    scripted.play("the fox ran</think>a fox and a hen")
    reply = said(scripted, stream=stream, **THINK, **stop)
    assert (reply.reasoning, reply.content) == ("the fox ran", "a " if "stop" in stop else "a fox")


def test_reasoning_that_is_not_parsed_is_text_like_any_other(scripted):
    scripted.play("the fox ran</think>a hen")
    assert said(scripted, stream=False, **THINK, stop="fox", separate_reasoning=False).content == "the "


@both_ways
def test_the_closing_tag_itself_can_be_a_stop(scripted, stream):
    scripted.play("the fox ran</think>a hen")
    reply = said(scripted, stream=stream, **THINK, stop="</think>")
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("the fox ran", "", "stop")


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "</th", "ink>", "<th", "\n", " ", "a", "b", "a\nb"])),
    st.sampled_from(list(REASONING_PARSERS.values())),
    st.sampled_from(["open", "closed", "undecided"]),
    st.sampled_from(["\n", "ab", "think", " "]),
)
def test_a_stop_cuts_the_parsed_answer_and_nothing_else(pieces, reasoning, think_state, stop):
    parsing = Parsing(reasoning=reasoning, think_state=think_state)
    job = Job(request=Request(id="", input_ids=[0]), stops=Stops([stop]), skipped=frozenset(), parsing=parsing)
    watcher = TextWatcher(job)
    text = ""
    for piece in [*pieces, "."]:  # The last settles whatever was undecided.
        text += watcher.push(piece, may_stop=True)
        if watcher.matched_stop:
            break
    else:
        text += watcher.flush()
    whole = parsing.new_parser().feed("".join(pieces) + ".", final=True)
    cut = parsing.new_parser().feed(text, final=True)
    assert (cut.reasoning, cut.content) == (whole.reasoning, whole.content.partition(stop)[0])


@both_ways
@pytest.mark.parametrize("tokens_per_step", [1, 4, 1000])
def test_a_reply_ends_with_its_only_call(scripted, stream, tokens_per_step):
    text = "Looking." + dsml(("find", {"city": "Oslo"}), ("done", {}))
    scripted.play(Script(text, tokens_per_step))
    reply = said(scripted, stream=stream, tools=[FIND, DONE], parallel_tool_calls=False)
    assert (reply.content, reply.finish_reason) == ("Looking.", "tool_calls")
    assert reply.parsed_calls == [("find", {"city": "Oslo"})]
    ids = scripted.encode(text)
    assert "</｜DSML｜invoke>" in scripted.decode(ids[: reply.num_tokens])
    assert "</｜DSML｜invoke>" not in scripted.decode(ids[: reply.num_tokens - 1])


def test_a_call_that_is_only_drafted_does_not_end_the_reply(scripted):
    draft = "Perhaps" + dsml(("done", {}))
    scripted.play(f"{draft}</think>No need.")
    reply = said(scripted, stream=True, **THINK, tools=[FIND, DONE], parallel_tool_calls=False)
    assert (reply.reasoning, reply.content, reply.calls) == (draft, "No need.", [])


@both_ways
def test_a_call_that_a_stop_string_cuts_is_not_reported_as_whole(scripted, stream):
    scripted.play(dsml(("find", {"city": "Oslo or Lima"})))
    reply = said(scripted, stream=stream, tools=[FIND], stop=" or ")
    assert (reply.content, reply.calls, reply.finish_reason) == ("", [("find", '{"city": "Oslo')], "stop")


def test_a_call_cut_at_any_token_leaks_no_markup(scripted):
    text = "Looking." + dsml(("find", {"city": "Oslo"}))
    for max_tokens in range(len(scripted.encode("Looking.")), len(scripted.encode(text))):
        scripted.play(text)
        content = said(scripted, stream=False, tools=[FIND], max_tokens=max_tokens).content
        assert content.rstrip("\n") == "Looking."
