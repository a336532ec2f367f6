"""The header of one GGUF file: its metadata and its table of tensors. No count or size in it is taken on trust."""

import hashlib
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.gguf.types import TYPE_OF_ID, TensorType, describe_unsupported
from lockstep.protocol.errors import CheckpointError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20  # Those of the largest vocabularies take 16 MB.

_VERSIONS = (2, 3)  # They have one layout.
_MAX_KEYS = 1 << 16
_MAX_TENSORS = 1 << 17
_MAX_ARRAY_LENGTH = 1 << 21
_MAX_NAME_BYTES = 1 << 10
_MAX_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32

_STRING = 8
_ARRAY = 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class TruncatedError(CheckpointError):
    """The file ends before something that its header announces."""


class TensorInfo(NamedTuple):
    """A run of bytes in a file. `shape` is in PyTorch's order, which is the reverse of the table's."""

    path: Path
    type: TensorType
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return self.type.bytes_of(math.prod(self.shape))

    def rows(self, start: int, stop: int) -> "TensorInfo":
        """tensor[start:stop]"""
        skipped = self._replace(shape=(start, *self.shape[1:]))
        return self._replace(shape=(stop - start, *self.shape[1:]), offset=self.offset + skipped.nbytes)

    def as_matrix(self) -> "TensorInfo":
        """With all axes but the last as one."""
        return self._replace(shape=(math.prod(self.shape[:-1]), self.shape[-1]))


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    digest: str  # Of its bytes.


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            num_bytes = path.stat().st_size
            if num_bytes == 0:
                raise TruncatedError(f"{path} is empty")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return parse_header(path, data, num_bytes)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def parse_header(path: Path, data: bytes | mmap.mmap, file_bytes: int) -> Header:
    """`data` is the file `path`, or its beginning."""
    reader = _Reader(path, data)
    reader.check_version()
    num_tensors = reader.count("tensors", _MAX_TENSORS)
    num_keys = reader.count("metadata keys", _MAX_KEYS)
    metadata: dict[str, Any] = {}
    for _ in range(num_keys):
        key = reader.name("a metadata key")
        if key in metadata:
            raise reader.damaged(f"the key {key!r} comes twice")
        metadata[key] = reader.value(key)
    table = [reader.tensor() for _ in range(num_tensors)]

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 8 or alignment & (alignment - 1):
        raise reader.damaged(f"general.alignment is {alignment!r:.40}, which is no power of two from 8")
    data_start = reader.position + -reader.position % alignment
    tensors = {name: info._replace(offset=data_start + info.offset) for name, info in table}
    if len(tensors) < len(table):
        raise reader.damaged("two tensors have the same name")
    _check_places(path, tensors, alignment, file_bytes)
    return Header(metadata, tensors, hashlib.sha256(data[: reader.position]).hexdigest())


def _check_places(path: Path, tensors: dict[str, TensorInfo], alignment: int, file_bytes: int) -> None:
    end = 0
    for name, info in sorted(tensors.items(), key=lambda item: item[1].offset):
        if info.offset % alignment or info.offset < end:
            raise CheckpointError(f"{path} is damaged: the tensor {name!r} is misaligned, or overlaps another")
        end = info.offset + info.nbytes
        if end > file_bytes:
            needed = max(other.offset + other.nbytes for other in tensors.values())
            raise CheckpointError(
                f"{path} is truncated: it has {file_bytes} bytes of {needed}, and ends before the tensor {name!r} does"
            )


class _Reader:
    def __init__(self, path: Path, data: bytes | mmap.mmap) -> None:
        self.position = 0
        self._path = path
        self._data = data
        self._end = min(len(data), MAX_HEADER_BYTES)

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._path} has a damaged GGUF header: {cause}")

    def check_version(self) -> None:
        if not MAGIC.startswith(self._data[: len(MAGIC)]):
            raise CheckpointError(f"{self._path} is not a GGUF file: it begins with {self._data[:24]!r}")
        self._take(len(MAGIC), "the version")
        version = self._number("I", "the version")
        if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
            raise CheckpointError(f"{self._path} is a big-endian GGUF file; only little-endian ones are supported")
        if version not in _VERSIONS:
            raise CheckpointError(f"{self._path} has GGUF version {version}; versions 2 and 3 are supported")

    def count(self, subject: str, limit: int) -> int:
        count: int = self._number("Q", f"the number of {subject}")
        if count > limit:
            raise self.damaged(f"it claims {count} {subject}, and the limit is {limit}")
        return count

    def name(self, subject: str) -> str:
        return self._take(self.count(f"bytes in {subject}", _MAX_NAME_BYTES), subject).decode(errors="replace")

    def value(self, key: str) -> Any:
        subject = f"the value of {key!r}"
        value_type = self._number("I", subject)
        if value_type != _ARRAY:
            return self._values(value_type, 1, subject)[0]
        item_type = self._number("I", subject)
        return self._values(item_type, self.count(f"items in {key!r}", _MAX_ARRAY_LENGTH), subject)

    def tensor(self) -> tuple[str, TensorInfo]:
        """Its offset counts from the start of the data."""
        name = self.name("a tensor's name")
        subject = f"the tensor {name!r}"
        num_dimensions = self._number("I", subject)
        if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
            raise self.damaged(f"{subject} has {num_dimensions} dimensions")
        shape = tuple(reversed(self._numbers("Q", num_dimensions, subject)))
        type_id = self._number("I", subject)
        if type_id not in TYPE_OF_ID:
            raise CheckpointError(
                f"{self._path}: {subject} has {describe_unsupported(type_id)} (id {type_id}), which is not supported"
            )
        tensor_type = TYPE_OF_ID[type_id]
        if 0 in shape or shape[-1] % tensor_type.block_values:
            raise self.damaged(f"{subject} has the shape {list(shape)}, which {tensor_type.name} cannot have")
        return name, TensorInfo(self._path, tensor_type, shape, self._number("Q", subject))

    def _values(self, value_type: int, count: int, subject: str) -> list[Any]:
        if value_type == _STRING:
            return self._strings(count, subject)
        if value_type not in _NUMBER_CODES:
            raise self.damaged(f"{subject} has the unknown type {value_type}")
        return list(self._numbers(_NUMBER_CODES[value_type], count, subject))

    def _strings(self, count: int, subject: str) -> list[str]:
        """A vocabulary and its merges are up to half a million strings, so this loop calls no method of ours."""
        data = self._data
        end = self._end
        stop = self.position
        strings = []
        for _ in range(count):
            start = stop + _LENGTH.size
            stop = start + _LENGTH.unpack_from(data, stop)[0] if start <= end else start
            if stop > end:
                raise self._ran_out(stop, subject)
            strings.append(data[start:stop].decode("utf-8", "replace"))
        self.position = stop
        return strings

    def _number(self, code: str, subject: str) -> Any:
        return self._numbers(code, 1, subject)[0]

    def _numbers(self, code: str, count: int, subject: str) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout), subject))

    def _take(self, num_bytes: int, subject: str) -> bytes:
        start = self.position
        self.position += num_bytes
        if self.position > self._end:
            raise self._ran_out(self.position, subject)
        return self._data[start : self.position]

    def _ran_out(self, position: int, subject: str) -> CheckpointError:
        if position > MAX_HEADER_BYTES:
            return self.damaged(f"{subject} ends at byte {position}, and the limit is {MAX_HEADER_BYTES}")
        return TruncatedError(f"{self._path} is truncated: it ends within its header, in {subject}")
