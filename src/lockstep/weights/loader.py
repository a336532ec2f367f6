"""Reading planned tensors onto the device, through the stages that end in the form that the kernels declare."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.experts.cells import Expert, house
from lockstep.ops.interface import Ops
from lockstep.ops.types import Experts, Matrix
from lockstep.protocol.errors import CheckpointError, EngineError
from lockstep.weights.checkpoint import Checkpoint, Source
from lockstep.weights.reshape import to_fnuz
from lockstep.weights.stored import StoredMatrix

_MIN_FP8_BLOCK = 16


@dataclass(frozen=True)
class Loader:
    checkpoint: Checkpoint
    ops: Ops
    dtype: torch.dtype
    host_cells: Tensor | None = field(default=None, kw_only=True)  # For the first experts of the layer being loaded.
    expert_layer: int = field(default=0, kw_only=True)  # That layer's number.

    def read(self, source: Source, *index: int | slice) -> Tensor:
        return self.checkpoint.read(source, self.ops.device, index)

    def matrix(self, stored: StoredMatrix) -> Matrix:
        """In the "rows" layout. Under float32 a dense matrix keeps its stored type, which widens exactly."""
        (top, left), n, k = stored.origin, stored.n, stored.k
        per_byte, stack = 2 if stored.format == "mxfp4" else 1, () if stored.index is None else (stored.index,)
        data = self.read(stored.weight, *stack, slice(top, top + n), slice(left // per_byte, (left + k) // per_byte))
        if stored.scales is None:
            return Matrix(format="dense", n=n, k=k, data=data if self.dtype == torch.float32 else data.to(self.dtype))
        block = stored.cut_block  # Each smaller block takes the scale of the one that it lies in.
        scales = self.read(stored.scales)
        if stored.format == "mxfp4":
            data, scales = data.view(torch.uint8), scales.view(torch.uint8)
        else:
            scales = scales.float()
        for axis, (start, size, fine, coarse) in enumerate(
            zip(stored.origin, (n, k), block, stored.block, strict=True)
        ):
            if fine < coarse:
                scales = scales.repeat_interleave(coarse // fine, dim=axis)
            scales = scales.narrow(axis, start // fine, -(-size // fine))
        scales = scales.clone(memory_format=torch.contiguous_format)
        return Matrix(format=stored.format, n=n, k=k, data=data, scales=scales, block=block)

    def prepare(self, matrix: Matrix, name: str) -> Matrix:
        """`matrix` in the form that the kernels read. A stage that did not happen fails here, not in the output."""
        ops, is_fp8 = self.ops, matrix.format == "fp8"
        if is_fp8 and matrix.block[1] < _MIN_FP8_BLOCK:
            raise CheckpointError(f"{name} is FP8, and would be cut at other than multiples of {_MIN_FP8_BLOCK} inputs")
        matrix = ops.pack(to_fnuz(matrix) if is_fp8 and ops.fnuz else matrix)
        if is_fp8 and matrix.fnuz != ops.fnuz:
            raise EngineError(f"{name} was not converted to e4m3fnuz, which the {ops.name} kernels read here")
        if matrix.layout != ops.layout:
            raise EngineError(
                f"{name} is in the {matrix.layout!r} layout, but the {ops.name} kernels read {ops.layout!r}"
            )
        return matrix

    def experts(self, read: Callable[["Loader", int], Expert], count: int) -> Experts:
        """A layer's experts, each packed by `read`."""
        housed = house((read(self, index) for index in range(count)), count, self.ops, self.host_cells)
        return replace(housed, index=self.expert_layer)
