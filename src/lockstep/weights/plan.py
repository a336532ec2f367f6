"""Layers declare their weights here, without allocating. The loader then checks the whole plan and fills it."""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from lockstep.experts.cells import CELL_ALIGNMENT_BYTES, Expert
from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.footprint import MatrixBytes, matrix_bytes, round_up
from lockstep.ops.types import TABLE_GROUP, Experts, Format, HostTable, Matrix
from lockstep.parallel.dealing import DealtLayer
from lockstep.parallel.layout import Layout
from lockstep.parallel.share import Share
from lockstep.protocol.errors import CheckpointError
from lockstep.protocol.streams import Stream
from lockstep.system.hub import config_place
from lockstep.weights.checkpoint import Checkpoint, Fill, Source
from lockstep.weights.formats import FLOAT_DTYPES, ScaleStyle, find_matrix, stored_dtype
from lockstep.weights.host_table import load_table, table_bytes
from lockstep.weights.loader import Loader
from lockstep.weights.quantization_config import read_fp8_block
from lockstep.weights.quantize import QUANTIZATIONS, SCHEMES, Role, quantize
from lockstep.weights.random_blocks import dummy_block_headers
from lockstep.weights.reshape import join_gated, stack, to_mxfp4_blocks
from lockstep.weights.stored import StoredMatrix
from lockstep.weights.weight import ExpertLayer, Weight, trim_heap

T = TypeVar("T")

_WEIGHTS_PER_TRIM = 16


