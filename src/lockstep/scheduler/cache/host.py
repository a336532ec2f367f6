"""What the pages of host memory hold, and which of them to reuse first."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from lockstep.scheduler.cache.pages import FreePages
from lockstep.scheduler.cache.resume import WAYPOINT_SHARE


@dataclass(eq=False, slots=True)
class Entry:
    """One page of tokens, or the windows at the end of one."""

    key: bytes
    pages: list[int]
    is_filled: bool = False  # False until the transfer that brings it has ended.
    num_transfers: int = 0  # That read or write its pages now.
    written_at: float | None = None  # When it was last known to be on the disk, or on its way there.


class HostIndex:
    """The least recently used entry goes first. Windows at waypoints are *spare*: they give way down to their share."""

    def __init__(self, num_pages: int) -> None:
        self.free = FreePages(num_pages)
        self.entries: dict[bytes, Entry] = {}
        self._kept: OrderedDict[Entry, None] = OrderedDict()
        self._spare: OrderedDict[Entry, None] = OrderedDict()
        self._num_spare_pages = 0
        self._num_held_pages = 0

    @property
    def num_pages(self) -> int:
        return self.free.num_pages

    @property
    def num_available(self) -> int:
        """The pages that no transfer is using."""
        return self.num_pages - self._num_held_pages

    def has(self, key: bytes) -> bool:
        entry = self.entries.get(key)
        return entry is not None and entry.is_filled

    def add(self, key: bytes, num_pages: int, *, is_spare: bool = False) -> Entry:
        """An entry that is held for the transfer that will fill it. So many pages must be available."""
        assert key not in self.entries and num_pages <= self.num_available
        while len(self.free) < num_pages:
            self._evict()
        entry = Entry(key, [self.free.take() for _ in range(num_pages)])
        self.entries[key] = entry
        self.touch(entry, is_spare=is_spare)
        self.hold([entry])
        return entry

    def touch(self, entry: Entry, *, is_spare: bool = False) -> None:
        self._unfile(entry)
        if is_spare:
            self._spare[entry] = None
            self._num_spare_pages += len(entry.pages)
        else:
            self._kept[entry] = None

    def demote(self, entry: Entry) -> None:
        """Make it the first spare entry to go."""
        self.touch(entry, is_spare=True)
        self._spare.move_to_end(entry, last=False)

    def hold(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if not entry.num_transfers:
                self._num_held_pages += len(entry.pages)
            entry.num_transfers += 1

    def release(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.num_transfers -= 1
            if not entry.num_transfers:
                self._num_held_pages -= len(entry.pages)
                if not self.lists(entry):
                    self._give_back(entry)

    def lists(self, entry: Entry) -> bool:
        return self.entries.get(entry.key) is entry

    def drop(self, entry: Entry) -> None:
        """Its pages become free once no transfer uses them."""
        if not self.lists(entry):
            return
        del self.entries[entry.key]
        self._unfile(entry)
        if not entry.num_transfers:
            self._give_back(entry)

    def clear(self) -> None:
        for entry in list(self.entries.values()):
            self.drop(entry)

    def _evict(self) -> None:
        has_too_many_spare = self._num_spare_pages > self.num_pages * WAYPOINT_SHARE
        for entries in (self._spare, self._kept) if has_too_many_spare else (self._kept, self._spare):
            for _ in range(len(entries)):
                oldest = next(iter(entries))
                if not oldest.num_transfers:
                    self.drop(oldest)
                    return
                entries.move_to_end(oldest)
        raise AssertionError("some page was available")

    def _unfile(self, entry: Entry) -> None:
        self._kept.pop(entry, None)
        if entry in self._spare:
            del self._spare[entry]
            self._num_spare_pages -= len(entry.pages)

    def _give_back(self, entry: Entry) -> None:
        for page in entry.pages:
            self.free.give_back(page)
