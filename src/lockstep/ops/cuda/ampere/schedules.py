"""Launch settings of the products. None affects the bits."""

import math
from typing import NamedTuple

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.launch import ceil_div, padded

_MOST_ROWS = 64
_BUSY_WARPS = 12  # On each SM.
_RESIDENT_THREADS = 512  # On each SM, which leaves 128 registers for each.


class Segments(NamedTuple):
    """How a format's rows are cut."""

    inputs: int
    weight_bytes: int
    input_bytes: int
    table_words: int = 0  # That its decoder keeps in shared memory.
    load_bytes: int = 4  # Of the weights, by each lane of a quad at once.


class Schedule(NamedTuple):
    rows: int
    feature_warps: int  # Each has 16 rows of weights.
    segment_warps: int
    stages: int
    residents: int = 1  # The blocks that an SM must have registers for.

    @property
    def threads(self) -> int:
        return 32 * self.feature_warps * self.segment_warps


def shared_layout(schedule: Schedule, segments: Segments, row_alignment: int) -> dict[str, int]:
    """The constants that describe a stage. Every row of weights starts at a multiple of `row_alignment` bytes."""
    weight_bytes = schedule.segment_warps * segments.weight_bytes
    alignment = math.gcd(row_alignment, weight_bytes, 16)
    weight_stride = _stride(weight_bytes + 16 - alignment, 4 * segments.load_bytes)
    input_stride = _stride(schedule.segment_warps * segments.input_bytes, 16)
    stage_bytes = 16 * schedule.feature_warps * weight_stride + schedule.rows * input_stride
    chain_bytes = 64 * schedule.feature_warps * (schedule.segment_warps - 1) * max(schedule.rows, 4)
    return {
        "STAGE_ALIGNMENT": alignment,
        "WEIGHT_STRIDE": weight_stride,
        "INPUT_STRIDE": input_stride,
        "SHARED_BYTES": schedule.stages * stage_bytes + 4 * segments.table_words + 8 * schedule.rows + chain_bytes + 48,
    }


def _stride(num_bytes: int, unit: int) -> int:
    """An odd multiple of what is read from a row at once, so that adjacent rows use different banks."""
    return unit * (ceil_div(num_bytes, unit) | 1)


def _fills_card(num_blocks: int) -> bool:
    return num_blocks >= 0.9 * card.current().num_sms


def linear_rows(num_rows: int, weight_rows: int) -> int:
    """The rows of a dense product's tile. A narrow matrix takes fewer, so that every SM has a block."""
    rows = min(padded(num_rows), _MOST_ROWS)
    while rows > 16 and not _fills_card(padded(num_rows) // rows * weight_rows // 32):
        rows //= 2
    return rows


def expert_rows(num_rows: int, share: float) -> int:
    """The rows of an expert's tile, when the average expert gets `share` of all rows."""
    likely_rows = share * padded(num_rows)
    return min(padded(num_rows), padded(math.ceil(2 * likely_rows), least=4), _MOST_ROWS)


def schedule_for(segments: Segments, rows: int, num_tiles: int, k: int) -> Schedule:
    """For `num_tiles` tiles of `rows` inputs and 16 rows of weights."""
    if rows <= 8:
        # Segments are shared out until the card is busy. Pieces that are not whole cache lines are also read in pairs.
        least = 2 if segments.weight_bytes % 128 else 1
        segment_warps = min(padded(ceil_div(_BUSY_WARPS * card.current().num_sms, num_tiles), least), 16)
        feature_warps = max(4 // segment_warps, 1)
    else:
        # Warps side by side share their inputs, which are as large as the weights.
        feature_warps = next((warps for warps in (8, 4) if _fills_card(num_tiles // warps)), 2)
        segment_warps = 8 // feature_warps
    segment_warps = min(segment_warps, padded(ceil_div(k, segments.inputs)))
    feature_warps = max(feature_warps, ceil_div(rows, 32))

    schedule = Schedule(rows, feature_warps, segment_warps, stages=2)
    most_bytes = driver.SHARED_BYTES if card.current().is_hopper else card.PORTABLE_SHARED_BYTES
    while shared_layout(schedule, segments, 1)["SHARED_BYTES"] > most_bytes:
        if schedule.segment_warps > 1:
            schedule = schedule._replace(segment_warps=schedule.segment_warps // 2)
        else:
            schedule = schedule._replace(feature_warps=schedule.feature_warps // 2)
    return schedule._replace(residents=max(_RESIDENT_THREADS // schedule.threads, 1))
