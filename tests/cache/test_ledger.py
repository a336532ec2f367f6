"""The ledger with its tiers, on simulated ranks."""

import logging
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.protocol.transfers import Probe, Read, Write
from lockstep.scheduler.cache.resume import Worth
from lockstep.scheduler.cache.storage import PATIENCE_SECONDS
from tests.cache.simulated import PAGE, TORN, Engine, Job

FAMILIES = ["plain", "windows", "late layers"]


def text(seed, length):
    return random.Random(seed).choices(range(1, 1000), k=length)


def random_traffic(family, seed, *, pool_pages, host_pages, has_disk):
    """Two servers in turn on the same disks, with aborts, torn files and flushes. Returns every hit."""
    rng = random.Random(seed)
    disks = [{}, {}]
    texts = [text(seed, 70)]
    jobs = []
    for _ in range(2):
        engine = Engine(
            family, pool_pages=pool_pages, host_pages=host_pages, disks=disks if has_disk else None, seed=seed
        )
        for _ in range(24):
            prompt = rng.choice(texts)[: rng.randint(1, 90)] + text(rng.random(), rng.choice([0, 3, 30]))
            texts.append(prompt + text(rng.random(), rng.randint(1, 12)))
            jobs.append(Job(texts[-1], len(prompt), rng.choice(["", "", "", "tenant"])))
            engine.waiting.append(jobs[-1])
            for _ in range(rng.choice([0, 1, 8])):
                engine.step()
            disturb(engine, rng.choice(disks), rng)
        engine.finish()
        engine.ledger.flush()
        assert len(engine.ledger.free) == engine.ledger.free.num_pages
        if host_pages:
            for _ in range(100):  # An aborted request may have left a read behind.
                engine.ledger.advance(is_idle=True)
            assert len(engine.ledger.tiers.host.free) == host_pages
    return [job.hit for job in jobs if job.hit]


def disturb(engine, disk, rng):
    draw = rng.random()
    if draw < 0.1 and engine.running:
        engine.vacate(rng.choice(engine.running))
    elif draw < 0.2 and engine.waiting:
        engine.waiting.remove(rng.choice(engine.waiting))
    elif draw < 0.4 and disk:
        disk[rng.choice(list(disk))] = TORN
    elif draw < 0.43 and not engine.running and not engine.waiting:
        engine.ledger.flush()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    family=st.sampled_from(FAMILIES),
    seed=st.integers(0, 2**32),
    pool_pages=st.sampled_from([18, 30, 200]),
    host_pages=st.sampled_from([0, 1, 12, 40, 1000]),
    has_disk=st.booleans(),
)
def test_every_row_reads_its_own_history_and_every_page_returns(family, seed, pool_pages, host_pages, has_disk):
    random_traffic(family, seed, pool_pages=pool_pages, host_pages=host_pages, has_disk=has_disk)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_simulation_reaches_hits_in_every_tier(family):
    tokens = Counter()
    for seed in range(3):
        for hit in random_traffic(family, seed, pool_pages=30, host_pages=80, has_disk=True):
            tokens.update(all=hit.length, host=hit.host_tokens, storage=hit.storage_tokens)
    assert min(tokens["all"] - tokens["host"] - tokens["storage"], tokens["host"], tokens["storage"]) > 0


def fill(engine, num_requests=12):
    for number in range(num_requests):
        engine.serve(text(f"filler {number}", 300))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_an_agents_next_turn_reuses_all_of_the_last_prompt_but_two_pages(family, tier):
    """In a full cache, which keeps no window that it can do without."""
    engine = Engine(family, pool_pages=160, host_pages=0 if tier == "device" else 400, disks=[{}])
    fill(engine, 5)
    rng = random.Random(0)
    prompt = text("system", 100)
    previous = []
    for turn in range(25):
        reply = text(f"reply {turn}", rng.randint(1, 30))
        assert engine.serve(prompt, reply).length >= len(previous) - 2 * PAGE
        previous = prompt
        kept = rng.choice([-rng.randint(1, 4), rng.randint(0, len(reply)), len(reply)])
        prompt = (prompt + reply)[: len(prompt) + kept] + text(f"tool {turn}", rng.choice([5, 6, 20]))
        if tier == "device":
            engine.serve(text(f"another {turn}", 100))
        elif tier == "host":
            engine.ledger.tree.clear()
        else:
            engine.ledger.flush()


