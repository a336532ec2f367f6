"""A declared parameter. The first load gives it memory, and later loads write into that memory."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar, cast

from torch import Tensor

from lockstep.experts.cells import Expert, HousedExperts, refill
from lockstep.ops.types import Experts, HostTable, Matrix
from lockstep.weights.checkpoint import Source
from lockstep.weights.loader import Loader
from lockstep.weights.stored import StoredMatrix

T = TypeVar("T")


@dataclass(eq=False)
class Weight(Generic[T]):
    """The tensors that a parameter is made from, and how.

    `value` is None until it is loaded. The memory plan runs the layers before then, on ops that compute nothing, so a
    layer hands a value to an op without looking inside it.
    """

    sources: list[Source]
    build: Callable[[Loader], T]

    def __post_init__(self) -> None:
        self.value = cast(T, None)

    def load(self, loader: Loader) -> None:
        """A value never moves, since recorded steps hold its address."""
        fresh = self.build(loader)
        if self.value is not None:
            _overwrite(self.value, fresh)
        elif loader.moves_matrices and self.sources and isinstance(fresh, Matrix):
            self.value = cast(T, loader.moved(fresh))
        else:
            self.value = fresh


@dataclass(frozen=True)
class ExpertLayer:
    """Experts are loaded last, and one at a time, straight into their cells on the host or the device."""

    weight: Weight[Experts]
    mlps: Sequence[Sequence[StoredMatrix]]  # Each expert's gate, up and down projection.
    read: Callable[[Loader, int], Expert]
    is_late: bool = False  # A prompt's rows may skip it.

    @property
    def count(self) -> int:
        return len(self.mlps)

    @property
    def first(self) -> Sequence[StoredMatrix]:
        """All experts have these shapes."""
        return self.mlps[0]

    @property
    def is_loaded(self) -> bool:
        return self.weight.value is not None

    def load(self, loader: Loader) -> None:
        if self.is_loaded:
            self.reload(loader, list(range(self.count)))
        else:
            self.weight.load(loader)
        trim_heap()

    def reload(self, loader: Loader, indices: list[int]) -> None:
        """Write some experts over their predecessors."""
        loaded = self.weight.value
        experts = (self.read(loader, index) for index in indices)
        if isinstance(loaded, HousedExperts):
            refill(replace(loaded, addresses=loaded.addresses[indices]), experts)
            return
        for index, (gate_up, down) in zip(indices, experts, strict=True):
            _overwrite(loaded.gate_up[index], gate_up)
            _overwrite(loaded.down[index], down)


def _overwrite(old: object, new: object) -> None:
    if isinstance(old, Matrix) and isinstance(new, Matrix):
        for old_tensor, new_tensor in zip(old.tensors, new.tensors, strict=True):
            if old_tensor is not None:
                _overwrite(old_tensor, new_tensor)
        return
    if isinstance(old, HostTable) and isinstance(new, HostTable):
        _overwrite(old.codes, new.codes)
        _overwrite(old.scales, new.scales)
        return
    assert isinstance(old, Tensor) and isinstance(new, Tensor)
    assert (old.dtype, old.shape) == (new.dtype, new.shape)
    old.copy_(new)


def trim_heap() -> None:
    """glibc seldom reuses a freed aligned block, so each layer's temporary copies would stay resident."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
