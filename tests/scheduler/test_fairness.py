"""Who waits for whom, counted in steps and rows. The plans are made as in a server, but no model runs them."""

import random
import tracemalloc
from collections import Counter, defaultdict
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.engine.core import Core
from lockstep.protocol import wire
from lockstep.protocol.errors import PriorityError
from lockstep.protocol.messages import Finish, Request, Sampling, Scored
from lockstep.protocol.settings import Settings
from lockstep.protocol.step_plan import Outcome
from lockstep.scheduler.admission import GRACE_ROUNDS
from lockstep.scheduler.prefill import StepBound
from lockstep.scheduler.priority import Priorities
from lockstep.scheduler.scheduler import Limits
from tests.engine.driving import TOYS, request, run, run_alone, start
from tests.scheduler.test_scheduler import pools_of, scheduler_of

STEP_ROWS = 4  # What a step of a toy costs beside its rows.

toys = pytest.mark.parametrize("toy", ["deepseek-v3", "deepseek-v32", "deepseek-v4"])
overlaps = pytest.mark.parametrize("overlap", [False, True])


def text(length, seed):
    return random.Random(seed).choices(range(2, 768), k=length)


class Server:
    """Rejects every draft. Its clock counts each known row at the cost of its position."""

    def __init__(self, scheduler, *, overlap=False):
        self.scheduler = scheduler
        self.overlap = overlap
        self.bound = scheduler._shares._bound
        self.clock = 0.0
        self.num_steps = 0
        self.step_costs = []
        self.rows = Counter()  # By request id.
        self.ended_at = {}
        self.updates = defaultdict(list)
        self._lengths = {}
        self._in_flight = None

    def submit(self, name, prompt, num_new, *, n=1, group=None, **fields):
        prompt = text(prompt, name) if isinstance(prompt, int) else prompt
        first = Request(id=name, input_ids=prompt, sampling=Sampling(max_new_tokens=num_new), **fields)
        for choice in wire.Submit(first, [f"{name}.{index}" for index in range(1, n)]).choices():
            self.scheduler.add(choice, 0, group or name)

    def step(self):
        plan = self.scheduler.plan()
        self.num_steps += 1
        if plan:
            self._count(plan)
        due = self._in_flight if self.overlap else plan
        self._in_flight = plan
        if due:
            outcomes = [Outcome([Scored(1, -1.0)] * run.samples) for run in due.runs]
            for update in self.scheduler.commit(due, outcomes):
                self.updates[update.id].append(update)
                if update.finish:
                    self.ended_at[update.id] = self.clock

    def run(self, *, until=None, steps=20_000):
        for _ in range(steps):
            if until in self.ended_at or not len(self.scheduler):
                return
            self.step()
        assert steps < 20_000, "the scheduler made no progress"

    def retractions(self, name):
        return self.updates[name][-1].num_retractions

    def _count(self, plan):
        self._lengths |= {admission.slot: admission.length for admission in plan.admissions}
        cost = STEP_ROWS
        for item in plan.runs:
            cost += item.num_known * self.bound.row_cost(self._lengths[item.slot] + item.num_known / 2)
            self._lengths[item.slot] += item.num_known
            self.rows[item.request_id] += item.num_known
        self.step_costs.append(cost)
        self.clock += cost


@cache
def default_engine(toy):
    return Core(Settings(model_path=str(TOYS / toy), device="cpu", skip_self_check=True))


def default_server(toy, **options):
    return Server(default_engine(toy).new_scheduler(), **options)


def small_server(*, slots=32, pool_tokens=100_000, layout="plain", overlap=False, **options):
    return Server(scheduler_of(pools_of(layout), Limits(slots, 512), pool_tokens, **options), overlap=overlap)


# Small requests pass


@toys
def test_a_small_request_passes_a_long_prompt(toy):
    alone = default_server(toy)
    alone.submit("long", 8000, 8)
    alone.run()
    assert alone.num_steps == 16 + 7

    server = default_server(toy)
    server.submit("long", 8000, 8)
    server.step()
    server.submit("small", 8, 8)
    server.run()
    assert server.ended_at["small"] < 0.2 * alone.clock
    assert server.clock < 1.03 * alone.clock


@toys
def test_a_long_prompt_hardly_widens_a_streams_gaps(toy):
    server = default_server(toy)
    server.submit("stream", 8, 400)
    server.submit("long", 8000, 1)
    server.run(until="long")
    assert "stream" not in server.ended_at
    assert max(server.step_costs) < 0.02 * server.clock


def test_steps_grow_to_a_whole_chunk_while_prompts_queue_up():
    server = default_server("deepseek-v4")
    server.submit("stream", 8, 400)
    for index in range(10):
        server.submit(str(index), 2000, 1)
    server.run(until="1")
    assert server.rows.total() > 500 * server.num_steps


