"""The bookkeeping of a step's runs, one kernel for each op."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import ceil_div, launch, padded
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.types import Rows, Runs, SlotTable

_MAX_PAIRS = 8192  # Of a row and a run, compared by one program.
_BLOCK_RUNS = 128


@triton.jit(do_not_specialize=["num_runs", "num_rows"])
def _lay_out(
    slots, num_known, depths, samples, num_drafts, row_starts, pick_starts, num_runs, tokens, stride, lengths,
    num_proposed, row_slots, positions, row_tokens, offsets, num_rows, RUNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of rows). Each program adds up the runs for itself, and the first writes the sums."""
    await_inputs()
    runs = tl.arange(0, RUNS)
    run_slots = tl.load(slots + runs, runs < num_runs, -1)
    live = run_slots >= 0
    drafts = tl.minimum(tl.load(depths + runs, live, 0), tl.load(num_proposed + run_slots, live, 0))
    counts = tl.load(num_known + runs, live, 0) + drafts
    picks = tl.load(samples + runs, live, 0) + drafts
    ends = tl.cumsum(counts, 0)
    writes = (runs < num_runs) & (tl.program_id(0) == 0)
    tl.store(num_drafts + runs, drafts, writes)
    tl.store(row_starts + runs, ends - counts, writes)
    tl.store(pick_starts + runs, tl.cumsum(picks, 0) - picks, writes)

    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    before = ends[None, :] <= rows[:, None]
    run = tl.sum(before.to(tl.int32), 1)
    slot = tl.load(slots + run, run < num_runs, -1)
    offset = tl.where(slot >= 0, rows - tl.max(tl.where(before, ends[None, :], 0), 1), 0)
    position = tl.load(lengths + slot, slot >= 0, 0) + offset
    tl.store(row_slots + rows, slot, rows < num_rows)
    tl.store(positions + rows, position, rows < num_rows)
    tl.store(row_tokens + rows, tl.load(tokens + slot.to(tl.int64) * stride + position, slot >= 0, 0), rows < num_rows)
    tl.store(offsets + rows, offset, rows < num_rows)


def lay_out(runs: Runs, table: SlotTable, num_proposed: Tensor, rows: Rows) -> None:
    block_rows = ceil_div(_MAX_PAIRS, padded(len(runs), 64))
    launch(
        _lay_out, (ceil_div(len(rows), block_rows),), runs.slots, runs.num_known, runs.depths, runs.samples,
        runs.num_drafts, runs.row_starts, runs.pick_starts, len(runs), table.tokens, table.tokens.stride(0),
        table.lengths, num_proposed, rows.slots, rows.positions, rows.tokens, rows.offsets, len(rows),
        RUNS=padded(len(runs)), ROWS=block_rows, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_runs"])
def _pick(
    slots, num_known, samples, num_drafts, row_starts, pick_starts, num_runs, row_positions, row_tokens, hidden,
    hidden_stride, pick_slots, positions, tokens, offsets, out, out_stride, width,
    RUNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Grid: (picks)."""
    await_inputs()
    pick = tl.program_id(0)
    runs = tl.arange(0, RUNS)
    exists = runs < num_runs
    places = pick - tl.load(pick_starts + runs, exists, 0)
    owns = (places >= 0) & (places < tl.load(samples + runs, exists, 0) + tl.load(num_drafts + runs, exists, 0))
    firsts = tl.load(row_starts + runs, exists, 0) + tl.load(num_known + runs, exists, 0) - 1
    slot = tl.max(tl.where(owns, tl.load(slots + runs, exists, -1), -1))
    row = tl.max(tl.where(owns, firsts + places, 0)).to(tl.int64)
    tl.store(pick_slots + pick, slot)
    tl.store(positions + pick, tl.load(row_positions + row, slot >= 0, 0))
    tl.store(tokens + pick, tl.load(row_tokens + row, slot >= 0, 0))
    tl.store(offsets + pick, tl.max(tl.where(owns, places, 0)))
    columns = tl.arange(0, WIDTH)
    state = tl.load(hidden + row * hidden_stride + columns, columns < width)
    tl.store(out + pick.to(tl.int64) * out_stride + columns, state, columns < width)


def pick(runs: Runs, rows: Rows, hidden: Tensor, picks: Rows, out: Tensor) -> None:
    launch(
        _pick, (len(picks),), runs.slots, runs.num_known, runs.samples, runs.num_drafts, runs.row_starts,
        runs.pick_starts, len(runs), rows.positions, rows.tokens, hidden, hidden.stride(0), picks.slots,
        picks.positions, picks.tokens, picks.offsets, out, out.stride(0), out.shape[1],
        RUNS=padded(len(runs)), WIDTH=padded(out.shape[1]), num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_runs"])
def _accept(
    slots, num_known, samples, num_drafts, row_starts, pick_starts, num_accepted, last_rows, num_runs, tokens, stride,
    lengths, drawn, RUNS: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of runs)."""
    await_inputs()
    runs = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    slot = tl.load(slots + runs, runs < num_runs, -1)
    live = slot >= 0
    known = tl.load(num_known + runs, live, 0)
    drafts = tl.load(num_drafts + runs, live, 0)
    first = tl.load(lengths + slot, live, 0) + known
    proposal = tokens + slot.to(tl.int64) * stride + first
    draws = drawn + tl.load(pick_starts + runs, live, 0)
    accepted = tl.zeros((RUNS,), tl.int32)
    for i in range(tl.max(drafts)):
        judged = (accepted == i) & (i < drafts)
        accepted += (tl.load(draws + i, judged, 0) == tl.load(proposal + i, judged, -1)).to(tl.int32)
    appends = tl.load(samples + runs, live, 0) > 0
    tl.debug_barrier()  # Several threads may hold one run, and each has to read its length before one writes it.
    tl.store(proposal + accepted, tl.load(draws + accepted, appends), appends)
    tl.store(lengths + slot, first + accepted, live)
    tl.store(num_accepted + runs, accepted, runs < num_runs)
    tl.store(last_rows + runs, tl.load(row_starts + runs, runs < num_runs) + known - 1 + accepted, runs < num_runs)


def accept(runs: Runs, table: SlotTable, drawn: Tensor) -> None:
    launch(
        _accept, (ceil_div(len(runs), _BLOCK_RUNS),), runs.slots, runs.num_known, runs.samples, runs.num_drafts,
        runs.row_starts, runs.pick_starts, runs.num_accepted, runs.last_rows, len(runs), table.tokens,
        table.tokens.stride(0), table.lengths, drawn, RUNS=_BLOCK_RUNS, num_warps=4,
    )  # fmt: skip
