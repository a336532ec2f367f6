"""The one drafter interface, and the table into which drafters write what they propose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lockstep.layers.step import Array, Step
from lockstep.ops.types import SlotTable
from lockstep.speculation.proposals import Proposals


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
        self, table: SlotTable, depth: int, carry_width: int, logits: Tensor, proposals: Proposals | None = None
    ) -> None:
        """Pass `proposals` to keep their summary in a buffer that the host reads back."""
        num_slots = len(table.lengths)
        device = table.lengths.device
        if proposals is None:
            buffer = torch.zeros(Proposals.buffer_size(num_slots, depth), dtype=torch.int32, device=device)
            proposals = Proposals(buffer, num_slots, depth, torch.float32)
        self.table = table
        self.depth = depth
        self.counts: Tensor = proposals.counts
        self.matches: Tensor = proposals.matches
        self.sources: Tensor = proposals.sources
        self.confidences: Tensor = proposals.confidences
        self._integers: Tensor = proposals.integers
        self.logprobs = torch.zeros((num_slots, depth), device=device)
        self.carried = torch.zeros((num_slots, carry_width), device=device)  # From `observe` to the next proposal.
        self.logits = logits  # Lent to the drafter: `Drafter.num_rows` + 1 rows for each slot.

    def begin(self, step: Step) -> None:
        """Empty the proposals, and put each cursor on its slot's next token."""
        cursors = step.rows
        table = self.table

        def reset(
            _: Array, slots: Array, positions: Array, newest: Array, lengths: Array, tokens: Array, integers: Array
        ) -> None:
            positions[:] = lengths[slots]
            newest[:] = tokens[slots, positions]
            integers[:] = 0

        step.glue(reset, cursors.slots, cursors.positions, cursors.tokens, table.lengths, table.tokens, self._integers)

    def draw(self, step: Step, logits: Tensor, confidence_logits: Tensor | None = None) -> None:
        """Append one draft, drawn with the noise that the target will use, and move the cursor on to it.

        Its confidence is the sigmoid of `confidence_logits` or, without those, its own probability.
        """
        cursors = step.rows
        logprobs = step.buffer("draft.logprob", dtype=torch.float32)
        normalizers = step.buffer("draft.normalizer", dtype=torch.float32)
        step.ops.sample(logits, self.table, cursors, cursors.tokens)
        step.ops.score(logits, cursors.tokens, logprobs, normalizers)
        tensors = [cursors.slots, cursors.positions, cursors.tokens, logprobs]
        tensors += [self.table.tokens, self.counts, self.logprobs, self.confidences]
        if confidence_logits is not None:
            tensors.append(confidence_logits)
        step.glue(_append_draft, *tensors)


def _append_draft(
    xp: Array,
    slots: Array,
    positions: Array,
    drawn: Array,
    logprob: Array,
    tokens: Array,
    counts: Array,
    logprobs: Array,
    confidences: Array,
    confidence_logit: Array = None,
) -> None:
    live = slots >= 0
    slots = xp.asarray(slots, dtype=xp.int64)
    count = counts[slots]
    logprobs[slots, count] = logprob
    if confidence_logit is None:
        confidences[slots, count] = xp.exp(logprob)
    else:
        confidences[slots, count] = (1 + xp.tanh(confidence_logit / 2)) / 2  # NumPy has no sigmoid.
    counts[slots] = count + live
    positions += live
    tokens[slots, positions] = drawn


Stage = Callable[[Step, Drafts], None]


class Drafter(Protocol):
    """A drafter is given its own streams alone, so a fault in it can cost speed but never change the output."""

    @property
    def depth(self) -> int:
        """The most drafts in a proposal."""

    @property
    def num_rows(self) -> int:
        """How many positions, from a slot's length on, a proposal writes to."""

    @property
    def carry_width(self) -> int:
        """The width of `Drafts.carried`."""

    @property
    def observes(self) -> bool:
        """Whether it has state that `observe` must keep current."""

    @property
    def lookup(self) -> Stage | None:
        """A stage that lengthens or replaces the proposal. It may run after any number of `stages`, or alone."""

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        """Catch up on the rows that the target has just run. The slot table already holds the verdict."""

    def stages(self) -> Sequence[Stage]:
        """The stages that make a proposal after `Drafts.begin`. Each distinct one is recorded once and replayed.

        The first k of them yield at least k drafts, if the drafter has any.
        """
