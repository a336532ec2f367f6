"""Copying all of a layer's host experts to a buffer on the device, while the layer before it is computed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import torch

from lockstep.experts.cells import HousedExperts
from lockstep.experts.copier import Copier
from lockstep.ops.interface import Ops
from lockstep.ops.types import Experts


class Staging:
    """Successive layers use opposite ends of one buffer, so their spans may overlap in the middle.

    The part of the next layer outside the overlap is copied while this layer's experts run, and the rest after them.
    """

    def __init__(
        self, ops: Ops, target: Sequence[HousedExperts], draft: Sequence[HousedExperts], buffer_bytes: int
    ) -> None:
        target = [layer for layer in target if not layer.resident]
        draft = [layer for layer in draft if not layer.resident]
        layers = [*target, *draft]
        self._ops = ops
        self._copier = Copier(ops.device)
        self.buffer = ops.empty(buffer_bytes)
        assert all(layer.host.nbytes <= buffer_bytes for layer in layers)
        # These three are keyed by the layer's index.
        self._spans: dict[int, range] = {}  # The layer's bytes of the buffer.
        self._staged: dict[int, HousedExperts] = {}  # The layer with an address table that points into the buffer.
        # A recording must wait for the copies that it starts, so no layer prefetches one of another phase.
        self._successors = {layer.index: later for layer, later in pairwise(target) if layer.is_late == later.is_late}
        for place, layer in enumerate(layers):
            start = 0 if place % 2 == 0 else len(self.buffer) - layer.host.nbytes
            self._spans[layer.index] = range(start, start + layer.host.nbytes)
            self._staged[layer.index] = replace(layer, addresses=layer.addresses.clone())
        self._prefetched: HousedExperts | None = None
        self.skips_copies = False  # A CUDA graph still records them, since it will be replayed on real rows.

    def is_on_its_way(self, layer: HousedExperts) -> bool:
        """Whether the layer before it has begun its copies. It must then be `fetched`, which waits for them."""
        return self._prefetched is layer

    @contextmanager
    def fetched(self, layer: HousedExperts, *, wanted: bool) -> Iterator[Experts]:
        """Gives `layer` with every expert on the device if that is `wanted`. It is valid for the ops queued inside."""
        if not wanted or layer.resident:
            yield layer
            return
        span = self._spans[layer.index]
        if not self.is_on_its_way(layer):
            self._fetch(layer, span)
        successor = self._successors.get(layer.index)
        self._prefetched = successor
        staged = self._redirect(layer)
        if successor is None:
            yield staged
            return

        next_span = self._spans[successor.index]
        below = range(next_span.start, min(next_span.stop, span.start))
        above = range(max(next_span.start, span.stop), next_span.stop)
        overlap = range(max(next_span.start, span.start), min(next_span.stop, span.stop))
        self._fetch(successor, below)
        self._fetch(successor, above)
        yield staged
        self._fetch(successor, overlap)

    def _redirect(self, layer: HousedExperts) -> HousedExperts:
        """Wait for the layer's copies, and point its host experts' addresses at them.

        Swaps change which experts are on the host, so the table is derived again at every step.
        """
        span = self._spans[layer.index]
        staged = self._staged[layer.index]

        def redirect() -> None:
            self._copier.join()
            offsets = layer.addresses - layer.host.data_ptr()
            in_buffer = offsets + (self.buffer.data_ptr() + span.start)
            is_on_host = (offsets >= 0) & (offsets < len(span))
            torch.where(is_on_host, in_buffer, layer.addresses, out=staged.addresses)

        self._ops.run_torch(redirect)
        return staged

    def _fetch(self, layer: HousedExperts, part: range) -> None:
        """Fill `part` of the buffer, which lies within the layer's span."""
        if not part:
            return
        offset = part.start - self._spans[layer.index].start
        source = layer.host.view(-1)[offset : offset + len(part)]
        target = self.buffer[part.start : part.stop]

        def copy() -> None:
            if not self.skips_copies or self._copier.is_recording:
                self._copier.copy([(target, source)])

        self._ops.run_torch(copy)
