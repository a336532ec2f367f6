"""Writing rows and terms straight into other cards' memory, for DP attention. Only what is needed is written."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import ceil_div, launch, padded
from lockstep.ops.cuda.primitives import await_inputs

_BLOCK = 4096


class Inboxes(NamedTuple):
    """Every rank's inbox, as one rank reaches it. All have the same parts at the same offsets."""

    addresses: Tensor  # int64 [ranks]
    sections: Tensor  # int32 [ranks]: the sender for which this rank counts there.
    ids_offset: int  # Bytes to int32 [senders * rows, chosen],
    rows_offset: int  # to [senders * rows, hidden],
    terms_offset: int  # and to [rows, chosen, hidden].


@triton.jit
def _part(addresses, rank, offset, like):
    return tl.multiple_of((tl.load(addresses + rank) + offset).to(like.dtype), 16)


@triton.jit
def _send_rows(
    x, x_stride, ids, table, num_turns, num_ids, addresses, sections, ids_offset, rows_offset,
    HIDDEN: tl.constexpr, CHOSEN: tl.constexpr, PLACES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (ranks, rows, blocks of columns). Ranks vary fastest, so that all links are busy at once."""
    rank = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    target_row = tl.load(sections + rank) * tl.num_programs(1) + row
    target_ids = _part(addresses, rank, ids_offset, ids)
    target_rows = _part(addresses, rank, rows_offset, x)
    await_inputs(early=False)
    places = tl.arange(0, PLACES)
    entries = table + (row % num_turns * num_ids + 1 + tl.load(ids + row * CHOSEN + places, places < CHOSEN, -1)) * 2
    cells = tl.where(tl.load(entries) == rank, tl.load(entries + 1), -1)
    if tl.program_id(2) == 0:
        tl.store(target_ids + target_row * CHOSEN + places, cells, places < CHOSEN)
    if tl.max(cells) >= 0:
        columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + row * x_stride + columns, columns < HIDDEN)
        tl.store(target_rows + target_row * HIDDEN + columns, values, columns < HIDDEN)


@triton.jit
def _send_terms(
    terms, ids, addresses, terms_offset, HIDDEN: tl.constexpr, CHOSEN: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """Grid: (ranks, rows, blocks of columns)."""
    rank = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    first_pair = (rank * tl.num_programs(1) + row) * CHOSEN
    target = _part(addresses, rank, terms_offset, terms) + row * CHOSEN * HIDDEN
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(early=False)
    for j in tl.static_range(CHOSEN):
        is_wanted = (tl.load(ids + first_pair + j) >= 0) & (columns < HIDDEN)
        tl.store(
            target + j * HIDDEN + columns, tl.load(terms + (first_pair + j) * HIDDEN + columns, is_wanted), is_wanted
        )


def send_rows(x: Tensor, ids: Tensor, table: Tensor, inboxes: Inboxes) -> None:
    """Every rank gets each row's ids as it numbers its cells, and the row itself if any of them is its own."""
    num_rows, hidden = x.shape
    num_turns, num_ids, _ = table.shape
    launch(
        _send_rows, (len(inboxes.addresses), num_rows, ceil_div(hidden, _BLOCK)),
        x, x.stride(0), ids, table, num_turns, num_ids, inboxes.addresses, inboxes.sections, inboxes.ids_offset,
        inboxes.rows_offset, HIDDEN=hidden, CHOSEN=ids.shape[1], PLACES=padded(ids.shape[1]),
        BLOCK=min(padded(hidden), _BLOCK),
    )  # fmt: skip


def send_terms(terms: Tensor, ids: Tensor, inboxes: Inboxes) -> None:
    """Each of [ranks * rows, chosen, hidden] `terms` whose id is not -1 goes to the rank of its row."""
    num_ranks = len(inboxes.addresses)
    _, num_chosen, hidden = terms.shape
    launch(
        _send_terms, (num_ranks, len(terms) // num_ranks, ceil_div(hidden, _BLOCK)),
        terms, ids, inboxes.addresses, inboxes.terms_offset,
        HIDDEN=hidden, CHOSEN=num_chosen, BLOCK=min(padded(hidden), _BLOCK),
    )  # fmt: skip
