"""Builders of seeded inputs, made on the back end's device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.ops import Ops, load_ops
from lockstep.ops.reference import paged
from lockstep.ops.types import FP8_CACHE_GROUP, Format, Matrix, Norm, Paged, Rope, Rows

F32, F16, BF16, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn


class Effort(NamedTuple):
    """How much work a back end is given."""

    num_rows: int  # In the largest batch, and in the longest run.
    batch_sizes: tuple[int, ...]  # The smaller batches.
    context_tokens: int  # A longest run that ends here crosses a large power of two.
    margin: int  # Elements of padding around a strided view. An odd margin also misaligns it.


class BackEnd(NamedTuple):
    ops: str
    device: str
    dtype: torch.dtype
    effort: Effort


BACK_ENDS = {
    "native": BackEnd("cpu", "cpu", F32, Effort(70, (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33), 1060, 3)),
    "interpreter": BackEnd("cuda", "cpu", F32, Effort(5, (1,), 67, 3)),
    "emulator": BackEnd("cuda", "cpu", BF16, Effort(21, (1, 9), 67, 16)),  # The interpreter, and Hopper's CUDA C++
    "gpu_bf16": BackEnd("cuda", "cuda", BF16, Effort(1100, (1, 5, 17, 40, 100, 200, 300, 600), 10300, 16)),
    "gpu_f16": BackEnd("cuda", "cuda", F16, Effort(70, (1, 17), 1060, 3)),
    "gpu_f32": BackEnd("cuda", "cuda", F32, Effort(70, (1, 17), 1060, 3)),
}


class Run(NamedTuple):
    """Rows of one slot. Even slots share the pages of one sequence, and odd slots those of another."""

    slot: int
    start: int
    num_rows: int = 1


PADDING = Run(-1, 0)
NUM_SLOTS = 256


@dataclass(frozen=True)
class Weight:
    """The shape and format of a matrix."""

    format: Format
    n: int
    k: int
    block: tuple[int, int] = (128, 128)
    groups: int = 1
    dtype: torch.dtype = BF16
    rounds_inputs: bool = False
    gated: bool = False
    microscaled: bool = False


@dataclass(frozen=True)
class Cache:
    """The shape and format of a stream."""

    width: int
    fp8_channels: int = 0
    stride: int = 1
    dtype: torch.dtype = BF16
    group: int = FP8_CACHE_GROUP
    fp4_scales: torch.dtype | None = None  # With it, all channels are FP4.
    hadamard: bool = False


def fp8_keys(width, stride=1):
    return Cache(width, width, stride, group=width, hadamard=True)


def v41_window(width, stride=1):
    return Cache(width, width, stride, group=32)


def v41_entries(width, stride=1):
    return Cache(width, stride=stride, group=16, fp4_scales=FP8)


def v41_keys(width, stride=1):
    return Cache(width, stride=stride, group=32, fp4_scales=torch.uint8)


class Inputs:
    def __init__(self, ops: Ops, effort: Effort) -> None:
        self.ops, self.effort, self.device, self.dtype = ops, effort, ops.device, ops.activation_dtype
        self.reference = load_ops("reference", self.device, self.dtype)
        self._random = {"generator": torch.Generator(self.device).manual_seed(0), "device": self.device}
        self._margins: list[Tensor] = []

    def stored(self, dtype: torch.dtype) -> torch.dtype:
        """Under float32, weights and caches may have any float dtype; otherwise they have the model's."""
        return dtype if self.dtype == F32 else self.dtype

    # Values

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return (torch.randn(shape, **self._random) * std).to(dtype or self.dtype)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, **self._random)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(low, high, shape, dtype=dtype, **self._random)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, **self._random)

    def distinct(self, high: int, num_rows: int, count: int) -> Tensor:
        """Int32 [num_rows, count] values below `high`, distinct within a row."""
        return self.uniform(0, 1, num_rows, high).topk(count).indices.int()

    def tensor(self, values: Sequence, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    # Buffers

    def output(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A poisoned buffer. A float one is a view, strided along every axis but the last, into a field of NaN."""
        if dtype == torch.int32:
            return torch.full(shape, -7, dtype=dtype, device=self.device)
        margin = self.effort.margin
        padded = (*(size + 1 for size in shape[:-1]), shape[-1] + 2 * margin)
        field = torch.full(padded, torch.nan, dtype=dtype or self.dtype, device=self.device)
        self._margins += [field[..., :margin], field[..., -margin:]]
        self._margins += [field.select(axis, -1) for axis in range(len(shape) - 1)]
        return field[(*(slice(size) for size in shape[:-1]), slice(margin, -margin))]

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """A strided copy of float x[index], with NaN where the index is -1."""
        view = self.output(len(index), *x.shape[1:], dtype=x.dtype).copy_(x[index])
        view[index < 0] = torch.nan
        return view

    def assert_margins_intact(self) -> None:
        margins, self._margins = self._margins, []
        assert all(margin.isnan().all() for margin in margins), "an op wrote outside its buffers"

    # Parameters

    def matrix(self, weight: Weight) -> dict[str, Matrix]:
        """A matrix that keeps unit variance, by layout."""
        rows, k = weight.groups * weight.n, weight.k
        if weight.format == "dense":
            parts = {"data": self.normal(rows, k, std=k**-0.5, dtype=self.stored(weight.dtype))}
        elif weight.format == "fp8":
            scales = self.uniform(0.4, 1.6, -(-rows // weight.block[0]), -(-k // weight.block[1])) * k**-0.5 / 64
            if weight.microscaled:
                scales = torch.exp2(scales.log2().round())
            parts = {"data": self.normal(rows, k, std=64, dtype=FP8), "scales": scales, "block": weight.block}
        elif weight.format == "int8":
            scales = (self.uniform(0.4, 1.6, rows, -(-k // 32)) * k**-0.5 / 74).to(BF16)
            parts = {"data": self.integers(-128, 128, rows, k, dtype=torch.int8), "scales": scales, "block": (1, 32)}
        else:
            lowest = 125 - k.bit_length() // 2
            parts = {
                "data": self.integers(0, 256, rows, k // 2, dtype=torch.uint8),
                "scales": self.integers(lowest, lowest + 3, rows, k // 32, dtype=torch.uint8),
            }
        matrix = Matrix(format=weight.format, n=weight.n, k=k, groups=weight.groups, **parts)
        matrix = replace(matrix, rounds_inputs=weight.rounds_inputs, gated=weight.gated, microscaled=weight.microscaled)
        packed = self.ops.pack(matrix)
        rounded = packed.format == "fp8" and packed.rounds_inputs  # Then the reference rounds them alike.
        return {"rows": replace(matrix, rounds_inputs=True) if rounded else matrix, self.ops.layout: packed}

    def norm(self, width: int, weight: bool = True, bias: bool = False) -> Norm:
        """Its epsilon is large enough to show in the result."""
        return Norm(
            width,
            0.1,
            self.uniform(0.5, 1.5, width) if weight else None,
            self.normal(width, dtype=F32) if bias else None,
        )

    def rope(self, start: int, pairs: int, interleaved: bool = True, magnitude: float = 1.0, sign: int = 1) -> Rope:
        frequencies = sign * 10000 ** (-torch.arange(pairs, device=self.device) / pairs)
        return Rope(frequencies=frequencies, start=start, interleaved=interleaved, magnitude=magnitude)

    # Steps

    def rows(self, runs: Sequence[Run]) -> Rows:
        fields = [(run.slot, run.start + offset, 0, offset) for run in runs for offset in range(run.num_rows)]
        return Rows(*(self.tensor(field) for field in zip(*fields, strict=True)))

    def lone_rows(self, index: Tensor, positions: Tensor | None = None, tokens: Tensor | None = None) -> Rows:
        """A run of one row in each slot of `index`, which also indexes the other arguments. -1 makes padding."""
        zeros = torch.zeros_like(index, dtype=torch.int32)
        fields = (zeros if field is None else field[index] * (index >= 0) for field in (positions, tokens))
        return Rows(index.int(), *fields, zeros)

    def per_position(self, pool: Tensor, rows: Rows) -> Tensor:
        """An input for each row that depends on its sequence and position alone. Padding gets NaN."""
        return self.take(pool, torch.where(rows.slots < 0, -1, identities(rows) % len(pool)))

    def blank(self, cache: Cache, context_tokens: int, page_entries: int, fill: float = torch.nan) -> Paged:
        """Storage for two sequences in shuffled pages, among some spare ones.

        Pages of 16 entries are contiguous. Other sizes lie apart, as they do in a model with windows.
        """
        num_pages = 2 * (context_tokens // cache.stride // page_entries + 1) + 3
        table = self.permutation(num_pages)[3:].view(2, -1).repeat(NUM_SLOTS // 2, 1).int()
        dtype = F32 if cache.dtype == F32 else self.stored(cache.dtype)
        page_bytes = page_entries * cache.width * 4 // 64 * 64 + 128
        parts = {"data": (cache.width - cache.fp8_channels, fill, dtype)}
        if cache.fp8_channels:
            parts["codes"] = cache.fp8_channels, fill, FP8
            parts["scales"] = -(-cache.fp8_channels // cache.group), 255, torch.uint8
        if cache.fp4_scales:
            parts["data"] = 0, fill, dtype
            parts["codes"] = cache.width // 2, 0x77, torch.uint8
            parts["scales"] = (
                cache.width // cache.group,
                255 if cache.fp4_scales == torch.uint8 else fill,
                cache.fp4_scales,
            )

        def filled(width: int, value: float, dtype: torch.dtype) -> Tensor:
            pitch = page_entries * width if page_entries == 16 else page_bytes // dtype.itemsize
            pages = torch.full((num_pages, pitch), value, device=self.device).to(dtype)
            return pages[:, : page_entries * width].view(num_pages, page_entries, width)

        tensors = {name: filled(*part) for name, part in parts.items()}
        return Paged(table=table, stride=cache.stride, group=cache.group, hadamard=cache.hadamard, **tensors)


def identities(rows: Rows) -> Tensor:
    """A number for each row's sequence and position."""
    return rows.positions.long() * 2 + rows.slots % 2


class Stream:
    """The entries of two sequences. Each step gets new storage, in which every cell that it cannot see is NaN."""

    def __init__(self, inputs: Inputs, cache: Cache, context_tokens: int) -> None:
        self.inputs, self.cache, self.context_tokens = inputs, cache, context_tokens
        self.entries = inputs.normal(2, context_tokens // cache.stride, cache.width, dtype=F32)
        # Neighbouring FP8 groups get different scales.
        self.entries[:, :, :FP8_CACHE_GROUP] *= inputs.uniform(0.25, 1.5, *self.entries.shape[:2], 1)

    def paged(self, rows: Rows, page_entries: int, starts: Tensor | None = None, stops: Tensor | None = None) -> Paged:
        """Each row sees the entries from `starts` (by default 0) up to `stops` (by default its own position's)."""
        storage = self.inputs.blank(self.cache, self.context_tokens, page_entries)
        stops = (rows.positions + 1) // self.cache.stride if stops is None else stops
        for sequence in range(2):
            own = (rows.slots >= 0) & (rows.slots % 2 == sequence)
            if own.any():
                start = 0 if starts is None else max(int(starts[own].min()), 0)
                seen = torch.arange(start, int(stops[own].max()), device=stops.device)
                paged.write(storage, sequence, seen, self.entries[sequence, seen])
        return storage
