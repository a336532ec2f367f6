"""A loaded model as parts that can each be checked against a checkpoint, and then written over from it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lockstep.ops.cores import available_cores
from lockstep.ops.interface import Ops
from lockstep.ops.types import HostTable, Matrix
from lockstep.protocol.errors import CapacityError, CheckpointError
from lockstep.system.memory import gigabytes, host_memory
from lockstep.weights.audit import Audit
from lockstep.weights.checkpoint import Checkpoint, Header, Source
from lockstep.weights.formats import FLOAT_DTYPES
from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan
from lockstep.weights.stored import StoredMatrix
from lockstep.weights.weight import ExpertLayer, Weight, trim_heap

Digests = dict[str, bytes]  # See `Audit.digests`.

_HOST = torch.device("cpu")
_MAX_WRITING_THREADS = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class Part:
    """The least that can be written by itself: one weight, or one expert of a layer."""

    names: frozenset[str]  # Of the tensors that it is made from.
    matrices: tuple[StoredMatrix, ...]  # What this rank reads of them. Empty unless the part consists of matrices.
    weight: Weight[Any]
    layer: ExpertLayer | None = None
    index: int = 0  # Among the layer's experts.

    @property
    def mapped_bytes(self) -> int:
        """Those that kernels read in the checkpoint's file. Writing them copies them into memory."""
        value = self.weight.value
        if isinstance(value, HostTable):
            return value.codes.nbytes + value.scales.nbytes if value.is_mapped else 0
        loaded = (value.gate_up[self.index], value.down[self.index]) if self.layer else (value,)
        return sum(matrix.nbytes for matrix in loaded if isinstance(matrix, Matrix) and matrix.is_mapped)


class _HostLoader(Loader):
    """Sends nothing to the device."""

    def read(self, source: Source, *index: int | slice, **options: Any) -> Tensor:
        options["device"] = _HOST
        return super().read(source, *index, **options)


class LoadedWeights:
    """One rank's parts of the target or of the drafter. The plan's digests always name what was last written."""

    def __init__(self, plan: WeightPlan, ops: Ops, dtype: torch.dtype) -> None:
        self.plan = plan
        self.sources = {source.name: source for source in plan.sources}  # Those of other ranks too.
        self.parts = _parts_of(plan)
        self.spoiled: set[Part] = set()  # Half written, or released.
        self._ops = ops
        self._dtype = dtype
        self._parts_of_name: dict[str, list[Part]] = defaultdict(list)
        for part in self.parts:
            for name in part.names:
                self._parts_of_name[name].append(part)

    @property
    def names(self) -> Collection[str]:
        """Of the tensors that this rank reads."""
        return self._parts_of_name.keys()

    def parts_with(self, names: Iterable[str]) -> set[Part]:
        return {part for name in names for part in self._parts_of_name.get(name, ())}

    def changed_names(self, digests: Digests) -> set[str]:
        """The tensors whose `digests` differ from those of what is loaded."""
        return {name_of(key) for key, digest in digests.items() if self.plan.digests.get(key) != digest}

    def check_header(self, name: str, header: Header) -> None:
        """A tensor must load into the memory that its predecessor has."""
        source = self.sources[name]
        if header.shape != source.shape:
            raise CheckpointError(f"{name} has the shape {list(header.shape)}, but the model's is {list(source.shape)}")
        if (header.dtype, header.block_type) == (source.dtype, source.block_type):
            return
        are_floats = header.dtype in FLOAT_DTYPES and source.dtype in FLOAT_DTYPES
        keeps_stored_type = self._dtype == torch.float32 and name in self._matrix_names
        if not are_floats or keeps_stored_type:
            raise CheckpointError(
                f"{name} is {header.block_type or header.dtype}, but the engine was started with it in "
                f"{source.block_type or source.dtype}"
            )

    def check(self, parts: Collection[Part], checkpoint: Checkpoint) -> Digests:
        """Read what `write` would, and raise `CheckpointError` for a value that a start would refuse."""
        with Audit() as audit:
            loader = Loader(checkpoint, self._ops, self._dtype, audit=audit)
            host_loader = _HostLoader(checkpoint, self._ops, self._dtype, audit=audit)
            for part in self._in_order(parts):
                for stored in part.matrices:
                    host_loader.matrix(stored)
                if not part.matrices:
                    part.weight.build(loader)
        return audit.digests

    def write(self, parts: Collection[Part], checkpoint: Checkpoint, digests: Digests) -> None:
        """`digests` are what `check` returned. No step may be under way."""
        self.spoiled.update(parts)
        loader = Loader(checkpoint, self._ops, self._dtype)
        experts_of_layer: dict[Weight[Any], list[Part]] = defaultdict(list)
        for part in self._in_order(parts):
            if part.layer:
                experts_of_layer[part.weight].append(part)
            else:
                part.weight.load(loader)
        # One thread cannot map the files' pages as fast as a GPU takes them.
        with ThreadPoolExecutor(min(available_cores(), _MAX_WRITING_THREADS), thread_name_prefix="update") as threads:
            list(threads.map(partial(_write_experts, loader), experts_of_layer.values()))
        trim_heap()
        self.plan.digests.update(digests)
        self.spoiled.difference_update(parts)

    def _in_order(self, parts: Collection[Part]) -> list[Part]:
        """As they were declared, which is roughly how they lie in the files."""
        return sorted(parts, key=self._places.__getitem__)

    @cached_property
    def _places(self) -> dict[Part, int]:
        return {part: place for place, part in enumerate(self.parts)}

    @cached_property
    def _matrix_names(self) -> set[str]:
        return {stored.weight.name for part in self.parts for stored in part.matrices}


