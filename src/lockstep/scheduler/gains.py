"""How many tokens each request's next drafts are likely to gain, learnt from its proposals and their verdicts."""

import numpy as np
from numpy.typing import NDArray

from lockstep.plan import CONFIDENCE_EDGES, Proposals, match_confidence

_REQUEST_RATE, _PRIOR_RATE = 0.25, 0.03
_CALIBRATION_MEMORY = 200
_OWN, _LOOKED_UP, _MATCHED = range(3)

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Booleans = NDArray[np.bool_]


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
        self._num_seen = 4  # What that guess is worth.
        self._history = np.zeros((num_slots, *self._prior.shape))
        self._prior_shares = np.ones((num_slots, 1, 1))
        self._sampled = np.zeros(num_slots, np.int64)

    def admit(self, slot: int, *, sampled: bool) -> None:
        self._history[slot], self._prior_shares[slot], self._sampled[slot] = 0, 1, sampled

    def of(self, slots: list[int] | Integers) -> Floats:
        """[slots, 3, depth]"""
        return self._history[slots] + self._prior_shares[slots] * self._prior

    def add(self, slots: Integers, verified: Integers, accepted: Integers, proposals: Proposals, gap: int) -> None:
        """One step in `gap` is seen. The rarer that is, the less it says about the steps until the next."""
        confidences, counts, matches = (part[slots] for part in proposals)
        levels, odds, sampled = self._levels, self.calibration.odds, self._sampled[slots]
        bins, hits = self.calibration.bins(sampled, confidences), levels <= accepted[:, None]
        judged, own = levels <= verified[:, None], (levels <= counts[:, None]) & (confidences >= 0)

        def corrected(chances: Floats, has_verdict: Booleans) -> Floats:
            """A verdict corrects a drafter that is surer, or less sure, of this request than it should be."""
            survival = chances.cumprod(axis=1)
            return np.where(has_verdict, (survival + hits) / 2, survival)

        now, num_own = self.of(slots), own.sum(axis=1, keepdims=True)
        if num_own.any():  # Beyond its last draft, the drafter is taken to go on as it began.
            typical = odds[bins].prod(axis=1, keepdims=True, where=own) ** (1 / np.maximum(num_own, 1))
            np.copyto(now[:, _OWN], corrected(np.where(own, odds[bins], typical), own & judged), where=num_own > 0)
        now[:, _MATCHED] = now[:, _LOOKED_UP] = matches[:, None] > 0
        if matches.any():
            chances = odds[self.calibration.bins(sampled, match_confidence(matches[:, None] + (levels - 1.0)))]
            now[:, _LOOKED_UP] *= corrected(chances, judged & ~own)
        rate = _REQUEST_RATE / gap
        self._history[slots] += rate * (now - self._history[slots])
        self._prior_shares[slots] *= 1 - rate
        self._num_seen += len(slots)
        rate = max(min(_PRIOR_RATE * len(slots), _REQUEST_RATE), len(slots) / self._num_seen)
        self._prior += rate * (now.sum(axis=0) / max(len(slots), 1) - self._prior)
        tried = judged & (levels <= accepted[:, None] + 1)
        self.calibration.add(bins[tried], hits[tried])
