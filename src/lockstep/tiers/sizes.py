"""How much memory the host tier takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.protocol.errors import CapacityError, SettingsError
from lockstep.protocol.settings import Settings
from lockstep.protocol.streams import Pool
from lockstep.system.memory import gigabytes

GIGABYTE = 10**9  # As in SGLang's --hicache-size.
_STAGING_BYTES = 64 << 20  # Enough that a batch's copies take longer than launching them.


def staging_bytes(settings: Settings, page_bytes: int) -> int:
    """Of the device's buffer in which pages are gathered for a copy."""
    return max(_STAGING_BYTES, page_bytes) if settings.enable_hierarchical_cache else 0


def host_ratio(settings: Settings) -> float:
    """The host tier's size as a multiple of the device's cache, or 0 if it does not depend on that."""
    return settings.hicache_ratio if settings.enable_hierarchical_cache and not settings.hicache_size else 0


def given_host_bytes(settings: Settings) -> int:
    """The host tier's size if a flag gives it, or else 0."""
    return int((settings.hicache_size or 0) * GIGABYTE) if settings.enable_hierarchical_cache else 0


@dataclass(frozen=True, kw_only=True)
class HostTier:
    num_pages: int
    page_bytes: int
    is_shared: bool  # The ranks that hold the same requests have equal pages.
    ranks_per_node: int
    ranks_per_copy: int = 1  # So many consecutive ranks of a node use the same one.

    @classmethod
    def of(
        cls,
        settings: Settings,
        pools: Sequence[Pool],
        page_bytes: int,
        num_device_pages: int,
        least_of_ranks: Callable[[int], int] = int,
    ) -> "HostTier":
        if settings.hicache_size:
            num_pages = least_of_ranks(given_host_bytes(settings) // page_bytes)
        else:
            num_pages = math.ceil(settings.hicache_ratio * num_device_pages)
        if not num_pages:
            raise SettingsError(f"--hicache-size {settings.hicache_size} is less than a page, of {page_bytes} bytes")
        is_shared = all(stream.replicated for pool in pools for stream in pool.streams)
        return cls(
            num_pages=num_pages,
            page_bytes=page_bytes,
            is_shared=is_shared,
            ranks_per_node=settings.ranks_per_node,
            ranks_per_copy=math.gcd(settings.ranks_per_node, settings.ranks_per_dp_rank) if is_shared else 1,
        )

    @property
    def num_bytes(self) -> int:
        """Of one copy."""
        return self.num_pages * self.page_bytes

    @property
    def node_bytes(self) -> int:
        return self.num_bytes * self.ranks_per_node // self.ranks_per_copy

    def check_fits(self, settings: Settings, spare_node_bytes: int) -> None:
        if self.node_bytes <= spare_node_bytes:
            return
        flag = "--hicache-size" if settings.hicache_size else "--hicache-ratio"
        raise CapacityError(
            f"the cache's host tier needs {gigabytes(self.node_bytes)} on each node, but the host has "
            f"{gigabytes(max(spare_node_bytes, 0))} of memory to spare for it: lower {flag}"
        )
