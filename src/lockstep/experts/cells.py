"""A layer's experts in memory. Each is one run of bytes, a *cell*, so that one copy moves it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

from torch import Tensor

from lockstep.ops.footprint import round_up
from lockstep.ops.interface import Ops
from lockstep.ops.types import Experts, Matrix

Expert = tuple[Matrix, Matrix]  # gate_up and down

CELL_ALIGNMENT_BYTES = 256


@dataclass(frozen=True, kw_only=True)
class HousedExperts(Experts):
    """Loaded in order into the cells of `host`, then those of `device`: uint8 [cells, bytes].

    Once experts have moved, the matrices still give their shape and format, but only `addresses` says which is where.
    """

    host: Tensor
    device: Tensor
    index: int = 0  # Among the layers of experts that an `Offload` serves.
    is_late: bool = False  # It runs in a later phase of the step than the first layers, and perhaps on fewer rows.

    @property
    def resident(self) -> bool:
        return not len(self.host)


def cell_bytes(expert: Expert) -> int:
    tensors = [tensor for matrix in expert for tensor in matrix.tensors if tensor is not None]
    return sum(_aligned_bytes(tensor) for tensor in tensors)


def house(experts: Iterable[Expert], count: int, ops: Ops, host: Tensor | None = None) -> HousedExperts:
    """Copy packed `experts` into the cells of `host`, and those that are left into one allocation on the device."""
    rest = iter(experts)
    first = next(rest)
    size = cell_bytes(first)
    num_on_device = count if host is None else count - len(host)
    device_bytes = num_on_device * size
    device = ops.empty(max(device_bytes, 1))[:device_bytes].view(num_on_device, size)
    if host is None:
        host = device[:0]

    gate_ups = []
    downs = []
    for expert, cell in zip(chain([first], rest), (*host, *device), strict=True):
        assert [matrix.block for matrix in expert] == [matrix.block for matrix in first]
        gate_up, down = _copy_into(cell, expert)
        gate_ups.append(gate_up)
        downs.append(down)
    plain = Experts.of(gate_ups, downs)
    return HousedExperts(plain.gate_up, plain.down, plain.addresses.to(ops.device), host=host, device=device)


def refill(housed: HousedExperts, experts: Iterable[Expert]) -> None:
    """Copy each of the packed `experts` over its predecessor, wherever that lies now. No swap may be under way."""
    cell_at = {cell.data_ptr(): cell for cell in (*housed.host, *housed.device)}
    for expert, address in zip(experts, housed.addresses[:, 0].tolist(), strict=True):
        _copy_into(cell_at[address], expert)


def _copy_into(cell: Tensor, expert: Expert) -> list[Matrix]:
    """The expert's matrices, as views of `cell`."""
    offset = 0

    def append(tensor: Tensor) -> Tensor:
        nonlocal offset
        copy = cell[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        offset += _aligned_bytes(tensor)
        return copy.copy_(tensor, non_blocking=True)

    copies = []
    for matrix in expert:
        data = append(matrix.data)
        scales = None if matrix.scales is None else append(matrix.scales)
        up = None if matrix.up is None else replace(matrix.up, data=append(matrix.up.data), is_mapped=False)
        copies.append(replace(matrix, data=data, scales=scales, up=up, is_mapped=False))
    return copies


def _aligned_bytes(tensor: Tensor) -> int:
    return round_up(tensor.nbytes, CELL_ALIGNMENT_BYTES)
