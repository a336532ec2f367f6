"""Reference sampling, scoring and n-gram lookup."""

import numpy as np
import torch
from torch import Tensor

from lockstep.ops.types import Rows, SlotTable

_MASK64 = 2**64 - 1


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """Float32 standard Gumbel noise for each token. Every back end hashes to the same integers."""
    key = (seed + (position + 1) * 0x9E3779B97F4A7C15) & _MASK64  # SplitMix64's output at `position`
    key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9) & _MASK64
    key = ((key ^ key >> 27) * 0x94D049BB133111EB) & _MASK64
    key ^= key >> 31
    bits = np.arange(vocab_size, dtype=np.uint32)
    for half in (key & 0xFFFFFFFF, key >> 32):  # Two keyed rounds of MurmurHash3's finaliser
        bits ^= np.uint32(half)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits ^= bits >> shift
            bits *= np.uint32(factor)
    # Large noise comes from small `uniform`, where float32 is dense, so that rare tokens keep their true odds.
    uniform = ((torch.from_numpy(bits.astype(np.float32)) + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _adjusted(logits: Tensor, table: SlotTable, slot: int, position: int) -> Tensor:
    output = table.tokens[slot, int(table.prompt_lengths[slot]) : position + 1]
    counts = torch.bincount(output, minlength=len(logits))
    repetition = table.repetition_penalty[slot]
    penalized = torch.where(logits < 0, logits * repetition, logits / repetition)
    penalized -= counts * table.frequency_penalty[slot] + table.presence_penalty[slot]
    logits = torch.where(counts > 0, penalized, logits)
    biased = slot, slice(int(table.num_biases[slot]))
    logits[table.bias_tokens[biased]] += table.bias_values[biased].masked_fill(
        position + 1 < table.bias_bans[biased], -torch.inf
    )
    return logits


def _draw(logits: Tensor, table: SlotTable, slot: int, position: int) -> Tensor:
    if table.temperature[slot] == 0:
        return logits.argmax()
    order = logits.sort(descending=True, stable=True).indices
    scaled = (logits - logits.max()) / table.temperature[slot]
    p = scaled.softmax(dim=0)[order].double()
    allowed = (torch.arange(len(p), device=p.device) < table.top_k[slot]) & (p >= table.min_p[slot] * p[0])
    if table.top_p[slot] < 1:
        allowed &= p.cumsum(dim=0) - p < table.top_p[slot]
    scaled[order[~allowed]] = -torch.inf
    return (scaled + gumbel_noise(int(table.seeds[slot]), position + 1, len(p)).to(p.device)).argmax()


def sample(logits: Tensor, table: SlotTable, rows: Rows, out: Tensor, masks: Tensor | None = None) -> None:
    out.zero_()
    vocabulary = torch.arange(logits.shape[1], device=logits.device)
    for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
        if slot < 0:
            continue
        adjusted = _adjusted(logits[row], table, slot, position)
        if masks is not None:
            adjusted[(masks[row, vocabulary // 32] >> vocabulary % 32) & 1 == 0] = -torch.inf
        out[row] = _draw(adjusted, table, slot, position)


def score(logits: Tensor, tokens: Tensor, logprobs: Tensor, normalizers: Tensor) -> None:
    normalizers.copy_(logits.logsumexp(dim=1))
    logprobs.copy_(logits.gather(1, tokens[:, None].long())[:, 0] - normalizers)


def match_ngram(table: SlotTable, slots: Tensor, longest: int, ends: Tensor, sizes: Tensor) -> None:
    ends.zero_()
    sizes.zero_()
    for i, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        history = table.tokens[slot, : int(table.lengths[slot]) + 1]
        for size in range(1, min(longest, len(history) - 1) + 1):
            starts = (history[:-1].unfold(0, size, 1) == history[-size:]).all(dim=1).nonzero()
            if not len(starts):
                break
            ends[i] = starts[-1, 0] + size - 1
            sizes[i] = size
