"""What the loader needs of a checkpoint, wherever its tensors come from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Index = tuple[int | slice, ...]
Fill = Literal["normal", "constant", "indices"]


class Header(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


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

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Checkpoint(Protocol):
    folder: Path
    stored_config: dict[str, Any]  # With config.json's keys.
    overrides: dict[str, Any]  # The operator's changes to it.

    @property
    def headers(self) -> Mapping[str, Header] | None:
        """Every stored tensor, by name. None if the tensors are made up."""

    def read(self, source: Source, index: Index, device: torch.device) -> Tensor:
        """A view of tensor[index]. A stored tensor is on the host, and a made-up one is on `device`."""

    def close(self) -> None:
        """Release the files. A later `read` opens them again."""


def effective_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.stored_config | checkpoint.overrides
