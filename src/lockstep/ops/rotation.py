"""Attention's `HeadRotation` as two calls of `rotate`, for kernels that do not fuse it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from lockstep.ops.types import HeadRotation, Norm, Rope, Rows

Rotate = Callable[[Tensor, Rope, Rows, Tensor, Norm | None], None]


@contextmanager
def rotating(rotate: Rotate, rotation: HeadRotation | None, q: Tensor, rows: Rows, out: Tensor) -> Iterator[None]:
    """Rotates `q` before the block and `out` after it, both in place."""
    if rotation is None:
        yield
        return
    rotate(q, rotation.queries, rows, q, rotation.norm)
    yield
    rotated = out[:, :, rotation.results.start :]
    rotate(rotated, replace(rotation.results, start=0), rows, rotated, None)
