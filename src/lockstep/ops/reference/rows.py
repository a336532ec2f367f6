"""Reference derivations of rows from a step's rows."""

import torch
from torch import Tensor

from lockstep.ops.types import Rows, RowSplit, SlotTable


def fill_with_padding(rows: Rows) -> None:
    rows.slots.fill_(-1)
    rows.positions.zero_()
    rows.tokens.zero_()
    rows.offsets.zero_()


def expand_rows(rows: Rows, out: Rows, shift: int = 0, filler: int = 0) -> None:
    run_length = len(out) // len(rows)
    index = torch.arange(len(out), device=rows.slots.device)
    sources = index // run_length
    offsets = index % run_length
    live = rows.slots[sources] >= 0
    starts = (rows.positions[sources] + shift).clamp(min=0)
    out.slots.copy_(rows.slots[sources])
    out.positions.copy_((starts + offsets) * live)
    out.tokens.copy_(torch.where(offsets == 0, rows.tokens[sources], filler) * live)
    out.offsets.copy_(offsets * live)


def split_rows(rows: Rows, split: RowSplit) -> None:
    own = split.rows
    block_rows = 1 if split.interleaved else len(own) // 2
    index = torch.arange(len(rows), dtype=torch.int32, device=rows.slots.device)
    blocks = index // block_rows
    within = index % block_rows
    mirrored = 2 * split.num_ranks - 1 - blocks
    owners = blocks % split.num_ranks if split.interleaved else torch.minimum(blocks, mirrored)
    places = blocks // split.num_ranks * block_rows + within
    split.places.copy_(owners * len(own) + places)

    sources = index[owners == split.rank]
    targets = places[sources]
    fill_with_padding(own)
    split.sources.zero_()
    split.sources[targets] = sources
    own.slots[targets] = rows.slots[sources]
    own.positions[targets] = rows.positions[sources]
    own.tokens[targets] = rows.tokens[sources]
    own.offsets[targets] = torch.minimum(rows.offsets, within)[sources]


def next_tokens(table: SlotTable, rows: Rows, out: Tensor) -> None:
    live = rows.slots >= 0
    out.zero_()
    out[live] = table.tokens[rows.slots[live], rows.positions[live] + 1]
