"""What the CUDA C++ kernels are told of each block type."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.ops.reference.integer import INPUT_BLOCK, OFFSET_TYPES, SEGMENT, SHORT_SPAN_TYPES

_HALVES, _OCTETS, _NIBBLES = range(3)  # Which eight inputs of a part a lane has. See segment.cuh.
_NIBBLE_TYPES = ("MXFP4", "IQ4_NL", "IQ4_XS")
# The entries of a type's grid, and the stored bits of an octet's signs.
_GRIDS = {
    "IQ1_S": (2048, 0),
    "IQ1_M": (2048, 0),
    "IQ2_XXS": (256, 7),
    "IQ2_XS": (512, 7),
    "IQ2_S": (1024, 8),
    "IQ3_XXS": (256, 7),
    "IQ3_S": (512, 8),
}


class BlockFormat(NamedTuple):
    order: int
    spans: int  # In a part.
    has_offsets: bool
    grid_entries: int
    table_words: int

    @property
    def rounded_bytes(self) -> int:
        """Of a segment of inputs: its codes, and for each part a scale and the sums that offsets need."""
        return SEGMENT + 4 * SEGMENT // INPUT_BLOCK * (1 + self.has_offsets * self.spans)

    @property
    def input_constants(self) -> dict[str, int]:
        return {"ORDER": self.order, "SPANS": self.spans, "HAS_OFFSETS": self.has_offsets}


@cache
def format_of(name: str) -> BlockFormat:
    order = _HALVES
    if name in _NIBBLE_TYPES:
        order = _NIBBLES
    elif name in _GRIDS or name == "Q8_0":
        order = _OCTETS
    grid_entries, sign_bits = _GRIDS.get(name, (0, 0))
    return BlockFormat(
        order=order,
        spans=2 if name in SHORT_SPAN_TYPES else 1,
        has_offsets=name in OFFSET_TYPES,
        grid_entries=grid_entries,
        table_words=grid_entries + (1 << sign_bits if sign_bits else 0),
    )


@cache
def table_of(name: str, device: torch.device) -> Tensor | None:
    """A word for each entry of the grid, and then for each pattern of signs.

    An entry of IQ3 is four magnitudes. One of IQ1 or IQ2 has a nibble for each of eight weights, which says which of
    three values that has. `pack` makes the first call, since a recording cannot upload.
    """
    if name not in _GRIDS:
        return None
    from gguf import quants  # Slow to import, and safetensors do not need it.

    num_entries, sign_bits = _GRIDS[name]
    reference = getattr(quants, name)
    reference.init_grid()
    grid = reference.grid.reshape(num_entries, -1)
    if name.startswith("IQ3"):
        words = grid.astype(np.uint8).view(np.uint32)[:, 0]
    else:
        words = _as_nibbles(np.searchsorted(np.unique(grid), grid))
    if sign_bits:
        is_negative = np.arange(1 << sign_bits)[:, None] >> np.arange(8) & 1
        if sign_bits == 7:  # The eighth sign makes the number of negative weights even.
            is_negative[:, 7] = is_negative.sum(axis=1) % 2
        words = np.concatenate([words, _as_nibbles(4 * is_negative)])
    return torch.from_numpy(words.view(np.int32)).to(device)


def _as_nibbles(values: np.ndarray) -> np.ndarray:
    return np.array((values << 4 * np.arange(8)).sum(axis=1), dtype=np.uint32)
