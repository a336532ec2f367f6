"""One pass over every byte that a rank reads: a digest for the fingerprint, and a search for values out of range.

Threads do it on the host's copy of each tensor while the next ones load, so a GPU is never waited for.
"""

import hashlib
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.gguf.types import BLOCK_TYPES, BlockType
from lockstep.ops.cores import available_cores
from lockstep.protocol.errors import CheckpointError
from lockstep.weights.checkpoint import Index

_MAX_THREADS = 8
_MIN_THREADED_BYTES = 1 << 20  # Less takes longer to hand to a thread than to read.
_PENDING_BYTES = 32 << 20  # For each thread. A tensor that waits for one keeps its pages in memory.
_CHUNK_BYTES = 8 << 20  # With smaller ones the threads mostly wait for the interpreter's lock. Digests depend on it.
_BLOCK_BYTES = 4096
_KEYS = np.frombuffer(hashlib.shake_128(b"lockstep").digest(_BLOCK_BYTES), np.uint64)


@dataclass(frozen=True)
class Limit:
    """The largest magnitude that a tensor may hold."""

    value: float = math.inf
    reason: str = ""


class Audit:
    """Leaving the `with` block waits for the threads, and raises `CheckpointError` if a tensor is bad."""

    def __init__(self) -> None:
        self.digests: dict[str, bytes] = {}  # For each part that was read, such as "lm_head.weight[0:64, 0:128]".
        self._num_threads = min(available_cores(), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(self._num_threads, thread_name_prefix="audit")
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._num_pending_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A bad tensor is reported in place of any later error, of which it may be the cause."""
        with self._threads:
            self._wait_until(0)

    def add(self, name: str, index: Index, part: Tensor, limit: Limit, block_type: BlockType | None = None) -> None:
        """`part` is the contiguous name[index], on the host. Nothing may write to it.

        In a block type, any codes are valid, and the limit is for the scales.
        """
        if part.nbytes < _MIN_THREADED_BYTES:
            self._inspect(name, index, part, limit, block_type)
            return
        self._wait_until(self._num_threads * _PENDING_BYTES)
        future = self._threads.submit(self._inspect, name, index, part, limit, block_type)
        self._pending.append((future, part.nbytes))
        self._num_pending_bytes += part.nbytes

    def _wait_until(self, num_pending_bytes: int) -> None:
        while self._num_pending_bytes > num_pending_bytes:
            future, num_bytes = self._pending.popleft()
            self._num_pending_bytes -= num_bytes
            future.result()

    def _inspect(self, name: str, index: Index, part: Tensor, limit: Limit, block_type: BlockType | None) -> None:
        data = part.flatten().view(torch.uint8).numpy()
        digest = hashlib.sha256(f"{part.dtype} {list(part.shape)}".encode())
        largest_bits = 0
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            digest.update(_condense(chunk))
            if part.dtype.is_floating_point:
                largest_bits = max(largest_bits, _largest_magnitude_bits(chunk, part.dtype))
            if block_type:
                size = BLOCK_TYPES[block_type].block_bytes
                blocks = data.reshape(-1, size)[start // size : (start + _CHUNK_BYTES) // size]
                largest_bits = max(largest_bits, _largest_scale_bits(blocks, block_type))
        if block_type:
            scale_dtype = torch.float8_e8m0fnu if block_type == "MXFP4" else torch.float16
            _check_range(f"a scale of {name}", _value_of(largest_bits, scale_dtype), limit)
        if part.dtype.is_floating_point:
            _check_range(name, _value_of(largest_bits, part.dtype), limit)
        self.digests[f"{name}[{', '.join(map(_describe, index))}]"] = digest.digest()


def _condense(chunk: NDArray[np.uint8]) -> bytes:
    """Two sums for each block, and the bytes after the last. SHA-256 on every byte would be slower than loading.

    A sum takes each 64-bit word times the key of its place, modulo 2^64. Changes to the top bits of two words could
    cancel in that, so the second sum takes the words' upper halves. Two different blocks then agree in both with a
    chance of about 2^-33 at most. This tells checkpoints apart, but is no defence against a forged one.
    """
    num_whole_bytes = len(chunk) - len(chunk) % _BLOCK_BYTES
    words = chunk[:num_whole_bytes].view(np.uint64).reshape(-1, len(_KEYS))
    word_sums = np.einsum("bw,w->b", words, _KEYS)
    upper_sums = np.einsum("bw,w->b", words.view(np.uint32)[:, 1::2], _KEYS)
    return b"".join([word_sums.tobytes(), upper_sums.tobytes(), chunk[num_whole_bytes:].tobytes()])


def _largest_magnitude_bits(chunk: NDArray[np.uint8], dtype: torch.dtype) -> int:
    """Without their signs, floats sort as their bits do, with infinity and NaN last."""
    unsigned_max = int(chunk.view(f"u{dtype.itemsize}").max())
    if dtype == torch.float8_e8m0fnu:  # It has no sign.
        return unsigned_max
    sign_bit = 1 << (8 * dtype.itemsize - 1)
    of_negatives = unsigned_max - sign_bit
    of_positives = int(chunk.view(f"i{dtype.itemsize}").max())
    return max(of_negatives, of_positives)


def _largest_scale_bits(blocks: NDArray[np.uint8], block_type: BlockType) -> int:
    """Without its sign. `blocks` is [blocks, bytes]."""
    if block_type == "MXFP4":
        return int(blocks[:, 0].max(initial=0))
    words = blocks.view(np.uint16)
    if block_type == "IQ1_M":  # The top nibbles of the last four words make up its scale.
        scales = [np.bitwise_or.reduce(words[:, -4:] >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1)]
    else:
        scales = [words[:, offset // 2] for offset in BLOCK_TYPES[block_type].scale_offsets]
    return max(int((bits & 0x7FFF).max(initial=0)) for bits in scales)


@lru_cache(maxsize=4096)
def _value_of(bits: int, dtype: torch.dtype) -> float:
    return float(torch.frombuffer(bytearray(bits.to_bytes(dtype.itemsize, "little")), dtype=dtype).float())


def _check_range(name: str, largest: float, limit: Limit) -> None:
    if not math.isfinite(largest):
        kind = "NaN" if math.isnan(largest) else "infinity"
        raise CheckpointError(f"{name} holds a value that is not finite ({kind}), so the checkpoint is damaged")
    if largest > limit.value:
        raise CheckpointError(f"{name} holds a value of size {largest:.4g}, above {limit.value:.4g}: {limit.reason}")


def _describe(axis: int | slice) -> str:
    if isinstance(axis, int):
        return str(axis)
    return f"{axis.start or 0}:{axis.stop or ''}"
