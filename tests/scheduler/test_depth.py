"""The depth policy against simulated machines. No clock is read: a step costs what its curve says, with noise."""

import itertools
import math
import random
from collections import deque
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
import pytest

from lockstep.protocol.messages import LogprobQuery
from lockstep.protocol.step_plan import Cut, Drafting, Outcome, Run
from lockstep.speculation.policy import Cutter, DepthPolicy, Measurement
from lockstep.speculation.policy.cost import Costs, StepCosts
from lockstep.speculation.policy.cut import CONFIDENCE_EDGES
from lockstep.speculation.policy.options import Options
from lockstep.speculation.proposals import LOOKUP, Proposals, match_confidence
from tests.scheduler.traffic import SCENARIOS

MAX_DEPTH = 7
QUERY = LogprobQuery()
CURVES = {  # Seconds for a number of rows, and for one pass of the drafter.
    "flat": (lambda rows: 1.0, 0.05),
    "saturated": (lambda rows: 0.1 + rows, 0.1),
    "knee": (lambda rows: max(1.0, rows / 24), 0.04),
    "tiled": (lambda rows: 1 + 0.1 * rows + 0.3 * ((rows - 1) // 8), 0.1),
    "experts in RAM": (lambda rows: 0.1 + 43 * (1 - (1 - 6 / 256) ** rows), 0.02),
}
CONTENT = {"code": [0.93], "prose": [0.45], "mixed": [0.93, 0.2]}  # A draft's chance, for each kind of request.
COPIED = 0.97  # The chance of a token that is looked up in text that repeats.


@dataclass
class Simulation:
    """The drafter's confidences are too high. Without `cuts`, results come back a step late, as on a GPU."""

    curve: str
    chances: list
    num_requests: int
    cuts: bool = False
    repeats: object = None  # Whether the text repeats at a step. With it there is lookup beside the drafter.
    disturbance: object = lambda step, rng: 1.0
    thinking_seconds: float = 0.0  # For each choice. It counts against the rate.
    load: object = None  # How many of the requests decode at a step, if not all.
    lookup_seconds: float = 0.0
    num_steps: int = 400

    def fixed_rates(self):
        rng = random.Random(0)
        steps = (
            self._step([depth] * self.num_requests, Drafting(depth, looks_up=False), rng, repeats=False)
            for depth in range(MAX_DEPTH + 1)
        )
        return [tokens / sum(costs) for tokens, costs, _, _ in steps]

    def rate(self, seed=0, at_load=None):
        """Tokens per second under the policy, after the first quarter of the steps."""
        rng = random.Random(seed)
        slots = list(range(self.num_requests))
        in_flight = deque()
        readings = itertools.count()
        policy = DepthPolicy(
            len(slots),
            MAX_DEPTH,
            MAX_DEPTH,
            looks_up=bool(self.repeats),
            cuts=self.cuts,
            clock=lambda: self._read_clock(next(readings)),
        )
        for slot in slots:
            policy.admit(slot, sampled=False)
        totals = np.zeros(2)
        self.num_choices = 0
        for step in range(self.num_steps):
            self._thought = 0.0
            count = self.load(step) if self.load else len(slots)
            drafting = policy.choose(slots[:count])
            msgspec.msgpack.encode(drafting)  # As for the other ranks, which NumPy's scalars would not reach.
            repeats = bool(self.repeats and self.repeats(step))
            tokens, costs, decoded, proposals = self._step(policy.depths[:count], drafting, rng, repeats=repeats)
            scale = self.disturbance(step, rng) * rng.uniform(0.97, 1.03)
            parts = (costs[1] * scale, costs[2] * scale) if drafting.timed and proposals else None
            seen = Measurement(sum(costs) * scale, 0.0, parts, proposals)
            in_flight.append((drafting, decoded, seen))
            if self.cuts or len(in_flight) > 1:
                policy.learn(*in_flight.popleft())
            if step >= self.num_steps // 4 and at_load in (None, count):
                totals += tokens, sum(costs) + self._thought
                self.num_choices += self._thought > 0
        return totals[0] / totals[1]

    def _read_clock(self, number):
        self._thought = self.thinking_seconds
        return number * self.thinking_seconds

    def _step(self, depths, drafting, rng, *, repeats):
        """The tokens to expect, the seconds of verifying, drafting and lookup, and what the policy is told."""
        verify_seconds, stage_seconds = CURVES[self.curve]
        buffer = np.zeros(Proposals.buffer_size(self.num_requests, MAX_DEPTH), np.int32)
        proposals = Proposals(buffer, self.num_requests, MAX_DEPTH)
        if repeats and drafting.looks_up:
            chances = np.full(self.num_requests, COPIED)
            proposals.counts[:] = MAX_DEPTH
            proposals.matches[:] = 12
            proposals.sources[:] = LOOKUP
            proposals.confidences[:] = match_confidence(12 + np.arange(MAX_DEPTH))
        else:
            chances = np.resize(self.chances, self.num_requests)
            proposals.counts[:] = drafting.num_stages
            proposals.confidences[:] = chances[:, None] ** 0.5
        runs = [Run("", slot, QUERY, 1, depth) for slot, depth in enumerate(depths)]
        if drafting.cut:
            Cutter(proposals).apply(runs, drafting.cut)

        tokens = 0.0
        num_rows = 0
        decoded = []
        for run, count, chance in zip(runs, proposals.counts.tolist(), chances.tolist(), strict=False):
            verified = min(run.depth, count)
            tokens += sum(chance**position for position in range(verified + 1))
            num_rows += 1 + (verified if self.cuts else run.depth)
            accepted = next((position for position in range(verified) if rng.random() > chance), verified)
            decoded.append((run, Outcome([None] * (accepted + 1), verified)))
        if not any(depths):
            return tokens, (verify_seconds(num_rows), 0.0, 0.0), decoded, None
        lookup_seconds = self.lookup_seconds if drafting.looks_up else 0.0
        costs = (verify_seconds(num_rows), stage_seconds * drafting.num_stages, lookup_seconds)
        return tokens, costs, decoded, proposals


either_pace = pytest.mark.parametrize("cuts", [False, True])


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("content", CONTENT)
@pytest.mark.parametrize("num_requests", [1, 8, 32])
@either_pace
def test_it_is_near_the_best_fixed_depth_and_never_much_below_plain_decoding(curve, content, num_requests, cuts):
    simulation = Simulation(curve, CONTENT[content], num_requests, cuts)
    rate, fixed = simulation.rate(), simulation.fixed_rates()
    assert rate >= 0.97 * fixed[0]
    assert rate >= 0.95 * max(fixed)


def test_it_beats_every_fixed_depth_on_a_mixed_batch():
    simulation = Simulation("knee", CONTENT["mixed"], 8)
    assert simulation.rate() > 1.05 * max(simulation.fixed_rates())


def test_a_machine_that_slows_down_does_not_mislead_it():
    simulation = Simulation("flat", CONTENT["code"], 8, disturbance=lambda step, rng: 1 + step / 100)
    assert simulation.rate() >= 0.95 * max(simulation.fixed_rates())


@either_pace
def test_lookup_takes_over_from_the_drafter_while_the_text_repeats(cuts):
    def rate(repeats):
        return Simulation("flat", CONTENT["prose"], 1, cuts, repeats).rate()

    by_lookup = sum(COPIED**count for count in range(MAX_DEPTH + 1))  # With no pass of the drafter.
    by_drafter = max(Simulation("flat", CONTENT["prose"], 1).fixed_rates())
    assert rate(lambda step: True) >= 0.97 * by_lookup
    assert rate(lambda step: False) >= 0.95 * by_drafter
    assert rate(lambda step: step // 50 % 2) >= 0.9 * (by_lookup + by_drafter) / 2


@either_pace
def test_a_lookup_that_costs_more_than_it_gains_leaves_the_step_to_the_drafter(cuts):
    simulation = Simulation("flat", CONTENT["code"], 1, cuts, lambda step: step % 3 == 0, lookup_seconds=2.0)
    assert simulation.rate() >= 0.9 * max(simulation.fixed_rates())


def test_the_costs_add_up_even_if_the_drafter_hides_behind_the_host():
    """Where the host is the bottleneck, the time that the drafter leaves of a step can fall with the depth."""
    costs = StepCosts(max_rows=2048)
    for step, depth in enumerate([0, 1, 3, 7] * 20):
        costs.add_drafting(1, Drafting(depth, looks_up=False), 0.3 * depth, 0.0)
        costs.add(1, 1 + depth, Drafting(depth, looks_up=False), 1 + 0.27 * depth, step)
    seconds, stage, _ = costs.estimate(1, 7)
    assert (seconds[0], seconds[7], stage) == pytest.approx((1, 0.79, 0.3), rel=0.1)


def test_a_slower_machine_does_not_make_drafting_look_cheaper():
    costs = StepCosts(max_rows=2048)
    for step, depth in enumerate([0, 3] * 20):
        costs.add(1, 1 + depth, Drafting(depth, looks_up=False), 1 + 0.2 * depth, step)
        costs.add_drafting(1, Drafting(depth, looks_up=False), 0.2 * depth, 0.0)
    for step in range(200, 1000, 200):
        costs.add(1, 1, Drafting(0, looks_up=False), 1.5, step)
    seconds, stage, _ = costs.estimate(1, 3)
    assert (seconds[0], stage) == pytest.approx((1.5, 0.3), rel=0.05)


@pytest.mark.parametrize("looks_up", [False, True])
def test_a_curve_that_falls_buys_no_rows_beyond_the_drafts(looks_up):
    """As an H100 timed the toy V3 at 8 requests, in milliseconds. Lookup hardly ever finds a match."""
    verify = np.interp(np.arange(57), np.arange(0, 57, 8), [0.4, 0.32, 0.3, 0.29, 0.28, 0.27, 0.27, 0.26])
    own = np.array([0.93, 0.66, 0.58, 0.52, 0.47, 0.43, 0.4])
    chances = np.tile([own, own / 100, own / 100], (8, 1, 1))
    best = Options.of(
        chances, Costs(verify, 0.078, 0.01), np.arange(8), looks_up=looks_up, pays_for_padding=True
    ).best()
    assert (best.depths.tolist(), best.looks_up) == ([best.num_stages] * 8, False)
    assert best.num_stages == np.argmax((1 + np.cumsum([0, *own])) / (verify[::8] + 0.078 * np.arange(8)))


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("content", ["code", "prose"])
@either_pace
def test_where_choosing_takes_longer_than_a_step_a_choice_stands_for_many(curve, content, cuts):
    """Between two choices the machine's speed changes by more than any depth would gain."""

    def disturbance(step, rng):
        return math.exp(0.4 * math.sin(step / 70)) * (20 if rng.random() < 0.01 else 1)

    thinking = 2 * CURVES[curve][0](8)
    simulation = Simulation(
        curve, CONTENT[content], 8, cuts, disturbance=disturbance, thinking_seconds=thinking, num_steps=4000
    )
    rate, fixed = simulation.rate(), simulation.fixed_rates()
    assert rate >= 0.97 * fixed[0]
    assert rate >= 0.95 * max(fixed)
    assert 0 < simulation.num_choices < simulation.num_steps / 8


@either_pace
def test_each_load_keeps_its_own_choice_when_the_load_changes_faster_than_it_can_choose(cuts):
    loads = [24, 2]
    simulation = Simulation(
        "knee",
        CONTENT["prose"],
        24,
        cuts,
        thinking_seconds=2.0,
        load=lambda step: loads[step // 20 % 2],
        num_steps=4000,
    )
    for count in loads:
        assert simulation.rate(at_load=count) >= 0.95 * max(Simulation("knee", CONTENT["prose"], count).fixed_rates())


class FixedDepth:
    """Stands in for the policy. It runs the drafter if there is one, and otherwise lookup."""

    def __init__(self, depth, num_slots, max_depth, num_stages, **_):
        self.depths = [depth] * num_slots
        self._drafting = Drafting(min(depth, num_stages), looks_up=num_stages == 0)

    def admit(self, slot, *, sampled):
        pass

    def choose(self, slots):
        return self._drafting

    def learn(self, drafting, decoded, measurement):
        pass


@pytest.mark.parametrize("name", ["CPU, lookup, edit", "CPU, lookup, code", "CPU, drafter", "GPU, 1", "GPU, 16"])
def test_it_is_near_the_best_fixed_depth_amid_noise_and_changing_requests(name):
    traffic = SCENARIOS[name]
    best_fixed = max(traffic.rate(partial(FixedDepth, depth), seed=0) for depth in (0, 1, 3, 7))
    assert traffic.rate(DepthPolicy, seed=0) >= 0.95 * best_fixed


@pytest.mark.parametrize(("shift", "expected"), [(0, [2, 1, 0]), (1, [3, 2, 1]), (-1, [1, 0, 0])])
def test_a_cut_judges_equal_confidences_by_their_source_and_their_request(shift, expected):
    proposals = Proposals(np.zeros(Proposals.buffer_size(3, 3), np.int32), 3, 3)
    proposals.counts[:] = 3
    proposals.confidences[:] = 0.8
    proposals.sources[1, 1:] = LOOKUP
    runs = [Run("", slot, QUERY, 1, 3, greedy=slot < 2) for slot in range(3)]
    likely, unlikely = ([chance] * (len(CONFIDENCE_EDGES) + 1) for chance in (0.8, 0.1))
    prices = [0.6 * num_drafts for num_drafts in range(10)]
    cut = Cut([likely, unlikely], [unlikely, unlikely], prices, shift)
    assert Cutter(proposals).apply(runs, cut) == sum(expected)
    assert proposals.counts.tolist() == expected
