"""How every kernel is launched, and the scratch memory that kernels share."""

import math
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from lockstep.ops.cuda import card

MAX_SPLIT_TILES = 4096

compilers: ContextVar[Executor | None] = ContextVar("compilers", default=None)  # While set, launches only compile.


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    """Queue `kernel`, which must call `await_inputs`: on Hopper it may start while the one before it runs.

    The compiler may not fuse a product into a sum, since it would choose differently in different variants.
    """
    options |= {"enable_fp_fusion": False}
    if card.current().is_hopper:
        options["launch_pdl"] = True
    if compilers.get():
        kernel.run(*args, grid=grid, warmup=True, **options)
    else:
        kernel[grid](*args, **options)


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def padded(size: int, least: int = 1) -> int:
    """The smallest power of two that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


class Workspace:
    """One buffer that each op in turn carves up. Ops run in order on one stream, so none outlives the next."""

    def __init__(self, device: torch.device) -> None:
        self.buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self.arrivals = torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=device)  # Zero between kernels.

    def take(self, *parts: tuple[torch.dtype, tuple[int, ...]]) -> list[Tensor]:
        """Uninitialised tensors of these dtypes and shapes, valid until the next call."""
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in parts]
        spans = [ceil_div(size, 256) * 256 for size in sizes]
        if sum(spans) > len(self.buffer):
            self.buffer = self.buffer.new_empty(padded(sum(spans)) if sum(spans) < 2**28 else sum(spans))
        return [
            self.buffer[sum(spans[:i]) :][: sizes[i]].view(dtype).view(shape) for i, (dtype, shape) in enumerate(parts)
        ]
