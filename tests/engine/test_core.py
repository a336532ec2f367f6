"""One request's limits, stops, grammars and faults, and that they stay that request's own."""

import json
import re
from contextlib import nullcontext

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace
from tokenizers import Tokenizer

from lockstep.engine import constraints
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import Grammar, LogprobQuery
from tests.engine.driving import TOYS, Reply, golden, overlapping, request, run, run_alone, start
from tests.engine.overflow import OVERFLOWING_TOKEN, overflowing_toy
from tests.parallel.threads import ranks

TOY = "deepseek-v3"
CODE = golden(TOY)[0]
STORY = next(case for case in golden(TOY) if case["kind"] == "story")["input_ids"]
TOKENIZER = Tokenizer.from_file(str(TOYS / TOY / "tokenizer.json"))
EOS = 1


@pytest.fixture(autouse=True)
def no_mask_is_late(monkeypatch):
    """Or a loaded machine would change how many drafts are accepted."""
    monkeypatch.setattr(constraints, "_MIN_PATIENCE_SECONDS", 60)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=["own pace", "overlap"])
def core(request, device):
    if request.param == "overlap" and device == "cuda":
        pytest.skip("a GPU always overlaps")
    with overlapping() if request.param == "overlap" else nullcontext():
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
        ({"logit_bias": {5: float("-inf")}}, "logit_bias"),
        ({"logit_bias": {5: -1e39}}, "logit_bias"),
        ({"repetition_penalty": 1e-40}, "repetition_penalty"),
        ({"min_new_tokens": 1, "stop_token_ids": tuple(range(768))}, "whole vocabulary"),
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
    core = start(overflowing_toy(tmp_path), device=device, speculative_algorithm="NEXTN")
    good = request("good", CODE["input_ids"], max_new_tokens=20)
    bad = request("bad", [*CODE["input_ids"], OVERFLOWING_TOKEN] * 3, temperature=1.0, top_p=0.9, frequency_penalty=1.0)
    masked = request("masked", bad.input_ids, grammar=Grammar(LLMatcher.grammar_from_regex("[0-9]+")))
    failed, failed_masked, served = run(core, [bad, masked, good])
    assert (failed.output, failed.finish.reason, failed.finish.fault) == ([], "error", "engine")
    assert failed_masked == failed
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
    assert broken.finish.fault == "request"


def forced_grammar(tokens, ending=""):
    """A grammar that spells out exactly these tokens."""
    return "start: " + " ".join(f"<[{token}]>" for token in tokens) + ending


def cornered_requests(temperature):
    """Requests that are left without a legal token after 1 to 8 tokens, which the drafter is good at guessing."""
    requests = []
    for length in range(1, 9):
        tokens = CODE["output_ids"][:length]
        for name, source, min_new_tokens in (
            ("short", forced_grammar(tokens), 20),
            ("dead end", forced_grammar(tokens, " NOTHING\nNOTHING: /a/ & /b/"), 0),
        ):
            sampling = {"stop_token_ids": (EOS,), "min_new_tokens": min_new_tokens, "temperature": temperature}
            requests.append(request(f"{name} {length}", CODE["input_ids"], grammar=Grammar(source), seed=3, **sampling))
    return requests


def assert_cornered(requests, replies):
    for asked, reply in zip(requests, replies, strict=True):
        length = int(asked.id.split()[-1])
        assert reply.tokens == CODE["output_ids"][:length]
        assert (reply.finish.reason, reply.finish.fault) == ("error", "request")
        assert f"after {length} tokens" in reply.finish.message
        assert ("min_new_tokens is 20" if asked.sampling.min_new_tokens else "no text") in reply.finish.message


@pytest.mark.parametrize("temperature", [0.0, 0.5])
def test_a_row_without_a_legal_token_yields_none_at_any_depth(core, plain, temperature):
    requests = cornered_requests(temperature)
    expected = run(plain, requests)
    assert_cornered(requests, expected)
    for depth in range(1, 6):
        replies = run(core, [replace(item, depth=depth) for item in requests])
        assert replies == expected
        assert any(sum(reply.accepted) for reply in replies)


@pytest.mark.parametrize("settings", [{"tp_size": 2}, {"kernel_backend": "reference"}], ids=["ranks", "reference"])
def test_a_row_without_a_legal_token_yields_none_in_other_engines(settings):
    requests = cornered_requests(0.5)[:8]
    tiny_top_p = request("top_p", CODE["input_ids"], temperature=1.0, top_p=1e-60, max_new_tokens=3)
    with ranks(TOY, dtype="float32", speculative_algorithm="NEXTN", **settings) as core:
        assert_cornered(requests, run(core, requests))
        assert run(core, [tiny_top_p])[0].tokens == CODE["output_ids"][:3]


def test_min_new_tokens_keeps_a_grammar_going_where_it_can(core, plain):
    requests = [
        constrained("longer", LLMatcher.grammar_from_regex("[0-9]+"), min_new_tokens=7, logit_bias={EOS: 100.0}),
        constrained("exact", forced_grammar([50, 51, 52]), min_new_tokens=3),
        constrained("cut", forced_grammar([50, 51, 52], " NOTHING\nNOTHING: /a/ & /b/"), max_new_tokens=3),
    ]
    longer, exact, cut = replies = run(core, requests)
    assert replies == run(plain, requests)
    assert (len(longer.tokens), longer.finish.reason) == (8, "stop")
    assert TOKENIZER.decode(longer.tokens).isdecimal()
    assert (exact.tokens, exact.finish.reason) == ([50, 51, 52, EOS], "stop")
    assert (cut.tokens, cut.finish.reason) == ([50, 51, 52], "length")


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_most_extreme_penalties_and_biases_leave_the_legal_token(core, temperature):
    extreme = {"repetition_penalty": 1e-20, "frequency_penalty": 2.0, "logit_bias": {50: -1e9, EOS: 1e9}}
    asked = constrained(0, forced_grammar([50] * 6), min_new_tokens=6, temperature=temperature, **extreme)
    assert run(core, [asked])[0].tokens == [50] * 6 + [EOS]


@pytest.mark.parametrize(
    "sampling", [{"grammar": Grammar(forced_grammar([50]))}, {"stop_token_ids": (0,), "min_new_tokens": 1}]
)
def test_an_illegal_token_is_not_committed_even_if_it_has_the_only_finite_logit(monkeypatch, sampling):
    core = start(TOY, disable_cuda_graph=True, kernel_backend="reference")
    sample = core.runner.ops.sample

    def overflow_and_sample(logits, *arguments):
        logits[:, 1:] = -torch.inf
        sample(logits, *arguments)

    monkeypatch.setattr(core.runner.ops, "sample", overflow_and_sample)
    (reply,) = run(core, [request(0, STORY, **sampling)])
    assert (reply.tokens, reply.finish.reason, reply.finish.fault) == ([], "error", "engine")
