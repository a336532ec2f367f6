"""What a layer is run on: some rows, the caches that they read and write, and buffers for results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lockstep.experts.store import DeviceExperts, ExpertStore
from lockstep.ops.interface import A, B, Ops
from lockstep.ops.types import Paged, Rows
from lockstep.parallel.context import MIN_ROWS_PER_RANK, Split, rows_per_rank
from lockstep.parallel.layout import Layout
from lockstep.protocol.streams import Stream

Array = Any  # Of either library that `Step.glue` may choose, or that library itself.
T = TypeVar("T")


class Scratch:
    """Named buffers at fixed addresses, which is what lets a step be recorded.

    Layers of one kind share a name, so a result is valid until the next layer of that kind runs.
    """

    def __init__(self, max_rows: int, device: torch.device) -> None:
        self._max_rows = max_rows
        self._device = device
        self.buffers: dict[tuple[str, tuple[int, ...], torch.dtype], Tensor] = {}
        self.watchers: list[set[object]] = []  # Each gets the key of every buffer taken.

    def take(self, name: str, num_rows: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        assert num_rows <= self._max_rows
        key = name, shape, dtype
        for watcher in self.watchers:
            watcher.add(key)
        if key not in self.buffers:
            self.buffers[key] = torch.empty((self._max_rows, *shape), dtype=dtype, device=self._device)
        return self.buffers[key][:num_rows]


@dataclass(frozen=True)
class Step:
    """Prefill, decode and verify differ only in `rows`. `caches` holds the running model's own streams alone."""

    ops: Ops
    rows: Rows
    caches: Mapping[Stream, Paged]
    scratch: Scratch
    layout: Layout
    experts: ExpertStore = field(default_factory=DeviceExperts)

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """[rows, *shape], by default in the activations' dtype."""
        return self.scratch.take(name, len(self.rows), shape, dtype or self.ops.activation_dtype)

    def glue(self, work: Callable[..., None], *tensors: Tensor) -> None:
        """`work(library, *tensors)`, written for both PyTorch and NumPy, whose small calls take a fifth of the time."""
        if all(tensor.is_cpu and tensor.dtype != torch.bfloat16 for tensor in tensors):
            self.ops.glue(partial(work, np, *(tensor.numpy() for tensor in tensors)))
        else:
            self.ops.glue(partial(work, torch, *tensors))

    def both(self, first: Callable[[], A], second: Callable[[], B] | None) -> tuple[A, B | None]:
        """Run two branches, side by side where the back end can. They may not take the same buffer."""
        if second is None:
            return first(), None
        taken: tuple[set[object], set[object]] = set(), set()

        def watched(branch: Callable[[], T], keys: set[object]) -> T:
            self.scratch.watchers.append(keys)
            try:
                return branch()
            finally:
                self.scratch.watchers.pop()

        results = self.ops.both(lambda: watched(first, taken[0]), lambda: watched(second, taken[1]))
        assert not taken[0] & taken[1], f"two branches share {taken[0] & taken[1]}"
        return results

    def copy(self, source: Tensor, out: Tensor) -> Tensor:
        """`out`, filled from `source` with broadcasting and rounding."""

        def fill(_: Array, source: Array, out: Array) -> None:
            out[...] = source

        self.glue(fill, source, out)
        return out

    def own_queries(self, *tensors: Tensor) -> "tuple[Step, list[Tensor]]":
        """The rows whose attention this rank computes, and those rows of `tensors`. `join_queries` undoes it."""
        if (split := self._split) is None:
            return self, list(tensors)
        own = replace(self, rows=split.rows)
        return own, [
            self._take(tensor, split.taken, own.buffer(f"own.{index}", *tensor.shape[1:], dtype=tensor.dtype))
            for index, tensor in enumerate(tensors)
        ]

    def join_queries(self, own: "Step", partial: Tensor, *, counts: bool) -> Tensor:
        """Attention's result for every row, from this rank's heads' term for its `own` rows."""
        total = self.layout.heads.sum(self.ops, partial, counts=counts)
        if own is self or self._split is None:
            return total
        parts = self.layout.context.gather(self.ops, total).flatten(0, 1)
        return self._take(parts, self._split.returned, self.buffer("joined", total.shape[1]))

    @cached_property
    def _split(self) -> Split | None:
        """Derived from this step's own rows, so that positions cannot be left undivided."""
        context = self.layout.context
        if context.is_alone or len(self.rows) < MIN_ROWS_PER_RANK * context.size:
            return None
        count = rows_per_rank(self.layout, len(self.rows))
        *own, taken = (self.scratch.take(f"split.{index}", count, (), torch.int32) for index in range(5))
        split = Split(Rows(*own), taken, self.buffer("split.returned", dtype=torch.int32))
        self.ops.glue(lambda: split.fill(self.layout, self.rows))
        return split

    def _take(self, source: Tensor, index: Tensor, out: Tensor) -> Tensor:
        def select() -> None:
            torch.index_select(source, 0, index, out=out)

        self.ops.glue(select)
        return out
