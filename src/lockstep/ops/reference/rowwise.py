"""Reference norms, ropes, cache writes and hyper-connections."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lockstep.ops.reference import copies, paged
from lockstep.ops.types import HyperWeights, Norm, Paged, Rope, Rows
from lockstep.ops.update import Update, summed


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
        cos = angles.cos() * rope.magnitude
        sin = angles.sin() * rope.magnitude
        part = y[..., rope.start : rope.start + 2 * len(rope.frequencies)]
        a, b = (part[..., 0::2], part[..., 1::2]) if rope.interleaved else part.chunk(2, dim=-1)
        turned_a = a * cos - b * sin
        turned_b = a * sin + b * cos
        a.copy_(turned_a)
        b.copy_(turned_b)
    return y


def rms_norm(x: Tensor, norm: Norm, out: Tensor, add: Update | None = None, scale: float = 1.0) -> None:
    if add is not None:
        x += scale * summed(add).float()
    out.copy_(_normalized(x, norm))


def rotate(x: Tensor, rope: Rope, rows: Rows, out: Tensor, norm: Norm | None = None) -> None:
    out.copy_(_prepared(x, rows.positions, norm, rope))


def store(x: Tensor, cache: Paged, rows: Rows, norm: Norm | None = None, rope: Rope | None = None) -> None:
    entries = rows.positions // cache.stride
    writes = (rows.slots >= 0) & ((rows.positions + 1) % cache.stride == 0)
    values = _prepared(x, entries * cache.stride, norm, rope).flatten(1)
    paged.write(cache, rows.slots[writes], entries[writes], values[writes])


def compress(x: Tensor, raw: Paged, ape: Tensor, norm: Norm, rope: Rope, cache: Paged, rows: Rows) -> None:
    for row, entry in _pool_groups(x, raw, ape, rows, cache.width):
        own = slice(row, row + 1)
        group_start = rows.positions[own] + 1 - cache.stride
        values = _prepared(entry[None, None], group_start, norm, rope)[0]
        paged.write(cache, rows.slots[own], group_start // cache.stride, values)


def pool_pairs(x: Tensor, raw: Paged, rows: Rows, out: Tensor) -> None:
    width = out.shape[1]
    out.zero_()
    for row, entry in _pool_groups(x, raw, x.new_zeros(2, width), rows, width):
        out[row] = entry


def _pool_groups(x: Tensor, raw: Paged, ape: Tensor, rows: Rows, width: int) -> Iterator[tuple[int, Tensor]]:
    """Each row that ends a group, with the group's pooled values. Rows are written to `raw` on the way."""
    ratio = len(ape)
    for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
        if slot < 0:
            continue
        if raw.table[slot, position // raw.page_entries] >= 0:
            paged.write(raw, slot, rows.positions[row : row + 1], x[row : row + 1])
        ends_group = (position + 1) % ratio == 0
        if not ends_group:
            continue
        overlaps = ape.shape[1] > width and position >= ratio
        num_pooled = 2 * ratio if overlaps else ratio
        pooled_positions = torch.arange(position + 1 - num_pooled, position + 1, device=ape.device)
        num_in_run = min(int(rows.offsets[row]) + 1, num_pooled)
        earlier = paged.read(raw, slot, pooled_positions[:-num_in_run])
        yield row, _pooled(torch.cat([earlier, x[row + 1 - num_in_run : row + 1]]), ape, width)


def _pooled(inputs: Tensor, ape: Tensor, width: int) -> Tensor:
    """One entry from the [u | z] of one group's positions, or of two groups' where groups overlap."""
    ratio = len(ape)
    u, z = inputs[-ratio:].chunk(2, dim=1)
    values = u[:, -width:]
    logits = (z + ape)[:, -width:]
    if len(inputs) > ratio:
        earlier_u, earlier_z = inputs[:ratio].chunk(2, dim=1)
        values = torch.cat([earlier_u[:, :width], values])
        logits = torch.cat([(earlier_z + ape)[:, :width], logits])
    return (logits.softmax(dim=0) * values).sum(dim=0)


def _project_streams(streams: Tensor, weights: HyperWeights) -> Tensor:
    flat = streams.flatten(1)
    return _normalized(flat, Norm(flat.shape[1], weights.norm_eps)) @ weights.fn.T


def _pre(projected: Tensor, weights: HyperWeights) -> Tensor:
    return torch.sigmoid(weights.scale[0] * projected[:, :4] + weights.base[:4]) + weights.eps


def hyper_read(streams: Tensor, weights: HyperWeights, out: Tensor) -> None:
    copies.hyper_mean(streams, out, _pre(_project_streams(streams, weights), weights))


def hyper_mix(streams: Tensor, weights: HyperWeights, mix: Tensor, pre: Tensor | None = None) -> None:
    projected = _project_streams(streams, weights)
    if pre is not None:
        pre.copy_(_pre(projected, weights))
    mix[:, :4] = 2 * torch.sigmoid(weights.scale[1] * projected[:, 4:8] + weights.base[4:8])
    logits = (weights.scale[2] * projected[:, 8:] + weights.base[8:]).view(-1, 4, 4)
    mix[:, 4:] = _sinkhorn(logits, weights.eps, weights.iterations).flatten(1)


def _sinkhorn(logits: Tensor, eps: float, iterations: int) -> Tensor:
    """Matrices whose rows and columns are normalised in turn. The first turn of the rows is a softmax."""
    matrices = logits.softmax(dim=2) + eps
    matrices = matrices / (matrices.sum(dim=1, keepdim=True) + eps)
    for _ in range(iterations - 1):
        matrices = matrices / (matrices.sum(dim=2, keepdim=True) + eps)
        matrices = matrices / (matrices.sum(dim=1, keepdim=True) + eps)
    return matrices


def hyper_write(streams: Tensor, update: Tensor, mix: Tensor) -> None:
    carried = torch.einsum("rjk,rjd->rkd", mix[:, 4:].unflatten(1, (4, 4)), streams)
    streams.copy_(mix[:, :4, None] * update[:, None].float() + carried)


def hyper_step(
    streams: Tensor, update: Update | None, mix: Tensor, pre: HyperWeights | Tensor, norm: Norm, out: Tensor
) -> None:
    if update is not None:
        hyper_write(streams, summed(update), mix)
    mixed = torch.empty_like(streams[:, 0])
    if isinstance(pre, HyperWeights):
        hyper_read(streams, pre, mixed)
    else:
        copies.hyper_mean(streams, mixed, pre)
    rms_norm(mixed, norm, out)
