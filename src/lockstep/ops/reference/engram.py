"""Reference lookups of n-grams, and the gate under which what they find enters the residual streams."""

from functools import reduce

import torch
from torch import Tensor

from lockstep.ops.reference import paged
from lockstep.ops.types import TABLE_GROUP, HostTable, NgramHashes, Paged, Rows


def hash_ngrams(hashes: NgramHashes, history: Paged, rows: Rows, out: Tensor) -> None:
    live = rows.slots >= 0
    slots = rows.slots[live]
    positions = rows.positions[live]
    paged.write(history, slots, positions, rows.tokens[live, None].float())
    products = []
    for back, multipliers in enumerate(hashes.multipliers.T):
        exists = positions >= back
        tokens = torch.full_like(positions, hashes.pad_token)
        tokens[exists] = paged.read(history, slots[exists], positions[exists] - back)[:, 0].int()
        products.append(hashes.folded[tokens, None] * multipliers)
    out.fill_(-1)
    out[live] = hashes.first_rows + (reduce(torch.bitwise_xor, products) % hashes.moduli).int()


def fetch_rows(table: HostTable, indices: Tensor, out: Tensor) -> None:
    on_host = indices.cpu()
    codes = table.codes.view(torch.uint8)[on_host].view(table.codes.dtype).float()
    scales = paged.powers_of_two(table.scales[on_host]).repeat_interleave(TABLE_GROUP, dim=2)
    out.copy_((codes * scales).masked_fill(on_host[:, :, None] < 0, 0))


def engram_write(streams: Tensor, memory: Tensor, weights: Tensor, eps: float) -> None:
    def rms(x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(dim=2, keepdim=True) + eps)

    keys = memory[:, :4].float()
    value = memory[:, 4:].float()
    scores = (rms(streams) * rms(keys) * weights).sum(dim=2, keepdim=True) * streams.shape[2] ** -0.5
    streams += torch.sigmoid(scores.abs().clamp(min=1e-6).sqrt().copysign(scores)) * value
