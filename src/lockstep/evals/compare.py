"""Two runs, question by question."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

from lockstep.client.errors import DataError
from lockstep.evals.results import Outcome, Run
from lockstep.evals.scores import Z_95, accuracy, by_question, share_correct

SIGNIFICANCE = 0.05

_CONDITIONS = ("route", "params", "seed", "num_shots", "num_repeats", "sglang_scoring")
_SHOWN_CHARS = 70


@dataclass(frozen=True)
class Pair:
    """The scored repeats of one question in each run."""

    a: list[Outcome]
    b: list[Outcome]

    @property
    def gain(self) -> float:
        return share_correct(self.b) - share_correct(self.a)

    @property
    def is_identical(self) -> bool:
        return _replies(self.a) == _replies(self.b)


@dataclass(frozen=True)
class Comparison:
    a: Run
    b: Run
    pairs: list[Pair]
    p_value: float

    @property
    def gain(self) -> float:
        return fmean(pair.gain for pair in self.pairs)

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE

    @property
    def num_unpaired(self) -> int:
        """Questions of the larger run that lack a score in either."""
        return max(self.a.setup.num_questions, self.b.setup.num_questions) - len(self.pairs)


def compare(a: Run, b: Run) -> Comparison:
    if a.setup.task != b.setup.task:
        raise DataError(f"A is a run of {a.setup.task} and B of {b.setup.task}")
    in_a = by_question(a.scored)
    in_b = by_question(b.scored)
    # By length first, so that numbered questions come in their order.
    pairs = [Pair(in_a[id], in_b[id]) for id in sorted(in_a.keys() & in_b.keys(), key=lambda id: (len(id), id))]
    if not pairs:
        raise DataError("no question was scored in both runs")
    for pair in pairs:
        if pair.a[0].question != pair.b[0].question:
            raise DataError(f"question {pair.a[0].id} is not the same in A and B: their data or its order differs")
    steps = math.lcm(a.setup.num_repeats, b.setup.num_repeats)
    return Comparison(a, b, pairs, sign_flip_p_value([round(pair.gain * steps) for pair in pairs]))


def sign_flip_p_value(gains: Sequence[int]) -> float:
    """The exact chance of a total this far from 0, were each gain as likely to have had the other sign.

    With one sample per question this is McNemar's exact test.
    """
    chances = np.ones(1)  # Of each sum of the sizes that fall positive.
    for size in [abs(gain) for gain in gains if gain]:
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    totals = 2 * np.arange(len(chances)) - (len(chances) - 1)
    return min(float(chances[np.abs(totals) >= abs(sum(gains))].sum()), 1.0)


def lines(comparison: Comparison) -> Iterator[str]:
    a = comparison.a
    b = comparison.b
    pairs = comparison.pairs
    yield _headline("A", a, [outcome for pair in pairs for outcome in pair.a])
    yield _headline("B", b, [outcome for pair in pairs for outcome in pair.b])
    for name in _CONDITIONS:
        if getattr(a.setup, name) != getattr(b.setup, name):
            yield f"Note: {name} is {getattr(a.setup, name)} in A and {getattr(b.setup, name)} in B"
    if comparison.num_unpaired:
        yield f"Note: {comparison.num_unpaired} questions are left out, as they have no score in one of the runs"
    for title, flipped in (
        ("Worse in B", [pair for pair in pairs if pair.gain < 0]),
        ("Better in B", [pair for pair in pairs if pair.gain > 0]),
    ):
        yield f"{title}: {len(flipped)}"
        for pair in flipped:
            first = pair.a[0]
            text = " ".join(first.question.split())[:_SHOWN_CHARS]
            yield f"  {first.id}: {_answers(pair.a)} -> {_answers(pair.b)}, expected {first.expected} | {text}"
    yield f"Identical replies: {sum(pair.is_identical for pair in pairs)} of {len(pairs)} questions"
    error = stdev(pair.gain for pair in pairs) / math.sqrt(len(pairs)) if len(pairs) > 1 else math.inf
    verdict = f"{'significant' if comparison.is_significant else 'not significant'} at {SIGNIFICANCE}"
    yield f"B - A: {comparison.gain:+.3f} +/- {Z_95 * error:.3f}, p = {comparison.p_value:.3g}: {verdict}"


def _headline(name: str, run: Run, outcomes: Sequence[Outcome]) -> str:
    score = accuracy(outcomes)
    served = run.setup.served
    server = f"{served.model} ({served.speculation})" if served.speculation else served.model
    return f"{name}: accuracy {score.value:.3f} (95% CI {score.low:.3f} to {score.high:.3f}), {server}"


def _replies(outcomes: Sequence[Outcome]) -> dict[int, tuple[str, str]]:
    return {outcome.repeat: (outcome.reasoning, outcome.reply) for outcome in outcomes}


def _answers(outcomes: Sequence[Outcome]) -> str:
    if len(outcomes) == 1:
        return (outcomes[0].answer or "no answer")[:_SHOWN_CHARS]
    return f"{sum(bool(outcome.correct) for outcome in outcomes)}/{len(outcomes)} right"
