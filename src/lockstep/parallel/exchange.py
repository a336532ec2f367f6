"""DP attention's traffic: rows go to the ranks that hold their experts, and each expert's term comes back.

Nothing is added on the way, so the row's own rank can add its terms in order of choice, as a single card does.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lockstep.ops.interface import Ops
from lockstep.parallel.group import Group
from lockstep.protocol.settings import Settings


class Buffers(Protocol):
    def __call__(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Contiguous [rows, *shape], at a fixed address."""


class RowShape(NamedTuple):
    """What one row of a layer sends and gets back."""

    hidden: int
    num_chosen: int
    has_float32_terms: bool

    def term_dtype(self, ops: Ops) -> torch.dtype:
        return torch.float32 if self.has_float32_terms else ops.activation_dtype


@dataclass(frozen=True)
class Delivery:
    """What one rank's experts are to compute. It has room for every row of every rank, in rank order."""

    rows: Tensor  # [ranks * rows, hidden]. A row that has no expert here may hold anything.
    ids: Tensor  # [ranks * rows, chosen]: the cells of this rank, or -1.
    terms: Tensor  # [ranks * rows, chosen, hidden], for the experts to fill.


class Link(Protocol):
    """Every rank calls each method at once, with the same number of rows."""

    def takes(self, x: Tensor) -> bool:
        """Whether it has room for these rows."""

    def dispatch(
        self, ops: Ops, buffers: Buffers, x: Tensor, ids: Tensor, table: Tensor, term_dtype: torch.dtype
    ) -> Delivery:
        """Send rows `x` to their experts `ids`, which lie where the `table` of `dealing.destinations` says."""

    def collect(self, ops: Ops, buffers: Buffers, delivery: Delivery) -> Tensor:
        """Send the terms back. Returns those of this rank's rows, [rows, chosen, hidden]."""


@dataclass(eq=False)
class Exchange:
    collective_link: Link
    num_redundant_experts: int
    is_balanced: bool
    peer_link: Link | None = None  # Start-up sets it, where the cards can write to one another's memory.

    @classmethod
    def of(cls, group: Group, settings: Settings) -> "Exchange":
        return cls(CollectiveLink(group), settings.ep_num_redundant_experts, settings.enable_eplb)

    def link_for(self, x: Tensor) -> Link:
        return self.peer_link if self.peer_link and self.peer_link.takes(x) else self.collective_link


class CollectiveLink:
    """Over NCCL or Gloo, which take their sizes from the host.

    So outside a CUDA graph the host waits to learn which rows are needed, and sends those. In one it sends them all.
    """

    def __init__(self, group: Group) -> None:
        self._group = group

    def takes(self, x: Tensor) -> bool:
        return True

    def dispatch(
        self, ops: Ops, buffers: Buffers, x: Tensor, ids: Tensor, table: Tensor, term_dtype: torch.dtype
    ) -> Delivery:
        num_ranks = self._group.size
        num_chosen = ids.shape[1]
        hidden = x.shape[1]
        delivery = Delivery(
            rows=buffers("exchange.rows", num_ranks, hidden).flatten(0, 1),
            ids=buffers("exchange.ids", num_ranks, num_chosen, dtype=torch.int32).flatten(0, 1),
            terms=buffers("exchange.terms", num_ranks, num_chosen, hidden, dtype=term_dtype).flatten(0, 1),
        )
        ops.run_torch(partial(self._dispatch, x, ids, table, delivery, *self._own_buffers(buffers, delivery)))
        return delivery

    def collect(self, ops: Ops, buffers: Buffers, delivery: Delivery) -> Tensor:
        own_terms = buffers("exchange.own_terms", *delivery.terms.shape[1:], dtype=delivery.terms.dtype)
        ops.run_torch(partial(self._collect, delivery, own_terms.flatten(0, 1), *self._own_buffers(buffers, delivery)))
        return own_terms

    def _own_buffers(self, buffers: Buffers, delivery: Delivery) -> tuple[Tensor, Tensor]:
        """The ids that this rank sends, as [ranks, rows, chosen], and as much spare memory as the terms take."""
        num_ranks = self._group.size
        _, num_chosen, hidden = delivery.terms.shape
        sent_ids = buffers("exchange.sent_ids", num_ranks, num_chosen, dtype=torch.int32)
        spare = buffers("exchange.spare", num_ranks, num_chosen, hidden, dtype=delivery.terms.dtype)
        return sent_ids.view(num_ranks, -1, num_chosen), spare.view(-1, hidden)

    def _dispatch(
        self, x: Tensor, ids: Tensor, table: Tensor, delivery: Delivery, sent_ids: Tensor, spare: Tensor
    ) -> None:
        transport = self._group.transport
        num_rows, hidden = x.shape
        turns = torch.arange(num_rows, device=x.device)[:, None] % len(table)
        holders, cells = table[turns, ids + 1].unbind(dim=2)
        ranks = torch.arange(self._group.size, device=x.device)[:, None, None]
        sent_ids.copy_(torch.where(holders == ranks, cells, -1))
        received_ids = delivery.ids.view_as(sent_ids)
        transport.all_to_all(sent_ids, received_ids)
        if needs_fixed_sizes(x):
            transport.all_gather(x.contiguous(), delivery.rows.view(-1, num_rows, hidden))
            return
        sent, num_sent = _find((sent_ids >= 0).any(dim=2))
        received, num_received = _find((received_ids >= 0).any(dim=2))
        outgoing = spare.view(x.dtype).view(-1, hidden)[: len(sent)]
        incoming = delivery.terms.view(x.dtype).view(-1, hidden)[: len(received)]  # The terms are made later.
        torch.index_select(x, 0, sent % num_rows, out=outgoing)
        transport.all_to_all_rows(outgoing, incoming, num_sent, num_received)
        delivery.rows.index_copy_(0, received, incoming)

    def _collect(self, delivery: Delivery, out: Tensor, sent_ids: Tensor, spare: Tensor) -> None:
        """`out` has a row for each *pair*: a row of this rank and one of its choices."""
        transport = self._group.transport
        num_ranks = self._group.size
        num_pairs, hidden = out.shape
        terms = delivery.terms.view(-1, hidden)
        if needs_fixed_sizes(out):
            transport.all_to_all(terms.view(num_ranks, -1), spare.view(num_ranks, -1))
            holders = sent_ids.flatten(1).argmax(dim=0)
            torch.index_select(spare, 0, holders * num_pairs + torch.arange(num_pairs, device=out.device), out=out)
            return
        sent, num_sent = _find(delivery.ids.view(num_ranks, -1) >= 0)
        received, num_received = _find(sent_ids.flatten(1) >= 0)
        outgoing = torch.index_select(terms, 0, sent, out=spare[: len(sent)])
        incoming = terms[: len(received)]
        transport.all_to_all_rows(outgoing, incoming, num_sent, num_received)
        out.index_copy_(0, received % num_pairs, incoming)


def needs_fixed_sizes(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _find(is_wanted: Tensor) -> tuple[Tensor, list[int]]:
    """The flat indices at which [ranks, n] `is_wanted` holds, and how many of them each rank has."""
    return is_wanted.flatten().nonzero()[:, 0], is_wanted.sum(dim=1).tolist()
