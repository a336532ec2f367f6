"""Reference bookkeeping of a step's runs."""

import torch
from torch import Tensor

from lockstep.ops.reference.rows import fill_with_padding
from lockstep.ops.types import Rows, Runs, SlotTable


def _spread(runs: Runs, counts: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    """Give each run `counts` adjacent rows, and pad the rest. Returns the run and the offset of each that is given."""
    owners = torch.repeat_interleave(counts)
    offsets = torch.arange(len(owners), device=counts.device) - (counts.cumsum(dim=0) - counts)[owners]
    fill_with_padding(rows)
    rows.slots[: len(owners)] = runs.slots[owners]
    rows.offsets[: len(owners)] = offsets
    return owners, offsets


def lay_out(runs: Runs, table: SlotTable, num_proposed: Tensor, rows: Rows) -> None:
    torch.minimum(runs.depths, num_proposed[runs.slots], out=runs.num_drafts)
    num_rows = runs.num_known + runs.num_drafts
    num_picks = runs.samples + runs.num_drafts
    runs.row_starts.copy_(num_rows.cumsum(dim=0) - num_rows)
    runs.pick_starts.copy_(num_picks.cumsum(dim=0) - num_picks)
    owners, offsets = _spread(runs, num_rows, rows)
    slots = runs.slots[owners]
    positions = table.lengths[slots] + offsets
    rows.positions[: len(owners)] = positions
    rows.tokens[: len(owners)] = table.tokens[slots, positions]


def pick(runs: Runs, rows: Rows, hidden: Tensor, picks: Rows, out: Tensor) -> None:
    owners, offsets = _spread(runs, runs.samples + runs.num_drafts, picks)
    where = (runs.row_starts + runs.num_known - 1)[owners] + offsets
    picks.positions[: len(where)] = rows.positions[where]
    picks.tokens[: len(where)] = rows.tokens[where]
    out[: len(where)] = hidden[where]


def accept(runs: Runs, table: SlotTable, drawn: Tensor) -> None:
    runs.num_accepted.zero_()
    for run in (runs.slots >= 0).nonzero().flatten().tolist():
        slot = int(runs.slots[run])
        num_drafts = int(runs.num_drafts[run])
        draws = drawn[int(runs.pick_starts[run]) :]
        first_draft = int(table.lengths[slot] + runs.num_known[run])
        drafts = table.tokens[slot, first_draft : first_draft + num_drafts]
        num_accepted = int((draws[:num_drafts] == drafts).cumprod(dim=0).sum())
        if runs.samples[run]:
            table.tokens[slot, first_draft + num_accepted] = draws[num_accepted]
        table.lengths[slot] = first_draft + num_accepted
        runs.num_accepted[run] = num_accepted
    torch.add(runs.row_starts + runs.num_known - 1, runs.num_accepted, out=runs.last_rows)
