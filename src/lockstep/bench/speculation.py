"""What speculation gains: each fixed depth and the automatic choice against plain decoding, within one engine."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from lockstep.bench.steps import checked_step, let_drafter_observe
from lockstep.engine.core import Core
from lockstep.protocol.errors import EngineError, SettingsError
from lockstep.protocol.messages import Request, Sampling

# Student's t, from 1 degree of freedom. The last also stands for all beyond it.
_T_975 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10)
_WARM_UP_SECONDS = 2
_GOLDEN = 0.618  # Its multiples spread evenly between whole numbers.
EDIT = "edit"  # The category of prompts whose replies mostly repeat them.


@dataclass
class Trial:
    """One depth on one workload. None is the engine's own choice, and at 0 the drafter does no work."""

    depth: int | None
    seconds: list[float] = field(default_factory=list)  # For each token, in each round.
    accepted: list[int] = field(default_factory=list)  # Drafts, in each verify pass.
    num_drafts: int = 0

    @property
    def accept_length(self) -> float:
        return 1 + statistics.fmean(self.accepted or [0])

    def share_accepted(self, position: int) -> float:
        return statistics.fmean([count > position for count in self.accepted] or [0])


@dataclass(frozen=True)
class Scenario:
    category: str
    concurrency: int
    trials: Sequence[Trial]  # Plain decoding, the fixed depths, and the automatic choice.

    def __str__(self) -> str:
        return f"{self.category}, {self.concurrency} at once"


@dataclass(frozen=True)
class Verdict:
    """The automatic choice against a target, which is missed when the whole interval is below it."""

    what: str
    target: float
    ratio: tuple[float, float, float]

    def __str__(self) -> str:
        mean, low, high = self.ratio
        if low >= self.target:
            word = "met"
        elif high < self.target:
            word = "MISSED"
        else:
            word = "not missed"
        return f"{word:<10} {self.target:4.2f}x {mean:6.2f}x ({low:4.2f} to {high:4.2f})  {self.what}"


def speed_up(trial: Trial, baseline: Trial) -> tuple[float, float, float]:
    """The geometric mean of the rounds' paired ratios, and its 95% interval."""
    logs = [math.log(theirs / ours) for ours, theirs in zip(trial.seconds, baseline.seconds, strict=True)]
    degrees_of_freedom = min(len(logs) - 1, len(_T_975))
    error = _T_975[degrees_of_freedom - 1] * statistics.stdev(logs) / math.sqrt(len(logs))
    mean = statistics.fmean(logs)
    return math.exp(mean), math.exp(mean - error), math.exp(mean + error)


def judge(scenarios: Sequence[Scenario]) -> Iterator[Verdict]:
    def against_best(where: object, target: float, trials: Sequence[Trial]) -> Verdict:
        best = min(trials[:-1], key=lambda trial: statistics.geometric_mean(trial.seconds))
        return Verdict(f"the best fixed depth ({best.depth}): {where}", target, speed_up(trials[-1], best))

    for scenario in scenarios:
        is_single_edit = scenario.category == EDIT and scenario.concurrency == 1
        target = 1.5 if is_single_edit else 0.97
        yield Verdict(f"plain decoding: {scenario}", target, speed_up(scenario.trials[-1], scenario.trials[0]))
    for scenario in scenarios:
        yield against_best(scenario, 0.95, scenario.trials)
    trials_by_depth = zip(*(scenario.trials for scenario in scenarios), strict=True)
    yield against_best("the whole mix", 1.0, [_mean_trial(trials) for trials in trials_by_depth])


def _mean_trial(trials: Sequence[Trial]) -> Trial:
    """One depth over several scenarios, which all weigh the same."""
    rounds = zip(*(trial.seconds for trial in trials), strict=True)
    return Trial(trials[0].depth, [statistics.geometric_mean(seconds) for seconds in rounds])


def compare_depths(
    core: Core,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    depths: Sequence[int | None],
    concurrency: int,
    rounds: int,
    plain: Core | None = None,
) -> list[Trial]:
    """Depths take turns within each round. The last also goes first, untimed: it fills the prefix cache, and the
    policy gets to know the load, as it would in a server's first seconds. Depth 0 runs on `plain`, if there is one.
    """
    trials = [Trial(depth) for depth in depths]
    warm_up = Trial(depths[-1])
    if plain:
        _serve(plain, prompts, sampling, concurrency, Trial(0))
    warm_at = time.perf_counter() + _WARM_UP_SECONDS
    while not warm_up.seconds or time.perf_counter() < warm_at:
        expected = _serve(core, prompts, sampling, concurrency, warm_up)
    for number in range(rounds):
        for trial in reversed(trials) if number % 2 else trials:
            engine = plain if plain and trial.depth == 0 else core
            if _serve(engine, prompts, sampling, concurrency, trial) != expected:
                raise EngineError(f"the output at depth {trial.depth} differs from the others'")
    return trials


def staggered(sampling: Sampling, index: int, concurrency: int) -> int:
    """The length of a batch's reply, from half of `max_new_tokens` to all of it.

    Replies of one length would end together under plain decoding alone. Their successors would then be prefilled in a
    step that is not timed, which would favour it.
    """
    if concurrency == 1:
        return sampling.max_new_tokens
    fraction = index * _GOLDEN % 1
    return sampling.max_new_tokens - int(sampling.max_new_tokens / 2 * fraction)


def _serve(
    core: Core, prompts: Sequence[list[int]], sampling: Sampling, concurrency: int, trial: Trial
) -> list[list[int]]:
    """Only steps at the full load count. As the last requests end it falls, and all that matters is the slowest."""
    outputs: list[list[int]] = [[] for _ in prompts]
    num_sent = 0
    num_open = 0
    num_in_prefill = 0
    num_tokens = 0
    seconds = 0.0
    while num_sent < len(prompts) or core.busy:
        while num_sent < len(prompts) and num_open < concurrency:
            seeded = replace(sampling, seed=num_sent, max_new_tokens=staggered(sampling, num_sent, concurrency))
            core.submit(Request(id=str(num_sent), input_ids=prompts[num_sent], sampling=seeded, depth=trial.depth))
            num_sent += 1
            num_open += 1
            num_in_prefill += 1
        # Plain decoding pays nothing for the drafter. It still sees prompts, which later trials find in the cache.
        let_drafter_observe(core, observes=trial.depth != 0 or num_in_prefill > 0)
        began = time.perf_counter()
        updates = checked_step(core)
        ended = time.perf_counter()
        # Each first token is the prefill's.
        decoded = [update for update in updates if outputs[int(update.id)] and num_open == concurrency]
        if decoded:
            seconds += ended - began
        for update in decoded:
            trial.accepted.append(update.num_accepted)
            trial.num_drafts += update.num_drafts
            num_tokens += len(update.output)
        for update in updates:
            if not outputs[int(update.id)]:
                num_in_prefill -= 1
            outputs[int(update.id)] += [scored.token for scored in update.output]
            if update.finish is not None:
                num_open -= 1
    let_drafter_observe(core, observes=True)
    if not num_tokens:
        raise SettingsError(f"the replies are too short for {concurrency} of them to be decoded at once")
    trial.seconds.append(seconds / num_tokens)
    return outputs
