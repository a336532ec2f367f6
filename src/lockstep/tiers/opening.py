"""Giving a rank its host memory and its files."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lockstep.experts.pinned import pinned
from lockstep.parallel.group import Group
from lockstep.protocol.settings import Settings
from lockstep.tiers.copies import PageCopier
from lockstep.tiers.files import PageFiles
from lockstep.tiers.mover import Mover
from lockstep.tiers.sizes import GIGABYTE, HostTier, staging_bytes

_PURPOSE = "the cache"


def open_files(settings: Settings, tier: HostTier, rank: int) -> PageFiles | None:
    """None without a disk tier, and for a rank that leaves the disk to the first that shares its host memory."""
    if not settings.hicache_storage_backend or not _fills_host(tier, rank):
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lockstep"
    parent = Path(settings.hicache_storage_path or default).expanduser().absolute()
    size = settings.hicache_storage_size
    owner = "every rank" if tier.is_shared else f"rank {rank % settings.ranks_per_dp_rank}"
    return PageFiles(parent, None if size is None else int(size * GIGABYTE), owner)


def open_mover(
    settings: Settings, tier: HostTier, files: PageFiles | None, parts: Sequence[Tensor], world: Group
) -> Mover:
    """Every rank calls this at once. `parts` are those of its pages on the device."""
    device = parts[0].device
    if tier.ranks_per_copy > 1:
        memory = _map_node_memory(tier, world, device)
    else:
        memory = pinned(tier.num_bytes, device, _PURPOSE)
    host = memory.view(tier.num_pages, tier.page_bytes)
    copier = PageCopier(parts, host, staging_bytes(settings, tier.page_bytes))
    return Mover(host, copier, files, fills_host=_fills_host(tier, world.rank))


def _fills_host(tier: HostTier, rank: int) -> bool:
    return rank % tier.ranks_per_copy == 0


def _map_node_memory(tier: HostTier, world: Group, device: torch.device) -> Tensor:
    """The first of the ranks that share it makes a file in memory, which the others open through its descriptor.

    Unlike one in /dev/shm, it is not bounded by that folder's size, and it ends with the last process that maps it.
    """
    first_rank = world.rank - world.rank % tier.ranks_per_copy
    descriptor = -1
    if world.rank == first_rank:
        descriptor = os.memfd_create("lockstep-cache")
        os.ftruncate(descriptor, tier.num_bytes)
    first_pid = world.poll(device, os.getpid())[first_rank]
    first_descriptor = world.poll(device, descriptor)[first_rank]
    if world.rank != first_rank:
        descriptor = os.open(f"/proc/{first_pid}/fd/{first_descriptor}", os.O_RDWR)
    try:
        memory = pinned(tier.num_bytes, device, _PURPOSE, descriptor)
        world.poll(device, 0)  # Every rank has opened it, and none is still zeroing it.
    finally:
        os.close(descriptor)
    return memory
