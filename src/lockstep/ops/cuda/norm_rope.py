"""Norms and ropes, for use inside kernels."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.primitives import cos_sin
from lockstep.ops.types import Norm, Rope


class NormArgument(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    width: tl.constexpr


class RopeArgument(NamedTuple):
    frequencies: Tensor
    magnitude: float
    start: tl.constexpr
    pairs: tl.constexpr
    interleaved: tl.constexpr


def norm_argument(norm: Norm | None) -> NormArgument:
    norm = norm or Norm(width=0, eps=0)
    return NormArgument(norm.weight, norm.bias, float(norm.eps), tl.constexpr(norm.width))


def rope_argument(rope: Rope | None) -> RopeArgument | None:
    if rope is None:
        return None
    constants = rope.start, len(rope.frequencies), rope.interleaved
    return RopeArgument(rope.frequencies, float(rope.magnitude), *map(tl.constexpr, constants))


@triton.jit
def load_gains(norm, BLOCK: tl.constexpr):
    """Like the frequencies, they come from DRAM and depend on no kernel, so they are loaded before `await_inputs`."""
    channels = tl.arange(0, BLOCK)[None, :]
    return 1.0 if norm.weight is None else tl.load(norm.weight + channels, channels < norm.width, 0.0)


@triton.jit
def load_frequencies(rope, BLOCK: tl.constexpr):
    if rope is None:
        frequencies = 0.0
    else:
        index = tl.arange(0, BLOCK)[None, :] - rope.start
        pairs = index // 2 if rope.interleaved else index % rope.pairs
        frequencies = tl.load(rope.frequencies + pairs, (index >= 0) & (index < 2 * rope.pairs), 0.0)
    return frequencies


@triton.jit
def normalized(x, norm, gains):
    """Float32 [heads, channels] with the leading channels of each head normalised."""
    channels = tl.arange(0, x.shape[1])[None, :]
    inside = channels < norm.width
    y = tl.where(inside, x, 0.0)
    if norm.bias is not None:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / norm.width, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / norm.width + norm.eps)
    y *= gains
    if norm.bias is not None:
        y += tl.load(norm.bias + channels, inside, 0.0)
    return tl.where(inside, y, x)


@triton.jit
def rotated(x, rope, frequencies, position):
    HEADS: tl.constexpr = x.shape[0]
    BLOCK: tl.constexpr = x.shape[1]
    DISTANCE: tl.constexpr = 1 if rope.interleaved else rope.pairs
    index = tl.arange(0, BLOCK)[None, :] - rope.start
    inside = (index >= 0) & (index < 2 * rope.pairs)
    leads = index // DISTANCE % 2 == 0
    cos, sin = cos_sin(position.to(tl.float32) * frequencies)
    if BLOCK % DISTANCE == 0 and rope.start % (2 * DISTANCE) == 0:  # Every published model; a gather is far slower.
        first, second = x.reshape(HEADS, BLOCK // (2 * DISTANCE), 2, DISTANCE).permute(0, 1, 3, 2).split()
        other = tl.join(second, first).permute(0, 1, 3, 2).reshape(HEADS, BLOCK)
    else:
        partners = tl.where(inside, rope.start + tl.where(leads, index + DISTANCE, index - DISTANCE), 0)
        other = tl.gather(x, tl.broadcast_to(partners, x.shape), 1)
    return tl.where(inside, (x * cos + other * tl.where(leads, -sin, sin)) * rope.magnitude, x)
