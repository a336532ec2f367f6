"""How fast this machine's cores read memory."""

import time

import numpy as np

_SHAPE = 4096, 60_000  # A gigabyte of float32, far larger than any cache.
_NUM_PASSES = 4


class ReadProbe:
    """A matrix-vector product in BLAS, whose threads each read several rows at once. A plain sum is a fifth slower."""

    def __init__(self) -> None:
        self._matrix = np.ones(_SHAPE, np.float32)
        self._vector = np.ones(_SHAPE[1], np.float32)

    def bytes_per_second(self) -> float:
        began = time.perf_counter()
        for _ in range(_NUM_PASSES):
            self._matrix @ self._vector
        return _NUM_PASSES * self._matrix.nbytes / (time.perf_counter() - began)
