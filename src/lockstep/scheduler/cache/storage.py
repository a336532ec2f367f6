"""Deciding what is read from the disk into host memory, and what is written back.

Other servers may share the folder, so no list of its files is kept here: each search asks the disk.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lockstep.protocol.transfers import Erase, Load, Probe, Read, Store, Write
from lockstep.scheduler.cache.courier import Courier
from lockstep.scheduler.cache.host import Entry, HostIndex
from lockstep.scheduler.cache.prefix import NO_TRANSFER

PATIENCE_SECONDS = 30  # While a transfer has taken longer than this, nobody waits for the disk.
_REFRESH_SECONDS = 30  # A page in use is marked so on the disk at most this often.
_MAX_PROBES = 16  # At once.
_MAX_ATTEMPTS = 32  # Of one search, to read its pages before they are evicted again.
_WRITE_SHARE = 1 / 4  # Of the host's pages, the most that a write holds. One read may hold the rest.
_MAX_WRITE_PAGES = 1024

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Search:
    """How far one waiting sequence has got with the disk."""

    from_depth: int  # The pages up to here were in other tiers, so the disk is not asked for them.
    waits_for: int = NO_TRANSFER
    found: set[bytes] | None = None  # The keys that are on the disk. None before the probe.
    read: set[bytes] = field(default_factory=set)
    num_attempts: int = 0


class Storage:
    def __init__(self, host: HostIndex, courier: Courier) -> None:
        self._host = host
        self._courier = courier
        self._unwritten: OrderedDict[Entry, None] = OrderedDict()
        self._was_stuck = False
        self.num_read_pages = 0

    # Reading

    @property
    def max_read_pages(self) -> int:
        return self._host.num_pages - self._max_write_pages

    def answers(self) -> bool:
        """Whether it is worth asking the disk now."""
        is_stuck = self._courier.longest_wait(Probe, Read) > PATIENCE_SECONDS
        if is_stuck and not self._was_stuck:
            logger.warning("the disk cache has not answered for %d s: requests go on without it", PATIENCE_SECONDS)
        self._was_stuck = is_stuck
        return not is_stuck and not self._courier.pending(Erase)

    def is_waiting(self, search: Search) -> bool:
        return self._courier.is_pending(search.waits_for)

    def probe(self, search: Search, list_keys: Callable[[], list[tuple[bytes, bool]]]) -> None:
        """Find out which keys are on the disk. Listing them hashes a whole prompt, so that is put off till now."""
        probes = self._courier.pending(Probe)
        if len(probes) >= _MAX_PROBES:
            search.waits_for = probes[0]
            return

        def finish(found: set[bytes]) -> None:
            search.found = found

        search.waits_for = self._courier.new_id()
        self._courier.send(Probe(search.waits_for, list_keys()), finish)

    def fetch(self, search: Search, sizes: dict[bytes, int]) -> bool:
        """Work towards having all these keys, of so many pages each, in host memory. False to give up."""
        search.num_attempts += 1
        if search.num_attempts > _MAX_ATTEMPTS:
            return False
        host = self._host
        present = [host.entries[key] for key in sizes if key in host.entries]
        missing = {key: size for key, size in sizes.items() if key not in host.entries}
        host.hold(present)
        if missing and sum(missing.values()) <= host.num_available:
            entries = [host.add(key, size) for key, size in missing.items()]
            search.waits_for = self._courier.new_id()
            read = Read(search.waits_for, [(entry.key, entry.pages) for entry in entries])
            self._courier.send(read, partial(self._finish_read, search, entries, present))
            return True
        # Other transfers are bringing these entries, or hold the pages that they need.
        host.release(present)
        others = self._courier.pending(Read) or self._courier.pending(Store, Load)
        if others:
            search.waits_for = others[-1]
        return bool(others)

    def _finish_read(self, search: Search, entries: list[Entry], present: list[Entry], found: set[bytes]) -> None:
        assert search.found is not None
        for entry in entries:
            if entry.key in found:
                entry.is_filled = True
                entry.written_at = self._courier.clock()
                search.read.add(entry.key)
                self.num_read_pages += len(entry.pages)
            else:
                search.found.discard(entry.key)
                self._host.drop(entry)
        for entry in reversed(present + entries):
            if self._host.lists(entry):
                self._host.touch(entry)
        self._host.release(present + entries)

    # Writing

    @property
    def is_writing(self) -> bool:
        """False too while the disk is stuck."""
        has_work = bool(self._unwritten or self._courier.pending(Write, Erase))
        return has_work and self._courier.longest_wait(Write, Erase) <= PATIENCE_SECONDS

    def keep(self, entry: Entry) -> None:
        """Have a filled entry written, or its file marked as used. If it is evicted first, it is not."""
        now = self._courier.clock()
        is_fresh = entry.written_at is not None and now - entry.written_at < _REFRESH_SECONDS
        if is_fresh:
            return
        entry.written_at = now
        self._unwritten[entry] = None
        if len(self._unwritten) > self._host.num_pages:
            self._unwritten.popitem(last=False)

    def write_next(self) -> None:
        """One write is under way at a time, so a slow disk holds few of the host's pages."""
        if not self._unwritten or self._courier.pending(Write, Erase):
            return
        entries = []
        num_pages = 0
        while self._unwritten and num_pages < self._max_write_pages:
            entry, _ = self._unwritten.popitem(last=False)
            if self._host.lists(entry):
                entries.append(entry)
                num_pages += len(entry.pages)
        if entries:
            self._host.hold(entries)
            write = Write(self._courier.new_id(), [(entry.key, entry.pages) for entry in entries])
            self._courier.send(write, lambda _: self._host.release(entries))

    def erase(self) -> None:
        self._unwritten.clear()
        for entry in self._host.entries.values():
            entry.written_at = None
        self._courier.send(Erase(self._courier.new_id()), lambda _: None)

    @property
    def _max_write_pages(self) -> int:
        return min(max(int(self._host.num_pages * _WRITE_SHARE), 1), _MAX_WRITE_PAGES)
