"""Letting DP attention's rows go through peer memory, if the ranks' collectives do and a trial gives NCCL's bits."""

import logging
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lockstep.ops.interface import Ops
from lockstep.ops.transfer import DeviceBytes
from lockstep.parallel.dealing import destinations, home_deal
from lockstep.parallel.exchange import Link, RowShape
from lockstep.parallel.group import Group
from lockstep.startup.declare import Models
from lockstep.startup.peer_memory import PeerMemoryRefused, share_memory

if TYPE_CHECKING:
    from lockstep.parallel.peer_link import PeerLink

_TRIAL_ROWS = (64, 1, 33)  # Every runner has room for the first.
_TRIAL_EXPERTS = 64

logger = logging.getLogger(__name__)


def connect_experts(models: Models, ops: Ops, max_rows: int) -> None:
    """Every rank calls this at once. The inbox takes the place of larger buffers, which the memory plan has counted."""
    layout = models.target.layout
    shapes = [layer.row_shape for plan in models.weight_plans for layer in plan.dealt_layers]
    if layout.exchange is None or layout.data.peers is None or not shapes:
        return
    try:
        largest = RowShape(*map(max, zip(*shapes, strict=True)))
        layout.exchange.peer_link = open_link(layout.data, ops, largest, max_rows, layout.exchange.collective_link)
    except PeerMemoryRefused as reason:
        logger.warning("rows go to their experts over NCCL, not peer memory: %s", reason)


def open_link(group: Group, ops: Ops, shape: RowShape, max_rows: int, trusted: Link) -> "PeerLink":
    """Every rank of `group` calls this at once."""
    from lockstep.ops.cuda.hopper import driver  # These need Triton.
    from lockstep.ops.cuda.hopper.peers import Peers
    from lockstep.parallel.peer_link import InboxLayout, PeerLink

    peers = group.peers
    assert isinstance(peers, Peers)
    meet = partial(driver.launch, "barrier", 1, 32, 0, (peers.narrow,), RANKS=group.size)
    row_bytes = shape.hidden * ops.activation_dtype.itemsize
    term_bytes = shape.hidden * shape.term_dtype(ops).itemsize
    layout = InboxLayout.of(group.size, max_rows, shape.num_chosen, row_bytes, term_bytes)
    if peers.is_alone:  # For timing one rank: what it sends to each of the others comes back as if from there.
        inbox = ops.empty(layout.num_bytes)
        return PeerLink(layout, inbox, [inbox.data_ptr()] * group.size, range(group.size), meet)

    addresses = share_memory(group, ops, layout.num_bytes)
    inbox = torch.as_tensor(DeviceBytes(addresses[group.rank], layout.num_bytes))
    link = PeerLink(layout, inbox, addresses, [group.rank] * group.size, meet)
    for num_rows in _TRIAL_ROWS:
        actual, expected = (round_trip(each, group, ops, shape, num_rows) for each in (link, trusted))
        if not all(group.poll(ops.device, torch.equal(actual, expected))):
            raise PeerMemoryRefused("rows came back with other bits than NCCL's")
    return link


def round_trip(link: Link, group: Group, ops: Ops, shape: RowShape, num_rows: int) -> Tensor:
    """The terms of random rows, from experts that each multiply by a number of their own."""
    device = ops.device
    generator = torch.Generator().manual_seed(group.rank + group.size * num_rows)
    x = torch.randn((num_rows, shape.hidden), generator=generator).to(device, ops.activation_dtype)
    ids = torch.randint(-1, _TRIAL_EXPERTS, (num_rows, shape.num_chosen), generator=generator).to(device, torch.int32)
    deal = home_deal(_TRIAL_EXPERTS, group.size, num_redundant=0)
    table = torch.from_numpy(destinations(deal, group.rank, num_shared=0)).to(device)
    taken: dict[str, Tensor] = {}

    def buffers(name: str, *row_shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return taken.setdefault(name, x.new_empty((num_rows, *row_shape), dtype=dtype))

    delivery = link.dispatch(ops, buffers, x, ids, table, shape.term_dtype(ops))
    experts = torch.from_numpy(deal[group.rank]).to(device)[delivery.ids]
    delivery.terms.copy_(delivery.rows[:, None].float() * (1 + experts[:, :, None]))
    return link.collect(ops, buffers, delivery).masked_fill(ids[:, :, None] < 0, 0)
