"""Reference sampling, scoring and n-gram lookup."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lockstep.ops.types import Draws, Rows, SlotTable, Surveyed

_MASK64 = 2**64 - 1

Score = Callable[[Tensor, Tensor, Tensor, Tensor], None]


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


def _masked(logits: Tensor, mask: Tensor) -> Tensor:
    vocabulary = torch.arange(len(logits), device=logits.device)
    return logits.masked_fill((mask[vocabulary // 32] >> vocabulary % 32) & 1 == 0, -torch.inf)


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
    for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
        if slot < 0:
            continue
        adjusted = _adjusted(logits[row], table, slot, position)
        if masks is not None:
            adjusted = _masked(adjusted, masks[row])
        out[row] = _draw(adjusted, table, slot, position)


def score(logits: Tensor, tokens: Tensor, logprobs: Tensor, normalizers: Tensor) -> None:
    normalizers.copy_(logits.logsumexp(dim=1))
    logprobs.copy_(logits.gather(1, tokens[:, None].long())[:, 0] - normalizers)


def survey(logits: Tensor, surveyed: Surveyed, out: Tensor, score: Score = score) -> None:
    """Only the first chunk of `out` is used. Every sum is taken by `score`, so the bits are as steady as its are."""
    normalizers, tokens, own_logits, adjusted, noise, temperatures = _fields(out.zero_())
    columns = torch.zeros(len(logits), dtype=torch.int64, device=logits.device)
    if surveyed.given is not None:
        columns += surveyed.given
    columns -= surveyed.first_token
    if surveyed.table is not None and surveyed.rows is not None:
        table = surveyed.table
        slots = surveyed.rows.slots
        cuts = (table.top_k[slots] < surveyed.vocab_size) | (table.top_p[slots] < 1) | (table.min_p[slots] > 0)
        is_given = cuts & (table.temperature[slots] != 0) & (surveyed.given is not None)
        columns[slots < 0] = -surveyed.first_token
        for row in ((slots >= 0) & ~is_given).nonzero().flatten().tolist():
            columns[row], adjusted[row], noise[row] = _candidate(logits[row], surveyed, row)
            temperatures[row] = table.temperature[slots[row]]

    is_held = (columns >= 0) & (columns < logits.shape[1])
    tokens.copy_(torch.where(is_held, columns + surveyed.first_token, -1))
    own_logits.copy_(logits.gather(1, (columns * is_held)[:, None])[:, 0])
    normalizers.copy_(_logsumexp(logits, score))


def _fields(surveys: Tensor) -> tuple[Tensor, ...]:
    return surveys.view(torch.float32)[..., 0, :6].unbind(-1)


def _logsumexp(values: Tensor, score: Score) -> Tensor:
    unused = values.new_empty(len(values))
    result = values.new_empty(len(values))
    score(values, values.new_zeros(len(values), dtype=torch.int32), unused, result)
    return result


def _candidate(logits: Tensor, surveyed: Surveyed, row: int) -> tuple[int, float, float]:
    """The column of the token that a slice puts forward, its adjusted logit and its noise."""
    table = surveyed.table
    assert table is not None and surveyed.rows is not None
    slot = int(surveyed.rows.slots[row])
    position = int(surveyed.rows.positions[row])
    temperature = float(table.temperature[slot])
    first = surveyed.first_token
    own = slice(first, first + len(logits))
    whole = logits.new_zeros(surveyed.vocab_size)
    whole[own] = logits
    adjusted = _adjusted(whole, table, slot, position)
    if surveyed.masks is not None:
        adjusted = _masked(adjusted, surveyed.masks[row])
    adjusted = adjusted[own]
    column = int(adjusted.argmax())
    if not temperature or adjusted[column] == -torch.inf:
        return column, float(adjusted[column]), 0.0
    noise = gumbel_noise(int(table.seeds[slot]), position + 1, own.stop)[own].to(logits.device)
    column = int(((adjusted - adjusted[column]) / temperature + noise).argmax())
    return column, float(adjusted[column]), float(noise[column])


def conclude(surveys: Tensor, out: Draws, score: Score = score) -> None:
    normalizers, tokens, logits, adjusted, noise, temperatures = _fields(surveys.transpose(0, 1))
    adjusted = adjusted.masked_fill(tokens < 0, -torch.inf)
    noisy = (adjusted - adjusted.amax(dim=1, keepdim=True)) / temperatures + noise
    winners = torch.where(temperatures == 0, adjusted, noisy).argmax(dim=1, keepdim=True)
    out.tokens.copy_(tokens.gather(1, winners)[:, 0].clamp(min=0))
    out.normalizers.copy_(_logsumexp(normalizers.contiguous(), score))
    out.logprobs.copy_(logits.gather(1, winners)[:, 0] - out.normalizers)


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
