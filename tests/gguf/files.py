"""Reading and writing GGUF files for tests, with no code of Lockstep's."""

import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

TOYS = Path(__file__).parents[1] / "toy-models" / "gguf"
BLOCK_TYPES = TOYS / "block-types.gguf"
V3 = TOYS / "deepseek-v3-Q4_K_M-00001-of-00002.gguf"
V3_SECOND = TOYS / "deepseek-v3-Q4_K_M-00002-of-00002.gguf"
V32 = TOYS / "deepseek-v32-Q8_0.gguf"
V4 = TOYS / "deepseek-v4-BF16.gguf"
MTP = TOYS / "mtp-deepseek-v4-Q8_0.gguf"
DSPARK = TOYS / "dspark-deepseek-v4-Q8_0.gguf"
V41 = TOYS / "deepseek-v41-BF16.gguf"
V41_DSPARK = TOYS / "dspark-deepseek-v41-BF16.gguf"

_CODES = {bool: (7, "?"), int: (11, "q"), float: (6, "f")}


class Stored(NamedTuple):
    type_id: int
    shape: tuple
    data: np.ndarray  # uint8, whose last axis is a row's bytes.

    @classmethod
    def of(cls, values, type_name="F32"):
        kind = gguf.GGMLQuantizationType[type_name]
        values = np.ascontiguousarray(values, np.float32)
        return cls(kind, values.shape, gguf.quantize(values, kind).view(np.uint8))

    @property
    def values(self):
        return gguf.dequantize(self.data, gguf.GGMLQuantizationType(self.type_id)).reshape(self.shape)

    @property
    def is_float(self):
        return self.type_id != gguf.GGMLQuantizationType.I32


@dataclass
class Contents:
    metadata: dict
    tensors: dict

    def decoded(self):
        """The same weights in F32."""
        tensors = {name: Stored.of(item.values) if item.is_float else item for name, item in self.tensors.items()}
        return Contents(dict(self.metadata), tensors)

    def without(self, *words):
        """Without the keys and tensors that have any of `words` in their names."""

        def keep(table):
            return {name: value for name, value in table.items() if not any(word in name for word in words)}

        return Contents(keep(self.metadata), keep(self.tensors))

    def renamed(self, rename):
        return Contents(dict(self.metadata), {rename(name): item for name, item in self.tensors.items()})

    def with_keys(self, keys):
        return Contents(self.metadata | keys, dict(self.tensors))

    def to_bytes(self):
        header = b"GGUF" + struct.pack("<IQQ", 3, len(self.tensors), len(self.metadata))
        header += b"".join(_string(key) + _value(value) for key, value in self.metadata.items())
        data = bytearray()
        for name, item in self.tensors.items():
            rank = len(item.shape)
            header += _string(name) + struct.pack(f"<I{rank}QIQ", rank, *item.shape[::-1], item.type_id, len(data))
            data += _padded(item.data.tobytes())
        return _padded(header) + data

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.to_bytes())
        return path


def read(*parts):
    """The parts as one file."""
    readings = [_read(part) for part in parts]
    tensors = {name: item for reading in readings for name, item in reading.tensors.items()}
    return Contents(dict(readings[0].metadata), tensors).without("split.")


@cache
def _read(path):
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {
        tensor.name: Stored(
            tensor.tensor_type, tuple(map(int, tensor.shape[::-1])), np.array(tensor.data).view(np.uint8)
        )
        for tensor in reader.tensors
    }
    return Contents(metadata, tensors)


def random_blocks(type_name, shape, seed):
    """Blocks that ggml rounded, in a random order. The `gguf` package cannot round to most types."""
    sample = _read(BLOCK_TYPES).tensors[type_name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[sample.type_id]
    blocks = sample.data.reshape(-1, block_bytes)
    chosen = np.random.default_rng(seed).integers(len(blocks), size=(*shape[:-1], shape[-1] // block_values))
    return Stored(sample.type_id, shape, blocks[chosen].reshape(*shape[:-1], -1))


def _padded(data):
    return data + bytes(-len(data) % 32)


def _string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value):
    items = value if isinstance(value, list) else [value]
    if isinstance(items[0], str):
        kind = 8
        body = b"".join(map(_string, items))
    else:
        kind, code = _CODES[type(items[0])]
        body = struct.pack(f"<{len(items)}{code}", *items)
    return (struct.pack("<IIQ", 9, kind, len(items)) if isinstance(value, list) else struct.pack("<I", kind)) + body
