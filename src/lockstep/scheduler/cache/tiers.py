"""The tiers below the device. A page is copied to the host as soon as it is committed, and from there to the disk."""

from dataclasses import dataclass, field
from functools import partial

from lockstep.protocol.messages import TierStats
from lockstep.protocol.transfers import Load, Store
from lockstep.scheduler.cache.courier import Courier
from lockstep.scheduler.cache.host import Entry, HostIndex
from lockstep.scheduler.cache.keys import windows_key
from lockstep.scheduler.cache.prefix import Node
from lockstep.scheduler.cache.resume import Worth
from lockstep.scheduler.cache.storage import Storage

_IDLE_WAIT_SECONDS = 0.002  # New requests are not seen meanwhile.
_DRAIN_SECONDS = 10


@dataclass
class _NextStore:
    """The pages to be stored are gathered over a step."""

    id: int
    device_pages: list[int] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)


class Tiers:
    def __init__(self, courier: Courier, num_host_pages: int, *, has_disk: bool) -> None:
        self.host = HostIndex(num_host_pages)
        self.storage = Storage(self.host, courier) if has_disk else None
        self._num_stored_pages = 0
        self._num_loaded_pages = 0
        self._courier = courier
        self._next_store: _NextStore | None = None

    def stats(self, page_tokens: int) -> TierStats:
        return TierStats(
            host_used_tokens=(self.host.num_pages - len(self.host.free)) * page_tokens,
            host_total_tokens=self.host.num_pages * page_tokens,
            stored_tokens=self._num_stored_pages * page_tokens,
            loaded_tokens=self._num_loaded_pages * page_tokens,
            read_tokens=self.storage.num_read_pages * page_tokens if self.storage else 0,
        )

    # Between the device and the host

    def save(self, node: Node) -> None:
        """Store the node's page if the host lacks it, and its windows too if they are worth it."""
        if self._has_room_for(node.key, 1):
            node.transfer_id = self._store(node.key, [node.page], is_spare=False)
        windows = node.windows
        if windows is None or node.worth == Worth.PASSED:
            return
        key = windows_key(node.key, is_partial=windows.is_partial)
        pages = windows.all_pages
        if self._has_room_for(key, len(pages)):
            windows.transfer_id = self._store(key, pages, is_spare=node.worth < Worth.LANDMARK)

    def refresh(self, path: list[Node]) -> None:
        """A sequence has finished with `path`. Its first pages are to be evicted last, since the others need them."""
        for node in path:
            self.save(node)
        for node in reversed(path):
            if node.worth > Worth.PASSED:
                for entry in self._windows_of(node):
                    self._touch(entry, is_spare=node.worth < Worth.LANDMARK)
            if node.key in self.host.entries:
                self._touch(self.host.entries[node.key], is_spare=False)

    def demote_windows(self, node: Node) -> None:
        for entry in self._windows_of(node):
            self.host.demote(entry)

    def load(self, keys: list[bytes], device_pages: list[int]) -> int:
        """Start to copy these entries to the device. Returns the transfer's id."""
        entries = [self.host.entries[key] for key in keys]
        self.host.hold(entries)
        load = Load(self._courier.new_id(), device_pages, _pages_of(entries))
        self._courier.send(load, lambda _: self.host.release(entries))
        self._num_loaded_pages += len(device_pages)
        return load.id

    # Progress

    @property
    def is_copying(self) -> bool:
        """Whether `advance` has work left that will end by itself."""
        is_writing = self.storage is not None and self.storage.is_writing
        return is_writing or self._next_store is not None or bool(self._courier.pending(Store, Load))

    def is_pending(self, transfer_id: int) -> bool:
        return self._courier.is_pending(transfer_id)

    def advance(self, *, is_idle: bool) -> None:
        """Send what is due and take the ranks' answers. With nothing else to do, wait a moment for one."""
        self._send_store()
        self._courier.collect(_IDLE_WAIT_SECONDS if is_idle else 0)
        if self.storage:
            self.storage.write_next()

    def wait(self, transfer_id: int) -> None:
        """Block until a store or a load has ended."""
        if self._next_store is not None and self._next_store.id == transfer_id:
            self._send_store()
        while self._courier.is_pending(transfer_id):
            self._courier.collect(None)

    def drain(self) -> None:
        """Give the disk some seconds to take what is on its way there."""
        deadline = self._courier.clock() + _DRAIN_SECONDS
        while self.is_copying and self._courier.clock() < deadline:
            self.advance(is_idle=True)

    def _has_room_for(self, key: bytes, num_pages: int) -> bool:
        return key not in self.host.entries and num_pages <= self.host.num_available

    def _store(self, key: bytes, device_pages: list[int], *, is_spare: bool) -> int:
        if self._next_store is None:
            self._next_store = _NextStore(self._courier.new_id())
        self._next_store.device_pages += device_pages
        self._next_store.entries.append(self.host.add(key, len(device_pages), is_spare=is_spare))
        return self._next_store.id

    def _send_store(self) -> None:
        gathered = self._next_store
        if gathered is None:
            return
        self._next_store = None
        store = Store(gathered.id, gathered.device_pages, _pages_of(gathered.entries))
        self._courier.send(store, partial(self._finish_store, gathered.entries))

    def _finish_store(self, entries: list[Entry], _: set[bytes]) -> None:
        for entry in entries:
            entry.is_filled = True
            self._num_stored_pages += len(entry.pages)
            if self.storage:
                self.storage.keep(entry)
        self.host.release(entries)

    def _touch(self, entry: Entry, *, is_spare: bool) -> None:
        self.host.touch(entry, is_spare=is_spare)
        if self.storage and entry.is_filled:
            self.storage.keep(entry)

    def _windows_of(self, node: Node) -> list[Entry]:
        keys = (windows_key(node.key, is_partial=is_partial) for is_partial in (False, True))
        return [self.host.entries[key] for key in keys if key in self.host.entries]


def _pages_of(entries: list[Entry]) -> list[int]:
    return [page for entry in entries for page in entry.pages]
