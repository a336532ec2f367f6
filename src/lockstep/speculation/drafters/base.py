"""The one drafter interface, and the table into which drafters write what they propose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.layers.step import Array, Step
from lockstep.ops.types import SlotTable
from lockstep.protocol.step_plan import Proposals


@dataclass(frozen=True)
class Observation:
    """What the target has just done. `slots` and `last_rows` are per run, and may end in padding."""

    hidden: Tensor  # Each row's final state.
    slots: Tensor
    last_rows: Tensor  # The last row that was committed. Those after it will be written again.


class Drafts:
    """Each slot's proposal. Its tokens lie in the slot table, after the next token to run.

    A proposing step has one row per slot, the *cursor*: the newest token and its position. Like the slot table's, the
    tensors here have a spare last row, which takes what padding writes.
    """

    def __init__(
        self, table: SlotTable, depth: int, carry_width: int, logits: Tensor, summary: Tensor | None = None
    ) -> None:
        """`summary` is where to keep what the depth policy reads: int32 [2 + depth, slots]."""
        num_slots, device = len(table.lengths), table.lengths.device
        self.table = table
        if summary is None:
            summary = torch.zeros((2 + depth, num_slots), dtype=torch.int32, device=device)
        self._sizes = summary[:2]
        self.counts, self.matches = self._sizes  # Of its drafts, and of the tokens that a lookup matched.
        self.logprobs = torch.zeros((num_slots, depth), device=device)
        self.confidences = summary[2:].view(torch.float32).view(num_slots, depth)  # See also `match_confidence`.
        self.carried = torch.zeros((num_slots, carry_width), device=device)  # From `observe` to the next proposal.
        self.logits = logits  # Lent to the drafter: `Drafter.num_rows` + 1 rows for each slot.

    @staticmethod
    def read(summary: NDArray[np.int32]) -> Proposals:
        """From a copy on the host."""
        return summary[2:].view(np.float32).reshape(summary.shape[1], -1), summary[1]

    def begin(self, step: Step) -> None:
        """Empty the proposals, and put each cursor on its slot's next token."""
        rows, table = step.rows, self.table

        def reset(
            _: Array, slots: Array, at: Array, newest: Array, lengths: Array, tokens: Array, sizes: Array
        ) -> None:
            at[:] = lengths[slots]
            newest[:] = tokens[slots, at]
            sizes[:] = 0

        step.glue(reset, rows.slots, rows.positions, rows.tokens, table.lengths, table.tokens, self._sizes)

    def draw(self, step: Step, logits: Tensor, confidence_logits: Tensor | None = None) -> None:
        """Append one draft, drawn with the noise that the target will use, and move the cursor on to it."""
        rows = step.rows
        logprobs, normalizers = (
            step.buffer(name, dtype=torch.float32) for name in ("draft.logprob", "draft.normalizer")
        )
        step.ops.sample(logits, self.table, rows, rows.tokens)
        step.ops.score(logits, rows.tokens, logprobs, normalizers)

        def append(xp: Array, slots: Array, positions: Array, drawn: Array, logprob: Array, *rest: Array) -> None:
            tokens, counts, all_logprobs, confidences, *logit = rest
            slots, live = xp.asarray(slots, dtype=xp.int64), slots >= 0
            count = counts[slots]
            all_logprobs[slots, count] = logprob
            confidences[slots, count] = (1 + xp.tanh(logit[0] / 2)) / 2 if logit else xp.exp(logprob)
            counts[slots] = count + live
            positions += live
            tokens[slots, positions] = drawn

        tables = self.table.tokens, self.counts, self.logprobs, self.confidences
        optional = () if confidence_logits is None else (confidence_logits,)
        step.glue(append, rows.slots, rows.positions, rows.tokens, logprobs, *tables, *optional)


Stage = Callable[[Step, Drafts], None]


class Drafter(Protocol):
    """A drafter is given its own streams alone, so a fault in it can cost speed but never change the output."""

    @property
    def depth(self) -> int: ...

    @property
    def num_rows(self) -> int:
        """How many positions, from a slot's length on, a proposal writes to."""

    @property
    def carry_width(self) -> int:
        """The width of `Drafts.carried`."""

    @property
    def observes(self) -> bool:
        """Whether it has any state to keep up."""

    @property
    def lookup(self) -> Stage | None:
        """What may follow any number of its stages, none included, to lengthen or replace the proposal."""

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        """Catch up on the rows that the target has just run. The slot table already holds the verdict."""

    def stages(self) -> Sequence[Stage]:
        """What makes a proposal, after `Drafts.begin`. Each distinct stage is recorded once and replayed.

        The first k of them yield at least k drafts, if the drafter has any.
        """