def test_a_small_request_passes_32_prompts_of_128_choices():
    server = default_server("deepseek-v3")
    for prompt in range(32):
        server.submit(f"prompt {prompt}", 40, 4, n=128, group="many")
    server.run(steps=5)
    server.submit("small", 8, 8)
    server.run(steps=8)
    assert "small" in server.ended_at
    server.run()
    assert server.ended_at["small"] < 0.1 * server.clock
    # The choices after the first compute only what follows a prompt's two full pages, and slots are seldom empty.
    assert server.rows.total() < 1.01 * (32 * 32 + 4096 * (8 + 3))
    assert server.num_steps < 1.03 * 4096 / 32 * 4


@overlaps
def test_a_request_that_fills_every_slot_gives_up_its_share(overlap):
    server = small_server(overlap=overlap)
    server.submit("many", 20, 1000, n=64)
    server.run(steps=5)
    assert server.scheduler.stats().num_running == 32
    server.submit("small", 8, 8)
    server.submit("few", 8, 8, n=4)
    server.run(steps=12)
    assert set(server.ended_at) == {"small", "few", "few.1", "few.2", "few.3"}

    server.submit("as many", 20, 1000, n=64)
    server.run(steps=100)
    assert Counter(sequence.group.key for sequence in server.scheduler._running.states) == {"many": 16, "as many": 16}
    assert server.scheduler.stats().num_preemptions == 5 + 16


def test_a_request_that_fills_the_pool_gives_up_pages():
    server = small_server(pool_tokens=4000)
    for prompt in range(8):
        server.submit(f"prompt {prompt}", 900, 50, group="many")
    server.run(steps=12)
    server.submit("other", 800, 4)
    server.run(until="other")
    assert list(server.ended_at) == ["other"]


def test_a_small_request_passes_a_long_queue_of_long_prompts():
    server = small_server()
    for index in range(100):
        server.submit(str(index), 2000, 1)
    server.run(steps=2)
    server.submit("small", 8, 1)
    server.step()
    assert list(server.ended_at) == ["small"]
    server.run(until="2")
    assert list(server.ended_at) == ["small", "0", "1", "2"]
    assert server.ended_at["0"] < 1.1 * 2048  # They run one after the other, not side by side.
    assert server.scheduler.stats().num_running <= 2


@overlaps
def test_small_requests_pass_a_prompt_that_does_not_fit(overlap):
    server = small_server(pool_tokens=8000, overlap=overlap)
    server.submit("running", 3500, 500)
    server.submit("blocked", 6000, 8)
    server.run(steps=10)
    for index in range(40):
        server.submit(f"small {index}", 8, 8)
        server.run(steps=9)
        assert f"small {index}" in server.ended_at
    assert not server.rows["blocked"]
    server.run()
    assert server.scheduler.stats().num_preemptions == 0


# Large requests do not starve


@pytest.mark.parametrize("num_new", [8, 300, 3000])
def test_a_prompt_that_needs_the_whole_pool_starts_however_many_pass_it(num_new):
    server = small_server(pool_tokens=8000)
    server.submit("running", 100, 50)
    server.submit("whole", 7990, 1)
    while "whole" not in server.ended_at:
        assert server.num_steps < 50 + GRACE_ROUNDS + 40
        if server.num_steps % 5 == 0:
            server.submit(f"small {server.num_steps}", 8, num_new)
        server.step()
    assert server.rows["small 5"]


def test_a_long_prompt_keeps_half_of_each_step_under_a_flood_of_small_ones():
    server = small_server()
    server.submit("long", 8000, 1)
    while "long" not in server.ended_at:
        for index in range(10):
            server.submit(f"{server.num_steps}.{index}", 100, 1)
        server.step()
    assert server.num_steps <= 8000 / 256 + 1


@settings(max_examples=12, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), layout=st.sampled_from(["plain", "v4"]), overlap=st.booleans())
def test_no_request_starves_while_the_queue_never_empties(seed, layout, overlap):
    rng = random.Random(seed)
    bound = StepBound(max_cost=64, min_rows=16, cost_per_position=0.01)
    server = small_server(slots=4, pool_tokens=1000, layout=layout, overlap=overlap, bound=bound)
    stem = text(900, "stem")
    first = []
    for index in range(8):
        shared = stem[: rng.choice([0, 40, 400])]
        prompt = shared + text(rng.choice([1, 30, 550]), index)
        server.submit(f"first {index}", prompt, rng.randint(1, 40), n=rng.choice([1, 1, 6]))
        first += [name for name in server.scheduler._sequences if name not in first]
    while any(name in server.scheduler for name in first):
        assert server.num_steps < 10 * GRACE_ROUNDS
        if len(server.scheduler) < len(first) + 4:
            server.submit(f"later {server.num_steps}", rng.randint(1, 20), rng.randint(1, 30), n=rng.choice([1, 3]))
        server.step()


# Shared prefixes


@overlaps
@pytest.mark.parametrize("layout", ["plain", "nextn", "v4"])
def test_a_shared_prefix_is_computed_once(layout, overlap):
    server = small_server(layout=layout, overlap=overlap)
    document = text(3000, "document")
    server.submit("choices", document, 1, n=8)
    for index in range(8):
        server.submit(f"question {index}", document[:1500] + text(10, index), 1)
    server.run()
    assert server.rows.total() <= 3000 + 7 * 17 + 8 * (17 + 10)


