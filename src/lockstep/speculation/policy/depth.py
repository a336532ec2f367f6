"""Choosing how many drafts each request verifies, and how they are made, to commit the most tokens per second.

The output is the same bits at any depth, so a wrong choice costs time and nothing else.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median_low
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from lockstep.protocol.step_plan import Cut, Drafting, Measurement, Proposals
from lockstep.speculation.policy.cost import Average, Costs, StepCosts, knot, octave
from lockstep.speculation.policy.gains import Blocks, Gains
from lockstep.speculation.policy.options import Choice, Options

# A choice stands for a cycle of steps, so many that making it takes a negligible share of their time. A cycle has one
# step or at least the short length, and under a new load it grows only gradually.
_NEGLIGIBLE = 0.012
_SHORT_CYCLE, _MAX_CYCLE, _CYCLE_GROWTH = 4, 1024, 1.25
_LONG_CYCLE = 32  # Beyond it, steps are so short that cutting a drafter's proposal does not pay.
_MAX_NOTED_STEPS, _MAX_NOTED_RUNS, _MAX_TIMED_STEPS = 32, 512, 8  # From the start of a cycle, and of a stretch.

# Now and then a cycle begins with a probe: steps that go deeper than seems best, or shallower.
_PROBE_LOSS, _EARLY_PROBE_LOSS = 0.007, 0.3  # Shares of the time. The second is divided by the number of cycles so far.
_MIN_PROBE_GAP, _MAX_PROBE_GAP = 12, 200  # Steps, for each step of the probe.
_MAX_PROBE_STEPS = 5
_OPTIMISM = 0.5
_HOPELESS = 0.7  # Of the best rate.

Decoded = list[tuple[int, int, int, int]]  # For each run: its slot, its depth, the drafts verified and accepted.


class _Noted(NamedTuple):
    drafting: Drafting
    runs: Decoded
    seen: Measurement


@dataclass
class _Load:
    """An octave of running requests. Its cycle pauses while the load is elsewhere."""

    depth: int = 0
    drafting: Drafting = field(default_factory=lambda: Drafting(0, looks_up=False))
    cycle: float = 1
    steps_left: int = 0
    num_cycles: int = 0
    probe_in: int = 0  # Steps.
    num_probes: int = 0


class DepthPolicy:
    """With `cuts`, the host sees each proposal before it is verified, and drops the drafts that are not worth a row.

    Otherwise the device is a step ahead, and rows are given out by what each request's recent blocks promised.
    """

    def __init__(
        self,
        num_slots: int,
        max_depth: int,
        num_stages: int,
        *,
        looks_up: bool,
        cuts: bool,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._max_depth, self._looks_up, self._cuts, self._clock = max_depth, looks_up, cuts, clock
        self._reach = np.array([*range(num_stages), max_depth * bool(num_stages)])  # Of each number of stages.
        self._costs, self._gains = StepCosts(num_slots * (max_depth + 1)), Gains(num_slots, max_depth)
        self._loads: dict[int, _Load] = defaultdict(_Load)
        self._load, self._thinking = _Load(), Average()
        self._noted: list[_Noted] = []
        self._num_steps = 0
        # The present stretch of like steps, and what follows it if it is a probe.
        self.depths = [0] * num_slots
        self._drafting, self._usual_depth, self._age = self._load.drafting, 0, 0
        self._after_probe: tuple[int, list[int], Choice, Cut | None] | None = None

    def admit(self, slot: int, *, sampled: bool) -> None:
        self._gains.admit(slot, sampled=sampled)
        self.depths[slot] = self._usual_depth

    def choose(self, slots: list[int], *, beside_prefill: bool) -> Drafting:
        """Sets `depths` for the slots that decode."""
        load, last_load = self._loads[octave(len(slots))], self._load
        self._load, self._num_steps, self._age = load, self._num_steps + 1, self._age + 1
        if not load.steps_left:
            began, idle = self._clock(), sum(noted.seen.idle_seconds for noted in self._noted[-1:])
            self._digest()
            self._begin_cycle(slots, beside_prefill=beside_prefill)
            thought = self._clock() - began
            self._thinking.add(thought * (thought > idle))  # It is free where the host would only wait for the device.
        elif load is not last_load:
            self._begin_stretch(load.depth, load.drafting)
        elif self._after_probe and self._age == self._after_probe[0]:
            self._adopt(*self._after_probe[1:])
        load.steps_left, load.probe_in = load.steps_left - 1, load.probe_in - 1
        return replace(self._drafting, timed=True) if self._age == (load.cycle > 1) else self._drafting

    @property
    def wants_notes(self) -> bool:
        """If not, `learn` ignores the step."""
        return len(self._noted) < _MAX_NOTED_STEPS

    def learn(self, drafting: Drafting, runs: Decoded, seen: Measurement) -> None:
        if self.wants_notes:
            self._noted.append(_Noted(drafting, runs, seen))

    # Learning from the steps that were noted

    def _digest(self) -> None:
        noted, self._noted = self._noted, []
        for _, stretch in groupby(noted, lambda step: step.drafting.stretch):
            self._time(list(stretch))
        rows: list[tuple[int, ...]] = []
        proposals: list[Proposals] = []
        for drafting, runs, seen in noted:
            if seen.proposals and len(rows) < _MAX_NOTED_RUNS:
                how = self._reach[drafting.num_stages], drafting.looks_up
                rows += [(len(proposals), slot, *verdict, *how) for slot, depth, *verdict in runs if depth]
                proposals.append(seen.proposals)
        if rows:
            steps, slots, *columns = np.array(rows).T
            columns += [np.array(part)[steps, slots] for part in zip(*proposals, strict=True)]
            self._gains.add(Blocks(slots, *columns), self._load.cycle, amid_plain=not self._load.depth)

    def _time(self, stretch: list[_Noted]) -> None:
        """A sample for each size of step, from its median. The first step pays for the change, or for choosing."""
        sizes = defaultdict(list)
        timed = stretch[len(stretch) > 1 or not stretch[0].drafting.timed :][:_MAX_TIMED_STEPS]
        for _, runs, seen in timed:
            if seen.seconds is not None:
                num_rows = len(runs) + sum(run[2 if self._cuts else 1] for run in runs)
                sizes[knot(num_rows)].append((seen.seconds, len(runs), num_rows))
        for steps in sorted(sizes.values(), key=len):
            seconds, num_requests, num_rows = median_low(steps)
            self._costs.add(num_requests, num_rows, stretch[0].drafting, seconds, self._num_steps)
        for drafting, runs, seen in timed:
            if seen.seconds is not None and seen.drafting_seconds:
                self._costs.add_drafting(len(runs), drafting, *seen.drafting_seconds)

    # Choosing

    def _begin_cycle(self, slots: list[int], *, beside_prefill: bool) -> None:
        load, count = self._load, len(slots)
        load.num_cycles += 1
        # Two plain steps and two of one draft start the curves off, unless every step has a prompt in it.
        if self._costs.num_samples() < 4 and sum(each.num_cycles for each in self._loads.values()) < _MIN_PROBE_GAP:
            depth, load.steps_left = self._costs.num_samples() // 2, 1
            self._adopt(slots, self._shifted(Choice(np.zeros(count, np.int64), 0, False), depth), None)
            return
        optimism = _OPTIMISM * min(_LONG_CYCLE / load.cycle, 1)  # In a long cycle, a wrong guess is too dear.
        costs = self._costs.estimate(count, count * self._max_depth, optimism)
        options = Options.of(self._gains.of(slots), costs, self._reach, looks_up=self._looks_up, cuts=self._cuts)
        best = options.best()
        tokens, spent = options.outlook(best)
        needed = min(self._thinking.value / (_NEGLIGIBLE * spent), _MAX_CYCLE)
        load.cycle = 1 if needed <= 1 else max(min(needed, load.cycle * _CYCLE_GROWTH), _SHORT_CYCLE)
        load.steps_left = round(load.cycle)
        cut = None
        if self._cuts:
            prices = tokens / spent * (costs.verify - costs.verify[0])
            cut = Cut(self._gains.calibration.odds.reshape(2, -1).tolist(), prices.tolist())
        usual = self._padded(best, costs)
        usual_cut = cut if usual.looks_up or needed <= _LONG_CYCLE else None
        self._adopt(slots, usual, usual_cut)
        load.depth, load.drafting = self._usual_depth, self._drafting

        length = 1 if load.cycle == 1 else min(2 + load.steps_left // 16, _MAX_PROBE_STEPS)
        if self._costs.num_samples(count) in (1, 5) and best.depths.any() and not beside_prefill:
            shift = -self._max_depth  # Every new curve is anchored on plain steps.
        elif load.probe_in <= 0:
            shift, loss = self._next_probe(options, best, tokens, spent)
            wait = loss / (_PROBE_LOSS + _EARLY_PROBE_LOSS / load.num_cycles)
            load.probe_in = int(length * min(max(wait, _MIN_PROBE_GAP), _MAX_PROBE_GAP))
        else:
            return
        probe = self._shifted(best, shift)
        self._adopt(
            slots, self._padded(probe, costs) if shift > 0 else probe, usual_cut and replace(usual_cut, shift=shift)
        )
        self._after_probe = length, slots, usual, usual_cut

    def _next_probe(self, options: Options, best: Choice, tokens: float, spent: float) -> tuple[int, float]:
        """Its shift in depth, and the share of each of its steps that it is expected to waste."""
        number = self._load.num_probes
        self._load.num_probes += 1
        sign = -1 if number % 2 and best.depths.any() else 1
        # Costs need not be convex, so every other pair of probes goes all the way, unless that is hopeless.
        for shift in (sign * self._max_depth, sign)[number % 4 < 2 :]:
            probe_tokens, probe_spent = options.outlook(self._shifted(best, shift))
            if probe_tokens / probe_spent > _HOPELESS * tokens / spent:
                break
        return shift, probe_spent / spent - probe_tokens / tokens

    def _shifted(self, choice: Choice, shift: int) -> Choice:
        depths = np.clip(choice.depths + shift, 0, self._max_depth)
        num_stages = min(int(self._reach.searchsorted(depths.max())), len(self._reach) - 1)
        if self._looks_up:
            num_stages = min(num_stages, max(choice.num_stages + shift, 0))
        looks_up = self._looks_up and bool(depths.any()) and (choice.looks_up or shift > 0 or not num_stages)
        return Choice(depths, num_stages, looks_up)

    def _padded(self, choice: Choice, costs: Costs) -> Choice:
        """With the drafting that costs next to nothing, which keeps the gains current."""
        if not self._cuts and not choice.depths.any():
            return choice
        free = _NEGLIGIBLE * float(costs.verify[0])
        num_stages = max(choice.num_stages, int(self._cuts and len(self._reach) > 1 and costs.stage < free / 3))
        return Choice(choice.depths, num_stages, choice.looks_up or (self._looks_up and costs.lookup < free))

    def _adopt(self, slots: list[int], choice: Choice, cut: Cut | None) -> None:
        depths, num_stages, looks_up = choice
        if cut and (num_stages or looks_up):
            depth = self._max_depth if looks_up else int(self._reach[num_stages])
            self._begin_stretch(depth, Drafting(num_stages, looks_up, cut))
            return
        self._begin_stretch(round(depths.sum() / len(slots)), Drafting(num_stages, looks_up))
        for slot, depth in zip(slots, depths.tolist(), strict=True):
            self.depths[slot] = depth

    def _begin_stretch(self, depth: int, drafting: Drafting) -> None:
        self.depths, self._usual_depth = [depth] * len(self.depths), depth
        self._drafting, self._age, self._after_probe = replace(drafting, stretch=self._num_steps), 0, None
