"""Named buffers at fixed addresses, which is what lets a step be recorded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class BufferKey(NamedTuple):
    name: str
    shape: tuple[int, ...]  # Of one row.
    dtype: torch.dtype


class Scratch:
    """One owner's buffers. Layers of a kind share a name, so a result is valid until the next layer of that kind runs.

    Owners take turns on the same memory, but each has its own names. So nothing passes from one to another this way.
    """

    def __init__(self, max_rows: int, device: torch.device) -> None:
        self.memory: list[Tensor] = []  # Of all owners.
        self.max_rows = max_rows
        self._device = device
        self._buffers: dict[BufferKey, Tensor] = {}
        self._watchers: list[set[BufferKey]] = []

    def for_another_owner(self, max_rows: int) -> "Scratch":
        """A scratch whose buffers may overwrite any of these, and the other way round."""
        other = Scratch(max_rows, self._device)
        other.memory = self.memory
        return other

    def take(self, name: str, num_rows: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        assert num_rows <= self.max_rows
        key = BufferKey(name, shape, dtype)
        for taken in self._watchers:
            taken.add(key)
        if key not in self._buffers:
            self._buffers[key] = self._unused_buffer(shape, dtype)
        return self._buffers[key][:num_rows]

    @contextmanager
    def noting(self, taken: set[BufferKey]) -> Iterator[None]:
        """Add the key of every buffer that is taken meanwhile to `taken`."""
        self._watchers.append(taken)
        try:
            yield
        finally:
            self._watchers.pop()

    def _unused_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """One that this owner has no name for yet: another owner's if it fits, or else a new one."""
        used = {id(buffer) for buffer in self._buffers.values()}
        for buffer in self.memory:
            fits = buffer.shape[1:] == shape and buffer.dtype == dtype and len(buffer) >= self.max_rows
            if fits and id(buffer) not in used:
                return buffer
        buffer = torch.empty((self.max_rows, *shape), dtype=dtype, device=self._device)
        self.memory.append(buffer)
        return buffer
