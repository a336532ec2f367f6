"""The two ways in which new tensors reach a model's parts. Each checks them, and returns a `Change` to be written."""

from collections.abc import Collection, Mapping
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.gguf.file_names import part_names
from lockstep.protocol.errors import CheckpointError
from lockstep.system.hub import is_gguf
from lockstep.updates.parts import Digests, LoadedWeights, Part, check_room_for_copies, name_of, name_some
from lockstep.weights.checkpoint import Checkpoint, Header, Index, Source
from lockstep.weights.plan import WeightPlan
from lockstep.weights.quantization_config import read_fp8_block
from lockstep.weights.weight import Weight

_FileStamps = dict[Path, tuple[int, int]]  # Each file's size, and when it was last written.


@dataclass(frozen=True)
class Change:
    weights: LoadedWeights
    parts: Collection[Part]
    checkpoint: Checkpoint
    digests: Digests
    stamps: _FileStamps | None = None  # Of a whole checkpoint on the disk, from before it was checked.

    def write(self) -> None:
        with closing(self.checkpoint):
            self.weights.write(self.parts, self.checkpoint, self.digests)
        if self.stamps is None:
            return
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                self.weights.spoiled.update(self.parts)
                raise CheckpointError(f"{path} changed while it was being read")
        self.weights.plan.checkpoint = self.checkpoint


def from_files(weights: LoadedWeights, checkpoint: Checkpoint) -> Change:
    """A whole checkpoint. Parts that it leaves as they are will not be written."""
    stamps = _stamps_of(checkpoint)
    if read_fp8_block(checkpoint) != weights.plan.fp8_block:
        raise CheckpointError(f"{checkpoint.folder} has another quantization_config than the engine was started with")
    plan = copy(weights.plan)
    plan.checkpoint = checkpoint
    plan.weights = [weight for weight in plan.weights if not _is_never_read(weight, plan)]
    with closing(checkpoint):
        plan.check()
        assert checkpoint.headers is not None
        for source in plan.sources:
            weights.check_header(source.name, checkpoint.headers[source.name])
        digests = weights.check(weights.parts, checkpoint)
    parts = weights.parts_with(weights.changed_names(digests)) | weights.spoiled
    check_room_for_copies(parts)
    return Change(weights, parts, checkpoint, digests, stamps)


class Assembly:
    """Tensors that come in any order. Each is held until all the parts that are made from it have been written."""

    def __init__(self, weights: LoadedWeights) -> None:
        self.weights = weights
        self.received: set[str] = set()
        self.waiting: set[Part] = set()  # Some of their tensors have come.
        self._held: dict[str, Tensor] = {}

    def add(self, tensors: Mapping[str, Tensor]) -> Change:
        """The parts that these host tensors complete."""
        weights = self.weights
        known = {name: tensor for name, tensor in tensors.items() if name in weights.sources}
        self.received.update(known)
        for name, tensor in known.items():
            weights.check_header(name, Header(tensor.dtype, tuple(tensor.shape)))
        self._held |= {name: tensor for name, tensor in known.items() if name in weights.names}
        self.waiting |= weights.parts_with(known)
        return self._take({part for part in self.waiting if part.names <= self._held.keys()})

    def finish(self) -> Change:
        """The parts that are incomplete or spoiled. What they lack is read from the last checkpoint on the disk.

        A packed matrix cannot be taken apart again, so that is the only place to find the rest of it.
        """
        weights = self.weights
        parts = self.waiting | weights.spoiled
        lacking = {name for part in parts for name in part.names} - self._held.keys()
        if not lacking:
            return self._take(parts)
        files = weights.plan.checkpoint
        problem = "the update needs {} too, since it was released or is packed together with a tensor that was sent"
        if files.headers is None:
            raise CheckpointError(problem.format(name_some(lacking)))
        try:
            change = self._take(parts)
        except CheckpointError as error:
            raise CheckpointError(f"{error} ({problem.format(name_some(lacking))})") from error
        read = {key: digest for key, digest in change.digests.items() if name_of(key) in lacking}
        if outdated := weights.changed_names(read):
            raise CheckpointError(f"{problem.format(name_some(outdated))}; {files.folder} has other values")
        return change

    def _take(self, parts: set[Part]) -> Change:
        checkpoint = _Overlay(self._held, self.weights.plan.checkpoint)
        self.waiting -= parts
        self._held = {name: self._held[name] for part in self.waiting for name in part.names if name in self._held}
        check_room_for_copies(parts)
        with closing(checkpoint):
            return Change(self.weights, parts, checkpoint, self.weights.check(parts, checkpoint))


class _Overlay:
    """A checkpoint of which some tensors have been replaced."""

    def __init__(self, tensors: Mapping[str, Tensor], files: Checkpoint) -> None:
        self.folder = files.folder
        self.stored_config = files.stored_config
        self.overrides = files.overrides
        self.headers = files.headers or {}
        self._tensors = tensors
        self._files = files

    def read(self, source: Source, index: Index, device: torch.device) -> Tensor:
        if source.name in self._tensors:
            return self._tensors[source.name][index]
        return self._files.read(source, index, device)

    def close(self) -> None:
        self._files.close()


def _is_never_read(weight: Weight[Any], plan: WeightPlan) -> bool:
    return weight.value is None and all(plan.is_excused(source.name) for source in weight.sources)


def _stamps_of(checkpoint: Checkpoint) -> _FileStamps:
    place = checkpoint.folder
    paths = map(place.with_name, part_names(place.name)) if is_gguf(place) else place.glob("*.safetensors")
    return {path: _stamp(path) for path in paths}


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
