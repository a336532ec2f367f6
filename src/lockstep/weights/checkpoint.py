"""A model's config and its tensors: memory-mapped safetensors files, or random stand-ins."""

import hashlib
import json
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lockstep.protocol.errors import CheckpointError
from lockstep.system.hub import read_json

T = TypeVar("T")

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_MAX_MAPPED_BYTES = 32 << 20  # Pages that were read count as the process's memory until their file is unmapped.


@dataclass(frozen=True, slots=True)
class Source:
    """A tensor that a layer needs, with the dtype in which it is stored."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Literal["normal", "constant", "indices"] = "normal"  # What a dummy checkpoint holds, and
    magnitude: float = 1.0  # its standard deviation, value or number of indices.

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class Checkpoint:
    """With `dummy`, no weight file is opened: `headers` is None and `read` makes tensors up."""

    def __init__(self, folder: Path, overrides: dict[str, Any] | None = None, *, dummy: bool = False) -> None:
        self.folder = folder
        self.stored_config = read_json(folder / "config.json")
        self.config = self.stored_config | (overrides or {})
        self.headers: dict[str, tuple[torch.dtype, tuple[int, ...]]] | None = None
        self._paths = [] if dummy else _shard_paths(folder)
        self._homes: dict[str, Path] = {}
        self._files: dict[Path, Any] = {}
        self._num_mapped_bytes = 0
        if not dummy:
            self.headers = dict(header for path in self._paths for header in self._open(path))

    def parse_config(self, schema: type[T]) -> T:
        try:
            return msgspec.convert(self.config, schema)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self.folder / 'config.json'}: {error}") from error

    def read(self, source: Source, device: torch.device, index: tuple[int | slice, ...] = ()) -> Tensor:
        """tensor[index]. The file is mapped, so only the pages that hold that part are read."""
        if self.headers is None:
            if index and isinstance(index[0], int):  # One matrix of a stack is made up by itself.
                source, index = replace(source, name=f"{source.name}.{index[0]}", shape=source.shape[1:]), index[1:]
            whole = _make_up(source, device)
        else:
            if self._num_mapped_bytes > _MAX_MAPPED_BYTES:
                self.close()
            whole = self._file(self._homes[source.name]).get_tensor(source.name)
            self._num_mapped_bytes += whole[index].nbytes
        return whole[index].contiguous().to(device) if device.type == "cpu" else whole[index].to(device, copy=True)

    def close(self) -> None:
        """Unmap the files, each as soon as no tensor points into it. A later `read` maps its file again."""
        self._files.clear()
        self._num_mapped_bytes = 0

    @cached_property
    def digest(self) -> str:
        """Tells checkpoints apart by their config and a sample of every file."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for path in self._paths:
            with path.open("rb") as file:
                for eighth in range(8):
                    file.seek(path.stat().st_size * eighth // 8)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:8]

    def _file(self, path: Path) -> Any:
        if path not in self._files:
            try:
                self._files[path] = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
        return self._files[path]

    def _open(self, path: Path) -> list[tuple[str, tuple[torch.dtype, tuple[int, ...]]]]:
        file, headers = self._file(path), []
        for name in file.keys():  # noqa: SIM118 - not a dict
            view = file.get_slice(name)
            if view.get_dtype() not in _DTYPES:
                raise CheckpointError(f"{name} in {path} has the unsupported type {view.get_dtype()}")
            if name in self._homes:
                raise CheckpointError(f"{name} is in {path} and in another file too")
            self._homes[name] = path
            headers.append((name, (_DTYPES[view.get_dtype()], tuple(view.get_shape()))))
        return headers


def _shard_paths(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        paths = sorted(folder.glob("*.safetensors"))
        if not paths:
            raise CheckpointError(f"{folder} holds no .safetensors file; pickled and GGUF weights are never loaded")
        return paths
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map of tensor names to file names")
    paths = [folder / name for name in sorted(set(weight_map.values()))]
    for path in paths:
        if not path.is_file():
            raise CheckpointError(f"{path} is listed in {index.name} but is missing")
    return paths


def _make_up(source: Source, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(source.name.encode()))
    if source.fill == "constant":
        return torch.full(source.shape, source.magnitude, device=device).to(source.dtype)
    if source.fill == "indices":
        draws = torch.rand((source.shape[0], int(source.magnitude)), generator=generator, device=device)
        return draws.argsort(dim=1)[:, : source.shape[1]]
    if not source.dtype.is_floating_point:
        return torch.randint(-128, 128, source.shape, generator=generator, device=device, dtype=torch.int8)
    values = torch.empty(source.shape, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    return values.normal_(0, source.magnitude, generator=generator).to(source.dtype)
