"""Dropping the drafts that are not worth a row, where the host sees proposals before they are verified.

Every rank has the same proposals and the same `Cut`, so all drop the same drafts. This runs in every step, on a few
numbers, for which plain Python is faster than NumPy.
"""

from bisect import bisect
from collections.abc import Sequence
from operator import itemgetter

from lockstep.protocol.step_plan import Cut, Run
from lockstep.speculation.proposals import Proposals

# Between the bins of confidence. No `match_confidence` lies on one, where its rounding would decide the bin.
CONFIDENCE_EDGES = (0.2, 0.4, 0.55, 0.7, 0.78, 0.85, 0.895, 0.92, 0.955, 0.99)


class Cutter:
    """Shortens `proposals`, which lie in host memory, in place."""

    def __init__(self, proposals: Proposals) -> None:
        self._counts = proposals.counts
        self._sources = proposals.sources
        self._confidences = proposals.confidences

    def apply(self, runs: Sequence[Run], cut: Cut | None) -> int:
        """Returns the number of drafts that are left to verify."""
        made = self._counts.tolist()
        runs = [run for run in runs if made[run.slot]]
        counts = [min(run.depth, made[run.slot]) for run in runs]
        if cut is None or not runs:
            return sum(counts)
        slots = [run.slot for run in runs]
        sources = self._sources.take(slots, axis=0).tolist()
        confidences = self._confidences.take(slots, axis=0).tolist()

        drafts = []  # The chance that a draft and all before it are accepted, and the index of its run.
        for index, run in enumerate(runs):
            chances = cut.greedy_chances if run.greedy else cut.sampled_chances
            survival = 1.0
            for source, confidence in zip(sources[index][: counts[index]], confidences[index], strict=False):
                survival *= chances[source][bisect(CONFIDENCE_EDGES, confidence)]
                drafts.append((survival, index))
        drafts.sort(key=itemgetter(0), reverse=True)

        wanted = [cut.shift] * len(runs)
        for _, index in drafts[: _most_profitable_number(drafts, cut.prices)]:
            wanted[index] += 1
        kept = [min(max(number, 0), count) for number, count in zip(wanted, counts, strict=True)]
        self._counts[slots] = kept
        return sum(kept)


def _most_profitable_number(drafts: list[tuple[float, int]], prices: list[float]) -> int:
    """How many of `drafts`, which have the likeliest first, gain the most tokens beyond their price."""
    best_number = 0
    best_profit = 0.0
    gain = 0.0
    for number, (survival, _) in enumerate(drafts[: len(prices) - 1], start=1):
        gain += survival
        if gain - prices[number] > best_profit:
            best_number = number
            best_profit = gain - prices[number]
    return best_number
