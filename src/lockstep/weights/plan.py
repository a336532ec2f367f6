"""Layers declare their weights here, without allocating. The loader then checks the whole plan and fills it."""

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Self, TypeVar, cast

import torch
from torch import Tensor

from lockstep.experts.cells import Expert
from lockstep.ops.footprint import matrix_bytes
from lockstep.ops.types import Experts, Format, Matrix
from lockstep.parallel.layout import Layout
from lockstep.parallel.share import Share
from lockstep.protocol.errors import CheckpointError
from lockstep.protocol.streams import Stream
from lockstep.weights.checkpoint import Checkpoint, Source
from lockstep.weights.loader import Loader
from lockstep.weights.quantize import SCHEMES, quantize
from lockstep.weights.reshape import as_gated, stack
from lockstep.weights.stored import StoredMatrix

T = TypeVar("T")
Role = Literal["projection", "expert", "vocabulary", "exact"]

# What each --quantization makes of a matrix in each role. Routers and their like are "exact", and are never rounded.
_QUANTIZATIONS: dict[str, dict[Role, Format]] = {
    "none": {},
    "int8": {"projection": "int8", "expert": "int8", "vocabulary": "int8"},
    "fp8": {"projection": "fp8", "expert": "fp8", "vocabulary": "int8"},
    "mxfp4": {"projection": "int8", "expert": "mxfp4", "vocabulary": "int8"},
}
_FORMATS: dict[torch.dtype, Format] = {torch.float8_e4m3fn: "fp8", torch.int8: "mxfp4", torch.uint8: "mxfp4"}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FP8_BLOCKS = (32, 64, 128)
_TRIM_WEIGHTS = 16
_MXFP4_RMS = 2.93  # Of uniformly random codes.


@dataclass(eq=False)
class Weight(Generic[T]):
    """A parameter: the tensors that it is made from, and how.

    `value` is None until it is loaded. The memory plan runs the layers before then, on ops that compute nothing, so a
    layer hands a value to an op without looking inside it.
    """

    sources: list[Source]
    build: Callable[[Loader], T]

    def __post_init__(self) -> None:
        self.value = cast(T, None)


@dataclass(frozen=True)
class ExpertLayer:
    """Experts are loaded last, when it is known how many the device has room for."""

    weight: Weight[Experts]
    count: int
    first: Sequence[StoredMatrix]  # The first expert's gate, up and down projection. All have these shapes.
    read: Callable[[Loader, int], Expert]

    def load(self, loader: Loader) -> None:
        self.weight.value = self.weight.build(loader)
        _trim_heap()


