"""What a layer is run on: some rows, the caches that they read and write, and buffers for results."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from lockstep.experts.store import DeviceExperts, ExpertStore
from lockstep.layers.routed_experts import ChoiceLog
from lockstep.layers.scratch import BufferKey, Scratch
from lockstep.ops.interface import A, B, Ops
from lockstep.ops.types import Paged, Rows, RowSplit
from lockstep.ops.update import Unsummed, Update
from lockstep.parallel.context import rows_per_rank, splits_rows
from lockstep.parallel.group import Group
from lockstep.parallel.layout import Layout
from lockstep.protocol.streams import Stream

T = TypeVar("T")

_MIN_SLICED_ROWS = 64  # With fewer, a second message takes longer than the work that it saves.


@dataclass(frozen=True)
class Tap:
    """An inner state of each row that a model offers, and that a drafter may declare that it reads."""

    name: str
    shape: tuple[int, ...]  # Of one row.
    dtype: torch.dtype | None = None  # None is the activations'.
    layers: tuple[int, ...] = ()  # Those at which it is taken, if not after the last.


@dataclass(frozen=True)
class Step:
    """Prefill, decode and verify differ only in `rows`.

    A sublayer takes its input for all `rows`. Between sublayers a rank works only on the rows that it *keeps*, which in
    a large step are its own slice. `reduce` or `join_queries` gives it a sublayer's result for those, and `spread`
    completes the next input.
    """

    ops: Ops
    rows: Rows
    caches: Mapping[Stream, Paged]  # The running model's own streams alone.
    scratch: Scratch
    layout: Layout
    experts: ExpertStore = field(default_factory=DeviceExperts)
    taps: Mapping[Tap, Tensor] = field(default_factory=dict)  # For the model to fill.
    choices: ChoiceLog | None = None  # For its MoE layers to fill.

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """[rows, *shape], by default in the activations' dtype."""
        return self.scratch.take(name, len(self.rows), shape, dtype or self.ops.activation_dtype)

    def both(
        self, first: Callable[[], A], second: Callable[[], B] | None, *, second_can_wait: bool = False
    ) -> tuple[A, B | None]:
        """Run two branches, side by side where the back end can. They may not take the same buffer."""
        if second is None:
            return first(), None
        taken_by_first: set[BufferKey] = set()
        taken_by_second: set[BufferKey] = set()
        results = self.ops.both(
            partial(self._run_branch, first, taken_by_first),
            partial(self._run_branch, second, taken_by_second),
            second_can_wait=second_can_wait,
        )
        shared = taken_by_first & taken_by_second
        assert not shared, f"two branches share {shared}"
        return results

    def expanded(self, name: str, *, run_length: int = 1, shift: int = 0, filler: int = 0) -> "Step":
        """A step in which each row has become a run, as `Ops.expand_rows` says. `name` is for its rows' buffers."""
        rows = self._take_rows(name, len(self.rows) * run_length)
        self.ops.expand_rows(self.rows, rows, shift, filler)
        return replace(self, rows=rows)

    # Between ranks

    @property
    def is_sliced(self) -> bool:
        """Whether this rank keeps only some of the rows."""
        return self._keepers is not None

    def kept(self, buffer: Tensor) -> Tensor:
        """The rows of `buffer` that this rank keeps."""
        if self._keepers is None:
            return buffer
        return _slices(buffer, self._keepers.size)[self._keepers.rank]

    def spread(self, buffer: Tensor) -> Tensor:
        """Complete a contiguous `buffer`, in which each rank has written the rows that it keeps."""
        if self._keepers is not None:
            self._keepers.gather(self.ops, self.kept(buffer), _slices(buffer, self._keepers.size))
        return buffer

    def reduce(self, group: Group, term: Tensor, *, counts: bool = True) -> Update:
        """A sublayer's result for the rows that this rank keeps, from the `term` of each rank that `counts`."""
        if group is self._keepers:
            return group.reduce_scatter(self.ops, _slices(term, group.size), self.kept(term), counts=counts)
        if self._keepers is None and group.peers and group.peers.takes(term, 1, adds=True):
            return Unsummed(term=term, counts=counts, peers=group.peers)
        return self.kept(group.sum(self.ops, term, counts=counts))

    def summed(self, update: Update) -> Tensor:
        """For an op that takes no `Unsummed` result."""
        if isinstance(update, Tensor):
            return update
        self.ops.run_torch(partial(update.peers.sum, update.term, counts=update.counts))
        return update.term

    def own_queries(self, *tensors: Tensor) -> "tuple[Step, list[Tensor]]":
        """The rows whose attention this rank computes, and those rows of `tensors`. `join_queries` undoes it."""
        split = self._split
        if split is None:
            return self, list(tensors)
        own = replace(self, rows=split.rows)
        own_tensors = []
        for index, tensor in enumerate(tensors):
            out = own.buffer(f"own.{index}", *tensor.shape[1:], dtype=tensor.dtype)
            self.ops.copy(tensor, out, sources=split.sources)
            own_tensors.append(out)
        return own, own_tensors

    def join_queries(self, own: "Step", term: Tensor, *, counts: bool) -> Update:
        """Attention's result for the rows that this rank keeps, from its heads' `term` for its `own` rows."""
        if own is self or self._split is None:
            return self.reduce(self.layout.attention, term, counts=counts)
        total = self.layout.attention.sum(self.ops, term, counts=counts)
        shares = self.layout.context.gather(self.ops, total)
        joined = self.buffer("joined", total.shape[1])
        self.ops.copy(shares.flatten(0, 1), joined, sources=self._split.places)
        return self.kept(joined)

    @cached_property
    def _keepers(self) -> Group | None:
        """The ranks that each keep a slice of the rows. None if every rank keeps them all."""
        group = self.layout.experts
        num_rows = len(self.rows)
        slices_fit = group.size * math.ceil(num_rows / group.size) <= self.scratch.max_rows
        return group if group.size > 1 and num_rows >= _MIN_SLICED_ROWS and slices_fit else None

    @cached_property
    def _split(self) -> RowSplit | None:
        """Derived from this step's own rows, so that positions cannot be left undivided."""
        if not splits_rows(self.layout, len(self.rows)):
            return None
        num_own_rows = rows_per_rank(self.layout, len(self.rows))
        split = RowSplit(
            rank=self.layout.context.rank,
            num_ranks=self.layout.context.size,
            interleaved=self.layout.cp_strategy == "interleave",
            rows=self._take_rows("split", num_own_rows),
            sources=self.scratch.take("split.sources", num_own_rows, (), torch.int32),
            places=self.buffer("split.places", dtype=torch.int32),
        )
        self.ops.split_rows(self.rows, split)
        return split

    def _take_rows(self, name: str, num_rows: int) -> Rows:
        def take(field_name: str) -> Tensor:
            return self.scratch.take(f"{name}.{field_name}", num_rows, (), torch.int32)

        return Rows(take("slots"), take("positions"), take("tokens"), take("offsets"))

    def _run_branch(self, branch: Callable[[], T], taken: set[BufferKey]) -> T:
        with self.scratch.noting(taken):
            return branch()


def _slices(buffer: Tensor, count: int) -> Tensor:
    """[count, rows of a slice, ...]. The slices are equal, so they may end in the unused rows after `buffer`."""
    slice_rows = math.ceil(len(buffer) / count)
    return buffer.as_strided((count, slice_rows, *buffer.shape[1:]), (slice_rows * buffer.stride(0), *buffer.stride()))
