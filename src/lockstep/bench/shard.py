"""One rank of a parallel layout by itself, to measure its share of a step on one device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.parallel.layout import Layout
from lockstep.protocol.settings import Settings


class Echo:
    """Stands in for the other ranks by answering with this one's data, so the output is meaningless.

    Collectives then cost only their local copies and sums. It counts those that run outside a recording.
    """

    rank = 0

    def __init__(self) -> None:
        self.num_messages = self.num_bytes = 0
        self._slices: Tensor | None = None  # Of a sum by slices that has begun.

    def layout(self, settings: Settings, device: torch.device) -> Layout:
        return Layout.of(settings, 0, lambda name, members: self)

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        """A sum by slices gets its own slices back. Repeating the first would mix rows, some of which may be NaN."""
        self._send(part if self._slices is None else self._slices, out)
        self._slices = None

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        self._send(parts, out)
        self._slices = out

    def all_to_all_rows(self, rows: Tensor, out: Tensor, num_sent: Sequence[int], num_received: Sequence[int]) -> None:
        """Each other rank sends back as many rows as it was sent."""
        out.copy_(rows)
        self._slices = None
        self.num_messages += 1
        self.num_bytes += out[num_received[0] :].nbytes

    def _send(self, values: Tensor, out: Tensor) -> None:
        out.copy_(values)
        self.num_messages += 1
        self.num_bytes += out.nbytes - out[0].nbytes
