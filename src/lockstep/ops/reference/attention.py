"""Reference attention, and the indexer's choice of entries."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.ops.reference import paged, rowwise
from lockstep.ops.reference.matrices import best
from lockstep.ops.rotation import rotating
from lockstep.ops.types import Candidates, HeadRotation, Paged, Rope, Rows, Window


def _live(rows: Rows) -> Iterator[tuple[int, int, int]]:
    """Each row that is not padding, with its slot and position."""
    for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
        if slot >= 0:
            yield row, slot, position


def _span(cache: Paged, slot: int, start: int, stop: int) -> Tensor:
    return paged.read(cache, slot, torch.arange(max(start, 0), stop, device=cache.table.device))


def attention(q: Tensor, keys: Paged, values: Paged, rows: Rows, scale: float, out: Tensor) -> None:
    channels = q.shape[2]
    for row, slot, position in _live(rows):
        k, v = (_span(cache, slot, 0, position + 1).unflatten(1, (-1, channels)) for cache in (keys, values))
        logits = torch.einsum("ghc,sgc->ghs", q[row].float().unflatten(0, (k.shape[1], -1)), k) * scale
        out[row] = torch.einsum("ghs,sgc->ghc", logits.softmax(dim=2), v).flatten(0, 1)


def latent_attention(q: Tensor, cache: Paged, rows: Rows, scale: float, out: Tensor) -> None:
    sparse_attention(q, rows, scale, out, cache=cache)


def sparse_attention(
    q: Tensor,
    rows: Rows,
    scale: float,
    out: Tensor,
    window: Window | None = None,
    cache: Paged | None = None,
    selected: Tensor | None = None,
    sinks: Tensor | None = None,
    rotation: HeadRotation | None = None,
) -> None:
    with rotating(rowwise.rotate, rotation, q, rows, out):
        _attend(q, rows, scale, out, window, cache, selected, sinks)


def _attend(
    q: Tensor,
    rows: Rows,
    scale: float,
    out: Tensor,
    window: Window | None,
    cache: Paged | None,
    selected: Tensor | None,
    sinks: Tensor | None,
) -> None:
    for row, slot, position in _live(rows):
        parts = []
        if window is not None and window.block:
            start = position - int(rows.offsets[row])
            parts.append(_span(window.cache, slot, start - window.size, start + window.block))
        elif window is not None:
            parts.append(_span(window.cache, slot, position + 1 - window.size, position + 1))
        if cache is not None and selected is not None:
            parts.append(paged.read(cache, slot, selected[row][selected[row] >= 0]))
        elif cache is not None:
            parts.append(_span(cache, slot, 0, (position + 1) // cache.stride))
        entries = torch.cat(parts)
        logits = q[row].float() @ entries.T * scale
        if sinks is not None:
            logits = torch.cat([logits, sinks[:, None]], dim=1)
        out[row] = logits.softmax(dim=1)[:, : len(entries)] @ entries[:, : out.shape[2]]


def select(
    q: Tensor,
    weights: Tensor,
    keys: Paged,
    rows: Rows,
    out: Tensor,
    among: Candidates | None = None,
    nominate: Candidates | None = None,
    rope: Rope | None = None,
) -> None:
    q = q.to(torch.float32, copy=True)
    if rope is not None:
        rowwise.rotate(q, rope, rows, q)
    out.fill_(-1)
    if nominate is not None:
        nominate.blocks.fill_(-1)
    for row, slot, position in _live(rows):
        entries = torch.arange((position + 1) // keys.stride, device=q.device)
        if among is not None:
            entries = entries[torch.isin(entries // among.block_entries, among.blocks[row])]
        queries = paged.rounded_like(keys, q[row]) if keys.rounds_queries else q[row]
        scores = weights[row] @ (queries @ paged.read(keys, slot, entries).T).relu()
        chosen = entries[best(scores, out.shape[1])]
        out[row, : len(chosen)] = chosen.sort().values
        if nominate is not None and len(entries):
            blocks = _best_blocks(scores, nominate)
            nominate.blocks[row, : len(blocks)] = blocks


def _best_blocks(scores: Tensor, candidates: Candidates) -> Tensor:
    size = candidates.block_entries
    block_scores = F.pad(scores, (0, -len(scores) % size)).view(-1, size).amax(dim=1)
    older = best(block_scores[:-1], candidates.blocks.shape[1] - 1).sort().values
    return F.pad(older, (0, 1), value=len(block_scores) - 1)
