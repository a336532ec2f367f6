"""Choosing how many drafts each request verifies, and how they are made, to commit the most tokens per second.

The output is the same bits at any depth, so a wrong choice costs time and nothing else.

One choice stands for a *cycle* of steps. Now and then a cycle begins with a *probe*, which goes one draft deeper or
shallower than seems best. A *stretch* is the consecutive steps that draft alike: a probe, or the rest of a cycle.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from lockstep.protocol.step_plan import Cut, Drafting, Outcome, Run
from lockstep.speculation.policy.cost import Average, Costs, StepCosts, octave
from lockstep.speculation.policy.gains import Gains
from lockstep.speculation.policy.measurement import Measurement
from lockstep.speculation.policy.notes import Notes
from lockstep.speculation.policy.options import Choice, Options, Outlook

# Choosing can take longer than a step. A cycle is so long that it takes only this share of the time.
_NEGLIGIBLE = 0.012
_MIN_CYCLE_STEPS = 4  # Unless it is 1. The first step of a longer stretch is not timed, and a probe must fit.
_MAX_CYCLE_STEPS = 1024
_CYCLE_GROWTH = 1.25  # The first choices under a new load are poor, and must not stand for long.
_LONG_CYCLE_STEPS = 32  # Steps that need more are so short that cutting a drafter's proposal does not pay.

# Each size's cost is guessed low by so many standard deviations. That finds the sizes beyond a knee in the curve, which
# a probe of one draft does not reach.
_OPTIMISM = 0.5

# The first steps are plain, and the next have one draft. Otherwise drafting that has not been timed yet is charged to
# the rows, whose sizes are then avoided for long.
_START_SAMPLES = 2  # Of each of the two.
_MAX_START_STEPS = 12  # A step with a prompt in it gives no sample, and a busy server may have no others.

# Without probes, neither the cost of another size nor the gain of a deeper draft would ever be seen again.
_PROBE_STEPS = 2
_PROBE_LOSS = 0.007  # The share of the time that they may waste.
_MIN_PROBE_GAP = 12  # Steps between probes, for each step of one.
_MAX_PROBE_GAP = 200


class _Stretch(NamedTuple):
    drafting: Drafting
    usual_depth: int  # For a slot that `depths` lacks.
    depths: dict[int, int]


_PLAIN = _Stretch(Drafting(0, looks_up=False), 0, {})


@dataclass
class _Load:
    """An octave of running requests. Each keeps its own cycle, since the load may change faster than choices come."""

    best: _Stretch = _PLAIN
    cycle_steps: float = 1
    steps_left: int = 0
    steps_to_probe: int = 0
    num_probes: int = 0


class DepthPolicy:
    """With `cuts`, the host sees each proposal before it is verified, and drops the drafts that are not worth a row.

    Otherwise the device is a step ahead, and rows are given out by what each request's recent blocks promised. A row
    that gets no draft is then padding, which takes as long as any other. But with `has_host_experts` a row's price is
    mostly the host experts that it adds, and padding adds none.
    """

    def __init__(
        self,
        num_slots: int,
        max_depth: int,
        num_stages: int,
        *,
        looks_up: bool,
        cuts: bool,
        has_host_experts: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.depths = [0] * num_slots  # By slot, for the step that `choose` was last called for.
        self._max_depth = max_depth
        self._looks_up = looks_up
        self._cuts = cuts
        self._pays_for_padding = not (cuts or has_host_experts)
        self._clock = clock
        # How many drafts each number of stages makes. The last stage completes the block.
        self._reach = np.array([*range(num_stages), max_depth if num_stages else 0])

        self._notes = Notes(pays_for_padding=self._pays_for_padding)
        self._costs = StepCosts(num_slots * (max_depth + 1))
        self._gains = Gains(num_slots, max_depth)
        self._choosing_seconds = Average()

        self._loads: dict[int, _Load] = defaultdict(_Load)
        self._load = _Load()
        self._num_steps = 0
        self._drafting = _PLAIN.drafting
        self._usual_depth = 0
        self._probing = False

    def admit(self, slot: int, *, sampled: bool) -> None:
        self._gains.admit(slot, sampled=sampled)
        self.depths[slot] = self._usual_depth

    def choose(self, slots: list[int]) -> Drafting:
        """How to draft the next step, in which `slots` decode. It also sets their `depths`."""
        self._num_steps += 1
        previous_load = self._load
        load = self._load = self._loads[octave(len(slots))]
        if not load.steps_left:
            self._learn_and_begin_cycle(slots)
        elif load is not previous_load:
            self._begin_stretch(load.best._replace(depths={}))  # Those slots may have other requests by now.
        elif self._probing and self._steps_into_stretch() == _PROBE_STEPS:
            self._begin_stretch(load.best)
        load.steps_left -= 1
        load.steps_to_probe -= 1
        # Timing the drafting costs time, so only one step of a stretch does it: the second, if there is to be one.
        timed_step = 1 if load.cycle_steps > 1 else 0
        if self._steps_into_stretch() == timed_step:
            return replace(self._drafting, timed=True)
        return self._drafting

    def learn(self, drafting: Drafting, decoded: list[tuple[Run, Outcome]], measurement: Measurement) -> None:
        """Take the results of a step that `choose` planned."""
        self._notes.add(drafting, decoded, measurement)

    # Cycles

    def _learn_and_begin_cycle(self, slots: list[int]) -> None:
        began = self._clock()
        notes = self._notes
        self._notes = Notes(pays_for_padding=self._pays_for_padding)
        notes.add_times_to(self._costs, self._num_steps)
        blocks = notes.blocks(self._reach)
        if blocks is not None:
            self._gains.add(blocks, self._load.cycle_steps)
        if self._costs.num_samples < 2 * _START_SAMPLES and self._num_steps < _MAX_START_STEPS:
            self._begin_starting_step(slots)
        else:
            self._begin_cycle(slots)
        seconds = self._clock() - began
        # Choosing is free where the host would only have waited for the device.
        self._choosing_seconds.add(seconds if seconds > notes.idle_seconds else 0.0)

    def _begin_starting_step(self, slots: list[int]) -> None:
        plain = Choice(np.zeros(len(slots), np.int64), 0, looks_up=False)
        depth = 0 if self._costs.num_samples < _START_SAMPLES else 1
        self._load.steps_left = 1
        self._begin_stretch(self._stretch(slots, self._shifted(plain, depth), None))

    def _begin_cycle(self, slots: list[int]) -> None:
        load = self._load
        optimism = _OPTIMISM * min(_LONG_CYCLE_STEPS / load.cycle_steps, 1)  # In a long cycle a wrong guess is dear.
        costs = self._costs.estimate(len(slots), len(slots) * self._max_depth, optimism)
        chances = self._gains.chances(slots)
        options = Options.of(
            chances, costs, self._reach, looks_up=self._looks_up, pays_for_padding=self._pays_for_padding
        )
        best = options.best()
        outlook = options.outlook(best)

        needed_steps = min(self._choosing_seconds.value / (_NEGLIGIBLE * outlook.seconds), _MAX_CYCLE_STEPS)
        if needed_steps <= 1:
            load.cycle_steps = 1
        else:
            load.cycle_steps = max(min(needed_steps, load.cycle_steps * _CYCLE_GROWTH), _MIN_CYCLE_STEPS)
        load.steps_left = round(load.cycle_steps)

        usual = self._with_free_lookup(best, costs)
        cut = None
        if self._cuts and (usual.looks_up or needed_steps <= _LONG_CYCLE_STEPS):
            cut = self._price_drafts(costs, outlook)
        load.best = self._stretch(slots, usual, cut)

        if load.steps_to_probe > 0:
            self._begin_stretch(load.best)
        else:
            self._begin_probe(slots, options, best, cut)

    def _with_free_lookup(self, choice: Choice, costs: Costs) -> Choice:
        """A lookup that costs next to nothing runs wherever its drafts could get rows, to catch a repeat at once."""
        is_free = costs.lookup < _NEGLIGIBLE * costs.verify[0]
        if self._looks_up and is_free and (self._cuts or choice.depths.any()):
            return choice._replace(looks_up=True)
        return choice

    def _price_drafts(self, costs: Costs, outlook: Outlook) -> Cut:
        greedy_chances, sampled_chances = self._gains.calibration.chances.tolist()
        prices = outlook.tokens / outlook.seconds * (costs.verify - costs.verify[0])
        return Cut(greedy_chances, sampled_chances, prices.tolist())

    # Probes

    def _begin_probe(self, slots: list[int], options: Options, best: Choice, cut: Cut | None) -> None:
        """Deeper and shallower ones take turns. The more a probe is expected to waste, the later the next comes."""
        load = self._load
        goes_shallower = load.num_probes % 2 == 1 and best.depths.any()
        shift = -1 if goes_shallower else 1
        load.num_probes += 1
        probe = self._shifted(best, shift)

        usual_outlook = options.outlook(best)
        probe_outlook = options.outlook(probe)
        waste = probe_outlook.seconds / usual_outlook.seconds - probe_outlook.tokens / usual_outlook.tokens
        gap = min(max(waste / _PROBE_LOSS, _MIN_PROBE_GAP), _MAX_PROBE_GAP)
        load.steps_to_probe = int(gap * min(_PROBE_STEPS, load.steps_left))

        self._begin_stretch(self._stretch(slots, probe, replace(cut, shift=shift) if cut else None))
        self._probing = True

    def _shifted(self, choice: Choice, shift: int) -> Choice:
        """`choice` with every depth changed by `shift`, and with the drafting that those depths need."""
        depths = np.clip(choice.depths + shift, 0, self._max_depth)
        num_stages = min(int(self._reach.searchsorted(depths.max())), len(self._reach) - 1)
        if not self._looks_up or not depths.any():
            return Choice(depths, num_stages, looks_up=False)
        # The depths may be lookup's, so the drafter's stages move by no more than the shift.
        num_stages = min(num_stages, max(choice.num_stages + shift, 0))
        return Choice(depths, num_stages, looks_up=choice.looks_up or shift > 0 or num_stages == 0)

    # Stretches

    def _stretch(self, slots: list[int], choice: Choice, cut: Cut | None) -> _Stretch:
        if cut and (choice.num_stages or choice.looks_up):
            # Every slot gets room for all that is proposed, and the cut decides.
            depth = self._max_depth if choice.looks_up else int(self._reach[choice.num_stages])
            return _Stretch(Drafting(choice.num_stages, choice.looks_up, cut), depth, {})
        depths = choice.depths.tolist()
        mean_depth = round(sum(depths) / len(depths))
        return _Stretch(Drafting(choice.num_stages, choice.looks_up), mean_depth, dict(zip(slots, depths, strict=True)))

    def _begin_stretch(self, stretch: _Stretch) -> None:
        self.depths = [stretch.usual_depth] * len(self.depths)
        for slot, depth in stretch.depths.items():
            self.depths[slot] = depth
        self._usual_depth = stretch.usual_depth
        self._drafting = replace(stretch.drafting, stretch=self._num_steps)
        self._probing = False

    def _steps_into_stretch(self) -> int:
        return self._num_steps - self._drafting.stretch
