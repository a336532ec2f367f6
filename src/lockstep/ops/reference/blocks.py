"""Decoding ggml's block types with llama.cpp's own `gguf` package, which gives the same bits as ggml's C."""

import numpy as np
import torch
from torch import Tensor

from lockstep.ops.types import Matrix
from lockstep.protocol.errors import CheckpointError


def decode_blocks(data: Tensor, block_type: str) -> Tensor:
    """The float32 values of uint8 `data`, whose last axis is whole blocks."""
    from gguf import GGMLQuantizationType, dequantize  # Slow to import, and safetensors do not need it.

    rows = data.cpu().contiguous().view(-1, data.shape[-1]).numpy()
    with np.errstate(invalid="ignore", over="ignore"):  # A damaged scale gives values that are not finite.
        values = dequantize(rows, GGMLQuantizationType[block_type])
    return torch.from_numpy(values).view(*data.shape[:-1], -1).to(data.device)


def refuse_blocks(matrix: Matrix, backend: str) -> None:
    """For a back end that has no kernels for the block types."""
    if matrix.has_blocks:
        name = matrix.up.format if matrix.up and matrix.format == "dense" else matrix.format
        raise CheckpointError(f"the {backend} kernels cannot read {name} weights; --kernel-backend reference can")
