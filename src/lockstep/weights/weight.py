"""A declared parameter. The first load gives it memory, and later loads write into that memory."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
        if self.value is None:
            self.value = fresh
        else:
            _overwrite(self.value, fresh)


@dataclass(frozen=True)
class ExpertLayer:
    """Experts are loaded last, and one at a time, straight into their cells on the host or the device."""

    weight: Weight[Experts]
    count: int
    first: Sequence[StoredMatrix]  # The first expert's gate, up and down projection. All have these shapes.
    read: Callable[[Loader, int], Expert]
    is_late: bool = False  # A prompt's rows may skip it.

    @property
    def is_loaded(self) -> bool:
        return self.weight.value is not None

    def load(self, loader: Loader) -> None:
        if isinstance(self.weight.value, HousedExperts):
            refill(self.weight.value, (self.read(loader, index) for index in range(self.count)))
        else:
            self.weight.load(loader)
        trim_heap()


def _overwrite(old: object, new: object) -> None:
    if isinstance(old, Matrix) and isinstance(new, Matrix):
        for old_tensor, new_tensor in zip(old.tensors, new.tensors, strict=True):
            if old_tensor is not None:
                _overwrite(old_tensor, new_tensor)
        return
    if isinstance(old, Experts) and isinstance(new, Experts):
        for old_matrix, new_matrix in zip(old.gate_up + old.down, new.gate_up + new.down, strict=True):
            _overwrite(old_matrix, new_matrix)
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
