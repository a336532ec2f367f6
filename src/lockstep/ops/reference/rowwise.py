"""Reference norms, ropes, cache writes and hyper-connections."""

import torch
from torch import Tensor

from lockstep.ops.reference import paged
from lockstep.ops.types import HyperWeights, Norm, Paged, Rope, Rows


def _normalized(x: Tensor, norm: Norm) -> Tensor:
    y = x[..., : norm.width].float()
    if norm.bias is not None:
        y = y - y.mean(dim=-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(dim=-1, keepdim=True) + norm.eps)
    if norm.weight is not None:
        y = y * norm.weight
    if norm.bias is not None:
        y = y + norm.bias
    return torch.cat([y, x[..., norm.width :].float()], dim=-1)


def _prepared(x: Tensor, positions: Tensor, norm: Norm | None, rope: Rope | None) -> Tensor:
    y = x.to(torch.float32, copy=True) if norm is None else _normalized(x, norm)
    if rope is not None:
        angles = positions[:, None, None].float() * rope.frequencies
        cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        part = y[..., rope.start : rope.start + 2 * len(rope.frequencies)]
        a, b = (part[..., 0::2], part[..., 1::2]) if rope.interleaved else part.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos
    return y


def rms_norm(x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, scale: float = 1.0) -> None:
    if add is not None:
        x += scale * add.float()
    out.copy_(_normalized(x, norm))


def add_up(parts: Tensor, out: Tensor) -> None:
    out.copy_(sum(parts[1:], start=parts[0].float()))


def rotate(x: Tensor, rope: Rope, rows: Rows, out: Tensor, norm: Norm | None = None) -> None:
    out.copy_(_prepared(x, rows.positions, norm, rope))


def store(x: Tensor, cache: Paged, rows: Rows, norm: Norm | None = None, rope: Rope | None = None) -> None:
    live = rows.slots >= 0
    values = _prepared(x, rows.positions, norm, rope).flatten(1)
    paged.write(cache, rows.slots[live], rows.positions[live], values[live])


def compress(x: Tensor, raw: Paged, ape: Tensor, norm: Norm, rope: Rope, cache: Paged, rows: Rows) -> None:
    ratio, width = cache.stride, cache.width
    for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
        if slot < 0:
            continue
        if raw.table[slot, position // raw.page_entries] >= 0:
            paged.write(raw, slot, rows.positions[row : row + 1], x[row : row + 1])
        if (position + 1) % ratio:
            continue
        overlaps = ape.shape[1] > width and position >= ratio
        pool = torch.arange(position + 1 - (2 * ratio if overlaps else ratio), position + 1, device=ape.device)
        num_own = min(int(rows.offsets[row]) + 1, len(pool))
        inputs = torch.cat([paged.read(raw, slot, pool[:-num_own]), x[row + 1 - num_own : row + 1]])
        group = pool[-ratio:]
        u, z = inputs[-ratio:].chunk(2, dim=1)
        u, z = u[:, -width:], (z + ape)[:, -width:]
        if overlaps:
            earlier_u, earlier_z = inputs[:ratio].chunk(2, dim=1)
            u, z = torch.cat([earlier_u[:, :width], u]), torch.cat([(earlier_z + ape)[:, :width], z])
        pooled = (z.softmax(dim=0) * u).sum(dim=0)
        paged.write(cache, slot, group[:1] // ratio, _prepared(pooled[None, None], group[:1], norm, rope)[0])


def hyper_read(streams: Tensor, weights: HyperWeights, out: Tensor, mix: Tensor | None = None) -> None:
    flat, eps = streams.flatten(1), weights.eps
    m = _normalized(flat, Norm(flat.shape[1], weights.norm_eps)) @ weights.fn.T
    pre = torch.sigmoid(weights.scale[0] * m[:, :4] + weights.base[:4]) + eps
    out.copy_((pre[:, :, None] * streams).sum(dim=1))
    if mix is None:
        return
    mix[:, :4] = 2 * torch.sigmoid(weights.scale[1] * m[:, 4:8] + weights.base[4:8])
    c = (weights.scale[2] * m[:, 8:] + weights.base[8:]).view(-1, 4, 4).softmax(dim=2) + eps
    c = c / (c.sum(dim=1, keepdim=True) + eps)
    for _ in range(weights.iterations - 1):
        c = c / (c.sum(dim=2, keepdim=True) + eps)
        c = c / (c.sum(dim=1, keepdim=True) + eps)
    mix[:, 4:] = c.flatten(1)


def hyper_write(streams: Tensor, update: Tensor, mix: Tensor) -> None:
    carried = torch.einsum("rjk,rjd->rkd", mix[:, 4:].unflatten(1, (4, 4)), streams)
    streams.copy_(mix[:, :4, None] * update[:, None].float() + carried)


def hyper_step(
    streams: Tensor, update: Tensor | None, weights: HyperWeights, norm: Norm, out: Tensor, mix: Tensor
) -> None:
    if update is not None:
        hyper_write(streams, update, mix)
    hyper_read(streams, weights, mixed := torch.empty_like(streams[:, 0]), mix)
    rms_norm(mixed, norm, out)
