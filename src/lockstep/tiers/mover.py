"""Carrying out one rank's part of each transfer, on threads beside the steps."""

from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from lockstep.protocol.transfers import Erase, Load, Probe, Read, Store, Transfer, Write
from lockstep.tiers.copies import PageCopier
from lockstep.tiers.files import PageFiles, Pages

_NUM_READERS = 8  # A checksum is slower than a fast disk.

Found = list[bytes] | None


class Mover:
    """Copies, probes, reads and writes each have a thread, so none waits behind another kind."""

    def __init__(self, host: Tensor, copier: PageCopier, files: PageFiles | None, *, fills_host: bool) -> None:
        """Of the ranks that share `host`, one fills it and has the `files`. The others only load from it."""
        self._host = host.numpy()
        self._copier = copier
        self._files = files
        self._fills_host = fills_host
        self._copying = ThreadPoolExecutor(1, "cache-copy")
        self._probing = ThreadPoolExecutor(1, "cache-probe")
        self._reading = ThreadPoolExecutor(1, "cache-read")
        self._readers = ThreadPoolExecutor(_NUM_READERS, "cache-reader")
        self._writing = ThreadPoolExecutor(1, "cache-write")
        if files:
            self._writing.submit(files.write, [])  # An earlier server may have had a higher limit.

    def start(self, transfer: Transfer) -> Future[Found]:
        """Call this on the thread that launches the steps. The result is what a probe or a read has found."""
        copier = self._copier
        files = self._files
        match transfer:
            case Load(_, device_pages, host_pages):
                return self._copying.submit(copier.load, device_pages, host_pages, copier.mark_steps())
            case Store(_, device_pages, host_pages) if self._fills_host:
                return self._copying.submit(copier.store, device_pages, host_pages, copier.mark_steps())
            case Probe(_, keys) if files:
                return self._probing.submit(_probe, files, keys)
            case Read(_, entries) if files:
                return self._reading.submit(self._read, files, entries)
            case Write(_, entries) if files:
                return self._writing.submit(self._write, files, entries)
            case Erase() if files:
                return self._writing.submit(files.erase)
        nothing_to_do: Future[Found] = Future()
        nothing_to_do.set_result(None)
        return nothing_to_do

    def _read(self, files: PageFiles, entries: list[tuple[bytes, list[int]]]) -> list[bytes]:
        keys = [key for key, _ in entries]
        results = self._readers.map(files.read, keys, [self._views(pages) for _, pages in entries])
        return [key for key, is_read in zip(keys, results, strict=True) if is_read]

    def _write(self, files: PageFiles, entries: list[tuple[bytes, list[int]]]) -> None:
        files.write([(key, self._views(pages)) for key, pages in entries])

    def _views(self, pages: list[int]) -> Pages:
        return [self._host[page].data for page in pages]


def _probe(files: PageFiles, keys: list[tuple[bytes, bool]]) -> list[bytes]:
    found = []
    for key, is_needed in keys:
        if files.has(key):
            found.append(key)
        elif is_needed:
            break
    return found