class WeightPlan:
    """What one model or drafter takes from one checkpoint, and the streams that it keeps.

    `plan / "name"` is a view for a submodule: it adds to the same lists, under a longer prefix. Formats follow the
    stored dtypes; only a dummy checkpoint takes them from the config, as published. `quantization` applies to a
    checkpoint that has none of its own. `tokenizer_path` is for one that lacks a tokenizer, and whose weights depend on
    it. With `may_skip_rows`, a `SplitModel` lets a prompt's rows skip its late layers. With `integer_experts`, routed
    experts in MXFP4 are loaded as ggml's block type of that name.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layout: Layout | None = None,
        *,
        fuse_shared_experts: bool = True,
        quantization: str = "none",
        integer_experts: bool = False,
        tokenizer_path: str | None = None,
        may_skip_rows: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.layout = layout or Layout()
        self.fuse_shared_experts = fuse_shared_experts
        self.integer_experts = integer_experts
        self.tokenizer_path = tokenizer_path
        self.may_skip_rows = may_skip_rows
        self.fp8_block = read_fp8_block(checkpoint)
        self.quantization = quantization if self.fp8_block is None else "none"

        # Each view has its own:
        self.prefix = ""
        self.lookahead = 0  # Given to every stream that is declared.
        self.tail_tokens = 0  # Given to every window that is declared. Above 0, the view is that of a late layer.
        self.scale_style = ScaleStyle()

        # All views share:
        self.weights: list[Weight[Any]] = []
        self.expert_layers: list[ExpertLayer] = []
        self.dealt_layers: list[DealtLayer] = []  # Under DP attention.
        self.streams: list[Stream] = []
        self.digests: dict[str, bytes] = {}  # Of the parts of tensors that the last load read. See `Audit`.
        self._matrices: dict[StoredMatrix, Format] = {}  # This rank's, experts aside, and what it rounds them to.
        self._host_tables: list[StoredMatrix] = []  # This rank's parts.
        self._num_floats: list[int] = []  # In each of the small float32 tensors.
        self._ignored: list[Callable[[str], bool]] = []

    def __truediv__(self, name: str | int) -> Self:
        view = copy(self)
        view.prefix = f"{self.prefix}{name}."
        return view

    def only(self, name: str) -> Self:
        """The view for `name`, when all that lies outside it is another plan's business."""
        view = self / name
        self.ignore(lambda other: not other.startswith(view.prefix))
        return view

    def has(self, name: str) -> bool:
        return self.prefix + name in (self.checkpoint.headers or ())

    def ignore(self, matches: Callable[[str], bool]) -> None:
        """Excuse the tensors whose full name `matches` from being claimed."""
        self._ignored.append(matches)

    def ignore_tensors(self, *names: str) -> None:
        """Excuse these tensors of this view from being claimed."""
        full_names = {self.prefix + name for name in names}
        self.ignore(lambda name: name in full_names)

    def is_excused(self, full_name: str) -> bool:
        return any(matches(full_name) for matches in self._ignored)

    def rounds_to(self, role: Role) -> Format:
        """The format that a dense matrix is loaded in."""
        return QUANTIZATIONS[self.quantization].get(role, "dense")

    # Finding tensors in the checkpoint.

    def source(
        self,
        name: str,
        shape: tuple[int, ...],
        published: torch.dtype = torch.bfloat16,
        fill: Fill = "normal",
        magnitude: float = 0.02,
    ) -> Source:
        """A tensor that is published unquantised. `Loader.read_floats` reads one that a GGUF file has in blocks."""
        name = self.prefix + name
        headers = self.checkpoint.headers or {}
        if published.is_floating_point and name in headers and headers[name].block_type:
            return Source(name, shape, torch.uint8, block_type=headers[name].block_type)
        dtype = stored_dtype(headers, name, published)
        allowed = FLOAT_DTYPES if published.is_floating_point else (torch.int32, torch.int64)
        if dtype not in allowed:
            raise CheckpointError(f"{name} is stored as {dtype}, where {published} or its like is expected")
        return Source(name, shape, dtype, fill, magnitude)

    def stored(self, name: str, n: int | Share, k: int | Share, published: Format = "fp8") -> StoredMatrix:
        """The [n, k] matrix `name.weight`, or a share of it, with its scales if it has any."""
        rows = Share.whole(n)
        columns = Share.whole(k)
        shape = rows.total, columns.total
        full_name = f"{self.prefix}{name}.weight"
        headers = self.checkpoint.headers or dummy_block_headers(self.checkpoint, full_name, shape)
        whole = find_matrix(headers, full_name, shape, published, self.fp8_block, self.scale_style)
        return whole.cut(rows.span, columns.span)

    def stacked(self, name: str, count: int, n: int, k: int) -> list[StoredMatrix]:
        """The matrices in the unquantised [count, n, k] tensor `name`."""
        source = self.source(name, (count, n, k), magnitude=k**-0.5)
        return [StoredMatrix("dense", n, k, source, index=index) for index in range(count)]

    # Declaring weights and streams.

    def declare(self, sources: Iterable[Source], build: Callable[[Loader], T]) -> Weight[T]:
        weight = Weight(list(sources), build)
        self.weights.append(weight)
        return weight

    def floats(self, source: Source, share: Share | None = None) -> Weight[Tensor]:
        """A small tensor, or a share of its first axis, in float32."""
        part = share.slice if share else slice(None)
        self._num_floats.append(math.prod(source.shape))
        return self.declare([source], lambda loader: loader.read_floats(source, part))

    def constant(self, values: Tensor) -> Weight[Tensor]:
        """A small tensor that follows from the config."""
        return self.declare((), lambda loader: values.to(loader.ops.device))

    def host_table(self, name: str, rows: Share, width: int, cuts: Sequence[int] = ()) -> Weight[HostTable]:
        """Some rows of the FP8 matrix `name.weight`, which stay in host memory. Layouts may divide it at `cuts`."""
        full_name = f"{self.prefix}{name}.weight"
        headers = self.checkpoint.headers or {}
        whole = find_matrix(headers, full_name, (rows.total, width), "fp8", (1, TABLE_GROUP), self.scale_style)
        if not whole.is_microscaled:
            raise CheckpointError(f"{full_name} must be stored as it was published: in FP8, with F8_E8M0 scales")
        own = whole.cut(rows.span)
        self._host_tables.append(own)
        return self.declare(own.sources, lambda loader: load_table(loader, own, cuts))

    def matrix(
        self,
        *parts: StoredMatrix,
        groups: int = 1,
        reshape: Callable[[Matrix], Matrix] = lambda matrix: matrix,
        role: Role = "projection",
    ) -> Weight[Matrix]:
        """`parts` fused into one matrix of `groups` groups, packed for the back end."""
        target = self.rounds_to(role)
        self._matrices.update(dict.fromkeys(parts, target))

        def build(loader: Loader) -> Matrix:
            fused = stack([loader.matrix(part) for part in parts], groups)
            reshaped = replace(reshape(fused), is_vocabulary=role == "vocabulary")
            return _packed(loader, reshaped, target, parts[0])

        _check_one_type(parts)
        return self.declare([source for part in parts for source in part.sources], build)

    def gated(self, gate: StoredMatrix, up: StoredMatrix) -> Weight[Matrix]:
        """The first half of a gated MLP, packed for the back end."""
        target = self.rounds_to("projection")
        self._matrices.update(dict.fromkeys((gate, up), target))
        return self.declare(_sources_of_mlp([gate, up]), lambda loader: _packed_gated(loader, gate, up, target))

    def experts(
        self, mlps: Sequence[tuple[StoredMatrix, StoredMatrix, StoredMatrix]], *, may_move: bool = False
    ) -> Weight[Experts]:
        """Experts of one shape, from each one's gate, up and down projection. Those that `may_move` get cells."""
        target = self.rounds_to("expert")

        def read(loader: Loader, index: int) -> Expert:
            gate, up, down = mlps[index]
            if self.integer_experts and _becomes_mxfp4(gate, target):
                return _integer_expert(loader, mlps[index], target)
            gate_up = _packed_gated(loader, gate, up, target)
            if may_move:
                gate_up = replace(gate_up, is_mapped=False)
            return gate_up, _packed(loader, loader.matrix(down), target, down)

        def read_stacked(loader: Loader, indices: range) -> Expert:
            gates, ups, downs = (stack([loader.matrix(mlps[index][part]) for index in indices]) for part in range(3))
            gate, _, down = mlps[indices[0]]
            return _packed(loader, join_gated(gates, ups), target, gate), _packed(loader, downs, target, down)

        def build(loader: Loader) -> Experts:
            return replace(loader.experts(read, len(mlps), read_stacked), num_holders=self.layout.data.size)

        sources = _sources_of_mlp([part for mlp in mlps for part in mlp])
        for projections in zip(*mlps, strict=True):
            _check_one_type(projections)
        weight = self.declare(sources, build)
        self.expert_layers.append(ExpertLayer(weight, mlps, read, is_late=self.tail_tokens > 0))
        return weight

    def leave_to_other_ranks(self, matrices: Iterable[StoredMatrix]) -> None:
        """Check the names and shapes of `matrices` like the rest, without loading them."""
        self.declare((source for matrix in matrices for source in matrix.sources), lambda loader: None)

    def leave_unread(self, source: Source) -> None:
        """Count a part of the model that is never used. A copy of the checkpoint may have dropped it."""
        self.ignore(lambda name: name == source.name)
        headers = self.checkpoint.headers
        if headers is None or source.name in headers:
            self.declare([source], lambda loader: None)

    def stream(self, stream: Stream) -> Stream:
        # A layer that looks ahead runs as far behind the length, and so reads as much further back.
        retention = stream.retention
        if retention:
            retention = replace(retention, back=retention.back + self.lookahead)
        tail_tokens = self.tail_tokens if retention else 0
        declared = replace(stream, retention=retention, lookahead=self.lookahead, tail_tokens=tail_tokens)
        self.streams.append(declared)
        return declared

    # The finished plan.

    @property
    def sources(self) -> list[Source]:
        by_name = {source.name: source for weight in self.weights for source in weight.sources}
        return list(by_name.values())

    @property
    def matrices(self) -> list[StoredMatrix]:
        """What this rank's `Matrix` weights are made from."""
        return list(self._matrices)

    @property
    def host_table_bytes(self) -> int:
        return sum(map(table_bytes, self._host_tables))

    def bytes_without_experts(self, backend: str, dtype: torch.dtype) -> int:
        """What this rank's weights take once loaded for the back end `backend`, the routed experts aside."""
        sizes = [_packed_bytes(part, target, backend, dtype) for part, target in self._matrices.items()]
        of_matrices = sum(size.data + size.scales for size in sizes)
        return of_matrices + sum(self._num_floats) * torch.float32.itemsize

    def has_mxfp4(self, layer: ExpertLayer) -> bool:
        """Whether its experts are in the MXFP4 of safetensors, or are rounded to it."""
        return _becomes_mxfp4(layer.first[0], self.rounds_to("expert"))

    def has_block_experts(self, layer: ExpertLayer) -> bool:
        """Whether all of an expert's matrices have block types once they are loaded."""
        return all(part.has_blocks for part in layer.first) or (self.integer_experts and self.has_mxfp4(layer))

    def bytes_per_expert(self, layer: ExpertLayer, backend: str, dtype: torch.dtype) -> int:
        """Of its cell, in which each tensor is aligned. The gate and up projections are one, except in block types."""
        gate, up, down = (_packed_bytes(part, self.rounds_to("expert"), backend, dtype) for part in layer.first)
        tensors = [gate.data + up.data, gate.scales + up.scales, down.data, down.scales]
        if self.integer_experts and self.has_mxfp4(layer):
            tensors = [part.n * BLOCK_TYPES["MXFP4"].bytes_of(part.k) for part in layer.first]
        elif any(part.has_blocks for part in layer.first[:2]):
            tensors = [gate.data, up.data, down.data, down.scales]
        return sum(round_up(num_bytes, CELL_ALIGNMENT_BYTES) for num_bytes in tensors)

    def check(self) -> None:
        """Fail by name on a tensor that is missing, misshapen or claimed by no layer."""
        headers = self.checkpoint.headers
        if headers is None:
            return
        folder = self.checkpoint.folder
        sources = self.sources
        missing = [source.name for source in sources if source.name not in headers]
        if missing:
            raise CheckpointError(f"{folder} lacks {_name_some(missing)}")
        for source in sources:
            shape = headers[source.name].shape
            if shape != source.shape:
                implied = f"{config_place(folder).name} implies {list(source.shape)}"
                raise CheckpointError(f"{source.name} has the shape {list(shape)}, but {implied}")
        unclaimed = headers.keys() - {source.name for source in sources}
        unexcused = sorted(name for name in unclaimed if not self.is_excused(name))
        if unexcused:
            raise CheckpointError(f"{folder} holds {_name_some(unexcused)}, which no layer of this model uses")

    def load_all_but_experts(self, loader: Loader) -> None:
        """The largest tensor goes first, so that its temporary copies do not add to the peak."""
        experts = {layer.weight for layer in self.expert_layers}
        weights = [weight for weight in self.weights if weight not in experts]
        largest = max((source.nbytes for weight in weights for source in weight.sources), default=0)
        weights.sort(key=lambda weight: all(source.nbytes < largest for source in weight.sources))
        for index, weight in enumerate(weights):
            weight.load(loader)
            if index % _WEIGHTS_PER_TRIM == 0:
                trim_heap()


