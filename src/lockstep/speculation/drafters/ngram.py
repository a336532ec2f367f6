"""N-gram lookup: what followed the sequence's last few tokens when they occurred before."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lockstep.layers.step import Array, Step
from lockstep.protocol.step_plan import match_confidence
from lockstep.speculation.drafters.base import Drafts, Observation, Stage


@dataclass(frozen=True)
class Lookup:
    """With `has_rival`, a match takes over a drafter's proposal if it goes on from all of it, or if it is of the
    greatest length and, where the two part, the surer."""

    min_match: int
    max_match: int
    has_rival: bool

    def __call__(self, step: Step, drafts: Drafts) -> None:
        table, slots = drafts.table, step.rows.slots
        ends, sizes = (step.buffer(name, dtype=torch.int32) for name in ("ngram.ends", "ngram.sizes"))
        step.ops.match_ngram(table, slots, self.max_match, ends, sizes)
        index = torch.arange(drafts.confidences.shape[1], device=slots.device)
        tables = table.tokens, table.lengths, drafts.confidences, drafts.counts, drafts.matches
        step.glue(self._propose, index, slots[:, None], ends[:, None], sizes[:, None], *tables)

    def _propose(self, xp: Array, index: Array, slots: Array, end: Array, size: Array, *tables: Array) -> None:
        tokens, lengths, confidences, counts, matches = tables
        taken = size >= self.min_match
        if xp is not torch and not taken.any():  # Only on the host does it cost no wait to look.
            return
        slots = xp.asarray(slots, dtype=xp.int64)
        length, count, matches[slots] = lengths[slots], counts[slots], size * taken
        # A continuation that runs into the present goes on by repeating itself.
        found = tokens[slots, end + 1 + index % (length - end + (length == end))]
        places, sureness = length + 1 + index, match_confidence(size + index)
        if self.has_rival:
            rival, rival_sureness, drafted = tokens[slots, places], confidences[slots, index], index < count
            parting = (drafted & (rival == found)).cumprod(1).sum(1)[:, None]
            outbid = (size < self.max_match) | (rival_sureness > -sureness)
            taken &= ~((index == parting) & drafted & outbid).any(1)[:, None]
            replaced = taken & (index >= parting)
            found, sureness = xp.where(replaced, found, rival), xp.where(replaced, sureness, rival_sureness)
        tokens[slots, places], confidences[slots, index] = found, sureness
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
