"""The steps since the last choice. They are noted as they end, which is cheap, and learnt from together."""

from collections import defaultdict
from itertools import groupby
from statistics import median_low
from typing import NamedTuple

import numpy as np

from lockstep.protocol.step_plan import Drafting, Outcome, Run
from lockstep.speculation.policy.cost import StepCosts, nearest_knot
from lockstep.speculation.policy.gains import Blocks, Integers
from lockstep.speculation.policy.measurement import Measurement
from lockstep.speculation.proposals import Proposals

# These bound the time that learning takes, however long a cycle is and however many requests run.
_MAX_STEPS = 32
_MAX_BLOCKS = 512
_MAX_TIMED_STEPS = 8  # Of each stretch.


class _Step(NamedTuple):
    drafting: Drafting
    measurement: Measurement
    num_requests: int
    num_rows: int
    verdicts: list[tuple[int, int, int]]  # For each run with a depth: its slot, the drafts verified and those accepted.


class Notes:
    def __init__(self, *, pays_for_padding: bool) -> None:
        self._pays_for_padding = pays_for_padding
        self._steps: list[_Step] = []

    @property
    def idle_seconds(self) -> float:
        """How long the host waited for the device in the last step that was noted."""
        return self._steps[-1].measurement.idle_seconds if self._steps else 0.0

    def add(self, drafting: Drafting, decoded: list[tuple[Run, Outcome]], measurement: Measurement) -> None:
        if len(self._steps) == _MAX_STEPS:
            return
        verdicts = []
        num_rows = len(decoded)
        for run, outcome in decoded:
            if run.depth:
                verdicts.append((run.slot, outcome.num_drafts, len(outcome.output) - 1))
                num_rows += run.depth if self._pays_for_padding else outcome.num_drafts
        self._steps.append(_Step(drafting, measurement, len(decoded), num_rows, verdicts))

    def add_times_to(self, costs: StepCosts, num_steps: int) -> None:
        for _, group in groupby(self._steps, lambda step: step.drafting.stretch):
            stretch = list(group)
            # The first step pays for the change of size, or for choosing. It counts only if it was meant to be alone.
            if len(stretch) > 1 or not stretch[0].drafting.timed:
                del stretch[0]
            _add_stretch(costs, stretch[:_MAX_TIMED_STEPS], num_steps)

    def blocks(self, reach: Integers) -> Blocks | None:
        """`reach` is how many drafts each number of stages makes."""
        rows: list[tuple[int, ...]] = []
        proposals: list[Proposals] = []
        for step in self._steps:
            if step.measurement.proposals is None or len(rows) >= _MAX_BLOCKS:
                continue
            how = (int(reach[step.drafting.num_stages]), step.drafting.looks_up)
            rows += [(len(proposals), *verdict, *how) for verdict in step.verdicts]
            proposals.append(step.measurement.proposals)
        if not rows:
            return None
        steps, slots, num_verified, num_accepted, num_drafted, lookup_ran = np.array(rows).T
        return Blocks(
            slots,
            num_verified,
            num_accepted,
            num_drafted,
            lookup_ran,
            matches=np.array([each.matches for each in proposals])[steps, slots],
            sources=np.array([each.sources for each in proposals])[steps, slots],
            confidences=np.array([each.confidences for each in proposals])[steps, slots],
        )


def _add_stretch(costs: StepCosts, stretch: list[_Step], num_steps: int) -> None:
    """A cut gives the steps of one stretch different sizes. Each size yields one sample, its median, to shed stalls."""
    by_size = defaultdict(list)
    for step in stretch:
        if step.measurement.seconds is not None:
            by_size[nearest_knot(step.num_rows)].append((step.measurement.seconds, step.num_requests, step.num_rows))
    for samples in sorted(by_size.values(), key=len):  # The surest comes last, and so sets the level.
        seconds, num_requests, num_rows = median_low(samples)
        costs.add(num_requests, num_rows, stretch[0].drafting, seconds, num_steps)
    for step in stretch:
        if step.measurement.seconds is not None and step.measurement.drafting_seconds:
            costs.add_drafting(step.num_requests, step.drafting, *step.measurement.drafting_seconds)
