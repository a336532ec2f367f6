"""The launches of the indexer's CUDA C++ kernels."""

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.launch import padded
from lockstep.ops.cuda.paged import page_bytes
from lockstep.ops.types import Paged, Rows

_SCORE_THREADS = 512
_SCORE_SHARED_BYTES = 200 * 1024
_TILE_ROWS = 6
_SHORTLIST = 8192  # Entries.
_KEEP_SHARED_BYTES = 8 * _SHORTLIST + 8500


def has_kernels(q: Tensor) -> bool:
    return card.current().is_hopper and q.dtype == torch.bfloat16


def scores_in_fp8(q: Tensor, keys: Paged) -> bool:
    """This depends on the model and the card alone, so a row always gets the same kernel."""
    is_v41s = keys.is_fp4 and keys.group == 32 and not keys.has_fp8_scales
    return has_kernels(q) and (keys.hadamard or is_v41s) and keys.width == 128 and q.shape[1] in (32, 64)


def score(codes: Tensor, weights: Tensor, keys: Paged, rows: Rows, most_unscored: int, scores: Tensor) -> None:
    """`codes` and `weights` are contiguous, and the weights include the scales of the codes."""
    driver.launch(
        "scores", card.current().num_sms, _SCORE_THREADS, _SCORE_SHARED_BYTES,
        (
            rows.slots, rows.positions, rows.offsets, len(rows), keys.codes, keys.scales, keys.table, codes, weights,
            scores, keys.table.stride(0), scores.stride(0), most_unscored,
        ),
        THREADS=_SCORE_THREADS, TILE_ROWS=_TILE_ROWS, HEADS=codes.shape[1], STRIDE=keys.stride, PAGE=keys.page_entries,
        PAGE_BYTES=page_bytes(keys), FP4=keys.is_fp4,
    )  # fmt: skip


def keep(scores: Tensor, slots: Tensor, positions: Tensor, stride: int, out: Tensor, num_step_rows: int) -> None:
    threads = 1024 if padded(num_step_rows) <= 128 else 512
    args = scores, slots, positions, out, scores.stride(0), out.shape[1], stride
    driver.launch("keep", len(out), threads, _KEEP_SHARED_BYTES, args, THREADS=threads, SHORTLIST=_SHORTLIST)
