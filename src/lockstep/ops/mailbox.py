"""The host memory through which a GPU gives some of a layer's experts to the CPU, in the middle of a step.

A *pair* is a row and one of its choices. The exchange needs no call to the driver, so a CUDA graph can hold it:

1. The GPU writes the rows' inputs, the ids of the CPU's pairs and those experts' addresses. Last it writes the
   request's number, which it counts in its own memory.
2. The CPU sees the new number, writes each pair's term, and then copies the number to `reply`.
3. The GPU, which has computed its own pairs meanwhile, sees the reply and reads the terms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from torch import Tensor, float32, int32, int64

from lockstep.ops.footprint import round_up

_ALIGNMENT_BYTES = 256  # The two processors never write to one cache line.


@dataclass(frozen=True, kw_only=True)
class Mailbox:
    """`ids`, `x` and `terms` are flat. A request uses as much of their start as its shape needs."""

    request: Tensor  # int32: its number, the layer, the rows, the choices of a row, and SwiGLU's limit as float32 bits.
    reply: Tensor  # int32 [1]
    timed_out: Tensor  # int32 [1]. The GPU sets it if it stops waiting for a reply.
    addresses: Tensor  # int64 [experts, 4], as in `Experts`. Only the rows of the CPU's experts are up to date.
    ids: Tensor  # int32 [rows * chosen], with -1 for a pair that is not the CPU's.
    x: Tensor  # float32 [rows * width]
    terms: Tensor  # float32 [rows * chosen * width]

    @classmethod
    def allocate(cls, zeros: Callable[[int], Tensor], num_experts: int, num_pairs: int, width: int) -> Self:
        """`zeros(num_bytes)` gives the memory. The sizes are the largest of any request."""
        fields = {
            "request": (int32, (5,)),
            "reply": (int32, (1,)),
            "timed_out": (int32, (1,)),
            "addresses": (int64, (num_experts, 4)),
            "ids": (int32, (num_pairs,)),
            "x": (float32, (num_pairs * width,)),
            "terms": (float32, (num_pairs * width,)),
        }
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in fields.values()]
        starts = [0, *accumulate(round_up(size, _ALIGNMENT_BYTES) for size in sizes)]
        memory = zeros(starts[-1])
        tensors = {}
        for (name, (dtype, shape)), start, size in zip(fields.items(), starts, sizes, strict=False):
            tensors[name] = memory[start : start + size].view(dtype).view(shape)
        return cls(**tensors)
