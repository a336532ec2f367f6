"""One request's limits, stops, grammars and faults, and that they stay that request's own."""

import json
import re
import threading

import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import Grammar, LogprobQuery
from lockstep.sampling.grammar import Constraint
from tests.engine.driving import TOYS, Reply, golden, request, run, run_alone, start
from tests.models.test_loading import edited

TOY = "deepseek-v3"
CODE = golden(TOY)[0]
STORY = next(case for case in golden(TOY) if case["kind"] == "story")["input_ids"]
TOKENIZER = Tokenizer.from_file(str(TOYS / TOY / "tokenizer.json"))
EOS = 1


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def core(device):
    return start(TOY, device=device, speculative_algorithm="NEXTN", speculative_num_steps=5)


@pytest.fixture(scope="module")
def plain(device):
    return start(TOY, device=device)


def test_a_limit_or_a_stop_inside_a_block_ends_the_reply_there(core):
    expected = CODE["output_ids"]
    limited = run(core, [request(n, CODE["input_ids"], max_new_tokens=n) for n in range(12)])
    assert [(reply.tokens, reply.finish.reason) for reply in limited] == [(expected[:n], "length") for n in range(12)]
    stopped = run(core, [request(n, CODE["input_ids"], stop_token_ids=(expected[n],)) for n in range(12)])
    assert [reply.tokens for reply in stopped] == [expected[: expected.index(token) + 1] for token in expected[:12]]
    assert {reply.finish.reason for reply in stopped} == {"stop"}
    assert all(sum(reply.accepted) < max(len(reply.tokens), 1) for reply in limited + stopped)


def test_min_new_tokens_holds_stops_off_for_exactly_that_long(core):
    (reply,) = run(core, [request(0, STORY, logit_bias={7: 100.0}, stop_token_ids=(7,), min_new_tokens=9)])
    assert (len(reply.tokens), reply.tokens.index(7)) == (10, 9)


def test_seeds_and_choices_matter_and_no_seed_is_a_fresh_one(core):
    variants = [{"seed": 1}, {"seed": 1}, {"seed": 2}, {"seed": 1, "choice": 1}, {"seed": 2**64 - 1}, {}, {}]
    replies = run(core, [request(i, STORY, temperature=1.0, max_new_tokens=40, **v) for i, v in enumerate(variants)])
    assert replies[0] == replies[1]
    assert len({tuple(reply.tokens) for reply in replies}) == len(variants) - 1


def test_top_and_asked_logprobs_agree_with_the_chosen_token(core):
    query = LogprobQuery(prompt_start=2, num_top=4, token_ids=tuple(range(768)))
    (reply,) = run(core, [request(0, STORY, logprobs=query, temperature=1.5, seed=0, max_new_tokens=20)])
    assert [scored.token for scored in reply.prompt] == STORY[3:]
    for scored in reply.prompt + reply.output:
        assert scored.asked[scored.token] == (scored.token, scored.logprob)
        assert list(scored.top) == sorted(scored.asked, key=lambda pair: -pair[1])[:4]
        assert torch.tensor([logprob for _, logprob in scored.asked]).exp().sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_ids": []}, "prompt is empty"),
        ({"input_ids": [768]}, "input_ids holds token 768"),
        ({"input_ids": [-1]}, "input_ids holds token -1"),
        ({"max_new_tokens": 9000}, "--max-total-tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0.0}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"logit_bias": {800: 1.0}}, "logit_bias holds token 800"),
        ({"logprobs": LogprobQuery(num_top=10**6)}, "top logprobs"),
        ({"logprobs": LogprobQuery(prompt_start=5)}, "logprob_start_len"),
    ],
)
def test_bad_requests(core, fields, message):
    with pytest.raises(RequestError, match=message):
        core.submit(request("bad", **{"input_ids": [0]} | fields))
    assert not core.busy


