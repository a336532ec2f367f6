"""Fetching all of a layer's host cells onto the device, while the layer before it is computed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import torch

from lockstep.experts.cells import HousedExperts
from lockstep.experts.copier import Copier
from lockstep.ops.interface import Ops
from lockstep.ops.types import Experts

_ALIGNMENT_BYTES = 256


def staging_bytes(largest_layer_bytes: int) -> int:
    """One layer, and a quarter more for the bus to fill while that layer's experts are computed."""
    size = largest_layer_bytes * 5 // 4
    return size + -size % _ALIGNMENT_BYTES


class Staging:
    """Successive layers lie at opposite ends of one buffer.

    What the next layer does not share with this one is fetched while this one's experts run, and the rest after them.
    """

    def __init__(self, ops: Ops, target: Sequence[HousedExperts], draft: Sequence[HousedExperts]) -> None:
        target, draft = ([layer for layer in layers if len(layer.host)] for layers in (target, draft))
        self._ops, self._copier = ops, Copier(ops.device)
        self._buffer = ops.empty(staging_bytes(max(layer.host.nbytes for layer in (*target, *draft))))
        self._starts = {
            layer.index: index % 2 * (len(self._buffer) - layer.host.nbytes)
            for index, layer in enumerate((*target, *draft))
        }
        self._staged = {layer.index: replace(layer, addresses=layer.addresses.clone()) for layer in (*target, *draft)}
        self._successors = {layer.index: successor for layer, successor in pairwise(target)}
        self._ahead: HousedExperts | None = None
        self.skips_copies = False  # Except in a recording, which will be replayed on real rows.

    @contextmanager
    def fetched(self, layer: HousedExperts, *, wanted: bool) -> Iterator[Experts]:
        """`layer` with every expert on the device, for the ops that are queued inside; or as it is."""
        if not wanted or not len(layer.host):
            yield layer
            return
        span, successor = self._span(layer), self._successors.get(layer.index)
        if self._ahead is not layer:
            self._fetch(layer, span)
        self._ahead, staged = successor, self._staged[layer.index]

        def redirect() -> None:
            self._copier.join()
            offsets = layer.addresses - layer.host.data_ptr()
            moved = offsets + (self._buffer.data_ptr() + span.start)
            torch.where((offsets >= 0) & (offsets < len(span)), moved, layer.addresses, out=staged.addresses)

        self._ops.glue(redirect)
        if successor:
            ahead = self._span(successor)
            self._fetch(successor, range(ahead.start, min(ahead.stop, span.start)))
            self._fetch(successor, range(max(ahead.start, span.stop), ahead.stop))
        yield staged
        if successor:
            self._fetch(successor, range(max(ahead.start, span.start), min(ahead.stop, span.stop)))

    def _span(self, layer: HousedExperts) -> range:
        return range(self._starts[layer.index], self._starts[layer.index] + layer.host.nbytes)

    def _fetch(self, layer: HousedExperts, part: range) -> None:
        """Fill `part` of the buffer, which lies within the layer's span."""
        if not part:
            return
        target = self._buffer[part.start : part.stop]
        source = layer.host.view(-1)[part.start - self._starts[layer.index] :][: len(part)]

        def copy() -> None:
            if not self.skips_copies or self._copier.is_recording:
                self._copier.copy([(target, source)])

        self._ops.glue(copy)
