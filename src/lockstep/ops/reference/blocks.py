"""Decoding ggml's block types with llama.cpp's own `gguf` package, which gives the same bits as ggml's C."""

import numpy as np
import torch
from torch import Tensor


def decode_blocks(data: Tensor, block_type: str) -> Tensor:
    """The float32 values of uint8 `data`, whose last axis is whole blocks."""
    from gguf import GGMLQuantizationType, dequantize  # Slow to import, and safetensors do not need it.

    rows = data.cpu().contiguous().view(-1, data.shape[-1]).numpy()
    with np.errstate(invalid="ignore", over="ignore"):  # A damaged scale gives values that are not finite.
        values = dequantize(rows, GGMLQuantizationType[block_type])
    return torch.from_numpy(values).view(*data.shape[:-1], -1).to(data.device)