class WeightPlan:
    """What one model or drafter takes from one checkpoint, and the streams that it keeps.

    `plan / "name"` is a view for a submodule. Formats follow the stored dtypes; only a dummy checkpoint takes them
    from the config, as published. `quantization` applies to a checkpoint that has none of its own.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layout: Layout | None = None,
        *,
        fuse_shared_experts: bool = True,
        quantization: str = "none",
    ) -> None:
        self.checkpoint = checkpoint
        self.layout = layout or Layout()
        self.fuse_shared_experts = fuse_shared_experts
        self.prefix = ""
        self.lookahead = 0  # Given to every stream declared through this view.
        self.weights: list[Weight[Any]] = []
        self.expert_layers: list[ExpertLayer] = []
        self.streams: list[Stream] = []
        self.scale_style: tuple[str, torch.dtype] = "weight_scale_inv", torch.float32
        self._matrices: dict[StoredMatrix, Format] = {}  # This rank's, experts aside, and what it rounds them to.
        self._num_floats: list[int] = []  # In each of the small float32 tensors.
        self._ignored: list[Callable[[str], bool]] = []
        self._block = _fp8_block(checkpoint.config.get("quantization_config"))
        self.quantization = quantization if self._block is None else "none"

    def __truediv__(self, name: str | int) -> Self:
        view = copy(self)
        view.prefix = f"{self.prefix}{name}."
        return view

    def only(self, name: str) -> Self:
        """The view for `name`, when all that lies outside it is another plan's business."""
        view = self / name
        self.ignore(lambda other: not other.startswith(view.prefix))
        return view

    @property
    def sources(self) -> list[Source]:
        return list({source.name: source for weight in self.weights for source in weight.sources}.values())

    def bytes_without_experts(self, backend: str, dtype: torch.dtype) -> int:
        """What this rank's weights take once loaded for the back end `backend`, the routed experts aside."""
        matrices = (self._packed_bytes(part, target, backend, dtype) for part, target in self._matrices.items())
        return sum(matrices) + sum(4 * count for count in self._num_floats)

    def bytes_per_expert(self, layer: ExpertLayer, backend: str, dtype: torch.dtype) -> int:
        return sum(self._packed_bytes(part, self.rounds_to("expert"), backend, dtype) for part in layer.first)

    @staticmethod
    def _packed_bytes(part: StoredMatrix, target: Format, backend: str, dtype: torch.dtype) -> int:
        itemsize = min(part.weight.dtype.itemsize, dtype.itemsize)
        if part.format == "dense" and target != "dense":
            return matrix_bytes(backend, target, part.n, part.k, (1, SCHEMES[target].block), itemsize)
        return matrix_bytes(backend, part.format, part.n, part.k, part.cut_block, itemsize)

    def rounds_to(self, role: Role) -> Format:
        """The format that a dense matrix is loaded in."""
        return _QUANTIZATIONS[self.quantization].get(role, "dense")

    def has(self, name: str) -> bool:
        return self.prefix + name in (self.checkpoint.headers or ())

    def ignore(self, matches: Callable[[str], bool]) -> None:
        """Excuse the tensors whose full name `matches` from being claimed."""
        self._ignored.append(matches)

    def stream(self, stream: Stream) -> Stream:
        # A layer that looks ahead runs as far behind the length, and so reads as much further back.
        retention = stream.retention and replace(stream.retention, back=stream.retention.back + self.lookahead)
        self.streams.append(replace(stream, retention=retention, lookahead=self.lookahead))
        return self.streams[-1]

    def declare(self, sources: Iterable[Source], build: Callable[[Loader], T]) -> Weight[T]:
        weight = Weight(list(sources), build)
        self.weights.append(weight)
        return weight

    def source(
        self,
        name: str,
        shape: tuple[int, ...],
        published: torch.dtype = torch.bfloat16,
        fill: Literal["normal", "constant", "indices"] = "normal",
        magnitude: float = 0.02,
    ) -> Source:
        """An unquantised tensor."""
        name = self.prefix + name
        dtype = self._stored_dtype(name, published)
        if dtype not in (_FLOATS if published.is_floating_point else (torch.int32, torch.int64)):
            raise CheckpointError(f"{name} is stored as {dtype}, where {published} or its like is expected")
        return Source(name, shape, dtype, fill, magnitude)

    def floats(self, source: Source, share: Share | None = None) -> Weight[Tensor]:
        """A small tensor, or a share of its first axis, in float32."""
        part = share.slice if share else slice(None)
        self._num_floats.append(math.prod(source.shape))
        return self.declare([source], lambda loader: loader.read(source, part).to(torch.float32, copy=True))

    def stored(self, name: str, n: int | Share, k: int | Share, published: Format = "fp8") -> StoredMatrix:
        """The [n, k] matrix `name.weight`, or a share of it, with its scales if it has any."""
        rows, columns = Share.whole(n), Share.whole(k)
        return self._whole(f"{self.prefix}{name}.weight", rows.total, columns.total, published).cut(
            rows.span, columns.span
        )

    def _whole(self, name: str, n: int, k: int, published: Format) -> StoredMatrix:
        if published == "fp8" and self._block is None:
            published = "dense"
        dtype = self._stored_dtype(name, next((d for d, f in _FORMATS.items() if f == published), torch.bfloat16))
        if dtype in _FLOATS:
            return StoredMatrix("dense", n, k, Source(name, (n, k), dtype, magnitude=k**-0.5))
        if _FORMATS.get(dtype) == "mxfp4" and published == "mxfp4":
            scales = self._scales(name, (n, k // 32), (torch.float8_e8m0fnu, torch.uint8), k**-0.5 / _MXFP4_RMS)
            return StoredMatrix("mxfp4", n, k, Source(name, (n, k // 2), dtype), scales, (1, 32))
        if dtype != torch.float8_e4m3fn or self._block is None:
            raise CheckpointError(f"{name} is stored as {dtype}, which config.json's quantization does not explain")
        grid = -(-n // self._block[0]), -(-k // self._block[1])
        scales = self._scales(name, grid, (self.scale_style[1], torch.float8_e8m0fnu, *_FLOATS), k**-0.5)
        return StoredMatrix("fp8", n, k, Source(name, (n, k), dtype), scales, self._block)

    def stacked(self, name: str, count: int, n: int, k: int) -> list[StoredMatrix]:
        """The matrices in the unquantised [count, n, k] tensor `name`."""
        source = self.source(name, (count, n, k), magnitude=k**-0.5)
        return [StoredMatrix("dense", n, k, source, index=index) for index in range(count)]

    def matrix(
        self,
        *parts: StoredMatrix,
        groups: int = 1,
        reshape: Callable[[Matrix], Matrix] = lambda matrix: matrix,
        role: Role = "projection",
    ) -> Weight[Matrix]:
        """`parts` fused into one matrix of `groups` groups, packed for the back end."""
        name, target = parts[0].weight.name, self.rounds_to(role)
        self._matrices.update(dict.fromkeys(parts, target))

        def build(loader: Loader) -> Matrix:
            whole = reshape(stack(list(map(loader.matrix, parts)), groups))
            return loader.prepare(quantize(whole, target, name, loader.dtype), name)

        return self.declare(_of_one_format(parts), build)

    def experts(self, mlps: Sequence[tuple[StoredMatrix, StoredMatrix, StoredMatrix]]) -> Weight[Experts]:
        """Experts of one shape, from each one's gate, up and down projection."""
        parts = [part for mlp in mlps for part in mlp]
        name, target = parts[0].weight.name, self.rounds_to("expert")

        def read(loader: Loader, index: int) -> Expert:
            def packed(matrix: Matrix) -> Matrix:
                return loader.prepare(quantize(matrix, target, name, loader.dtype), name)

            gate, up, down = map(loader.matrix, mlps[index])
            return packed(as_gated(stack([gate, up], 2))), packed(down)

        weight = self.declare(_of_one_format(parts), lambda loader: loader.experts(read, len(mlps)))
        self.expert_layers.append(ExpertLayer(weight, len(mlps), mlps[0], read))
        return weight

    def leave_to_other_ranks(self, matrices: Iterable[StoredMatrix]) -> None:
        """Check `matrices` like the rest, without loading them."""
        self.declare((source for matrix in matrices for source in matrix.sources), lambda loader: None)

    def check(self) -> None:
        """Fail by name on a tensor that is missing, misshapen or claimed by no layer."""
        headers, folder = self.checkpoint.headers, self.checkpoint.folder
        if headers is None:
            return
        sources = self.sources
        if missing := [source.name for source in sources if source.name not in headers]:
            raise CheckpointError(f"{folder} lacks {_some(missing)}")
        for source in sources:
            if headers[source.name][1] != source.shape:
                raise CheckpointError(
                    f"{source.name} has the shape {list(headers[source.name][1])}, "
                    f"but config.json implies {list(source.shape)}"
                )
        unclaimed = headers.keys() - {source.name for source in sources}
        if unclaimed := {name for name in unclaimed if not any(matches(name) for matches in self._ignored)}:
            raise CheckpointError(f"{folder} holds {_some(sorted(unclaimed))}, which no layer of this model uses")

    def load_all_but_experts(self, loader: Loader) -> None:
        """The largest tensor goes first, so that its temporary copies do not add to the peak."""
        experts = {layer.weight for layer in self.expert_layers}
        weights = [weight for weight in self.weights if weight not in experts]
        largest = max((source.nbytes for weight in weights for source in weight.sources), default=0)
        weights.sort(key=lambda weight: all(source.nbytes < largest for source in weight.sources))
        for index, weight in enumerate(weights):
            weight.value = weight.build(loader)
            if index % _TRIM_WEIGHTS == 0:
                _trim_heap()

    def _stored_dtype(self, name: str, published: torch.dtype) -> torch.dtype:
        header = (self.checkpoint.headers or {}).get(name)
        return header[0] if header else published

    def _scales(self, weight: str, shape: tuple[int, int], dtypes: tuple[torch.dtype, ...], size: float) -> Source:
        names = [weight.removesuffix("weight") + suffix for suffix in (self.scale_style[0], "weight_scale_inv")]
        name = next((name for name in names if name in (self.checkpoint.headers or ())), names[0])
        dtype = self._stored_dtype(name, dtypes[0])
        if dtype not in dtypes:
            raise CheckpointError(f"{name} is stored as {dtype}, where {dtypes[0]} is expected")
        return Source(name, shape, dtype, "constant", 2.0 ** round(math.log2(size)))


def _trim_heap() -> None:
    """glibc seldom reuses a freed aligned block, so each layer's temporary copies would stay resident."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda spare_bytes: 0)(0)


def _fp8_block(quantization: Any) -> tuple[int, int] | None:
    match quantization:
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [n, k]} if n in _FP8_BLOCKS and k in _FP8_BLOCKS:
            return n, k
    raise CheckpointError(f"this quantization_config is not supported; block FP8 is: {quantization}")


def _of_one_format(parts: Sequence[StoredMatrix]) -> list[Source]:
    for part in parts:
        if part.weight.dtype != parts[0].weight.dtype:
            raise CheckpointError(
                f"{part.weight.name} is {part.weight.dtype} but {parts[0].weight.name} is {parts[0].weight.dtype}; "
                "they run in one kernel and need one type"
            )
    return [source for part in parts for source in part.sources]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
