"""How many tokens each request's next drafts are likely to gain, learnt from its proposals and their verdicts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.protocol.step_plan import CONFIDENCE_EDGES, match_confidence

_REQUEST_MEMORY, _PRIOR_MEMORY, _CALIBRATION_MEMORY = 3, 32, 200  # In blocks.
_OWN, _LOOKED_UP, _MATCHED = range(3)

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Booleans = NDArray[np.bool_]


class Blocks(NamedTuple):
    """Proposals and their verdicts. A slot may have several."""

    slots: Integers
    verified: Integers
    accepted: Integers
    reach: Integers  # How many drafts the drafter made.
    looked_up: Integers  # Whether lookup ran.
    confidences: Floats
    matches: Integers


class Calibration:
    """How often drafts of each confidence are accepted, for greedy and for sampled requests."""

    def __init__(self) -> None:
        self._edges = np.array(CONFIDENCE_EDGES)
        ends = np.array([-1, *CONFIDENCE_EDGES, 1])
        middles = (ends[1:] + ends[:-1]) / 2
        self.odds = np.tile(np.where(middles < 0, middles**2, middles), 2)
        self._counts = np.full(self.odds.shape, 2.0)

    def bins(self, sampled: Integers, confidences: Floats) -> Integers:
        """Indices into `odds`, for each request's row of confidences."""
        return self._edges.searchsorted(confidences, side="right") + sampled[:, None] * (len(self._edges) + 1)

    def add(self, bins: Integers, accepted: Booleans) -> None:
        tries, hits = (np.bincount(bins, weights, len(self.odds)) for weights in (None, accepted))
        self._counts = np.minimum(self._counts, _CALIBRATION_MEMORY) + tries
        self.odds += (hits - tries * self.odds) / self._counts


class Gains:
    """For each slot and position of a block: the chances that the drafter gets that far, that lookup does, and that
    lookup finds a match at all. A request's own history gradually takes over from the average of all."""

    def __init__(self, num_slots: int, max_depth: int) -> None:
        self.calibration = Calibration()
        self._levels = np.arange(1, max_depth + 1)
        self._prior = np.stack([0.7**self._levels, np.zeros(max_depth), np.zeros(max_depth)])
        self._num_seen = np.full((3, 1), 4.0)  # What that guess is worth.
        self._history = np.zeros((num_slots, *self._prior.shape))
        self._prior_shares = np.ones((num_slots, 3, 1))
        self._sampled, self._newly_admitted = np.zeros(num_slots, np.int64), np.zeros(num_slots, bool)

    def admit(self, slot: int, *, sampled: bool) -> None:
        self._history[slot], self._prior_shares[slot], self._sampled[slot] = 0, 1, sampled
        self._newly_admitted[slot] = True

    def of(self, slots: list[int] | Integers) -> Floats:
        """[slots, 3, depth]"""
        return self._history[slots] + self._prior_shares[slots] * self._prior

    def add(self, blocks: Blocks, cycle: float, *, amid_plain: bool) -> None:
        """`blocks` are from a cycle of so many steps. The longer it is, the less each says about the next cycle."""
        slots, confidences, matches = blocks.slots, blocks.confidences, blocks.matches[:, None]
        levels, odds, sampled = self._levels, self.calibration.odds, self._sampled[slots]
        bins, hits = self.calibration.bins(sampled, confidences), levels <= blocks.accepted[:, None]
        judged, own = levels <= blocks.verified[:, None], (levels <= blocks.reach[:, None]) & (confidences >= 0)

        def corrected(chances: Floats, has_verdict: Booleans) -> Floats:
            """A verdict corrects a drafter that is surer, or less sure, of this request than it should be."""
            survival = chances.cumprod(axis=1)
            return np.where(has_verdict, (survival + hits) / 2, survival)

        now, num_own = np.zeros((len(slots), *self._prior.shape)), own.sum(axis=1, keepdims=True)
        if num_own.any():  # Beyond its last draft, the drafter is taken to go on as it began.
            typical = odds[bins].prod(axis=1, keepdims=True, where=own) ** (1 / np.maximum(num_own, 1))
            now[:, _OWN] = corrected(np.where(own, odds[bins], typical), own & judged)
        if matches.any():
            chances = odds[self.calibration.bins(sampled, match_confidence(matches + (levels - 1.0)))]
            now[:, _MATCHED], now[:, _LOOKED_UP] = matches > 0, corrected(chances, judged & ~own) * (matches > 0)
        tried = judged & (levels <= blocks.accepted[:, None] + 1)
        self.calibration.add(bins[tried], hits[tried])

        known = np.stack([num_own[:, 0] > 0, blocks.looked_up, blocks.looked_up], axis=1)[..., None].astype(float)
        weights = known
        if amid_plain:  # Speculation is soon through easy text, so plain steps meet more of it than its own would.
            weights = known / (1 + (now[:, :_MATCHED].max(axis=1) * judged).sum(axis=1))[:, None, None]
        counts = weights.sum(axis=0)
        self._num_seen = np.minimum(self._num_seen, np.maximum(_PRIOR_MEMORY * cycle**0.5, 5 * counts)) + counts
        self._prior += ((now * weights).sum(axis=0) - counts * self._prior) / self._num_seen
        self._follow_requests(slots, now * known, known, cycle)

    def _follow_requests(self, slots: Integers, now: Floats, known: Floats, cycle: float) -> None:
        settled = ~self._newly_admitted[slots]  # The others' blocks may be those of an earlier request.
        self._newly_admitted[:] = False
        present, where = np.unique(slots[settled], return_inverse=True)
        sums, counts = np.zeros((len(present), *now.shape[1:])), np.zeros((len(present), *known.shape[1:]))
        np.add.at(sums, where, now[settled])
        np.add.at(counts, where, known[settled])
        weight = counts + _REQUEST_MEMORY * cycle
        self._history[present] += (sums - counts * self._history[present]) / weight
        self._prior_shares[present] *= 1 - counts / weight
