"""How many tokens each request's next drafts are likely to gain, learnt from its proposals and their verdicts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.speculation.policy.cut import CONFIDENCE_EDGES
from lockstep.speculation.proposals import DRAFTER, LOOKUP, match_confidence

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Booleans = NDArray[np.bool_]

# How much each running average remembers.
_REQUEST_MEMORY = 3  # Cycles of the request's own blocks.
_PRIOR_MEMORY = 32  # Blocks of any request, or 5 cycles' worth if that is more.
_CALIBRATION_MEMORY = 200  # Drafts in one bin.

# The three chances that are kept for each position of a block.
_DRAFTER_ACCEPTED = 0  # That the drafter's drafts are accepted up to there.
_LOOKUP_ACCEPTED = 1  # That lookup's are.
_LOOKUP_MATCHES = 2  # That lookup finds a match at all, and so asks for a row.


class Blocks(NamedTuple):
    """Proposals and their verdicts, one row for each. A slot may have several."""

    slots: Integers
    num_verified: Integers
    num_accepted: Integers
    num_drafted: Integers  # By the drafter, before lookup and the cut.
    lookup_ran: Integers
    matches: Integers
    sources: Integers  # [blocks, depth]
    confidences: Floats


class Calibration:
    """How often drafts are accepted, by source and confidence.

    Confidences cannot be taken at their word: after a match of the same length an edit goes on copying and prose does
    not. Under sampling a drafter's confidence is the probability of its own draw, so those requests are counted apart.
    """

    def __init__(self) -> None:
        self._edges = np.array(CONFIDENCE_EDGES)
        bounds = np.array([0, *CONFIDENCE_EDGES, 1])
        middles = (bounds[1:] + bounds[:-1]) / 2
        self.chances = np.empty((2, 2, len(middles)))  # [greedy or sampled, source, bin]
        self.chances[:, DRAFTER] = middles
        self.chances[:, LOOKUP] = middles**2
        self.flat_chances = self.chances.reshape(-1)
        self._counts = np.full(self.chances.size, 2.0)  # The drafts that this guess is worth.

    def indices(self, sampled: Integers, sources: Integers | int, confidences: Floats) -> Integers:
        """Into `flat_chances`."""
        _, num_sources, num_bins = self.chances.shape
        return (sampled * num_sources + sources) * num_bins + self._edges.searchsorted(confidences, side="right")

    def add(self, indices: Integers, accepted: Booleans) -> None:
        tries = np.bincount(indices, minlength=self.chances.size)
        hits = np.bincount(indices, weights=accepted, minlength=self.chances.size)
        self._counts = np.minimum(self._counts, _CALIBRATION_MEMORY) + tries
        self.flat_chances += (hits - tries * self.flat_chances) / self._counts


class Gains:
    """The chances of each slot's next block.

    A new request starts from the prior, the average of all requests. Its own history gradually takes over, so that in
    one batch an edit can go deep while prose stays shallow.
    """

    def __init__(self, num_slots: int, max_depth: int) -> None:
        self.calibration = Calibration()
        self._positions = np.arange(max_depth)
        self._prior = np.zeros((3, max_depth))
        self._prior[_DRAFTER_ACCEPTED] = 0.7 ** (self._positions + 1)
        self._prior_counts = np.full((3, 1), 4.0)  # The blocks that this guess is worth.
        self._history = np.zeros((num_slots, 3, max_depth))
        self._prior_shares = np.ones((num_slots, 3, 1))
        self._sampled = np.zeros((num_slots, 1), np.int64)
        self._newly_admitted = np.zeros(num_slots, bool)

    def admit(self, slot: int, *, sampled: bool) -> None:
        self._history[slot] = 0
        self._prior_shares[slot] = 1
        self._sampled[slot] = sampled
        self._newly_admitted[slot] = True

    def chances(self, slots: list[int]) -> Floats:
        """[slots, the three chances, depth]"""
        return self._history[slots] + self._prior_shares[slots] * self._prior

    def add(self, blocks: Blocks, cycle_steps: float) -> None:
        """Learn from the blocks of one cycle.

        A block counts by its calibrated confidences, not by its verdict: they also speak for the drafts that were cut.
        """
        sampled = self._sampled[blocks.slots]
        indices = self.calibration.indices(sampled, blocks.sources, blocks.confidences)
        by_drafter = (self._positions < blocks.num_drafted[:, None]) & (blocks.sources == DRAFTER)

        chances = np.zeros((len(blocks.slots), *self._prior.shape))
        known = np.zeros((len(blocks.slots), 3, 1))  # 1 where a block says something about that chance.
        if by_drafter.any():
            chances[:, _DRAFTER_ACCEPTED] = self._drafter_survival(indices, by_drafter)
            known[:, _DRAFTER_ACCEPTED, 0] = by_drafter[:, 0]
        if blocks.matches.any():
            matches = blocks.matches[:, None]
            chances[:, _LOOKUP_MATCHES] = matches > 0
            chances[:, _LOOKUP_ACCEPTED] = self._lookup_survival(sampled, matches) * (matches > 0)
        known[:, _LOOKUP_ACCEPTED, 0] = blocks.lookup_ran
        known[:, _LOOKUP_MATCHES, 0] = blocks.lookup_ran
        chances *= known

        self._calibrate(blocks, indices)
        self._update_prior(chances, known)
        self._update_requests(blocks.slots, chances, known, cycle_steps)

    def _drafter_survival(self, indices: Integers, by_drafter: Booleans) -> Floats:
        """Beyond its last draft, the drafter is taken to go on as it began. Otherwise no depth could ever grow."""
        each = self.calibration.flat_chances[indices]
        num_drafts = np.maximum(by_drafter.sum(axis=1, keepdims=True), 1)
        geometric_mean = each.prod(axis=1, keepdims=True, where=by_drafter) ** (1 / num_drafts)
        return np.where(by_drafter, each, geometric_mean).cumprod(axis=1)

    def _lookup_survival(self, sampled: Integers, matches: Integers) -> Floats:
        """From the match alone, since the drafter's proposal may have prevailed."""
        indices = self.calibration.indices(sampled, LOOKUP, match_confidence(matches + self._positions))
        return self.calibration.flat_chances[indices].cumprod(axis=1)

    def _calibrate(self, blocks: Blocks, indices: Integers) -> None:
        """A draft was put to the test if it was verified and all before it were accepted."""
        num_accepted = blocks.num_accepted[:, None]
        tested = self._positions < np.minimum(blocks.num_verified[:, None], num_accepted + 1)
        accepted = self._positions < num_accepted
        self.calibration.add(indices[tested], accepted[tested])

    def _update_prior(self, chances: Floats, known: Floats) -> None:
        counts = known.sum(axis=0)
        memory = np.maximum(_PRIOR_MEMORY, 5 * counts)
        self._prior_counts = np.minimum(self._prior_counts, memory) + counts
        self._prior += (chances.sum(axis=0) - counts * self._prior) / self._prior_counts

    def _update_requests(self, slots: Integers, chances: Floats, known: Floats, cycle_steps: float) -> None:
        own = ~self._newly_admitted[slots]  # A new request's slot may have blocks of the request before it.
        self._newly_admitted[:] = False
        distinct_slots, owners = np.unique(slots[own], return_inverse=True)
        sums = np.zeros((len(distinct_slots), *chances.shape[1:]))
        counts = np.zeros((len(distinct_slots), *known.shape[1:]))
        np.add.at(sums, owners, chances[own])
        np.add.at(counts, owners, known[own])
        # The longer a cycle is, the less a passage of text within it says about the next cycle.
        weight = counts + _REQUEST_MEMORY * cycle_steps
        self._history[distinct_slots] += (sums - counts * self._history[distinct_slots]) / weight
        self._prior_shares[distinct_slots] *= 1 - counts / weight
