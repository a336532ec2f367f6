"""Recording the phases of a step once for each size, and replaying them."""

from bisect import bisect_left
from collections.abc import Callable

from lockstep.ops.interface import Ops, Work

# Here arithmetic sets a step's time, so padding is no longer free.
_FINE_SIZES = 640, 896, 1280, 1792, 2560, 3584, 5120, 7168


def buckets(limit: int) -> list[int]:
    """The sizes that steps are padded to, up to and including `limit`.

    They are 1 to 8, the powers of two and the sizes halfway between them, and some finer ones among large steps.
    """
    sizes = {*range(1, 8), *_FINE_SIZES}
    for exponent in range(3, limit.bit_length() + 1):
        power = 2**exponent
        sizes |= {power, power + power // 2}
    return [*sorted(size for size in sizes if size < limit), limit]


class Phase:
    """`work(size)` is a fixed sequence of ops on the first `size` rows of fixed buffers.

    Sizes up to `max_recorded` are recorded at their first use. With `padded` they are first rounded up to a bucket, so
    that a warm-up can reach them all.
    """

    def __init__(
        self, ops: Ops, work: Callable[[int], None], capacity: int, max_recorded: int, *, padded: bool
    ) -> None:
        self._ops = ops
        self._work = work
        self._max_recorded = min(max_recorded, capacity)
        self._padded = padded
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

    def run_unrecorded(self, size: int) -> None:
        self._work(size)

    def __call__(self, size: int) -> None:
        if size > self._max_recorded or not self.replaying:
            self._work(size)
            return
        if self._padded and size:
            size = self._buckets[bisect_left(self._buckets, size)]
        if size in self._recordings:
            self._recordings[size]()
            return
        self._work(size)
        self._record(size)

    def warm_up(self, *, runs_each: bool = True) -> None:
        """Run, and so record, every size on padding. The largest goes first, so that the rest reuse its memory.

        Without `runs_each`, the sizes after the first are recorded unrun. Their kernels must have been compiled.
        """
        largest, *rest = sorted({*buckets(self.capacity), *self._buckets}, reverse=True)
        self(largest)
        for size in rest:
            if runs_each or size not in self._buckets:
                self(size)
            elif size not in self._recordings:
                self._record(size)

    def _record(self, size: int) -> None:
        self._recordings[size] = self._ops.record(lambda: self._work(size))
