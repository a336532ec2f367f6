"""Hits from every tier in a real engine: how much they reuse, and that they change no bit."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from lockstep.protocol.messages import LogprobQuery
from lockstep.self_check.trial import drive
from tests.engine.driving import TOYS, Reply, golden, poison, request, start
from tests.models.test_transformers import save_random_model
from tests.parallel.threads import ranks

V4_PAGE = 128
HOST = {"enable_hierarchical_cache": True}
slow = pytest.mark.slow


def disk(folder):
    return HOST | {"hicache_storage_backend": "file", "hicache_storage_path": str(folder)}


def serve(core, requests):
    """The replies, and how many of their tokens came from each tier."""
    replies = {item.id: Reply() for item in requests}
    tiers = Counter()
    for update in drive(core, requests):
        replies[update.id].add(update)
        if update.finish:
            lower = {"host": update.cached_host_tokens, "disk": update.cached_storage_tokens}
            tiers.update(lower, device=update.cached_tokens - sum(lower.values()))
    return list(replies.values()), +tiers


def probe(name, prompt, max_new_tokens=12):
    logprobs = LogprobQuery(num_top=3)
    return request(name, prompt, first_draft=True, logprobs=logprobs, max_new_tokens=max_new_tokens, seed=1)


def text(seed, length):
    return random.Random(seed).choices(range(20, 200), k=length)


def assert_every_tier_gives_the_same_bits(open_engine, prompts):
    """The drafts are compared too, since the drafter's cache travels in the same pages."""
    requests = [probe(index, prompt) for index, prompt in enumerate(prompts)]

    def assert_hits(core, tier):
        replies, tiers = serve(core, requests)
        assert replies == computed
        assert [reply.first_draft for reply in replies] == [reply.first_draft for reply in computed]
        page = core.info.settings.page_size
        assert tiers == {tier: sum((len(prompt) - 1) // page * page for prompt in prompts)}

    with open_engine() as core:
        computed, tiers = serve(core, requests)
        assert not tiers
        assert_hits(core, "device")
        core.scheduler.ledger.tree.clear()
        poison(core)
        serve(core, [probe("another", text("another", 300))])  # It takes the pages that the others had.
        assert_hits(core, "host")
    with open_engine() as restarted:
        assert_hits(restarted, "disk")


def prompts_for(toy):
    longest = max((case["input_ids"] for case in golden(toy)), key=len)
    return [longest[:300], longest[1:140]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("toy", "settings"),
    [
        ("deepseek-v3", {"speculative_algorithm": "NEXTN", "kv_cache_dtype": "fp8_e4m3"}),
        ("deepseek-v4-dspark", {"speculative_algorithm": "DSPARK"}),
        pytest.param("deepseek-v41", {"speculative_algorithm": "DSPARK"}, marks=slow),
        pytest.param("deepseek-v32", {"speculative_algorithm": "NGRAM", "page_size": 64}, marks=slow),
        pytest.param("deepseek-v4", {"speculative_algorithm": "NEXTN"}, marks=slow),
        pytest.param(
            "deepseek-v4",
            {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(TOYS / "deepseek-v3")},
            marks=slow,
        ),
    ],
)
def test_a_hit_from_any_tier_gives_the_same_bits(tmp_path, device, toy, settings):
    assert_every_tier_gives_the_same_bits(
        lambda: ranks(toy, device=device, **settings, **disk(tmp_path)), prompts_for(toy)
    )


@pytest.mark.parametrize(
    ("toy", "layout"),
    [
        ("deepseek-v4", {"tp_size": 2}),
        pytest.param("deepseek-v4", {"tp_size": 2, "attn_cp_size": 2}, marks=slow),
        pytest.param("deepseek-v41", {"tp_size": 2}, marks=slow),
        pytest.param("deepseek-v3", {"tp_size": 3, "ep_size": 3}, marks=slow),
        pytest.param("deepseek-v32", {"tp_size": 4, "attn_cp_size": 2}, marks=slow),
    ],
)
def test_ranks_with_equal_pages_keep_them_once(tmp_path, toy, layout):
    def open_engine(folder, **settings):
        return ranks(toy, speculative_algorithm="AUTO", **disk(tmp_path / folder), **settings)

    assert_every_tier_gives_the_same_bits(lambda: open_engine("several", **layout), prompts_for(toy))
    with open_engine("one") as core:
        serve(core, [probe(index, prompt) for index, prompt in enumerate([*prompts_for(toy), text("another", 300)])])
    assert len(list(tmp_path.glob("several/**/*.page"))) == len(list(tmp_path.glob("one/**/*.page")))


@slow
def test_ranks_that_divide_the_heads_keep_pages_of_their_own(tmp_path):
    save_random_model("llama", tmp_path / "model")
    assert_every_tier_gives_the_same_bits(
        lambda: ranks(tmp_path / "model", tp_size=2, **disk(tmp_path)), [[token % 50 for token in text(0, 70)]]
    )


@pytest.mark.parametrize(
    "change",
    [
        {"speculative_algorithm": "NONE"},
        pytest.param({"dtype": "float16"}, marks=slow),
        pytest.param({"json_model_override_args": {"rms_norm_eps": 1e-3}}, marks=slow),
    ],
)
def test_a_server_whose_pages_would_differ_does_not_find_them_on_the_disk(tmp_path, caplog, change):
    settings = {"speculative_algorithm": "NEXTN", **disk(tmp_path)}
    requests = [probe(0, text(0, 70))]
    serve(start("deepseek-v3", **settings), requests)
    assert not serve(start("deepseek-v3", **settings | change), requests)[1]
    assert "damaged" not in caplog.text


def test_damaged_files_change_no_bit(tmp_path, caplog):
    core = start("deepseek-v4", **disk(tmp_path))
    requests = [probe(0, text(0, 400))]
    computed, _ = serve(core, requests)
    for path in list(tmp_path.rglob("*.page")):
        path.write_bytes(path.read_bytes()[:-64] + b"\xfe" * 64)
        assert core.flush_cache()
        poison(core)
        assert serve(core, requests)[0] == computed
    assert "is damaged" in caplog.text


@pytest.mark.parametrize("num_conversations", [30, pytest.param(300, marks=slow)])
def test_every_v4_conversation_hits_on_its_second_turn(num_conversations):
    prompts = [text(number, 270) for number in range(num_conversations)]
    num_tokens = 300 * num_conversations

    def second_turns(**settings):
        core = start("deepseek-v4", max_running_requests=2, **settings)
        first, _ = serve(core, [probe(index, prompt, 2) for index, prompt in enumerate(prompts)])
        turns = [prompt + reply.tokens + text("more", 10) for prompt, reply in zip(prompts, first, strict=True)]
        replies, tiers = serve(core, [probe(index, turn, 2) for index, turn in enumerate(turns)])
        assert [reply.cached_tokens for reply in replies] == [2 * V4_PAGE] * num_conversations
        return replies, tiers

    roomy, tiers = second_turns(max_total_tokens=num_tokens)
    assert set(tiers) == {"device"}
    tight, tiers = second_turns(max_total_tokens=num_tokens // 10, hicache_ratio=10, **HOST)
    assert tiers["host"] > 9 * tiers["device"]
    assert tight == roomy


@slow
def test_a_second_question_on_a_long_document_recomputes_little():
    core = start("deepseek-v4")
    document = text("document", 6000)
    serve(core, [probe(0, document + text("first", 40))])
    second = probe(1, document + text("second", 40))
    (warm,), _ = serve(core, [second])
    assert warm.cached_tokens > len(document) - V4_PAGE
    (cold,), tiers = serve(core, [replace(second, cache_salt="another tenant")])
    assert not tiers
    assert cold == warm
