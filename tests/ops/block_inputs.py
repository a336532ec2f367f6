"""Random matrices of ggml's block types."""

import torch

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.types import Matrix


def random_blocks(format: str, n: int, k: int, generator: torch.Generator, groups: int = 1) -> Matrix:
    """Every bit is random but the scales' exponents, so that all codes and table entries occur."""
    block_type = BLOCK_TYPES[format]
    shape = groups * n, k // block_type.block_values, block_type.block_bytes
    blocks = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    for offset in block_type.scale_offsets:
        blocks[..., offset + 1] &= 0x8F  # Below 2^-11, and a quarter are subnormal.
    if format == "IQ1_M":
        blocks[..., -1] &= 0x8F
    if format == "MXFP4":
        blocks[..., 0] = 116 + blocks[..., 0] % 8
    return Matrix(format=format, n=n, k=k, groups=groups, data=blocks.flatten(1), rounds_inputs=True)