def test_an_abort_frees_its_pages_and_its_id_can_be_used_again_at_once(core):
    kept, dropped = (request(name, STORY, max_new_tokens=60) for name in ("kept", "dropped"))
    (expected,), replies = run_alone(core, [kept]), {"kept": Reply(), "dropped": Reply()}
    core.submit(dropped)
    core.step(), core.step()
    with pytest.raises(RequestError, match="already in flight"):
        core.submit(dropped)
    assert not core.flush_cache()
    core.abort("dropped")
    core.abort("never submitted")
    core.submit(kept)
    core.submit(dropped)
    aborted, *updates = core.step()
    while core.busy:
        updates += core.step()
    for update in updates:
        replies[update.id].add(update)
    assert aborted.finish.reason == "abort"
    assert list(replies.values()) == [expected, expected]
    assert core.flush_cache()
    assert core.stats().used_tokens == core.stats().evictable_tokens == 0


def test_a_request_that_yields_nan_fails_alone(tmp_path, device):
    folder = edited(tmp_path, tensors=lambda tensors: tensors["model.embed_tokens.weight"][700].fill_(torch.nan))
    core = start(folder, device=device, speculative_algorithm="NEXTN")
    good = request("good", CODE["input_ids"], max_new_tokens=20)
    bad = request("bad", [*CODE["input_ids"], 700] * 3, temperature=1.0, top_p=0.9, frequency_penalty=1.0)
    failed, served = run(core, [bad, good])
    assert (failed.output, failed.finish.reason) == ([], "error")
    assert [served] == run(core, [good]) == run_alone(core, [good])


def constrained(name, source, after_token=None, **sampling):
    return request(name, STORY, grammar=Grammar(source, after_token), stop_token_ids=(EOS,), seed=3, **sampling)


def test_grammars_hold_under_speculation_with_the_same_bits(core, plain):
    pattern = r"((Then|Later) the [a-z]{3,7} [a-z]{4,10} the [a-z]{3,7} [a-z]{3,7}\. ){3}[0-9]{2}"
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [1, 22]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    regex, stop = LLMatcher.grammar_from_regex(pattern), TOKENIZER.token_to_id(".")
    as_json = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    requests = [
        constrained("greedy", regex),
        constrained("sampled", regex, temperature=1.0),
        constrained("json", as_json),
        constrained("late", as_json, after_token=stop),
        request("free", STORY, max_new_tokens=40),
    ]
    greedy, sampled, whole, late, free = replies = run(core, requests)
    assert replies == run_alone(plain, requests)
    for reply in (greedy, sampled):
        assert re.fullmatch(pattern, TOKENIZER.decode(reply.tokens))
        assert 0 < sum(reply.accepted) < reply.num_drafts
    assert json.loads(TOKENIZER.decode(whole.tokens))["n"] in (1, 22)
    cut = late.tokens.index(stop) + 1
    assert late.tokens[:cut] == free.tokens[:cut]
    assert json.loads(TOKENIZER.decode(late.tokens[cut:]))["n"] in (1, 22)
    assert {reply.finish.reason for reply in replies[:4]} == {"stop"}


def test_a_broken_grammar_fails_its_own_request(core):
    broken, free = run(core, [constrained("broken", "start: ("), request("free", STORY, max_new_tokens=5)])
    assert (broken.finish.reason, free.finish.reason) == ("error", "length")
    assert "grammar" in broken.finish.message


@pytest.mark.parametrize("stuck_at", [0, 3])
def test_a_grammar_that_is_stuck_holds_up_its_own_request_only(core, monkeypatch, stuck_at):
    slow = constrained("slow", LLMatcher.grammar_from_regex(r"(Then the [a-z]{3,7}\. ){6}"))
    (expected,), released, advanced, calls = run(core, [slow]), threading.Event(), Constraint.advanced, []

    def stick(self, tokens):
        calls.append(tokens)
        assert len(calls) <= stuck_at or released.wait(60)
        return advanced(self, tokens)

    monkeypatch.setattr(Constraint, "advanced", stick)
    replies = {"slow": Reply(), "free": Reply()}
    core.submit(slow)
    core.submit(request("free", STORY, max_new_tokens=100))
    while core.busy:
        for update in core.step():
            replies[update.id].add(update)
        if replies["free"].finish and not released.is_set():
            assert replies["slow"].finish is None
            released.set()
    assert released.is_set()
    assert replies["slow"] == expected
