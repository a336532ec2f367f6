"""Running one step on all DP ranks, so that to the step loop they look like one runner with all their runs."""

from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from lockstep.cluster.leader import Leader
from lockstep.ops.transfer import Fence
from lockstep.protocol.step_plan import Outcome, StepMasks, StepOutcomes, StepPlan
from lockstep.runner.readback import MaskedDrafts, MaskedRun, Readback
from lockstep.runner.runner import Runner
from lockstep.speculation.policy import Measurement
from lockstep.speculation.proposals import Proposals

FindMasks = Callable[[Callable[[], list[MaskedRun]]], StepMasks]  # Takes a function that waits for the drafts.


class JointReadback:
    """As `Readback`, for the runs of all DP ranks. Steps must be read in the order of their launch."""

    def __init__(self, plan: StepPlan, own: Readback, leader: Leader) -> None:
        self.plan = plan
        self.fence = own.fence
        self._own = own
        self._leader = leader

    def wait(self) -> list[Outcome]:
        return self._own.wait() + [outcome for report in self._reports for outcome in report.outcomes]

    def measurement(self, previous: Fence | None) -> Measurement | None:
        """The ranks keep in step, so rank 0's times hold for all. The slots of the DP ranks follow one another."""
        measurement = self._own.measurement(previous)
        if measurement is None or measurement.proposals is None:
            return measurement
        own = measurement.proposals
        buffers = np.stack([own.buffer, *(np.frombuffer(report.proposals, np.int32) for report in self._reports)])
        field_ends = list(accumulate(Proposals.field_sizes(own.num_slots, own.depth)))
        joined = np.concatenate([field.flatten() for field in np.split(buffers, field_ends[:-1], axis=1)])
        return replace(measurement, proposals=Proposals(joined, len(buffers) * own.num_slots, own.depth))

    @cached_property
    def _reports(self) -> list[StepOutcomes]:
        return [self._leader.wait_for_outcomes(dp_rank) for dp_rank in range(1, len(self.plan.parts))]


class DataParallelSteps:
    """Runs are numbered as in the scheduler's plan. The picks of DP rank r are numbered from r * `max_picks`."""

    def __init__(self, leader: Leader, runner: Runner, max_picks: int) -> None:
        self._leader = leader
        self._runner = runner
        self._max_picks = max_picks

    def launch(self, plan: StepPlan, find_masks: FindMasks) -> JointReadback:
        for dp_rank, part in enumerate(plan.parts):
            self._leader.send_to(dp_rank, part)
        begun = self._runner.begin(plan.parts[0])
        own_masks = StepMasks()
        if plan.is_masked:
            first_runs = list(accumulate((len(part.runs) for part in plan.parts[:-1]), initial=0))
            masks = find_masks(partial(self._wait_for_drafts, begun.masked_drafts, first_runs))
            masks_by_dp_rank = self._split(masks, first_runs)
            for dp_rank, part_masks in enumerate(masks_by_dp_rank):
                self._leader.send_to(dp_rank, part_masks)
            own_masks = masks_by_dp_rank[0]
        return JointReadback(plan, self._runner.finish(begun, own_masks), self._leader)

    def _wait_for_drafts(self, own: MaskedDrafts, first_runs: list[int]) -> list[MaskedRun]:
        runs = own.wait()
        for dp_rank in range(1, len(first_runs)):
            for index, request_id, pick, drafts in self._leader.wait_for_drafts(dp_rank).runs:
                runs.append(
                    MaskedRun(first_runs[dp_rank] + index, request_id, dp_rank * self._max_picks + pick, drafts)
                )
        return runs

    def _split(self, masks: StepMasks, first_runs: list[int]) -> list[StepMasks]:
        parts = [StepMasks() for _ in first_runs]
        new_indices: dict[tuple[int, int], int] = {}  # By DP rank and index in `masks`.
        for pick, index in masks.mask_indices.items():
            dp_rank, own_pick = divmod(pick, self._max_picks)
            part = parts[dp_rank]
            if (dp_rank, index) not in new_indices:
                new_indices[dp_rank, index] = len(part.masks)
                part.masks.append(masks.masks[index])
            part.mask_indices[own_pick] = new_indices[dp_rank, index]
        for run_index, max_tokens in masks.max_tokens.items():
            dp_rank = bisect_right(first_runs, run_index) - 1
            parts[dp_rank].max_tokens[run_index - first_runs[dp_rank]] = max_tokens
        return parts
