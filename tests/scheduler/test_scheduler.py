"""The scheduler against a simulated device, whose cells remember the tokens that they were computed from."""

import random
from collections import Counter, deque
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.protocol import wire
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.messages import Finish, Grammar, LogprobQuery, Request, Sampling, Scored
from lockstep.protocol.step_plan import Outcome
from lockstep.protocol.streams import Retention, Stream, group_streams
from lockstep.scheduler.cache.ledger import NO_PAGE, Ledger
from lockstep.scheduler.cache.sizes import CacheSizes, request_window_pages, slot_window_pages
from lockstep.scheduler.prefill import StepBound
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
        Stream(1, retention=Retention(4, 4, only_later_steps=True)),
        Stream(1, retention=Retention(0, 16, only_later_steps=True)),
    ],
}


def following(tokens):
    """The simulated model: few distinct tokens, so that prefixes are shared, and a rare stop."""
    draw = hash(tuple(tokens)) % 61
    return STOP if draw == 0 else 1 + draw % 2


class Device:
    def __init__(self, pools, rng):
        self.pools, self.rng = pools, rng
        self.tables, self.pages, self.tokens, self.lengths = {}, {}, {}, {}

    def run(self, plan):
        self.tables |= plan.table_writes
        for admission in plan.admissions:
            self.tokens[admission.slot], self.lengths[admission.slot] = list(admission.tokens), admission.length
        return [self.run_one(run) for run in plan.runs]

    def run_one(self, run):
        tokens, start = self.tokens[run.slot], self.lengths[run.slot]
        first_draw, output = start + run.num_known, []
        is_late = run.masked and self.rng.random() < 0.2  # Its first mask came too late, so it keeps no token.
        for _ in range(self.rng.randint(0, run.depth) + 1 if run.samples and not is_late else 0):
            assert len(tokens) == first_draw + len(output)
            tokens.append(following(tokens))
            output.append(Scored(tokens[-1], -1.0))
        self.lengths[run.slot] = length = first_draw + len(output) - run.samples
        for index, pool in enumerate(self.pools):
            for stream in pool.streams:
                for position in range(start, start + run.max_rows):
                    made_from = tokens[: position + 1 + stream.lookahead] if position < length else "a rejected draft"
                    self.write(index, stream, run.slot, position, made_from)
                retention = stream.retention
                stop = start if retention and retention.only_later_steps else length
                for position in range(retention.first_needed(start) if retention else 0, stop):
                    assert self.read(index, stream, run.slot, position) == tokens[: position + 1 + stream.lookahead]
        prompt = [Scored(tokens[start + offset + 1], -1.0) for offset in run.scored]
        return Outcome(output, run.depth, prompt)

    def write(self, pool, stream, slot, position, value):
        """A page holds one pool's cells at a time."""
        index, offset = divmod(position, self.pools[pool].page_tokens)
        page = self.tables[pool, slot, index]
        if page == NO_PAGE:
            assert stream.retention.only_later_steps
            return
        if page not in self.pages or self.pages[page][0] != pool:
            self.pages[page] = pool, {}
        self.pages[page][1][stream, offset] = value

    def read(self, pool, stream, slot, position):
        index, offset = divmod(position, self.pools[pool].page_tokens)
        return self.pages[self.tables[pool, slot, index]][1][stream, offset]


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
        sampling=Sampling(
            max_new_tokens=rng.randint(0, 96 - len(prompt)),
            stop_token_ids=(STOP,),
            grammar=rng.choice([None, None, Grammar("")]),
        ),
        priority=rng.choice([None, None, None, 1, 20]),
        cache_salt=rng.choice(["", "", "other"]),
        logprobs=LogprobQuery(prompt_start=rng.choice([None, None, rng.randint(0, len(prompt))])),
    )


def random_submit(name, rng, stems):
    other_ids = [f"{name}.{choice}" for choice in range(1, rng.choice([1, 1, 1, 2, 5]))]
    return wire.Submit(random_request(name, rng, stems), other_ids, group=rng.choice([name, name, "batch"]))


def pools_of(layout):
    if layout != "v4":
        return group_streams(LAYOUTS[layout], 4)
    tokens, *windows = group_streams(LAYOUTS["v4"], 16)
    return tokens, *(replace(pool, page_tokens=size) for pool, size in zip(windows, (8, 2, 4), strict=True))


def scheduler_of(pools, limits, pool_tokens, num_spare_slots=0, **options):
    overshoot = limits.overshoot_tokens
    token_pages = pools[0].pages_for(pool_tokens + overshoot)
    window_pages = request_window_pages(pools, limits.chunk_tokens, overshoot)
    sizes = CacheSizes(
        num_pages=token_pages + window_pages + num_spare_slots * slot_window_pages(pools, overshoot),
        num_token_pages=token_pages,
        request_window_pages=window_pages,
        overshoot_tokens=overshoot,
    )
    return Scheduler(Ledger(pools, sizes, share_prefixes=True), limits, **options)


