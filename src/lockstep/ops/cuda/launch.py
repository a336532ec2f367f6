"""How every kernel is launched, and the scratch memory that kernels share."""

import logging
import math
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from lockstep.ops.cuda import card

MAX_SPLIT_TILES = 4096

logger = logging.getLogger(__name__)

compilers: ContextVar[Executor | None] = ContextVar("compilers", default=None)  # While set, launches only compile.
_requested: set[object] = set()


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    """Queue `kernel`, which must call `await_inputs`: on Hopper it may start while the one before it runs.

    The compiler may not fuse a product into a sum, since it would choose differently in different variants.
    """
    options |= {"enable_fp_fusion": False}
    if card.current().is_hopper:
        options["launch_pdl"] = True
    if not compilers.get():
        kernel[grid](*args, **options)
        return
    # Until a variant has compiled, Triton takes a millisecond to recognise it, and every layer would ask again.
    request = id(kernel), _outline(args), tuple(options.items())
    if request not in _requested:
        _requested.add(request)
        kernel.run(*args, grid=grid, warmup=True, **options)


def _outline(value: object) -> object:
    """All that can choose a variant."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16
    return tuple(map(_outline, value)) if isinstance(value, tuple) else value


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def padded(size: int, least: int = 1) -> int:
    """The smallest power of two that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


class Workspace:
    """One buffer that each op in turn carves up. Ops run in order on one stream, so none outlives the next.

    An engine reserves its size at start-up. Ops that are called without a memory plan make it grow.
    """

    def __init__(self, device: torch.device) -> None:
        self.buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self.arrivals = torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=device)  # Zero between kernels.
        self._taken_bytes = 0
        self._is_planned = False

    def reserve(self, num_bytes: int) -> None:
        self.buffer = self.buffer.new_empty(num_bytes)
        self._is_planned = True

    def take(self, *parts: tuple[torch.dtype, tuple[int, ...]]) -> list[Tensor]:
        """Uninitialised tensors of these dtypes and shapes, valid until the next call."""
        self._taken_bytes = 0
        return [self.take_more(*part) for part in parts]

    def take_more(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        """One more, beside those that the op has taken."""
        start = self._taken_bytes
        self._taken_bytes += _span(dtype, shape)
        if self._taken_bytes > len(self.buffer):
            self._grow()
        return self.buffer[start:][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def _grow(self) -> None:
        """To a power of two, since every buffer that the op has taken from stays alive until the op ends."""
        if self._is_planned:
            logger.warning(
                "an op needs %d bytes of workspace, more than the %d that were planned",
                self._taken_bytes,
                len(self.buffer),
            )
        self.buffer = self.buffer.new_empty(padded(self._taken_bytes))


def _span(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return ceil_div(math.prod(shape) * dtype.itemsize, 256) * 256
