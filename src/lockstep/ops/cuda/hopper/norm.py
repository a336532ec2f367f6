"""Launching norm.cu, which takes the norms that few_rows.cu can also do as it loads its inputs."""

from torch import Tensor, bfloat16

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.launch import ceil_div
from lockstep.ops.types import Norm

_MAX_WIDTH = 2048


def takes(x: Tensor, out: Tensor) -> bool:
    width = x.shape[1]
    return card.current().is_hopper and x.dtype == out.dtype == bfloat16 and width % 128 == 0 and width <= _MAX_WIDTH


def rms_norm(x: Tensor, norm: Norm, out: Tensor) -> None:
    num_spans = norm.width // 128
    is_aligned = all(rows.data_ptr() % 16 == 0 and rows.stride(0) % 8 == 0 for rows in (x, out))
    fields = x, norm.weight, out, x.stride(0), out.stride(0), float(norm.eps)
    driver.launch(
        "norm", len(x), ceil_div(num_spans, 2) * 32, 4 * num_spans, fields, SPANS=num_spans, ALIGNED=is_aligned
    )