def _packed(loader: Loader, matrix: Matrix, target: Format, first_part: StoredMatrix) -> Matrix:
    name = first_part.weight.name
    return loader.prepare(quantize(matrix, target, name, loader.dtype), name)


def _packed_gated(loader: Loader, gate: StoredMatrix, up: StoredMatrix, target: Format) -> Matrix:
    return _packed(loader, join_gated(loader.matrix(gate), loader.matrix(up)), target, gate)


def _becomes_mxfp4(stored: StoredMatrix, target: Format) -> bool:
    return (target if stored.format == "dense" else stored.format) == "mxfp4"


def _integer_expert(loader: Loader, mlp: Sequence[StoredMatrix], target: Format) -> Expert:
    def blocks(stored: StoredMatrix) -> Matrix:
        matrix = quantize(loader.matrix(stored), target, stored.weight.name, loader.dtype)
        return to_mxfp4_blocks(matrix) if matrix.format == "mxfp4" else matrix  # The self-check's loader decodes it.

    gate, up, down = map(blocks, mlp)
    name = mlp[0].weight.name
    return loader.prepare(join_gated(gate, up), name), loader.prepare(down, name)


def _packed_bytes(part: StoredMatrix, target: Format, backend: str, dtype: torch.dtype) -> MatrixBytes:
    itemsize = min(part.weight.dtype.itemsize, dtype.itemsize)
    if part.format == "dense" and target != "dense":
        return matrix_bytes(backend, target, part.n, part.k, (1, SCHEMES[target].block), itemsize)
    return matrix_bytes(backend, part.format, part.n, part.k, part.cut_block, itemsize, microscaled=part.is_microscaled)


def _sources_of_mlp(parts: Sequence[StoredMatrix]) -> list[Source]:
    if not all(part.mixes_freely for part in parts):
        _check_one_type(parts)
    return [source for part in parts for source in part.sources]


def _check_one_type(parts: Sequence[StoredMatrix]) -> None:
    first = parts[0]
    for part in parts:
        if part.stored_type != first.stored_type:
            raise CheckpointError(
                f"{part.weight.name} is {part.stored_type} but {first.weight.name} is {first.stored_type}; "
                "they run in one kernel and need one type"
            )


def _name_some(names: Sequence[str]) -> str:
    shown = ", ".join(names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
