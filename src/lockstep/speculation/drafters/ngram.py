"""N-gram lookup: what followed the sequence's last few tokens when they occurred before."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lockstep.layers.step import Array, Step
from lockstep.speculation.drafters.base import Drafts, Observation, Stage
from lockstep.speculation.proposals import match_confidence


@dataclass(frozen=True)
class Lookup:
    """Proposes the continuation of the longest match, to the full depth.

    With `has_rival`, a drafter may have proposed already. A continuation that agrees with all its drafts lengthens
    them. One that disagrees replaces them from there on, if the match is of `max_match` tokens and at least as sure.
    """

    min_match: int
    max_match: int
    has_rival: bool

    def __call__(self, step: Step, drafts: Drafts) -> None:
        table = drafts.table
        slots = step.rows.slots
        ends = step.buffer("ngram.ends", dtype=torch.int32)
        sizes = step.buffer("ngram.sizes", dtype=torch.int32)
        step.ops.match_ngram(table, slots, self.max_match, ends, sizes)
        index = torch.arange(drafts.depth, device=slots.device)
        offsets = index + 1  # Here, since on the CPU only `_propose` is run again in each step.
        tables = (table.tokens, table.lengths, drafts.counts, drafts.matches, drafts.sources, drafts.confidences)
        step.glue(self._propose, index, offsets, slots[:, None], ends[:, None], sizes[:, None], *tables)

    def _propose(
        self, xp: Array, index: Array, offsets: Array, slots: Array, end: Array, size: Array, *tables: Array
    ) -> None:
        """`index` counts drafts from 0, `offsets` from 1. `slots` and each match's `end` and `size` are columns."""
        tokens, lengths, counts, matches, sources, confidences = tables
        taken = size >= self.min_match
        if xp is not torch and not taken.any():  # On a GPU, asking would make the host wait.
            return
        slots = xp.asarray(slots, dtype=xp.int64)
        length = lengths[slots]
        count = counts[slots]
        matches[slots] = size * taken

        # A continuation that runs into the present goes on by repeating itself.
        period = length - end + (length == end)  # Never 0, even for padding.
        proposed = tokens[slots, end + 1 + index % period]
        confidence = match_confidence(size + index)
        positions = length + offsets
        looked_up = taken
        if self.has_rival:
            rival = tokens[slots, positions]
            rival_confidence = confidences[slots, index]
            drafted = index < count
            num_agreed = (drafted & (rival == proposed)).cumprod(1).sum(1)[:, None]
            rival_prevails = (size < self.max_match) | (rival_confidence > confidence)
            taken = taken & ~((index == num_agreed) & drafted & rival_prevails).any(1)[:, None]
            looked_up = taken & (index >= num_agreed)
            proposed = xp.where(looked_up, proposed, rival)
            confidence = xp.where(looked_up, confidence, rival_confidence)
        tokens[slots, positions] = proposed
        confidences[slots, index] = confidence
        sources[slots, index] = xp.asarray(looked_up, dtype=xp.int32)  # LOOKUP is 1, and DRAFTER is 0.
        counts[slots] = xp.where(taken, len(index), count)


@dataclass(frozen=True)
class NgramDrafter:
    """Lookup and nothing else."""

    depth: int
    lookup: Stage
    num_rows = 0
    carry_width = 0
    observes = False

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        """The slot table is all that it reads."""

    def stages(self) -> Sequence[Stage]:
        return []
