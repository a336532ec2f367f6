"""What rank 0 asks of every rank to move pages between the device, host memory and the disk, and what comes back.

A rank starts a transfer after all the steps that it has launched so far, and carries it out beside the later ones.
"""

from msgspec import Struct


class _Transfer(Struct, frozen=True, tag=True):
    id: int


class Store(_Transfer, frozen=True):
    """From the device to the host. Stores and loads end in the order in which they were sent."""

    device_pages: list[int]
    host_pages: list[int]


class Load(_Transfer, frozen=True):
    """From the host to the device."""

    device_pages: list[int]
    host_pages: list[int]


class Probe(_Transfer, frozen=True):
    """Which of these keys are on the disk? Each comes with whether the later ones are of no use without it."""

    keys: list[tuple[bytes, bool]]


class Read(_Transfer, frozen=True):
    """From the disk to the host. Each key comes with its host pages."""

    entries: list[tuple[bytes, list[int]]]


class Write(_Transfer, frozen=True):
    """From the host to the disk. A key that is there already only counts as used."""

    entries: list[tuple[bytes, list[int]]]


class Erase(_Transfer, frozen=True):
    """Remove all pages from the disk."""


Transfer = Store | Load | Probe | Read | Write | Erase


class Transferred(Struct, frozen=True, tag=True):
    """One rank has done its part of a transfer."""

    id: int
    found: list[bytes] | None = None  # Of a probe or a read. None from a rank that leaves the disk to another.
