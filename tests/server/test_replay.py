"""Every reply reports its seed, and the seed gives the reply again."""

import pytest

from tests.frontend.chats import CHAT, COMPLETE, ask, chunks
from tests.server.process import STORY

# So hot that two replies are never equal by chance.
HOT = {"temperature": 20.0, "max_tokens": 12, "ignore_eos": True}
HOT_PARAMS = {"temperature": 20.0, "max_new_tokens": 12, "ignore_eos": True}


def texts(reply):
    return [choice["text"] if "text" in choice else choice["message"]["content"] for choice in reply["choices"]]


def test_each_reply_of_a_batch_is_replayed_alone_on_another_server(server, plain):
    replies = server.generate([STORY, STORY], HOT_PARAMS | {"n": 3})
    seeds = [reply["meta_info"]["sampling_seed"] for reply in replies]
    assert all(0 <= seed < 2**53 for seed in seeds)
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 6
    for reply, seed in zip(replies, seeds, strict=True):
        assert plain.generate(STORY, HOT_PARAMS | {"sampling_seed": seed})["output_ids"] == reply["output_ids"]

    params = [HOT_PARAMS | {"n": 3, "sampling_seed": seed} for seed in seeds[::3]]
    again = server.post("/generate", text=[STORY, STORY], sampling_params=params)
    assert [reply["output_ids"] for reply in again] == [reply["output_ids"] for reply in replies]


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
def test_the_seed_gives_all_choices_and_each_choice_has_its_own(server, path):
    reply = ask(server, path, **HOT, n=3)
    assert len(set(texts(reply))) == 3
    assert ask(server, path, **HOT, n=3, seed=reply["seed"])["choices"] == reply["choices"]
    assert texts(ask(server, path, **HOT, seed=reply["choices"][2]["seed"])) == texts(reply)[2:]
    assert ask(server, path, **HOT, seed=-5)["seed"] == -5


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
def test_every_chunk_of_a_stream_has_the_seed(server, path):
    streamed = chunks(server, path, **HOT)
    (seed,) = {chunk["seed"] for chunk in streamed}
    choices = [chunk["choices"][0] for chunk in streamed]
    text = "".join(choice["text"] if path == COMPLETE else choice["delta"]["content"] or "" for choice in choices)
    assert texts(ask(server, path, **HOT, seed=seed)) == [text]


def test_equal_prompts_in_a_batch_differ_unless_they_share_a_seed(server):
    body = HOT | {"prompt": [STORY, STORY]}
    reply = ask(server, COMPLETE, **body)
    assert len(set(texts(reply))) == 2
    assert ask(server, COMPLETE, **body, seed=reply["seed"])["choices"] == reply["choices"]
    assert texts(ask(server, COMPLETE, **body, seed=reply["seed"][1])) == texts(reply)[1:] * 2