@pytest.mark.parametrize("family", ["windows", "late layers"])
def test_a_branch_in_a_full_cache_recomputes_little_and_the_next_one_nothing(family):
    engine = Engine(family, pool_pages=300)
    fill(engine)
    document = text("document", 100 * PAGE)
    engine.serve(document + text("first", 3 * PAGE))
    engine.serve(text("between", 300))
    assert engine.serve(document + text("second", 5 * PAGE)).length >= len(document) - 2 * PAGE

    half = document[: 55 * PAGE + 3]
    assert 35 * PAGE <= engine.serve(half + text("third", 9 * PAGE)).length < 55 * PAGE
    engine.serve(text("between again", 300))
    assert engine.serve(half + text("fourth", 9 * PAGE)).length == 55 * PAGE


def test_a_turns_landmarks_replace_those_of_earlier_turns():
    engine = Engine("windows", pool_pages=300)
    prompt = []
    for turn in range(60):
        prompt += text(turn, 4 * PAGE)
        engine.serve(prompt)
        prompt.append(0)  # The reply.
    assert sum(node.worth == Worth.LANDMARK for node in engine.ledger.tree.nodes.values()) <= 4


def test_a_long_prompt_runs_the_late_layers_on_its_tail_alone():
    engine = Engine("late layers", pool_pages=200)
    engine.serve(text(0, 100 * PAGE + 1))
    assert engine.num_late_rows == 20 + PAGE + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_no_tier_gives_a_page_to_another_salt_or_namespace(family):
    disks = [{}]
    prompt = text(0, 10 * PAGE + 2)
    engine = Engine(family, pool_pages=50, host_pages=200, disks=disks, namespace="weights 1")
    engine.serve(prompt, salt="a")
    forgetting = {"device": lambda: None, "host": engine.ledger.tree.clear, "storage": engine.ledger.flush}
    for tier, forget in forgetting.items():
        forget()
        assert engine.serve(prompt, salt=f"not a, {tier}").length == 0
        hit = engine.serve(prompt, salt="a")
        assert hit.length == 10 * PAGE
        assert hit.host_tokens == (hit.length if tier == "host" else 0)
        assert hit.storage_tokens == (hit.length if tier == "storage" else 0)
    engine.ledger.flush("weights 2")
    assert engine.serve(prompt, salt="a").length == 0


def test_a_page_that_one_rank_cannot_read_ends_the_hit_and_is_written_again():
    disks = [{}, {}]
    engine = Engine("plain", pool_pages=50, host_pages=100, disks=disks)
    prompt = text(0, 10 * PAGE + 2)
    engine.serve(prompt)
    disks[1][list(disks[1])[6]] = TORN
    for expected in (6 * PAGE, 10 * PAGE):
        engine.ledger.flush()
        assert engine.serve(prompt).storage_tokens == expected


def test_a_crowd_comes_back_from_the_disk_through_a_small_host():
    engine = Engine("windows", pool_pages=40, host_pages=60, disks=[{}])
    prompts = [text(number, 10 * PAGE + 2) for number in range(40)]
    for prompt in prompts:
        engine.serve(prompt)
    engine.ledger.flush()
    jobs = [Job([*prompt, 0], len(prompt)) for prompt in prompts]
    engine.waiting += jobs
    engine.finish()
    assert [job.hit.length for job in jobs] == [10 * PAGE] * 40


def test_a_disk_that_hangs_holds_up_no_request_for_long(caplog):
    engine = Engine("plain", pool_pages=50, host_pages=100, disks=[{}])
    engine.ranks.stuck = (Probe, Read, Write)
    with caplog.at_level(logging.WARNING):
        engine.serve(text(0, 50))
    assert "has not answered" in caplog.text
    assert engine.now < 2 * PATIENCE_SECONDS + 1
    began = engine.now
    engine.serve(text(1, 50))
    assert engine.now - began < 1


@pytest.mark.parametrize("family", FAMILIES)
def test_pages_that_are_evicted_while_a_request_waits_are_found_on_the_disk(family):
    engine = Engine(family, pool_pages=50, host_pages=60, disks=[{}])
    prompt = text(0, 10 * PAGE + 2)
    engine.serve(prompt)
    job = Job([*prompt, *text(1, 3 * PAGE), 0], len(prompt) + 3 * PAGE)
    while engine.ledger.look_up(job.prefix, job.tokens, job.prompt_length - 1) is None:
        engine.step()
    fill(engine, 3)
    engine.waiting.append(job)
    engine.finish()
    assert job.hit.storage_tokens == 10 * PAGE


def test_a_conversations_end_outlasts_two_turns_of_one_that_was_forked_from_it():
    engine = Engine("windows", pool_pages=300)
    fill(engine)
    parent = text("parent", 33 * PAGE + 2)
    for turns in range(3):
        engine.serve(parent + text("fork", 7 * PAGE * turns))
    engine.serve(text("between", 300))
    assert engine.serve(parent + text("next", 3 * PAGE)).length == 33 * PAGE
