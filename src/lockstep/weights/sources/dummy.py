"""A checkpoint that is a config alone. Its tensors are random, and the same at every start."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.system.hub import read_json
from lockstep.weights.checkpoint import Index, Source
from lockstep.weights.random_blocks import random_blocks


class DummyCheckpoint:
    headers = None

    def __init__(self, folder: Path, overrides: dict[str, Any]) -> None:
        self.folder = folder
        self.stored_config = read_json(folder / "config.json")
        self.overrides = overrides

    def read(self, source: Source, index: Index, device: torch.device) -> Tensor:
        """The whole tensor is made up and then cut, so that every parallel layout gets the same model."""
        if index and isinstance(index[0], int):  # One matrix of a stack is made up by itself.
            source = replace(source, name=f"{source.name}.{index[0]}", shape=source.shape[1:])
            index = index[1:]
        return make_up(source, device)[index]

    def close(self) -> None:
        """No file is open."""


def make_up(source: Source, device: torch.device) -> Tensor:
    if source.fill == "constant":
        return torch.full(source.shape, source.magnitude, device=device).to(source.dtype)
    generator = torch.Generator(device).manual_seed(zlib.crc32(source.name.encode()))
    if source.block_type:
        return random_blocks(source.block_type, source.shape, source.shape[-1] ** -0.5, generator)
    if source.fill == "indices":
        draws = torch.rand((source.shape[0], int(source.magnitude)), generator=generator, device=device)
        return draws.argsort(dim=1)[:, : source.shape[1]]
    if not source.dtype.is_floating_point:
        return torch.randint(-128, 128, source.shape, generator=generator, device=device, dtype=torch.int8)
    values = torch.empty(source.shape, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    return values.normal_(0, source.magnitude, generator=generator).to(source.dtype)
