"""A GGUF file, mapped into memory. Its tensors have the names of the checkpoint that it was made from."""

import mmap
import sys
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from lockstep.gguf.config import model_config
from lockstep.gguf.file import open_gguf
from lockstep.gguf.header import TensorInfo
from lockstep.gguf.tensors import checkpoint_tensors
from lockstep.protocol.errors import CheckpointError
from lockstep.weights.checkpoint import Header, Index, Source
from lockstep.weights.sources.dummy import make_up
from lockstep.weights.sources.gguf_derived import Entry, derive_tensors

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32, "I64": torch.int64}
_MAX_RESIDENT_BYTES = 32 << 20  # Pages that were read count as the process's memory until they are released.
# Without it, Linux refuses a private mapping that is larger than the memory. Python names it from 3.13 on.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class GgufCheckpoint:
    def __init__(self, folder: Path, overrides: dict[str, Any]) -> None:
        file = open_gguf(folder)
        self.folder = folder
        self.stored_config = model_config(file)
        self.overrides = overrides
        self._maps: dict[Path, mmap.mmap] = {}
        self._resident: list[TensorInfo] = []
        self._num_resident_bytes = 0
        self._reading = Lock()
        stored = checkpoint_tensors(file, self.stored_config)
        self._entries = {name: Entry(_header(info), partial(self._read, info)) for name, info in stored.items()}
        derive_tensors(self._entries, file, self.stored_config)
        self.headers = {name: entry.header for name, entry in self._entries.items()}

    def read(self, source: Source, index: Index, device: torch.device) -> Tensor:
        with self._reading:
            return self._entries[source.name].read(index)

    def close(self) -> None:
        """Each part is unmapped as soon as no tensor points into it."""
        self._release()
        self._maps.clear()

    def _read(self, info: TensorInfo, index: Index) -> Tensor:
        if self._num_resident_bytes > _MAX_RESIDENT_BYTES:
            self._release()
        data = torch.frombuffer(self._map(info), dtype=torch.uint8, count=info.nbytes, offset=info.offset)
        part = data.view(_header(info).dtype).view(*info.shape[:-1], -1)[index]
        self._resident.append(info)
        self._num_resident_bytes += part.nbytes
        return part

    def _map(self, info: TensorInfo) -> mmap.mmap:
        """A write would change the process's copy of a page, and never the file."""
        path = info.path
        if path not in self._maps:
            try:
                with path.open("rb") as file:
                    self._maps[path] = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
            except (OSError, ValueError) as error:
                raise CheckpointError(f"cannot map {path}: {error}") from error
        if len(self._maps[path]) < info.offset + info.nbytes:
            raise CheckpointError(f"{path} was truncated while it was being loaded")
        return self._maps[path]

    def _release(self) -> None:
        """The pages stay in the system's cache, and a tensor that points into them finds them there."""
        for info in set(self._resident):
            start = info.offset - info.offset % mmap.PAGESIZE
            self._maps[info.path].madvise(mmap.MADV_DONTNEED, start, info.offset + info.nbytes - start)
        self._resident.clear()
        self._num_resident_bytes = 0


class DummyGgufCheckpoint(GgufCheckpoint):
    """The file's header, with random tensors of its types."""

    def read(self, source: Source, index: Index, device: torch.device) -> Tensor:
        return make_up(source, torch.device("cpu"))[index]


def _header(info: TensorInfo) -> Header:
    if info.type.name in _DTYPES:
        return Header(_DTYPES[info.type.name], info.shape)
    block_type: Any = info.type.name
    return Header(torch.uint8, info.shape, block_type)
