"""A reply is the same however the core's tokens are grouped into steps."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from lockstep.chat.stops import Stops
from lockstep.chat.tokenizer import Tokenizer
from lockstep.frontend.job import Job, Thinking
from lockstep.frontend.reply import Reply
from lockstep.protocol.errors import EngineError, RequestError
from lockstep.protocol.messages import Finish, Request, Sampling, Scored, Update
from tests.server.process import V3

TOY = Tokenizer(Path(V3))
EOS, PAD, THINK, THINK_END = 1, 2, 757, 758
WORDS = ["the fox", " 北京", "🙂", "\n", "<｜▁pad▁｜>", "<think>", "</think>"]


def new_reply(stops=(), thinking=None):
    request = Request(id="0", input_ids=[0], sampling=Sampling(stop_token_ids=(EOS,)))
    job = Job(request=request, stops=Stops(stops), skipped=TOY.special_ids, thinking=thinking)
    return Reply(job, TOY, rid="r", index=0, arrived_at=0)


def play(reply, ids, sizes):
    """Feed `ids` in blocks of the given sizes and then of one. Returns the text as a stream would have sent it."""
    sent, sizes = [], iter(sizes)
    while not reply.finish_reason:
        size = next(sizes, 1)
        block, ids = ids[:size], ids[size:]
        update = Update(
            id="0",
            output=[Scored(id, -id / 7) for id in block],
            verified=True,
            num_drafts=7,
            num_accepted=len(block) - 1,
            finish=None if ids else Finish("stop" if block[-1] == EOS else "length"),
        )
        reply.apply(update, 0)
        sent.append(reply.read().text)
    return "".join(sent)


@given(
    st.lists(st.sampled_from(WORDS), min_size=1).map("".join),
    st.booleans(),
    st.lists(st.sampled_from(["fox 北", "x\n", "京🙂", "🙂🙂", "he", "<｜▁pad▁｜>"]), max_size=2),
    st.lists(st.integers(1, 8)),
)
def test_blocks_end_where_single_tokens_do(text, with_eos, stops, sizes):
    ids = TOY.encode(text, add_special_tokens=False) + [EOS] * with_eos
    single, grouped = (new_reply(stops, Thinking(THINK, THINK_END, False)) for _ in range(2))
    assert play(grouped, ids, sizes) == play(single, ids, []) == grouped.text
    for view in ("tokens", "finish_reason", "matched_stop", "reasoning_tokens"):
        assert getattr(grouped, view) == getattr(single, view)
    assert grouped.acceptance.num_passes + grouped.acceptance.num_accepted == len(grouped.tokens)
    assert not any(stop in grouped.text for stop in stops)
    assert "\ufffd" not in grouped.text


def test_a_stop_string_wins_over_a_later_end_in_the_same_block():
    reply, ids = new_reply(["fox"]), TOY.encode("the fox ran", add_special_tokens=False)
    assert play(reply, [*ids, EOS], [99]) == "the "
    assert (reply.matched_stop, TOY.decode(reply.token_ids)) == ("fox", "the fox")


def test_a_skipped_token_can_be_a_stop_string():
    reply = new_reply(["<｜▁pad▁｜>"])
    play(reply, [50, PAD, 51], [3])
    assert (reply.token_ids, reply.matched_stop) == ([50, PAD], "<｜▁pad▁｜>")


def test_reasoning_is_counted_only_where_it_opens_the_reply():
    for ids, is_open, count in (
        ([50, THINK_END, 51], True, 2),
        ([THINK, 50, THINK_END, THINK, 51], False, 3),
        ([50, THINK, 51, THINK_END], False, 0),
    ):
        reply = new_reply(thinking=Thinking(THINK, THINK_END, is_open))
        play(reply, ids, [])
        assert reply.reasoning_tokens == count


def test_the_cores_error_aborts_the_reply():
    reply = new_reply()
    reply.apply(Update(id="0", finish=Finish("error", "overflow")), 0)
    assert (reply.finish_reason, type(reply.error), str(reply.error)) == ("abort", EngineError, "overflow")


def test_an_error_keeps_its_kind_on_the_way_from_the_core():
    for error in (RequestError("a dead end"), EngineError("overflow")):
        reply = new_reply()
        reply.apply(Update(id="0", finish=Finish.of(error)), 0)
        assert (type(reply.error), str(reply.error)) == (type(error), str(error))
