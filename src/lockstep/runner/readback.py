"""A launched step's results, on their way to the host."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from lockstep.ops.transfer import Fence
from lockstep.protocol.messages import Draft, LogprobQuery, Scored
from lockstep.protocol.step_plan import Measurement, Outcome, StepPlan
from lockstep.speculation.drafters.base import Drafts

Details = tuple[Tensor, Tensor]  # From `describe`: tokens and logprobs, one row for each position.


class Results(NamedTuple):
    num_drafts: NDArray[np.int32]  # Per run.
    num_accepted: NDArray[np.int32]
    drawn: NDArray[np.int32]  # Per pick.
    logprobs: NDArray[np.float32]
    summary: NDArray[np.int32]


@dataclass
class Extras:
    """What only some runs ask for, by run index, as host tensors."""

    details: dict[int, Details] = field(default_factory=dict)
    prompts: dict[int, list[tuple[Tensor, Tensor, Details | None]]] = field(default_factory=dict)
    proposed: bool = False
    drafting: list[Fence] = field(default_factory=list)  # Before the drafter's stages, after them, and after the rest.
    recorded: bool = False  # The step also recorded a phase, so its time is not that of the next.
    drafts: dict[int, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class Readback:
    plan: StepPlan
    results: Results
    extras: Extras
    fence: Fence

    def wait(self) -> list[Outcome]:
        self.fence.wait()
        runs, extras = self.plan.runs, self.extras
        num_drafts, num_accepted = (values[: len(runs)].tolist() for values in self.results[:2])
        num_picks = sum(num_drafts) + sum(run.samples for run in runs)
        drawn, logprobs = (values[:num_picks].tolist() for values in self.results[2:4])
        outcomes, start = [], 0
        for index, run in enumerate(runs):
            query, stop = run.logprobs, start + run.samples + num_accepted[index]
            output = _scored(drawn[start:stop], logprobs[start:stop], extras.details.get(index), query)
            outcomes.append(Outcome(output, num_drafts[index]))
            start += run.samples + num_drafts[index]
        for index, parts in extras.prompts.items():
            prompt = [
                scored
                for tokens, values, details in parts
                for scored in _scored(tokens.tolist(), values.tolist(), details, runs[index].logprobs)
            ]
            outcomes[index] = replace(outcomes[index], prompt=prompt)
        for index, draft in extras.drafts.items():
            first = Draft(*(part[: num_drafts[index]].tolist() for part in draft))
            outcomes[index] = replace(outcomes[index], draft=first)
        return outcomes

    def measurement(self, previous: Fence | None) -> Measurement | None:
        """Before `wait`, given the fence of the step before."""
        if not self.plan.drafting:
            return None
        began = time.perf_counter()
        self.fence.wait()
        idle = time.perf_counter() - began
        seconds = self.fence.seconds_since(previous) if previous and not self.extras.recorded else None
        proposals = Drafts.read(self.results.summary) if self.extras.proposed else None
        if not self.extras.drafting:
            return Measurement(seconds, idle, None, proposals)
        start, middle, end = self.extras.drafting
        return Measurement(seconds, idle, (middle.seconds_since(start), end.seconds_since(middle)), proposals)


def _scored(tokens: list[int], logprobs: list[float], details: Details | None, query: LogprobQuery) -> list[Scored]:
    if details is None:
        return list(map(Scored, tokens, logprobs))
    ids, values = (part[: len(tokens)].tolist() for part in details)
    pairs = [tuple(zip(*row, strict=True)) for row in zip(ids, values, strict=True)]
    return [
        Scored(token, logprob, row[: query.num_top], row[query.num_top :])
        for token, logprob, row in zip(tokens, logprobs, pairs, strict=True)
    ]
