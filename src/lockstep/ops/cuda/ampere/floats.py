"""The products of dense, FP8 and MXFP4 weights with bfloat16 inputs, by float_product.cu."""

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.ampere import pipeline
from lockstep.ops.cuda.ampere.schedules import Segments
from lockstep.ops.cuda.hopper.rounding import aligned
from lockstep.ops.cuda.launch import Workspace
from lockstep.ops.cuda.product import check_packed
from lockstep.ops.types import Matrix

_SEGMENTS = {  # In the order in which the kernel numbers the formats.
    "dense": Segments(inputs=128, weight_bytes=256, input_bytes=256),
    "fp8": Segments(inputs=128, weight_bytes=128, input_bytes=256, load_bytes=16),
    "mxfp4": Segments(inputs=256, weight_bytes=128, input_bytes=512, load_bytes=16),
}


def takes(matrix: Matrix, dtype: torch.dtype) -> bool:
    """Hopper has kernels of its own, and Triton takes what is left."""
    if card.current().is_hopper or not card.current().is_nvidia or dtype != torch.bfloat16 or matrix.has_blocks:
        return False
    if matrix.format == "dense":
        return matrix.data.dtype == dtype and matrix.k % 32 == 0
    return matrix.k % 128 == 0 and (matrix.format == "mxfp4" or (matrix.format == "fp8" and matrix.block[1] >= 32))


def multiply(workspace: Workspace, x: Tensor, product: pipeline.Product) -> None:
    """`x` is [rows, groups, k]."""
    matrix = product.matrix
    check_packed(matrix)
    block_n, block_k = matrix.block if matrix.format == "fp8" else (1, 1)
    constants = {"FORMAT": list(_SEGMENTS).index(matrix.format), "BLOCK_N": block_n, "BLOCK_K": block_k}
    pipeline.multiply("float_product", aligned(workspace, x), product, _SEGMENTS[matrix.format], constants)


def linear(
    workspace: Workspace, x: Tensor, weight: Matrix, out: Tensor, bias: Tensor | None, scale: float, limit: float | None
) -> None:
    if x.ndim == 2:
        x = x[:, None]
        out = out[:, None]
    workspace.take()
    multiply(workspace, x, pipeline.Product(weight, out, limit=limit, bias=bias, scale=scale))


def project(
    workspace: Workspace, x: Tensor, like: Matrix, routes: pipeline.Routes, out: Tensor, limit: float | None
) -> None:
    """The experts' gated product, or their down projection. `out` has a row for each pair."""
    product = pipeline.Product(like, out[:, None], limit=limit, routes=routes, field=0 if like.gated else 2)
    multiply(workspace, x[:, None], product)
