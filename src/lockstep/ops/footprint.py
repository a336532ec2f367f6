"""How much memory a packed matrix takes, known without packing it and without the back end's libraries."""

from typing import NamedTuple

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.types import Format

_VALUE_BITS = {"fp8": 8, "int8": 8, "mxfp4": 4}
_SCALE_BYTES = {"fp8": 4, "int8": 2, "mxfp4": 1}
_CUDA_TILE = 32, 128  # The GPU kernels pad a matrix to multiples of so many outputs and inputs.
_FP8_SCALE_ROWS = {"cuda": 16, "cpu": 1}  # These back ends repeat an FP8 block's scale once for so many outputs.


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


class MatrixBytes(NamedTuple):
    data: int
    scales: int = 0


def matrix_bytes(
    backend: str,
    format: Format,
    n: int,
    k: int,
    block: tuple[int, int],
    dense_itemsize: int,
    *,
    microscaled: bool = False,
) -> MatrixBytes:
    """Of an [n, k] matrix with one scale for each `block`, as the back end `backend` packs it."""
    if format in BLOCK_TYPES:
        return MatrixBytes(n * BLOCK_TYPES[format].bytes_of(k))
    if backend == "cuda":
        n = round_up(n, _CUDA_TILE[0])
        k = round_up(k, _CUDA_TILE[1])
    if format == "dense":
        return MatrixBytes(n * k * dense_itemsize)
    if microscaled and backend == "cuda":  # Its scales are kept as those of MXFP4 are.
        return MatrixBytes(n * k, n * k // block[1])
    scale_rows = min(block[0], _FP8_SCALE_ROWS.get(backend, block[0]))
    num_scales = -(-n // scale_rows) * -(-k // block[1])
    return MatrixBytes(n * k * _VALUE_BITS[format] // 8, num_scales * _SCALE_BYTES[format])
