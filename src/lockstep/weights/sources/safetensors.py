"""A Hugging Face folder: config.json, and safetensors files that are mapped into memory."""

from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lockstep.protocol.errors import CheckpointError
from lockstep.system.hub import read_json
from lockstep.weights.checkpoint import Header, Index, Source

_INDEX_FILE = "model.safetensors.index.json"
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


class SafetensorsCheckpoint:
    def __init__(self, folder: Path, overrides: dict[str, Any]) -> None:
        self.folder = folder
        self.stored_config = read_json(folder / "config.json")
        self.overrides = overrides
        self._path_of_tensor: dict[str, Path] = {}
        self._open_files: dict[Path, Any] = {}
        self._num_mapped_bytes = 0
        self._reading = Lock()

    @cached_property
    def headers(self) -> dict[str, Header]:
        """Read at first use, so that a fault in the config is reported before one in the weight files."""
        headers = {}
        for path in _shard_paths(self.folder):
            file = self._file(path)
            for name in file.keys():  # noqa: SIM118 - not a dict
                tensor = file.get_slice(name)
                if tensor.get_dtype() not in _DTYPES:
                    raise CheckpointError(f"{name} in {path} has the unsupported type {tensor.get_dtype()}")
                if name in headers:
                    raise CheckpointError(f"{name} is in {path} and in another file too")
                headers[name] = Header(_DTYPES[tensor.get_dtype()], tuple(tensor.get_shape()))
                self._path_of_tensor[name] = path
        return headers

    def read(self, source: Source, index: Index, device: torch.device) -> Tensor:
        """Only the pages that hold the part are read from the disk."""
        assert source.name in self.headers
        with self._reading:
            if self._num_mapped_bytes > _MAX_MAPPED_BYTES:
                self.close()
            whole: Tensor = self._file(self._path_of_tensor[source.name]).get_tensor(source.name)
            part = whole[index]
            self._num_mapped_bytes += part.nbytes
        return part

    def close(self) -> None:
        """Each file is unmapped as soon as no tensor points into it."""
        self._open_files.clear()
        self._num_mapped_bytes = 0

    def _file(self, path: Path) -> Any:
        if path not in self._open_files:
            try:
                self._open_files[path] = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
        return self._open_files[path]


def is_downloaded(folder: Path) -> bool:
    """Whether a folder of the hub's cache is known to hold all of its weight files."""
    if (folder / _INDEX_FILE).exists():
        return all(path.is_file() for path in _indexed_paths(folder))
    return (folder / "model.safetensors").is_file()


def _shard_paths(folder: Path) -> list[Path]:
    if not (folder / _INDEX_FILE).exists():
        paths = sorted(folder.glob("*.safetensors"))
        if not paths:
            raise CheckpointError(
                f"{folder} holds no .safetensors file and no GGUF model; pickled weights are never loaded"
            )
        return paths
    paths = _indexed_paths(folder)
    for path in paths:
        if not path.is_file():
            raise CheckpointError(f"{path} is listed in {_INDEX_FILE} but is missing")
    return paths


def _indexed_paths(folder: Path) -> list[Path]:
    weight_map = read_json(folder / _INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{folder / _INDEX_FILE} has no weight_map of tensor names to file names")
    return [folder / name for name in sorted(set(weight_map.values()))]
