"""The scheduler against a simulated device, whose cells remember the tokens that they were computed from."""

import random
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.protocol.errors import SettingsError
from lockstep.protocol.messages import Finish, LogprobQuery, Request, Sampling, Scored
from lockstep.protocol.step_plan import Outcome
from lockstep.protocol.streams import Retention, Stream, group_streams
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.scheduler import Limits, Scheduler

STOP = 0
LAYOUTS = {
    "plain": [Stream(1)],
    "nextn": [Stream(1), Stream(1, lookahead=1)],
    "v4": [
        Stream(1, stride=4),
        Stream(1, stride=16),
        Stream(1, retention=Retention(11)),
        Stream(1, retention=Retention(11), lookahead=1),
        Stream(1, retention=Retention(4, 4)),
        Stream(1, retention=Retention(0, 16)),
    ],
}


def following(tokens):
    """The simulated model: few distinct tokens, so that prefixes are shared, and a rare stop."""
    draw = hash(tuple(tokens)) % 61
    return STOP if draw == 0 else 1 + draw % 2


class Device:
    def __init__(self, pools, rng):
        self.pools, self.rng = pools, rng
        self.tables, self.cells, self.tokens, self.lengths = {}, {}, {}, {}

    def run(self, plan):
        self.tables |= plan.table_writes
        for admission in plan.admissions:
            self.tokens[admission.slot], self.lengths[admission.slot] = list(admission.tokens), admission.length
        return [self.run_one(run) for run in plan.runs]

    def run_one(self, run):
        tokens, start = self.tokens[run.slot], self.lengths[run.slot]
        first_draw, output = start + run.num_known, []
        for _ in range(self.rng.randint(0, run.depth) + 1 if run.samples else 0):
            assert len(tokens) == first_draw + len(output)
            tokens.append(following(tokens))
            output.append(Scored(tokens[-1], -1.0))
        self.lengths[run.slot] = length = first_draw + max(len(output) - 1, 0)
        for index, pool in enumerate(self.pools):
            for stream in pool.streams:
                for position in range(start, start + run.max_rows):
                    made_from = tokens[: position + 1 + stream.lookahead] if position < length else "a rejected draft"
                    self.cells[self.cell(index, stream, run.slot, position)] = made_from
                for position in range(pool.retention.first_needed(start) if pool.retention else 0, length):
                    assert (
                        self.cells[self.cell(index, stream, run.slot, position)]
                        == tokens[: position + 1 + stream.lookahead]
                    )
        prompt = [Scored(tokens[start + offset + 1], -1.0) for offset in run.scored]
        return Outcome(output, run.depth, prompt)

    def cell(self, pool, stream, slot, position):
        page, offset = divmod(position, self.pools[pool].page_tokens)
        return stream, self.tables[pool, slot, page], offset


def expected_output(request):
    tokens = list(request.input_ids)
    for _ in range(request.sampling.max_new_tokens):
        tokens.append(following(tokens))
        if tokens[-1] == STOP:
            break
    return tokens[len(request.input_ids) :]


def random_request(name, rng, stems):
    prompt = rng.choice(stems)[: rng.randint(1, 60)] + [rng.randint(1, 2) for _ in range(rng.randint(0, 8))]
    return Request(
        id=str(name),
        input_ids=prompt,
        sampling=Sampling(max_new_tokens=rng.randint(0, 96 - len(prompt)), stop_token_ids=(STOP,)),
        logprobs=LogprobQuery(prompt_start=rng.choice([None, None, rng.randint(0, len(prompt))])),
    )


def simulate(seed, layout, *, depth, chunk, overlap, pool_tokens):
    rng, pools = random.Random(seed), group_streams(LAYOUTS[layout], 16 if layout == "v4" else 4)
    limits = Limits(num_slots=4, chunk_tokens=chunk, depth=depth)
    num_pages = tuple(pool.pages_for(pool_tokens + limits.overshoot_tokens) for pool in pools)
    scheduler, device = Scheduler(Ledger(pools, num_pages, share_prefixes=True), limits), Device(pools, rng)
    stems = [[rng.randint(1, 2) for _ in range(60)] for _ in range(2)]
    requests = {str(name): random_request(name, rng, stems) for name in range(16)}
    arriving, in_flight, updates = deque(requests.values()), deque(), []
    for _ in range(20_000):
        while arriving and rng.random() < 0.3:
            scheduler.add(arriving.popleft(), seed=0)
        if (name := str(rng.randrange(2000))) in scheduler:
            updates.append(scheduler.end(name, Finish("abort")))
        caps = {name: rng.choice([None, 0]) for name in requests if rng.random() < 0.1}  # As slow grammars ask.
        if plan := scheduler.plan(caps):
            in_flight.append((plan, device.run(plan)))
        while len(in_flight) > bool(overlap and plan):
            updates += scheduler.commit(*in_flight.popleft())
        if not (arriving or len(scheduler) or in_flight):
            return scheduler, requests, updates
    raise AssertionError("the scheduler made no progress")


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    layout=st.sampled_from(list(LAYOUTS)),
    depth=st.integers(0, 7),
    chunk=st.sampled_from([1, 5, 16, 200]),
    overlap=st.booleans(),
    pool_tokens=st.sampled_from([96, 160, 1000]),
)
def test_every_row_reads_its_own_history_and_every_page_returns(seed, layout, depth, chunk, overlap, pool_tokens):
    scheduler, requests, updates = simulate(
        seed, layout, depth=depth, chunk=chunk, overlap=overlap, pool_tokens=pool_tokens
    )
    assert Counter(update.id for update in updates if update.finish) == dict.fromkeys(requests, 1)
    for name, request in requests.items():
        own = [update for update in updates if update.id == name]
        output = [scored.token for update in own for scored in update.output]
        if own[-1].finish.reason == "abort":
            assert output == expected_output(request)[: len(output)]
            continue
        start = request.logprobs.prompt_start
        assert output == expected_output(request)
        assert own[-1].finish.reason == ("stop" if output[-1:] == [STOP] else "length")
        assert [s.token for update in own for s in update.prompt] == (
            [] if start is None else request.input_ids[start + 1 :]
        )
    assert scheduler.stats().used_tokens == 0
    scheduler.ledger.tree.clear()
    assert all(pages.num_free == pages.num_pages for pages in scheduler.ledger.pages)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_simulation_reaches_hits_and_preemptions_with_results_in_flight(layout):
    runs = [simulate(seed, layout, depth=3, chunk=16, overlap=True, pool_tokens=128)[2] for seed in range(4)]
    assert any(update.cached_tokens for updates in runs for update in updates)
    assert any(update.num_retractions for updates in runs for update in updates)


def test_a_long_prompt_does_not_evict_the_windows_where_a_conversation_ended():
    pools = group_streams(LAYOUTS["v4"], 16)
    scheduler = Scheduler(Ledger(pools, (200, 16, 16, 16), share_prefixes=True), Limits(1, 32))
    device = Device(pools, random.Random(0))

    def cached_tokens(prompt):
        scheduler.add(Request(id="a", input_ids=prompt, sampling=Sampling(max_new_tokens=1)), seed=0)
        while plan := scheduler.plan():
            updates = scheduler.commit(plan, device.run(plan))
        return updates[0].cached_tokens

    assert [cached_tokens(prompt) for prompt in ([1] * 100, [2] * 600, [1] * 120)] == [0, 0, 96]


def test_a_page_must_hold_whole_entries():
    with pytest.raises(SettingsError, match="--page-size must be a multiple of 16"):
        group_streams(LAYOUTS["v4"], 24)
