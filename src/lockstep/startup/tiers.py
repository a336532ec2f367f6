"""Planning the cache's lower tiers for one rank, and naming the pages that they keep."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from lockstep.parallel.group import as_int64
from lockstep.protocol.settings import Settings
from lockstep.runner.caches import CacheLayout
from lockstep.scheduler.cache.courier import Courier
from lockstep.scheduler.cache.tiers import Tiers
from lockstep.startup.declare import Models
from lockstep.startup.memory.plan import MemoryPlan
from lockstep.tiers.mover import Mover
from lockstep.tiers.ranks import AllRanks
from lockstep.tiers.sizes import HostTier


@dataclass(frozen=True, kw_only=True)
class LowerTiers:
    """What start-up leaves of them on every rank. Only rank 0 asks for the ranks and the books."""

    mover: Mover
    num_host_pages: int
    has_disk: bool
    namespace: str
    num_dp_ranks: int = 1

    @cached_property
    def ranks(self) -> list[AllRanks]:
        """By DP rank."""
        return [AllRanks(self.mover if dp_rank == 0 else None) for dp_rank in range(self.num_dp_ranks)]

    def new_books(self, dp_rank: int = 0) -> Tiers:
        return Tiers(Courier(self.ranks[dp_rank]), self.num_host_pages, has_disk=self.has_disk)


def plan_host_tier(
    settings: Settings, memory: MemoryPlan, least_of_ranks: Callable[[int], int] = int
) -> HostTier | None:
    """Every rank calls this at once."""
    if not settings.enable_hierarchical_cache:
        return None
    return HostTier.of(settings, memory.cache.pools, memory.cache.page_bytes, memory.num_pages, least_of_ranks)


def check_host_tier(settings: Settings, memory: MemoryPlan, tier: HostTier) -> None:
    """Raises `CapacityError` unless it fits beside all else that the node's ranks keep in host memory."""
    budget = memory.budget
    spare_bytes = budget.host_bytes - memory.experts.host_bytes
    if not budget.is_dedicated:
        spare_bytes -= memory.peak_bytes - (budget.total_bytes - budget.free_bytes)
    tier.check_fits(settings, spare_bytes * settings.ranks_per_node)


def name_pages(models: Models, cache: CacheLayout, fingerprint: str, device: torch.device) -> str:
    """The namespace of the cache's keys. Every rank calls this at once, after loading.

    The fingerprint names the target's bits. The layout decides where in a page they lie, and the drafter what lies
    beside them.
    """
    drafter: list[object] = []
    if models.draft.streams:
        drafter = [type(models.drafter).__name__, models.draft.checkpoint.stored_config]
        drafter += sorted(models.draft.digests.items())
    own = hashlib.sha256(repr([cache, drafter]).encode()).digest()
    of_ranks = models.target.layout.tensor.poll(device, as_int64(own))
    return f"{fingerprint} {of_ranks}"
