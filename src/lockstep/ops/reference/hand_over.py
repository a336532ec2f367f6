"""`HandOver` in plain PyTorch, for a device that is the CPU itself."""

import ctypes
import math
import time

import torch
from torch import Tensor

from lockstep.ops.footprint import round_up
from lockstep.ops.mailbox import DeviceShare, Mailbox, SharedLayer


def send(x: Tensor, ids: Tensor, limit: float | None, layer: SharedLayer, share: DeviceShare, mailbox: Mailbox) -> None:
    pairs = ids.flatten()
    num_experts = len(layer.addresses)
    num_rows = torch.bincount(pairs[pairs >= 0], minlength=num_experts)
    cells = layer.addresses[:, 0]
    offsets = cells - layer.host.data_ptr()
    is_from_host = (num_rows > 0) & (offsets >= 0) & (offsets < layer.host.nbytes)
    cell_bytes = layer.host.shape[1]
    ring_bytes = len(share.ring)
    most_bytes = int(is_from_host.sum()) * cell_bytes
    start = int(share.positions[1])
    if start % ring_bytes + most_bytes > ring_bytes:
        start = round_up(start, ring_bytes)
    is_hit = is_from_host & (layer.fetched_at >= start + most_bytes - ring_bytes)
    is_miss = is_from_host & ~is_hit

    first_row_cost, further_row_cost = layer.cpu_costs
    cpu_costs = is_miss * (first_row_cost + further_row_cost * (num_rows - 1))
    num_misses_left = is_miss.flip(0).cumsum(0).flip(0)
    is_for_cpu = is_miss & (cpu_costs.cumsum(0) <= num_misses_left)
    layer.reads[0] += num_rows > 0
    layer.reads[1] += is_for_cpu
    layer.reads[2] += is_hit

    is_fetched = is_miss & ~is_for_cpu
    sources = cells[is_fetched]
    layer.fetched_at[is_fetched] = start + cell_bytes * torch.arange(len(sources))
    share.positions[0] = start
    share.positions[1] = start + cell_bytes * len(sources)
    copies = share.ring.data_ptr() + layer.fetched_at % ring_bytes
    share.counters[1] = len(sources)
    share.sources[: len(sources)] = sources
    share.addresses[:num_experts] = layer.addresses + ((is_fetched | is_hit) * (copies - cells))[:, None]
    is_sent = (pairs >= 0) & is_for_cpu[pairs]
    share.ids[: len(pairs)] = pairs.masked_fill(is_sent, -1)
    if not is_sent.any():
        return

    mailbox.addresses[:num_experts] = layer.addresses
    mailbox.ids[: len(pairs)] = pairs.masked_fill(~is_sent, -1)
    mailbox.x[: x.numel()] = x.flatten()
    mailbox.request[1:4] = torch.tensor([layer.index, *ids.shape])
    mailbox.request.view(torch.float32)[4] = math.inf if limit is None else limit
    share.counters[0] += 1
    mailbox.request[0] = share.counters[0]


def fetch(share: DeviceShare, cell_bytes: int) -> None:
    target = share.ring.data_ptr() + int(share.positions[0]) % len(share.ring)
    for place, source in enumerate(share.sources[: share.counters[1]].tolist()):
        ctypes.memmove(target + place * cell_bytes, source, cell_bytes)


def receive(ids: Tensor, share: DeviceShare, mailbox: Mailbox, terms: Tensor, most_polls: int) -> None:
    is_sent = ids != share.ids[: ids.numel()].view_as(ids)
    number, _, _, has_timed_out = share.counters.tolist()
    reply = mailbox.reply.numpy()
    for _ in range(0 if has_timed_out else most_polls):
        if reply[0] == number:
            terms[is_sent] = mailbox.terms[: terms.numel()].view_as(terms)[is_sent]
            return
        time.sleep(0)
    terms[is_sent] = math.nan
    share.counters[3] = 1
    mailbox.timed_out[0] = 1
