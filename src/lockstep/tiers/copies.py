"""Copying pages between the device and host memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from lockstep.ops.transfer import upload

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class PageCopier:
    """On the device a page may lie in many parts, one for each stream. On the host its parts lie side by side.

    Pages pass through a staging buffer on the device, so that the bus sees whole pages, and runs of them. On a GPU all
    of that is queued on a CUDA stream of its own. One thread at a time may call `store` and `load`.
    """

    def __init__(self, parts: Sequence[Tensor], host: Tensor, staging_bytes: int) -> None:
        """`parts` are uint8 [device pages, bytes], and `host` is uint8 [host pages, the sum of those bytes]."""
        word = _WORDS[math.gcd(max(_WORDS), *(part.shape[1] for part in parts))]  # Wide elements move faster.
        self._device = parts[0].device
        self._parts = [part.view(word) for part in parts]
        self._host = host.view(word)
        num_staged = min(staging_bytes // host.shape[1], len(host))
        self._staging = torch.empty((num_staged, self._host.shape[1]), dtype=word, device=self._device)
        edges = accumulate((part.shape[1] for part in self._parts), initial=0)
        self._columns = [slice(start, end) for start, end in pairwise(edges)]
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def mark_steps(self) -> torch.cuda.Event | None:
        """Marks the steps launched so far, for a copy to start after. Call it on the thread that launches them."""
        if self._stream is None:
            return None
        event: torch.cuda.Event = torch.cuda.current_stream(self._device).record_event()
        return event

    @torch.inference_mode()
    def store(self, device_pages: list[int], host_pages: list[int], after: torch.cuda.Event | None) -> None:
        """Returns once the pages are on the host."""
        with self._queued(after):
            for indices, staged, runs in self._batches(device_pages, host_pages):
                for part, columns in zip(self._parts, self._columns, strict=True):
                    torch.index_select(part, 0, indices, out=staged[:, columns])
                for rows, pages in runs:
                    self._host[pages].copy_(staged[rows], non_blocking=True)

    @torch.inference_mode()
    def load(self, device_pages: list[int], host_pages: list[int], after: torch.cuda.Event | None) -> None:
        """Returns once the pages are on the device, so that any step launched later may read them."""
        with self._queued(after):
            for indices, staged, runs in self._batches(device_pages, host_pages):
                for rows, pages in runs:
                    staged[rows].copy_(self._host[pages], non_blocking=True)
                for part, columns in zip(self._parts, self._columns, strict=True):
                    part.index_copy_(0, indices, staged[:, columns])

    @contextmanager
    def _queued(self, after: torch.cuda.Event | None) -> Iterator[None]:
        """On a GPU, queue the block's work behind `after`, and then sleep until it has ended."""
        if self._stream is None or after is None:
            yield
            return
        torch.cuda.set_device(self._device)  # A new thread starts on the first GPU, and would open a context there.
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            yield
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def _batches(
        self, device_pages: list[int], host_pages: list[int]
    ) -> Iterator[tuple[Tensor, Tensor, list[tuple[slice, slice]]]]:
        """For as many pages at a time as can be staged: their device pages, their staging rows, and their runs."""
        pairs = sorted(zip(host_pages, device_pages, strict=True))
        indices = upload([device_page for _, device_page in pairs], torch.int64, self._device)
        for start in range(0, len(pairs), len(self._staging)):
            batch = [host_page for host_page, _ in pairs[start : start + len(self._staging)]]
            yield indices[start : start + len(batch)], self._staging[: len(batch)], list(_runs(batch))


def _runs(pages: list[int]) -> Iterator[tuple[slice, slice]]:
    """For each run of consecutive numbers in `pages`: its places in that list, and the numbers."""
    for offset, members in groupby(range(len(pages)), key=lambda place: pages[place] - place):
        places = list(members)
        start = places[0]
        end = places[-1] + 1
        yield slice(start, end), slice(start + offset, end + offset)
