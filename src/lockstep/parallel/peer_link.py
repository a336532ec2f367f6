"""DP attention's traffic through peer memory: each rank writes into the others' inboxes, and then they all meet.

One inbox a rank is enough. A rank that has passed the meeting after the terms knows that every rank has read its rows,
and one that has passed the meeting after the rows knows that every rank has read the terms of the layer before.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.ops.cuda.exchange import Inboxes, send_rows, send_terms
from lockstep.ops.footprint import round_up
from lockstep.ops.interface import Ops
from lockstep.parallel.exchange import Buffers, Delivery

_ALIGNMENT_BYTES = 1024


class InboxLayout(NamedTuple):
    """The ids come first, then the rows, and then the terms."""

    max_rows: int  # Of one rank.
    rows_offset: int
    terms_offset: int
    num_bytes: int

    @classmethod
    def of(cls, num_ranks: int, max_rows: int, num_chosen: int, row_bytes: int, term_bytes: int) -> "InboxLayout":
        rows_offset = round_up(num_ranks * max_rows * num_chosen * torch.int32.itemsize, _ALIGNMENT_BYTES)
        terms_offset = round_up(rows_offset + num_ranks * max_rows * row_bytes, _ALIGNMENT_BYTES)
        return cls(max_rows, rows_offset, terms_offset, terms_offset + max_rows * num_chosen * term_bytes)


class PeerLink:
    """A `Link` whose sizes stay on the device, so that even a CUDA graph sends only the rows that are needed."""

    def __init__(
        self,
        layout: InboxLayout,
        inbox: Tensor,
        addresses: Sequence[int],
        sections: Sequence[int],
        meet: Callable[[], None],
    ) -> None:
        """`inbox` is this rank's bytes. After `meet`, each rank can read all that the others have written before it."""
        self._layout = layout
        self._inbox = inbox
        self._meet = meet
        self._num_ranks = len(addresses)
        self._inboxes = Inboxes(
            addresses=torch.tensor(addresses, dtype=torch.int64, device=inbox.device),
            sections=torch.tensor(sections, dtype=torch.int32, device=inbox.device),
            ids_offset=0,
            rows_offset=layout.rows_offset,
            terms_offset=layout.terms_offset,
        )

    def takes(self, x: Tensor) -> bool:
        return x.device == self._inbox.device and len(x) <= self._layout.max_rows

    def dispatch(
        self, ops: Ops, buffers: Buffers, x: Tensor, ids: Tensor, table: Tensor, term_dtype: torch.dtype
    ) -> Delivery:
        num_rows, hidden = x.shape
        num_chosen = ids.shape[1]
        ops.run_torch(partial(send_rows, x, ids, table, self._inboxes))
        ops.run_torch(self._meet)
        return Delivery(
            rows=self._view(self._layout.rows_offset, x.dtype, self._num_ranks * num_rows, hidden),
            ids=self._view(0, torch.int32, self._num_ranks * num_rows, num_chosen),
            terms=buffers("exchange.terms", self._num_ranks, num_chosen, hidden, dtype=term_dtype).flatten(0, 1),
        )

    def collect(self, ops: Ops, buffers: Buffers, delivery: Delivery) -> Tensor:
        terms = delivery.terms
        ops.run_torch(partial(send_terms, terms, delivery.ids, self._inboxes))
        ops.run_torch(self._meet)
        return self._view(self._layout.terms_offset, terms.dtype, len(terms) // self._num_ranks, *terms.shape[1:])

    def _view(self, offset: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return self._inbox[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
