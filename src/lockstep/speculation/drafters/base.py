"""The one drafter interface, and what a drafter is handed."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from lockstep.layers.sampler import Sampler
from lockstep.layers.step import Step, Tap
from lockstep.ops.types import DraftTable, Draws, Rows, SlotTable


@dataclass(frozen=True)
class Observation:
    """What the target has just done, for each row. The target has finished with it, so a drafter may overwrite it."""

    hidden: Tensor  # The final state.
    taps: Mapping[Tap, Tensor]  # Those that the drafter declares.
    next_tokens: Tensor  # The token at the next position, after the verdict.


@dataclass(frozen=True)
class Lookup:
    """N-gram lookup, which proposes what followed the sequence's last few tokens when they occurred before.

    `Ops.append_lookup` says how that combines with drafts that were drawn already.
    """

    min_match: int
    max_match: int


class Drafts:
    """A drafter's only way to a proposal. It gives logits, and never sees the slot table or writes a token itself.

    A proposing step has one row for each slot, the *cursor*: the newest token and its position. The step's rows are a
    copy of the cursors that are kept here.
    """

    def __init__(
        self,
        table: SlotTable,
        proposals: DraftTable,
        *,
        cursors: Rows,
        run_slots: Tensor,
        last_rows: Tensor,
        carry_width: int,
        logits: Tensor,
        sampler: Sampler,
    ) -> None:
        """`run_slots` and `last_rows` are those of the `Runs` that the drafter observes."""
        # Lent to the drafter: `Drafter.num_rows` + 1 rows for each slot, of this rank's slice of the vocabulary.
        self.logits = logits
        self.carried = torch.zeros((len(table.lengths), carry_width), device=logits.device)
        self._table = table
        self._proposals = proposals
        self._cursors = cursors
        self._run_slots = run_slots
        self._last_rows = last_rows
        self._sampler = sampler
        self._truncates = False

    def truncating(self) -> "Drafts":
        """The same drafts, for a step in which a request may truncate. See `Sampler`."""
        drafts = copy(self)
        drafts._truncates = True
        return drafts

    def begin(self, step: Step) -> None:
        """Empty the proposals, and put each cursor on its slot's next token."""
        cursors = self._cursors.head(len(step.rows))
        step.ops.begin_drafts(self._table, self._proposals, cursors)
        step.ops.expand_rows(cursors, step.rows)

    def draw(self, step: Step, logits: Tensor, confidence_logits: Tensor | None = None) -> None:
        """Append one draft, drawn with the noise that the target will use, and move the cursor on to it.

        Its confidence is the sigmoid of `confidence_logits` or, without those, its own probability.
        """
        cursors = self._cursors.head(len(step.rows))
        logprobs = step.buffer("draft.logprobs", dtype=torch.float32)
        normalizers = step.buffer("draft.normalizers", dtype=torch.float32)
        draws = Draws(cursors.tokens, logprobs, normalizers)
        self._sampler.draw(replace(step, rows=cursors), logits, draws, truncates=self._truncates)
        step.ops.append_draft(self._table, self._proposals, cursors, logprobs, confidence_logits)
        step.ops.expand_rows(cursors, step.rows)

    def look_up(self, step: Step, lookup: Lookup) -> None:
        """Lengthen or replace each proposal. This leaves the cursors behind, so it comes last."""
        slots = self._cursors.slots[: len(step.rows)]
        ends = step.buffer("lookup.ends", dtype=torch.int32)
        sizes = step.buffer("lookup.sizes", dtype=torch.int32)
        step.ops.match_ngram(self._table, slots, lookup.max_match, ends, sizes)
        step.ops.append_lookup(self._table, self._proposals, slots, ends, sizes, lookup.min_match, lookup.max_match)

    def carry(self, step: Step, states: Tensor) -> None:
        """While observing: of `states` [rows, carry_width], keep that of each slot's last committed row."""
        max_runs = len(step.rows)
        step.ops.copy(states, self.carried, sources=self._last_rows[:max_runs], targets=self._run_slots[:max_runs])

    def restore(self, step: Step, out: Tensor) -> None:
        """While proposing: write what `carry` last kept for each cursor's slot to `out`."""
        step.ops.copy(self.carried, out, sources=self._cursors.slots[: len(step.rows)])


Stage = Callable[[Step, Drafts], None]


class Drafter(Protocol):
    """A fault in a drafter can cost speed, but it does not change the output.

    The target reads none of the rows, buffers or states that a drafter is handed. Cache pages and their tables are
    shared, so a drafter reaches its streams through ops alone, at the positions that `num_rows` allows.
    """

    @property
    def depth(self) -> int:
        """The most drafts in a proposal."""

    @property
    def num_rows(self) -> int:
        """How many positions, from a slot's length on, a proposal writes to."""

    @property
    def carry_width(self) -> int:
        """The width of what it gives to `Drafts.carry`."""

    @property
    def observes(self) -> bool:
        """Whether it has state that `observe` must keep current."""

    @property
    def taps(self) -> Sequence[Tap]:
        """The target's inner states that it wants in each `Observation`."""

    @property
    def lookup(self) -> Lookup | None:
        """A lookup that may run after any number of `stages`, or alone."""

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        """Catch up on the rows that the target has just run."""

    def stages(self) -> Sequence[Stage]:
        """The stages that make a proposal. Each distinct one is recorded once and replayed.

        The first k of them yield at least k drafts, if the drafter has any. Scratch buffers last from one to the next.
        """
