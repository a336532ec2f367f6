"""A layer's experts in memory. Each is one run of bytes, a *cell*, so that one copy moves it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from torch import Tensor

from lockstep.ops.interface import Ops
from lockstep.ops.types import Experts, Matrix

Expert = tuple[Matrix, Matrix]  # gate_up and down

_ALIGNMENT_BYTES = 256


@dataclass(frozen=True, kw_only=True)
class HousedExperts(Experts):
    """Loaded in order into the cells of `host`, then those of `device`: uint8 [cells, bytes].

    Once experts have moved, the matrices still give their shape and format, but only `addresses` says which is where.
    """

    host: Tensor
    device: Tensor
    index: int = 0  # Among the layers of experts that an `Offload` serves.

    @property
    def resident(self) -> bool:
        return not len(self.host)


def cell_bytes(expert: Expert) -> int:
    return sum(_span(part) for matrix in expert for part in (matrix.data, matrix.scales) if part is not None)


def house(experts: Iterable[Expert], count: int, ops: Ops, host: Tensor | None = None) -> HousedExperts:
    """Copy packed `experts` into the cells of `host`, and those that are left into one allocation on the device."""
    rest = iter(experts)
    first = next(rest)
    size, num_on_device = cell_bytes(first), count - (0 if host is None else len(host))
    device = ops.empty(max(num_on_device * size, 1))[: num_on_device * size].view(num_on_device, size)
    host = device[:0] if host is None else host
    housed = []
    for expert, cell in zip(chain([first], rest), (*host, *device), strict=True):
        assert [matrix.block for matrix in expert] == [matrix.block for matrix in first]
        housed.append(tuple(_copy_into(cell, expert)))
    plain = Experts.of(*zip(*housed, strict=True))
    return HousedExperts(**vars(replace(plain, addresses=plain.addresses.to(ops.device))), host=host, device=device)


def _copy_into(cell: Tensor, expert: Expert) -> Iterator[Matrix]:
    def take(part: Tensor) -> Tensor:
        nonlocal cell
        copy, cell = cell[: part.nbytes].view(part.dtype).view(part.shape), cell[_span(part) :]
        return copy.copy_(part, non_blocking=True)

    for matrix in expert:
        yield replace(matrix, data=take(matrix.data), scales=None if matrix.scales is None else take(matrix.scales))


def _span(part: Tensor) -> int:
    return part.nbytes + -part.nbytes % _ALIGNMENT_BYTES
