"""Random weights in ggml's block types, for dummy checkpoints. Any bytes are valid codes, so only scales need care."""

import math
from fnmatch import fnmatchcase
from functools import cache

import torch
from torch import Tensor

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.reference.blocks import decode_blocks
from lockstep.protocol.errors import CheckpointError
from lockstep.weights.checkpoint import Checkpoint, Header, effective_config

_SAMPLED_BLOCKS = 1024


def dummy_block_headers(checkpoint: Checkpoint, name: str, shape: tuple[int, int]) -> dict[str, Header]:
    """The header of a dummy matrix, if the config gives it a block type.

    The config's `dummy_block_types` maps shell-style patterns of tensors' names to types. The first match counts.
    """
    for pattern, block_type in effective_config(checkpoint).get("dummy_block_types", {}).items():
        if fnmatchcase(name, pattern):
            if block_type not in BLOCK_TYPES or shape[1] % BLOCK_TYPES[block_type].block_values:
                raise CheckpointError(f"dummy_block_types: {name}, with rows of {shape[1]}, cannot be {block_type}")
            return {name: Header(torch.uint8, shape, block_type)}
    return {}


def random_blocks(block_type: str, shape: tuple[int, ...], deviation: float, generator: torch.Generator) -> Tensor:
    """The bytes of weights of this `shape`, with a mean near 0 and about this standard deviation."""
    num_blocks = math.prod(shape) // BLOCK_TYPES[block_type].block_values
    blocks = _random_bytes(block_type, num_blocks, generator)
    unit_deviation, offset_per_scale = _statistics(block_type)
    scale = deviation / unit_deviation
    return _with_scales(blocks, block_type, scale, scale * offset_per_scale).view(*shape[:-1], -1)


def _random_bytes(block_type: str, num_blocks: int, generator: torch.Generator) -> Tensor:
    shape = num_blocks, BLOCK_TYPES[block_type].block_bytes
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator, device=generator.device)


@cache
def _statistics(block_type: str) -> tuple[float, float]:
    """At a scale of 1: the deviation of random weights, and the offset that centres them."""
    blocks = _random_bytes(block_type, _SAMPLED_BLOCKS, torch.Generator().manual_seed(0))

    def values(offset: float) -> Tensor:
        return decode_blocks(_with_scales(blocks, block_type, 1.0, offset), block_type)

    mean = float(values(0.0).mean())
    shift = float(values(1.0).mean()) - mean
    offset = -mean / shift if shift else 0.0
    return float(values(offset).std()), offset


def _with_scales(blocks: Tensor, block_type: str, scale: float, offset: float) -> Tensor:
    """Overwrite the scales of `blocks`, and their offsets if the type has any."""
    if block_type == "MXFP4":
        blocks[:, 0] = 127 + round(math.log2(scale))
    elif block_type == "IQ1_M":  # Its float16 is in the top nibbles of the last four shorts.
        bits = int(torch.tensor(scale, dtype=torch.float16).view(torch.int16))
        for nibble in range(4):
            top_bytes = blocks[:, 49 + 2 * nibble]
            top_bytes.copy_(top_bytes & 15 | (bits >> 4 * nibble & 15) << 4)
    else:
        for field, value in zip(BLOCK_TYPES[block_type].scale_offsets, (scale, offset), strict=False):
            blocks.view(torch.float16)[:, field // 2] = value
    return blocks
