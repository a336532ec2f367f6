"""Recording the phases of a step once for each size, and replaying them."""

from bisect import bisect_left
from collections.abc import Callable

from lockstep.ops.interface import Ops, Work

# Here arithmetic sets a step's time, so padding is no longer free.
_FINE_SIZES = 640, 896, 1280, 1792, 2560, 3584


def buckets(limit: int) -> list[int]:
    """The sizes that steps are padded to: 1 to 8, then two to an octave or four, up to and including `limit`."""
    halves = (factor << shift for shift in range(2, limit.bit_length()) for factor in (2, 3))
    sizes = {*range(1, 8), *halves, *_FINE_SIZES}
    return [*sorted(size for size in sizes if size < limit), limit]


class Phase:
    """`work(size)` is a fixed sequence of ops on the first `size` rows of fixed buffers.

    Sizes up to `max_recorded` are recorded at their first use. With `padded` they are first rounded up to a bucket, so
    that a warm-up can reach them all.
    """

    def __init__(
        self, ops: Ops, work: Callable[[int], None], capacity: int, max_recorded: int, *, padded: bool
    ) -> None:
        self._ops, self._work = ops, work
        self._max_recorded, self._padded = min(max_recorded, capacity), padded
        self._buckets = buckets(self._max_recorded) if self._max_recorded else []
        self.capacity = capacity
        self.replaying = True
        self._recordings: dict[int, Work] = {}

    @property
    def num_recorded(self) -> int:
        return len(self._recordings)

    @property
    def num_recordings_when_warm(self) -> int:
        return len(self._buckets)

    def run_at_capacity(self) -> None:
        self._work(self.capacity)

    def __call__(self, size: int) -> None:
        if size > self._max_recorded or not self.replaying:
            return self._work(size)
        if self._padded and size:
            size = self._buckets[bisect_left(self._buckets, size)]
        if size in self._recordings:
            return self._recordings[size]()
        self._work(size)
        self._recordings[size] = self._ops.record(lambda: self._work(size))
        return None

    def warm_up(self) -> None:
        """Run, and so record, every size on padding. The largest goes first, so that the rest reuse its memory."""
        for size in sorted({*buckets(self.capacity), *self._buckets}, reverse=True):
            self(size)
