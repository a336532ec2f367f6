"""A launched step's results, on their way to the host."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from lockstep.ops.transfer import Fence
from lockstep.protocol.messages import Draft, LogprobQuery, Scored
from lockstep.protocol.step_plan import Outcome, Run, StepPlan
from lockstep.runner.routed_experts import FetchedChoices
from lockstep.speculation.policy import Measurement
from lockstep.speculation.proposals import LOOKUP, Proposals

_LOGPROB_PAIR = np.dtype([("token", "<i4"), ("logprob", "<f4")])  # The layout of `messages.LOGPROB_PAIR`.


class Details(NamedTuple):
    """For each position, the top tokens and then those that the request names."""

    tokens: Tensor
    logprobs: Tensor


class ScoredRows(NamedTuple):
    """Some consecutive tokens of a prompt."""

    tokens: Tensor
    logprobs: Tensor
    details: Details | None


class FetchedDrafts(NamedTuple):
    """One run's proposal, to the full depth whatever its length."""

    tokens: Tensor
    logprobs: Tensor
    confidences: Tensor

    def first(self, count: int) -> Draft:
        return Draft(self.tokens[:count].tolist(), self.logprobs[:count].tolist(), self.confidences[:count].tolist())


class DraftDownload(NamedTuple):
    counts: Tensor  # By slot.
    tokens: Tensor  # For each masked run, to the full depth.
    fence: Fence


class MaskedRun(NamedTuple):
    run_index: int
    request_id: str
    first_pick: int
    drafts: list[int]


@dataclass(frozen=True)
class MaskedDrafts:
    """The drafts that a step's masks depend on. They arrive before the target's pass begins."""

    runs: Sequence[Run]
    download: DraftDownload | None = None  # None if nothing was drafted.

    def wait(self) -> list[MaskedRun]:
        counts: list[int] = []
        proposals: list[list[int]] = []
        if self.download:
            self.download.fence.wait()
            counts = self.download.counts.tolist()
            proposals = self.download.tokens.tolist()
        masked: list[MaskedRun] = []
        first_pick = 0
        for index, run in enumerate(self.runs):
            num_drafts = min(run.depth, counts[run.slot]) if counts else 0
            if run.masked:
                drafts = proposals[len(masked)][:num_drafts] if num_drafts else []
                masked.append(MaskedRun(index, run.request_id, first_pick, drafts))
            first_pick += run.samples + num_drafts
        return masked


class Results(NamedTuple):
    """What every step reads back."""

    num_drafts: NDArray[np.int32]  # For each run.
    num_accepted: NDArray[np.int32]
    drawn: NDArray[np.int32]  # For each pick.
    logprobs: NDArray[np.float32]
    proposals: Proposals


@dataclass
class Extras:
    """What only some steps have. The dictionaries hold host tensors, by the index of the run that asked for them."""

    details: dict[int, Details] = field(default_factory=dict)
    prompts: dict[int, list[ScoredRows]] = field(default_factory=dict)
    drafts: dict[int, FetchedDrafts] = field(default_factory=dict)
    choices: FetchedChoices | None = None
    proposed: bool = False
    mixed: bool = False  # Lookup ran, and may have stood in for a drafter with weights.
    # If the drafting is timed: before the drafter's stages, after them, and after the lookup and the cut.
    drafting_fences: list[Fence] = field(default_factory=list)
    recorded: bool = False  # The step also recorded a phase, so it took longer than the next of its size will.


@dataclass(frozen=True)
class Readback:
    plan: StepPlan
    results: Results
    extras: Extras
    fence: Fence

    def wait(self) -> list[Outcome]:
        """An outcome for each run of the plan."""
        self.fence.wait()
        outcomes = self._outputs()
        if self.extras.mixed:
            self._mark_lookups(outcomes)
        for index, chunks in self.extras.prompts.items():
            query = self.plan.runs[index].logprobs
            prompt = []
            for chunk in chunks:
                prompt += _scored(chunk.tokens.tolist(), chunk.logprobs.tolist(), chunk.details, query)
            outcomes[index] = replace(outcomes[index], prompt=prompt)
        for index, fetched in self.extras.drafts.items():
            draft = fetched.first(outcomes[index].num_drafts)
            outcomes[index] = replace(outcomes[index], draft=draft)
        if self.extras.choices:
            for index, packed in self.extras.choices.by_run(self.plan.runs).items():
                outcomes[index] = replace(outcomes[index], routed_experts=packed)
        return outcomes

    def measurement(self, previous: Fence | None) -> Measurement | None:
        """For the depth policy, if it planned this step. Call it before `wait`, with the fence of the step before."""
        if not self.plan.drafting:
            return None
        began = time.perf_counter()
        self.fence.wait()
        idle_seconds = time.perf_counter() - began
        seconds = None
        if previous and not self.extras.recorded:
            seconds = self.fence.seconds_since(previous)
        drafting_seconds = None
        if self.extras.drafting_fences:
            start, middle, end = self.extras.drafting_fences
            drafting_seconds = (middle.seconds_since(start), end.seconds_since(middle))
        proposals = self.results.proposals if self.extras.proposed else None
        return Measurement(seconds, idle_seconds, drafting_seconds, proposals)

    def _outputs(self) -> list[Outcome]:
        """A run that samples has one pick and one more for each draft. Those after a rejected draft are dropped."""
        runs = self.plan.runs
        results = self.results
        details = self.extras.details
        num_drafts = results.num_drafts[: len(runs)].tolist()
        num_accepted = results.num_accepted[: len(runs)].tolist()
        num_picks = sum(num_drafts) + sum(run.samples for run in runs)
        drawn = results.drawn[:num_picks].tolist()
        logprobs = results.logprobs[:num_picks].tolist()
        outcomes = []
        start = 0
        for index, run in enumerate(runs):
            stop = start + run.samples + num_accepted[index]
            output = _scored(drawn[start:stop], logprobs[start:stop], details.get(index), run.logprobs)
            outcomes.append(Outcome(output, num_drafts[index]))
            start += run.samples + num_drafts[index]
        return outcomes

    def _mark_lookups(self, outcomes: list[Outcome]) -> None:
        first_sources = self.results.proposals.sources[:, 0].tolist()
        for index, run in enumerate(self.plan.runs):
            if first_sources[run.slot] == LOOKUP:
                outcomes[index] = replace(outcomes[index], looked_up=True)


def _scored(tokens: list[int], logprobs: list[float], details: Details | None, query: LogprobQuery) -> list[Scored]:
    if details is None:
        return list(map(Scored, tokens, logprobs))
    pairs = np.empty((len(tokens), details.tokens.shape[1]), _LOGPROB_PAIR)
    pairs["token"] = details.tokens[: len(tokens)].numpy()
    pairs["logprob"] = details.logprobs[: len(tokens)].numpy()
    scored = []
    for token, logprob, row in zip(tokens, logprobs, pairs, strict=True):
        scored.append(Scored(token, logprob, row[: query.num_top].tobytes(), row[query.num_top :].tobytes()))
    return scored
