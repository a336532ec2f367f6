"""How much of the host's memory this process may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP_FILES = {  # By controller, for versions 2 and 1.
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


class Memory(NamedTuple):
    free_bytes: int
    total_bytes: int


def gigabytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.2f} GB"


def host_memory(root: Path = Path("/")) -> Memory:
    """Within the limits of this process's cgroup and of those above it."""
    host = psutil.virtual_memory()
    bounds = [Memory(host.available, host.total), *_cgroup_bounds(root)]
    return Memory(min(bound.free_bytes for bound in bounds), min(bound.total_bytes for bound in bounds))


def _cgroup_bounds(root: Path) -> Iterator[Memory]:
    """What each group has left, and its limit. Cached files give way, so they do not count as used."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, used_keys = _CGROUP_FILES[controller]
        own = Path(name.lstrip("/"))
        for group in (root / "sys/fs/cgroup" / controller / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError):  # A group that a container hides, or one without a limit.
                limit = int((group / limit_file).read_text())
                usage = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
                yield Memory(limit - sum(int(usage.get(key, 0)) for key in used_keys), limit)
