"""The tables of the IQ types, from the `gguf` package, in the form that csrc/kernels/block_decoders.h reads."""

import threading

import numpy as np
import torch
from torch import Tensor

_VALUE_REPEATS = 4  # So that they fill the widest vector.
_codebooks: dict[str, Tensor] = {}
_lock = threading.Lock()


def codebook(block_type: str) -> Tensor:
    """The extension calls this, and keeps only the address, so the tensor is made once and never freed."""
    with _lock:
        if block_type not in _codebooks:
            values, grid = _tables(block_type)
            parts = np.tile(values.astype(np.int8), _VALUE_REPEATS), grid.astype(np.uint16)
            _codebooks[block_type] = torch.cat([torch.from_numpy(part.view(np.uint8)) for part in parts])
        return _codebooks[block_type]


def _tables(block_type: str) -> tuple[np.ndarray, np.ndarray]:
    """Sixteen values, and the grid's entries. A weight's value is number `level + 8 * sign bit`."""
    from gguf import quants  # Slow to import, and the other types do not need it.

    if block_type in ("IQ4_NL", "IQ4_XS"):
        return np.array(quants.IQ4_NL.kvalues), np.zeros(0)
    source = getattr(quants, block_type)
    source.init_grid()
    magnitudes = np.resize(source.grid_map, 8)
    if block_type in ("IQ1_S", "IQ1_M"):  # The sign is that of an eighth that is added.
        values = np.concatenate([8 * magnitudes + 1, 8 * magnitudes - 1])
    else:
        values = np.concatenate([magnitudes, -magnitudes])
    levels = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    # Weight i is in the nibble that `entry_nibbles` moves to byte i % 4. Weights 4 to 7 have the nibbles' upper halves.
    shifts = np.array([0, 8, 4, 12, 2, 10, 6, 14])[: levels.shape[1]]
    return values, (levels << shifts).sum(axis=1)