@torch.inference_mode()
def _write_experts(loader: Loader, experts: Sequence[Part]) -> None:
    """Those of one layer, on a thread of its own."""
    if loader.ops.device.type == "cuda":
        torch.cuda.set_device(loader.ops.device)  # A new thread starts on the first GPU.
    layer = experts[0].layer
    assert layer is not None
    layer.reload(loader, [part.index for part in experts])
    trim_heap()


def name_of(digest_key: str) -> str:
    return digest_key.rpartition("[")[0]


def name_some(names: Collection[str]) -> str:
    first = min(names)
    return first if len(names) == 1 else f"{first} and {len(names) - 1} more tensors"


def check_room_for_copies(parts: Iterable[Part]) -> None:
    needed_bytes = sum(part.mapped_bytes for part in parts)
    free_bytes = host_memory().free_bytes
    if needed_bytes > free_bytes:
        raise CapacityError(
            f"the update would copy {gigabytes(needed_bytes)} of weights that are now read in their files into host "
            f"memory, of which only {gigabytes(free_bytes)} is free"
        )


def _parts_of(plan: WeightPlan) -> list[Part]:
    matrices_of_name: dict[str, list[StoredMatrix]] = defaultdict(list)
    for stored in plan.matrices:
        matrices_of_name[stored.weight.name].append(stored)
    layer_of_weight = {layer.weight: layer for layer in plan.expert_layers}

    parts = []
    for weight in plan.weights:
        if layer := layer_of_weight.get(weight):
            for index, mlp in enumerate(layer.mlps):
                names = frozenset(source.name for stored in mlp for source in stored.sources)
                parts.append(Part(names=names, matrices=tuple(mlp), weight=weight, layer=layer, index=index))
        elif weight.sources and weight.value is not None:  # The others follow from the config, or are other ranks'.
            names = frozenset(source.name for source in weight.sources)
            is_matrix = isinstance(weight.value, Matrix)
            matrices = tuple(stored for name in names for stored in matrices_of_name[name]) if is_matrix else ()
            parts.append(Part(names=names, matrices=matrices, weight=weight))
    return parts