def simulate(seed, layout, *, depth, chunk, overlap, pool_tokens):
    rng, pools = random.Random(seed), pools_of(layout)
    limits = Limits(num_slots=4, chunk_tokens=chunk, depth=depth)
    # In the smaller caches, the windows of some sequences take pages from the tokens.
    bound = rng.choice([None, StepBound(max_cost=8, min_rows=2, cost_per_position=0.05)])
    scheduler = scheduler_of(pools, limits, pool_tokens, num_spare_slots=pool_tokens // 100, bound=bound)
    device = Device(pools, rng)
    stems = [[rng.randint(1, 2) for _ in range(60)] for _ in range(2)]
    arriving = deque(random_submit(name, rng, stems) for name in range(10))
    requests = {request.id: request for submit in arriving for request in submit.choices()}
    names = list(requests)
    in_flight = deque()
    updates = []
    for _ in range(20_000):
        while arriving and rng.random() < 0.3:
            submit = arriving.popleft()
            for request in submit.choices():
                scheduler.add(request, 0, submit.group)
        if rng.random() < 0.02 and (name := rng.choice(names)) in scheduler:
            updates.append(scheduler.end(name, Finish("abort")))
        caps = {name: rng.choice([None, 0]) for name in requests if rng.random() < 0.1}  # As slow grammars ask.
        if plan := scheduler.plan(caps):
            assert sum(run.num_known for run in plan.runs) <= chunk + sum(run.num_known == 1 for run in plan.runs)
            assert len({run.slot for run in plan.runs}) == len(plan.runs)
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
    assert not (scheduler._groups or scheduler._queue or scheduler._running or scheduler._admitter._forks._fork_of)
    scheduler.ledger.tree.clear()
    assert len(scheduler.ledger.free) == scheduler.ledger.free.num_pages


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_simulation_reaches_hits_and_preemptions_with_results_in_flight(layout):
    runs = [simulate(seed, layout, depth=3, chunk=16, overlap=True, pool_tokens=128)[2] for seed in range(4)]
    assert any(update.cached_tokens for updates in runs for update in updates)
    assert any(update.num_retractions for updates in runs for update in updates)


def test_a_long_prompt_does_not_evict_the_windows_where_a_conversation_ended():
    pools = pools_of("v4")
    scheduler = scheduler_of(pools, Limits(1, 32), 1000)
    device = Device(pools, random.Random(0))

    def cached_tokens(prompt):
        scheduler.add(Request(id="a", input_ids=prompt, sampling=Sampling(max_new_tokens=1)), seed=0)
        while plan := scheduler.plan():
            updates = scheduler.commit(plan, device.run(plan))
        return updates[0].cached_tokens

    assert [cached_tokens(prompt) for prompt in ([1] * 100, [2] * 600, [1] * 120)] == [0, 0, 96]


def test_a_chunk_keeps_only_the_inputs_that_a_later_step_reads():
    pools = pools_of("v4")
    scheduler = scheduler_of(pools, Limits(1, 200), 1000)
    scheduler.add(Request(id="a", input_ids=[1] * 70, sampling=Sampling(max_new_tokens=1)), seed=0)
    writes = scheduler.plan().table_writes

    def kept_positions(pool):
        size = pools[pool].page_tokens
        return [position for position in range(70) if writes[pool, 0, position // size] != NO_PAGE]

    assert kept_positions(1) == list(range(70))
    assert kept_positions(2) == [*range(12, 16), *range(28, 32), *range(44, 48), *range(60, 70)]
    assert kept_positions(3) == list(range(64, 70))


def test_windows_and_tokens_take_their_pages_from_one_budget():
    pools = pools_of("v4")
    scheduler, device = scheduler_of(pools, Limits(64, 16), 8000), Device(pools, random.Random(0))

    def most_running(prompts):
        for index, prompt in enumerate(prompts):
            scheduler.add(Request(id=str(index), input_ids=prompt, sampling=Sampling(max_new_tokens=70)), seed=0)
        most = 0
        while plan := scheduler.plan():
            most = max(most, len(plan.runs))
            scheduler.commit(plan, device.run(plan))
        assert not len(scheduler)
        return most

    assert most_running([[index] * 3 for index in range(64)]) > 30
    device.run_one = lambda run: Outcome([Scored(1, -1.0)] * run.samples)  # Checking every row would be slow.
    assert most_running([[2] * 7900]) == 1


def test_a_page_must_hold_whole_entries():
    with pytest.raises(SettingsError, match="--page-size must be a multiple of 16"):
        group_streams(LAYOUTS["v4"], 24)
