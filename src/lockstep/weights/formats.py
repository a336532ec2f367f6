"""The formats in which checkpoints store matrices, and recognising a matrix's format by its dtype."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.types import MAX_MXFP4_SCALE, Format
from lockstep.protocol.errors import CheckpointError
from lockstep.weights.checkpoint import Header, Source
from lockstep.weights.stored import StoredMatrix

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class ScaleStyle(NamedTuple):
    """How a family publishes the scales of `x.weight`: as `x.<suffix>`, in `dtype`."""

    suffix: str = "weight_scale_inv"
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True, kw_only=True)
class QuantizedFormat:
    """Codes, and a scale for each block of them."""

    code_dtypes: tuple[torch.dtype, ...]  # As checkpoints store them. DeepSeek publishes the first.
    scale_dtypes: tuple[torch.dtype, ...]
    block: tuple[int, int] | None  # Outputs and inputs for each scale. None if config.json gives them.
    values_per_element: int
    cut_unit: int  # The inputs can be cut between ranks at multiples of this.
    largest_code: float
    largest_scale: float = math.inf
    dummy_code_rms: float = 1.0
    to_matrix: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # The codes and scales in `Matrix`'s dtypes.


FORMATS: dict[Format, QuantizedFormat] = {
    "fp8": QuantizedFormat(
        code_dtypes=(torch.float8_e4m3fn,),
        scale_dtypes=(torch.float32, torch.float8_e8m0fnu, torch.bfloat16, torch.float16),
        block=None,
        values_per_element=1,
        cut_unit=16,
        largest_code=448,
        to_matrix=lambda codes, scales: (codes, scales.float()),
    ),
    "mxfp4": QuantizedFormat(
        code_dtypes=(torch.int8, torch.uint8),
        scale_dtypes=(torch.float8_e8m0fnu, torch.uint8),
        block=(1, 32),
        values_per_element=2,
        cut_unit=32,
        largest_code=6,
        largest_scale=MAX_MXFP4_SCALE,
        dummy_code_rms=2.93,
        to_matrix=lambda codes, scales: (codes.view(torch.uint8), scales.view(torch.uint8)),
    ),
}


def stored_dtype(headers: Mapping[str, Header], name: str, published: torch.dtype) -> torch.dtype:
    """A tensor that is missing counts as published. The plan's check reports it, together with any others."""
    header = headers.get(name)
    return header.dtype if header else published


def find_matrix(
    headers: Mapping[str, Header],
    name: str,
    shape: tuple[int, int],
    published: Format,
    fp8_block: tuple[int, int] | None,
    scale_style: ScaleStyle,
) -> StoredMatrix:
    """The whole matrix `name`, in the format that it is stored in. Without headers, in the `published` one."""
    n, k = shape
    if name in headers and (block_type := headers[name].block_type):
        blocks = Source(name, shape, torch.uint8, block_type=block_type)
        return StoredMatrix(block_type, n, k, blocks, block=(1, BLOCK_TYPES[block_type].block_values))

    is_published_dense = published == "dense" or (FORMATS[published].block or fp8_block) is None
    dtype = stored_dtype(headers, name, torch.bfloat16 if is_published_dense else FORMATS[published].code_dtypes[0])
    if dtype in FLOAT_DTYPES:
        return StoredMatrix("dense", n, k, Source(name, shape, dtype, magnitude=k**-0.5))

    for format_name, format in FORMATS.items():
        # A dtype alone says too little, so the config or the model must have announced the format.
        block = format.block or fp8_block
        is_announced = format.block is None or format_name == published
        if dtype in format.code_dtypes and block and is_announced:
            codes = Source(name, (n, k // format.values_per_element), dtype)
            grid = math.ceil(n / block[0]), math.ceil(k / block[1])
            dummy_scale = 2.0 ** round(math.log2(k**-0.5 / format.dummy_code_rms))
            scales_name, scales_dtype = _find_scales(headers, name, format, scale_style)
            scales = Source(scales_name, grid, scales_dtype, "constant", dummy_scale)
            return StoredMatrix(format_name, n, k, codes, scales, block)
    raise CheckpointError(f"{name} is stored as {dtype}, which config.json's quantization does not explain")


def _find_scales(
    headers: Mapping[str, Header], weight_name: str, format: QuantizedFormat, style: ScaleStyle
) -> tuple[str, torch.dtype]:
    stem = weight_name.removesuffix("weight")
    name = stem + style.suffix
    if name not in headers and stem + "weight_scale_inv" in headers:
        name = stem + "weight_scale_inv"
    published = style.dtype if style.dtype in format.scale_dtypes else format.scale_dtypes[0]
    dtype = stored_dtype(headers, name, published)
    if dtype not in format.scale_dtypes:
        raise CheckpointError(f"{name} is stored as {dtype}, where {published} is expected")
    return name, dtype
