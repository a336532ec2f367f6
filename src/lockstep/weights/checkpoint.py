"""What the loader needs of a checkpoint, wherever its tensors come from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from lockstep.gguf.types import BLOCK_TYPES, BlockType

Index = tuple[int | slice, ...]
Fill = Literal["normal", "constant", "indices"]


class Header(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    block_type: BlockType | None = None  # With one, `shape` counts values, and the dtype is uint8.


@dataclass(frozen=True, slots=True)
class Source:
    """A tensor that a layer needs, with the dtype in which it is stored.

    A dummy checkpoint makes it up as `fill` says. `magnitude` is then the standard deviation, the constant or the
    number of indices to choose from.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Fill = "normal"
    magnitude: float = 1.0
    block_type: BlockType | None = None

    @property
    def nbytes(self) -> int:
        if self.block_type:
            return BLOCK_TYPES[self.block_type].bytes_of(math.prod(self.shape))
        return math.prod(self.shape) * self.dtype.itemsize


class Checkpoint(Protocol):
    folder: Path  # Or a GGUF file, which holds all that a folder would.
    stored_config: dict[str, Any]  # With config.json's keys.
    overrides: dict[str, Any]  # The operator's changes to it.

    @property
    def headers(self) -> Mapping[str, Header] | None:
        """Every stored tensor, by name. None if the tensors are made up."""

    def read(self, source: Source, index: Index, device: torch.device) -> Tensor:
        """A view of tensor[index]. A stored tensor is on the host, and a made-up one is on `device`.

        The last axis of a tensor in a block type counts bytes. Several threads may read at once.
        """

    def close(self) -> None:
        """Release the files. A later `read` opens them again."""


def effective_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.stored_config | checkpoint.overrides
