"""Reading planned tensors onto the device, through the stages that end in the form that the kernels declare."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lockstep.experts.cells import Expert, cell_bytes, house
from lockstep.ops.interface import Ops
from lockstep.ops.reference.blocks import decode_blocks
from lockstep.ops.types import MAX_MXFP4_SCALE, Experts, Matrix
from lockstep.protocol.errors import CheckpointError, EngineError
from lockstep.weights.audit import Audit, Limit
from lockstep.weights.checkpoint import Checkpoint, Source
from lockstep.weights.formats import FORMATS
from lockstep.weights.reshape import to_fnuz
from lockstep.weights.stored import StoredMatrix

_ANY_FINITE = Limit()
_MXFP4_SCALES = Limit(MAX_MXFP4_SCALE, "the MXFP4 kernels cannot hold such a scale")
_EXPERT_ALIGNMENT_BYTES = 16  # See `Experts.addresses`.
_TILED_FEATURES = 64  # A tiled matrix is a series of blocks of so many.
_MAX_PINNED_BYTES = 64 << 20  # PyTorch keeps the pinned memory that a copy has gone through.
_BATCH_BYTES = 32 << 20  # Of experts that are packed at once. That takes about ten times as much for a moment.


@dataclass(frozen=True)
class Loader:
    checkpoint: Checkpoint
    ops: Ops
    dtype: torch.dtype
    audit: Audit | None = field(default=None, kw_only=True)  # Sees every tensor that is read.
    moves_matrices: bool = field(default=False, kw_only=True)  # Into `Ops.empty`'s memory, which can be released.
    host_cells: Tensor | None = field(default=None, kw_only=True)  # For the first experts of the layer being loaded.
    expert_layer: int = field(default=0, kw_only=True)  # That layer's number.
    is_late_layer: bool = field(default=False, kw_only=True)  # Whether a prompt's rows may skip it.

    def read(
        self,
        source: Source,
        *index: int | slice,
        limit: Limit = _ANY_FINITE,
        is_scale: bool = False,
        device: torch.device | None = None,
    ) -> Tensor:
        """tensor[index], contiguous and by default on the ops' device.

        On the CPU it may point into the file, so never write to it.
        """
        device = device or self.ops.device
        part = self.checkpoint.read(source, index, device)
        dtype = torch.float8_e8m0fnu if is_scale and part.dtype == torch.uint8 else part.dtype
        if dtype == torch.float8_e8m0fnu:  # PyTorch has few kernels for it.
            part = part.view(torch.uint8)
        if part.is_cpu:
            part = part.contiguous()
        if self.audit:
            self.audit.add(source.name, index, part.view(dtype), limit, source.block_type)
        if device.type == "cuda" and part.is_cpu and part.nbytes <= _MAX_PINNED_BYTES:
            part = _pinned_copy(part).to(device, non_blocking=True)
        elif device.type != "cpu":
            part = part.to(device, copy=True)
        return part.view(dtype)

    def read_floats(self, source: Source, part: slice = slice(None)) -> Tensor:
        """A float32 copy of tensor[part], for a small tensor of any type."""
        if source.block_type:
            return decode_blocks(self.read(source), source.block_type)[part].clone()
        return self.read(source, part).to(torch.float32, copy=True)

    def derived(self, name: str, values: Tensor) -> Tensor:
        """`values` on the device. They come from another of the checkpoint's files, and count as if they were read."""
        if self.audit:
            self.audit.add(name, (), values, _ANY_FINITE)
        return values.to(self.ops.device)

    def matrix(self, stored: StoredMatrix) -> Matrix:
        """In the "rows" layout."""
        if stored.has_blocks:
            return self._block_matrix(stored)
        if stored.scales is None:
            return self._dense_matrix(stored)
        format = FORMATS[stored.format]
        codes = self.read(stored.weight, *stored.weight_index(format.values_per_element))
        scales = self.read(stored.scales, *stored.scales_index, limit=self.scale_limit(stored), is_scale=True)
        codes, scales = format.to_matrix(codes, scales)
        scales = _onto_cut_grid(scales, stored)
        return Matrix(
            format=stored.format,
            n=stored.n,
            k=stored.k,
            data=codes,
            scales=scales,
            block=stored.cut_block,
            microscaled=stored.is_microscaled,
        )

    def prepare(self, matrix: Matrix, name: str) -> Matrix:
        """`matrix` in the form that the kernels read. A stage that did not happen fails here, not in the output."""
        ops = self.ops
        is_fp8 = matrix.format == "fp8"
        unit = FORMATS["fp8"].cut_unit
        if is_fp8 and matrix.block[1] < unit:
            raise CheckpointError(f"{name} is FP8, and would be cut at other than multiples of {unit} inputs")
        if is_fp8 and ops.fnuz:
            matrix = to_fnuz(matrix)
        address = matrix.data.data_ptr()
        matrix = ops.pack(matrix)
        if matrix.is_mapped and matrix.data.data_ptr() != address:
            matrix = replace(matrix, is_mapped=False)
        if is_fp8 and matrix.fnuz != ops.fnuz:
            raise EngineError(f"{name} was not converted to e4m3fnuz, which the {ops.name} kernels read here")
        if matrix.layout != ops.layout:
            raise EngineError(
                f"{name} is in the {matrix.layout!r} layout, but the {ops.name} kernels read {ops.layout!r}"
            )
        return matrix

    def moved(self, matrix: Matrix) -> Matrix:
        """A copy of a packed matrix, in `Ops.empty`'s memory."""

        def move(tensor: Tensor) -> Tensor:
            return self.ops.empty(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)

        scales = None if matrix.scales is None else move(matrix.scales)
        up = None if matrix.up is None else self.moved(matrix.up)
        return replace(matrix, data=move(matrix.data), scales=scales, up=up)

    def experts(self, read: "ReadExpert", count: int, read_stacked: "ReadStackedExperts") -> Experts:
        """A layer's experts, packed. Those that the kernels can read in the mapped file stay there."""
        first = read(self, 0)
        if all(matrix.tiled and matrix.n % _TILED_FEATURES == 0 for matrix in first):
            rest = self._in_batches(read_stacked, range(1, count), first)
        else:
            rest = (read(self, index) for index in range(1, count))
        experts: Iterable[Expert] = chain([first], rest)
        if self.host_cells is None and all(matrix.is_mapped for matrix in first):
            experts = list(experts)
            in_place = Experts.of(*zip(*experts, strict=True))
            if not (in_place.addresses % _EXPERT_ALIGNMENT_BYTES).any():
                return in_place
        housed = house(experts, count, self.ops, self.host_cells)
        return replace(housed, index=self.expert_layer, is_late=self.is_late_layer)

    def _in_batches(self, read_stacked: "ReadStackedExperts", indices: range, like: Expert) -> Iterator[Expert]:
        """Packing takes dozens of small kernels whatever the size. A tiled stack is its experts, one after another."""
        batch_size = max(_BATCH_BYTES // cell_bytes(like), 1)
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            gate_ups, downs = read_stacked(self, batch)
            yield from zip(_unstack(gate_ups, like[0]), _unstack(downs, like[1]), strict=True)

    def _block_matrix(self, stored: StoredMatrix) -> Matrix:
        limit = _MXFP4_SCALES if stored.format == "MXFP4" else _ANY_FINITE
        data = self.read(stored.weight, *stored.weight_index(), limit=limit)
        has_whole_rows = stored.k == stored.weight.shape[-1]
        return Matrix(
            format=stored.format,
            n=stored.n,
            k=stored.k,
            data=data,
            is_mapped=data.is_cpu and has_whole_rows,
            rounds_inputs=self.dtype != torch.float32,
        )

    def _dense_matrix(self, stored: StoredMatrix) -> Matrix:
        limit = Limit(torch.finfo(self.dtype).max, f"it overflows {_name_of(self.dtype)}; choose a wider --dtype")
        data = self.read(stored.weight, *stored.weight_index(), limit=limit)
        if self.dtype != torch.float32:  # Under float32 the kernels widen the stored type, which is exact.
            data = data.to(self.dtype)
        return Matrix(format="dense", n=stored.n, k=stored.k, data=data)

    def scale_limit(self, stored: StoredMatrix) -> Limit:
        format = FORMATS[stored.format]
        dtype = self.ops.activation_dtype  # Kernels may hold a scaled weight in it.
        largest = torch.finfo(dtype).max / format.largest_code
        may_be_decoded = stored.is_microscaled or (stored.format == "fp8" and dtype == torch.bfloat16)
        largest_scale = MAX_MXFP4_SCALE if may_be_decoded else format.largest_scale
        if largest_scale < largest:
            return Limit(largest_scale, f"the {stored.format} kernels cannot hold such a scale")
        return Limit(largest, f"weights with such a scale overflow {_name_of(dtype)}")


ReadExpert = Callable[[Loader, int], Expert]
ReadStackedExperts = Callable[[Loader, range], Expert]  # Packs them as one, with the features of all.


def _pinned_copy(part: Tensor) -> Tensor:
    """Several threads can upload from pinned memory at once. From other memory they would take turns.

    NumPy copies on the calling thread. PyTorch would use every core, and wait for those that the audit is using.
    """
    pinned = torch.empty_like(part, pin_memory=True)
    np.copyto(pinned.flatten().view(torch.uint8).numpy(), part.flatten().view(torch.uint8).numpy())
    return pinned


def _unstack(stacked: Matrix, like: Matrix) -> list[Matrix]:
    assert stacked.tiled and stacked.rounds_inputs == like.rounds_inputs
    count = stacked.n // like.n
    data = stacked.data.view(count, *like.data.shape)
    if stacked.scales is None or like.scales is None:
        return [replace(like, data=own) for own in data]
    scales = stacked.scales.view(count, *like.scales.shape)
    return [replace(like, data=own, scales=own_scales) for own, own_scales in zip(data, scales, strict=True)]


def _onto_cut_grid(scales: Tensor, stored: StoredMatrix) -> Tensor:
    """From the stored blocks that the part touches. Each smaller block takes the scale of the one that it lies in."""
    for axis, size in enumerate((stored.n, stored.k)):
        stored_block = stored.block[axis]
        cut_block = stored.cut_block[axis]
        if cut_block < stored_block:
            scales = scales.repeat_interleave(stored_block // cut_block, dim=axis)
            first = stored.origin[axis] % stored_block // cut_block
            scales = scales.narrow(axis, first, math.ceil(size / cut_block))
    return scales.clone(memory_format=torch.contiguous_format)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
