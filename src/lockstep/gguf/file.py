"""A GGUF file with all of its parts."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from lockstep.gguf.file_names import part_names
from lockstep.gguf.header import Header, TensorInfo, read_header
from lockstep.protocol.errors import CheckpointError

_REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class GgufFile:
    """It is shared between its readers, so none may change it."""

    path: Path  # Of the first part.
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    digests: tuple[str, ...]  # Of each part's header.

    @property
    def architecture(self) -> str:
        architecture: str = self.get("general.architecture", str)
        return architecture

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The value of `key`, which must be of the type `kind`."""
        if key not in self.metadata:
            if default is _REQUIRED:
                raise self.error(f"the key {key} is missing")
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            raise self.error(f"{key}: {error}") from error

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {cause}")


def open_gguf(path: Path) -> GgufFile:
    """`path` is the first part. The headers are parsed once, unless a part changes."""
    parts = [path.with_name(name) for name in part_names(path.name)]
    if path != parts[0]:
        raise CheckpointError(f"{path} is a later part of a split file; give the first, {parts[0].name}")
    versions = []
    for number, part in enumerate(parts, start=1):
        if not part.is_file():
            raise CheckpointError(f"{part} is missing: it is part {number} of {len(parts)}")
        status = part.stat()
        versions.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return _read_parts(tuple(parts), tuple(versions))


@lru_cache(maxsize=3)  # A model and its two kinds of drafter.
def _read_parts(parts: tuple[Path, ...], versions: object) -> GgufFile:
    headers = [read_header(part) for part in parts]
    tensors: dict[str, TensorInfo] = {}
    for number, (part, header) in enumerate(zip(parts, headers, strict=True)):
        _check_part(part, header, number, len(parts))
        if repeated := tensors.keys() & header.tensors.keys():
            raise CheckpointError(f"{min(repeated)} is in {part} and in an earlier part too")
        tensors |= header.tensors
    file = GgufFile(parts[0], headers[0].metadata, tensors, tuple(header.digest for header in headers))
    num_announced = file.get("split.tensors.count", int, len(tensors))
    if len(parts) > 1 and num_announced != len(tensors):
        raise file.error(f"its parts hold {len(tensors)} tensors, but split.tensors.count is {num_announced}")
    return file


def _check_part(path: Path, header: Header, number: int, num_parts: int) -> None:
    own_number = header.metadata.get("split.no", 0)
    own_count = header.metadata.get("split.count") or 1  # Merging the parts leaves a count of 0.
    if (own_number, own_count) != (number, num_parts):
        raise CheckpointError(
            f"{path} has split.no {own_number!r:.20} and split.count {own_count!r:.20}, but its name makes it part "
            f"{number + 1} of {num_parts}; parts must keep their names, NAME-00001-of-0000N.gguf and so on"
        )
