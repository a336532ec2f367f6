"""Launch settings of the products, from measurements on an H200. None affects the bits."""

import math
from typing import NamedTuple

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.launch import ceil_div, padded

_MOST_ROWS = 64
_MOST_SEGMENT_WARPS = 16
_RESIDENT_THREADS = 512  # On each SM, which leaves 128 registers for each.


class Segments(NamedTuple):
    """How a format's rows are cut."""

    inputs: int
    weight_bytes: int
    input_bytes: int
    is_integer: bool = False
    has_short_spans: bool = False  # Twice the scales, which take registers.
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
    while rows > 16 and not _fills_card(padded(num_rows) // rows * weight_rows // 64):
        rows //= 2
    return rows


def expert_rows(num_rows: int, share: float) -> int:
    """The rows of an expert's tile, when the average expert gets `share` of all rows."""
    likely_rows = share * padded(num_rows)
    return min(padded(num_rows), padded(math.ceil(2 * likely_rows), least=4), _MOST_ROWS)


def schedule_for(segments: Segments, rows: int, num_tiles: int, k: int) -> Schedule:
    """For `num_tiles` tiles of `rows` inputs and 16 rows of weights."""
    is_large = rows == _MOST_ROWS or (rows > 8 and _fills_card(num_tiles // 8))
    if is_large and segments.is_integer:  # Their scales need more than 128 registers.
        return Schedule(
            rows, feature_warps=4, segment_warps=1, stages=2, residents=2 if segments.has_short_spans else 3
        )
    num_segments = ceil_div(k, segments.inputs)
    if rows <= 8:
        segment_warps = _segment_warps_for_few_rows(segments, num_tiles, num_segments)
        feature_warps = max(4 // segment_warps, 1)
    else:
        # Warps side by side share their inputs, which are as large as the weights.
        feature_warps = next((warps for warps in (8, 4) if _fills_card(num_tiles // warps)), 2)
        segment_warps = min(8 // feature_warps, padded(num_segments))
    schedule = Schedule(rows, feature_warps, segment_warps, stages=1 if num_segments <= segment_warps else 2)

    most_bytes = driver.SHARED_BYTES if card.current().is_hopper else card.PORTABLE_SHARED_BYTES
    while shared_layout(schedule, segments, 1)["SHARED_BYTES"] > most_bytes:
        if schedule.segment_warps > 1:
            schedule = schedule._replace(segment_warps=schedule.segment_warps // 2, stages=2)
        else:
            schedule = schedule._replace(feature_warps=schedule.feature_warps // 2)
    # Blocks that are alone on their SMs may have all the registers.
    num_blocks = ceil_div(num_tiles, schedule.feature_warps)
    blocks_per_sm = ceil_div(num_blocks, card.current().num_sms)
    return schedule._replace(residents=max(min(_RESIDENT_THREADS // schedule.threads, blocks_per_sm), 1))


def _segment_warps_for_few_rows(segments: Segments, num_tiles: int, num_segments: int) -> int:
    """Segments are shared out until the card is busy. Narrow weights take more work, so fewer warps achieve that."""
    num_sms = card.current().num_sms
    is_wide = segments.weight_bytes >= segments.inputs
    if is_wide and num_segments <= _MOST_SEGMENT_WARPS and num_tiles <= 16 * num_sms and not segments.is_integer:
        return padded(num_segments)  # All is read at once.
    busy_warps = (24 if is_wide and not segments.is_integer else 8) * num_sms
    least = 2 if segments.is_integer else 1  # A block type's segment is not whole cache lines.
    return min(padded(ceil_div(busy_warps, num_tiles), least), _MOST_SEGMENT_WARPS, padded(num_segments))
