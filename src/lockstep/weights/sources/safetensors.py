"""A Hugging Face folder: config.json, and safetensors files that are mapped into memory."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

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
_LENGTH_BYTES = 8  # A file starts with the length of its table of contents.


class _Entry(NamedTuple):
    header: Header
    span: slice  # Of the file's bytes.


class SafetensorsCheckpoint:
    def __init__(self, folder: Path, overrides: dict[str, Any]) -> None:
        self.folder = folder
        self.stored_config = read_json(folder / "config.json")
        self.overrides = overrides
        self._path_of_tensor: dict[str, Path] = {}
        self._contents: dict[Path, dict[str, _Entry]] = {}

    @cached_property
    def headers(self) -> dict[str, Header]:
        """Read at first use, so that a fault in the config is reported before one in the weight files."""
        headers = {}
        for path in _shard_paths(self.folder):
            for name, entry in self._contents_of(path).items():
                if name in headers:
                    raise CheckpointError(f"{name} is in {path} and in another file too")
                headers[name] = entry.header
                self._path_of_tensor[name] = path
        return headers

    def read(self, source: Source, index: Index, device: torch.device) -> Tensor:
        """Only the pages that hold the part are read from the disk.

        They count as the process's memory while they are mapped. So each tensor has a mapping, which ends with it.
        """
        header = self.headers[source.name]
        path = self._path_of_tensor[source.name]
        entry = self._contents_of(path).get(source.name)
        if entry is None or entry.header != header:
            raise CheckpointError(f"{path} has been replaced by a file with other tensors")
        try:
            mapping = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=entry.span.stop)
        except RuntimeError as error:
            raise CheckpointError(f"cannot map {path}: {error}") from error
        values = torch.empty(0, dtype=header.dtype).set_(mapping[entry.span])
        return values.view(header.shape)[index]

    def close(self) -> None:
        """The files may be written anew before the next `read`."""
        self._contents.clear()

    def _contents_of(self, path: Path) -> dict[str, _Entry]:
        if path not in self._contents:
            self._contents[path] = _read_contents(path)
        return self._contents[path]


def _read_contents(path: Path) -> dict[str, _Entry]:
    """The library checks the table of contents, but does not tell where a tensor lies."""
    try:
        with safe_open(path, framework="pt"), path.open("rb") as file:
            table_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            table = json.loads(file.read(table_bytes))
            data_start = file.tell()
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
    table.pop("__metadata__", None)
    contents = {}
    for name, tensor in table.items():
        if tensor["dtype"] not in _DTYPES:
            raise CheckpointError(f"{name} in {path} has the unsupported type {tensor['dtype']}")
        begin, end = tensor["data_offsets"]
        header = Header(_DTYPES[tensor["dtype"]], tuple(tensor["shape"]))
        contents[name] = _Entry(header, slice(data_start + begin, data_start + end))
    return contents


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