def test_nobody_waits_for_a_prefix_under_another_salt_or_a_lower_priority():
    server = small_server()
    document = text(8000, "document")
    server.submit("leader", document, 1)
    server.step()
    server.submit("salted", document[:1000], 1, cache_salt="other")
    server.submit("urgent", document[:2000], 1, priority=1)
    server.run(until="urgent")
    assert server.rows["leader"] < 1024
    server.run()
    assert server.updates["salted"][-1].cached_tokens == 0


def test_choices_go_on_when_the_one_that_computes_their_prompt_is_aborted():
    server = small_server()
    server.submit("prompt", 2000, 2, n=4)
    server.run(steps=2)
    for name in ("prompt", "prompt.2"):
        server.scheduler.end(name, Finish("abort"))
    server.run()
    assert set(server.ended_at) == {"prompt.1", "prompt.3"}
    assert server.rows.total() < 2020


def test_131_000_tokens_are_held_once_for_128_choices():
    server = small_server(pool_tokens=140_000, layout="v4")
    first = Request(id="0", input_ids=[index % 100_000 for index in range(131_000)], sampling=Sampling())
    data = wire.pack(wire.Submit(first, [str(index) for index in range(1, 128)]))
    tracemalloc.start()
    (submit,) = wire.Unpacker(wire.Command).feed(data)
    for choice in submit.choices():
        server.scheduler.add(choice, 0, "client")
    server.step()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 12e6  # One list of these integers takes 5 MB.
    assert all(
        sequence.tokens.as_list() is submit.request.input_ids for sequence in server.scheduler._sequences.values()
    )


# Priority


def order_of_service(named, **flags):
    server = small_server(slots=1, priorities=Priorities.of(Settings(model_path="", **flags)))
    for priority in named:
        server.submit(str(priority), 8, 2, priority=priority)
    server.run()
    return " ".join(server.ended_at)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "7 2 None -3"),
        ({"enable_priority_scheduling": True}, "7 2 -3 None"),
        ({"enable_priority_scheduling": True, "default_priority_value": 5}, "7 None 2 -3"),
        ({"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, "-3 2 7 None"),
        ({"schedule_low_priority_values_first": True, "default_priority_value": 5}, "-3 2 None 7"),
    ],
)
def test_the_flags_set_the_order_of_priorities(flags, expected):
    assert order_of_service([None, 2, -3, 7], **flags) == expected


@pytest.mark.parametrize(
    ("priority", "flags", "preempts"),
    [
        (10, {}, False),
        (11, {}, True),
        (1, {"priority_scheduling_preemption_threshold": 0}, True),
        (1000, {"disable_priority_preemption": True}, False),
    ],
)
@pytest.mark.parametrize("short_of", [{"slots": 2}, {"pool_tokens": 1000}])
def test_a_much_higher_priority_preempts_the_lowest(short_of, priority, flags, preempts):
    server = small_server(priorities=Priorities.of(Settings(model_path="", **flags)), **short_of)
    server.submit("low", 400, 50, priority=0)
    server.submit("middle", 400, 50, priority=1)
    server.run(steps=5)
    server.submit("high", 400, 5, priority=priority)
    server.run()
    assert (next(iter(server.ended_at)) == "high") == preempts
    assert [server.retractions("low"), server.retractions("middle")] == [int(preempts), 0]


def test_a_higher_priority_takes_the_whole_prefill():
    server = small_server()
    server.submit("old", 3000, 1)
    server.step()
    server.submit("small", 8, 1)
    server.submit("high", 4 * 512, 1, priority=1)
    server.run(steps=4)
    assert list(server.ended_at) == ["high"]


def test_the_lowest_priority_gives_way_when_pages_run_out():
    server = small_server(pool_tokens=600)
    server.submit("low", 100, 300, priority=-1)
    server.step()
    server.submit("high", 100, 300)
    server.run()
    assert server.retractions("low") > server.retractions("high") == 0


def test_an_operator_can_rule_priorities_out():
    core = start("deepseek-v3", abort_on_priority_when_disabled=True)
    with pytest.raises(PriorityError, match="--abort-on-priority-when-disabled"):
        core.submit(Request(id="a", input_ids=[1], priority=0))


# The bits


@pytest.mark.parametrize("toy", ["deepseek-v3", "deepseek-v4"])
def test_shares_priorities_and_waiting_for_a_prefix_change_no_bit(toy):
    core = start(toy, speculative_algorithm="NEXTN", max_running_requests=3, chunked_prefill_size=128)
    document = text(400, "document")
    requests = []
    for index, priority in enumerate([0, 0, 0, 0, 20, 1, 40, 0]):
        prompt = document[: [400, 300, 0][index % 3]] + text(5, index)
        sampled = request(index, prompt, max_new_tokens=12, temperature=1.0, seed=index)
        requests.append(Request(id=sampled.id, input_ids=prompt, sampling=sampled.sampling, priority=priority))
    replies = run(core, requests, arrivals=[0, 0, 1, 1, 5, 5, 6, 7])
    assert replies == run_alone(core, requests)
    assert any(reply.num_retractions for reply in replies)
    assert replies[1].cached_tokens >= 256
