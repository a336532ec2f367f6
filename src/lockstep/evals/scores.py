"""Accuracies, with 95% intervals for the luck in which questions were asked."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pvariance

from lockstep.evals.results import Outcome

Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Score:
    value: float
    low: float
    high: float
    num_questions: int


def mean(values: Sequence[float], num_samples: int | None = None) -> Score:
    """The mean of one value from 0 to 1 per question, with Wilson's interval.

    Repeats of a question are not independent. They count as the number of independent samples that would give the
    variance seen between questions: no fewer than the questions, and no more than `num_samples`.
    """
    p = fmean(values)
    n = float(len(values))
    if num_samples and 0 < p < 1:
        variance = pvariance(values)
        n = min(n * p * (1 - p) / variance, num_samples) if variance else num_samples
    centre = p + Z_95**2 / (2 * n)
    reach = Z_95 * math.sqrt(p * (1 - p) / n + Z_95**2 / (4 * n * n))
    divisor = 1 + Z_95**2 / n
    low = (centre - reach) / divisor
    high = (centre + reach) / divisor
    return Score(p, max(low, 0.0), min(high, 1.0), len(values))


def accuracy(scored: Sequence[Outcome]) -> Score:
    return mean([share_correct(outcomes) for outcomes in by_question(scored).values()], len(scored))


def share_correct(outcomes: Sequence[Outcome]) -> float:
    return fmean(bool(outcome.correct) for outcome in outcomes)


def invalid_share(scored: Sequence[Outcome]) -> float:
    return fmean(outcome.answer is None for outcome in scored)


def by_question(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    questions = defaultdict(list)
    for outcome in outcomes:
        questions[outcome.id].append(outcome)
    return dict(questions)


def by_group(scored: Sequence[Outcome]) -> dict[str, Score]:
    names = sorted({name for outcome in scored for name in outcome.groups})
    return {name: accuracy([outcome for outcome in scored if name in outcome.groups]) for name in names}


def by_repeat(scored: Sequence[Outcome]) -> list[Score]:
    repeats = sorted({outcome.repeat for outcome in scored})
    return [accuracy([outcome for outcome in scored if outcome.repeat == repeat]) for repeat in repeats]
