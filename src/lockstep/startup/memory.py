"""How much memory there is, and how it is shared among weights, scratch and the pools."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import psutil
import torch

from lockstep.layers.step import Scratch, Step
from lockstep.models.base import Model
from lockstep.ops.interface import Ops, in_turn
from lockstep.ops.types import Rows
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CapacityError
from lockstep.protocol.streams import Pool, Stream
from lockstep.runner.caches import CacheFormat
from lockstep.runner.shape import Shape

_GPU_RESERVE_BYTES = 5 << 30  # Kernels' workspaces, graphs and the drafter's scratch.
_MAX_SCRATCH_SHARE, _MIN_CHUNK_TOKENS = 0.25, 512
_CPU_SHARE = 0.5  # Of the memory left, since a CPU's is shared with other programs.
_SAVED_WINDOWS_PER_SLOT = 2  # Places in the prefix tree from which windowed streams can resume.
_CGROUP_FILES = {  # By controller, for versions 2 and 1.
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def gigabytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.2f} GB"


@dataclass(frozen=True)
class Memory:
    free_bytes: int
    total_bytes: int

    @classmethod
    def of(cls, device: torch.device, num_sharers: int = 1) -> "Memory":
        """One rank's share."""
        if device.type == "cuda":
            torch.cuda.empty_cache()
        whole = cls(*torch.cuda.mem_get_info(device)) if device.type == "cuda" else cls.of_host()
        return cls(whole.free_bytes // num_sharers, whole.total_bytes // num_sharers)

    @classmethod
    def of_host(cls, root: Path = Path("/")) -> "Memory":
        """Within the limits of this process's cgroup and of those above it."""
        host = psutil.virtual_memory()
        bounds = [(host.available, host.total), *_cgroup_bounds(root)]
        return cls(*map(min, zip(*bounds, strict=True)))


def _cgroup_bounds(root: Path) -> Iterator[tuple[int, int]]:
    """What each group has left, and its limit. Cached files give way, so they do not count as used."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        (limit_file, used_keys), own = _CGROUP_FILES[controller], Path(name.lstrip("/"))
        for group in (root / "sys/fs/cgroup" / controller / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError):  # A group that a container hides, or one without a limit.
                limit = int((group / limit_file).read_text())
                usage = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
                yield limit - sum(int(usage.get(key, 0)) for key in used_keys), limit


class _DryOps:
    """Runs nothing, so that a forward pass only asks for its buffers."""

    both = staticmethod(in_turn)

    def __init__(self, activation_dtype: torch.dtype) -> None:
        self.activation_dtype = activation_dtype

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def bytes_per_row(ops: Ops, layout: Layout, model: Model) -> int:
    """The scratch that a row of a step takes, for a model that is loaded but for its experts."""
    scratch, row = Scratch(1, torch.device("cpu")), torch.zeros(1, dtype=torch.int32)
    no_caches: defaultdict[Stream, Any] = defaultdict(lambda: None)
    step = Step(cast(Ops, _DryOps(ops.activation_dtype)), Rows(row, row, row, row), no_caches, scratch, layout)
    model.forward(step, step.buffer("hidden", model.config.hidden_size))
    return sum(buffer.nbytes for buffer in scratch.buffers.values())


def affordable_chunk(memory: Memory, row_bytes: int, wanted: int) -> int:
    """The prefill chunk changes no result, so one whose scratch would crowd out the cache is halved."""
    while wanted > _MIN_CHUNK_TOKENS and wanted * row_bytes > memory.free_bytes * _MAX_SCRATCH_SHARE:
        wanted //= 2
    return wanted


def scratch_bytes(row_bytes: int, vocab_size: int, shape: Shape, *, gathers: bool) -> int:
    """The runner's buffers. Ranks that gather logits hold them once more."""
    tables = 2 * shape.num_slots * shape.max_positions  # The tokens; the page tables together are no larger.
    return row_bytes * shape.max_rows + 4 * (shape.logit_rows * vocab_size * (1 + gathers) + tables)


def cache_budget(memory: Memory, device: torch.device, weight_bytes: int, scratch: int, fraction: float | None) -> int:
    """Bytes for the pools, once the weights are loaded. `fraction` of the device caps weights plus pools."""
    reserve = min(_GPU_RESERVE_BYTES, memory.total_bytes // 8) if device.type == "cuda" else 0
    left = memory.free_bytes - scratch - reserve
    if fraction is not None:
        return min(left, int(fraction * memory.total_bytes) - weight_bytes)
    return left if device.type == "cuda" else int(left * _CPU_SHARE)


def pool_tokens(
    pools: tuple[Pool, ...],
    cache_format: CacheFormat,
    shape: Shape,
    overshoot_tokens: int,
    budget_bytes: int,
    max_total_tokens: int | None,
) -> int:
    """The tokens that the first pool is to hold."""
    full, *windowed = pools
    left = budget_bytes
    for pool in windowed:
        left -= _window_pages(pool, shape, overshoot_tokens) * cache_format.page_bytes(pool)
    fitting = left // max(cache_format.page_bytes(full), 1) * full.page_tokens - overshoot_tokens
    num_tokens = max_total_tokens or min(fitting, shape.num_slots * (shape.max_positions - overshoot_tokens))
    if fitting < max(num_tokens, 1):
        wanted = f"--max-total-tokens {max_total_tokens}" if max_total_tokens else "any cache"
        raise CapacityError(
            f"too little memory for {wanted}: {gigabytes(max(left, 0))} is left after weights and scratch, which holds "
            f"{max(fitting, 0)} tokens. Raise --mem-fraction-static, or lower --chunked-prefill-size or "
            "--max-running-requests"
        )
    return num_tokens


def pool_pages(pools: tuple[Pool, ...], shape: Shape, overshoot_tokens: int, num_tokens: int) -> tuple[int, ...]:
    windowed = (_window_pages(pool, shape, overshoot_tokens) for pool in pools[1:])
    return pools[0].pages_for(num_tokens + overshoot_tokens), *windowed


def pool_bytes(pools: tuple[Pool, ...], cache_format: CacheFormat, num_pages: tuple[int, ...]) -> int:
    return sum(count * cache_format.page_bytes(pool) for pool, count in zip(pools, num_pages, strict=True))


def _window_pages(pool: Pool, shape: Shape, overshoot_tokens: int) -> int:
    """Enough for every slot's window, for two prompt chunks in flight, and for the prefix tree's saved windows."""
    assert pool.retention is not None
    live = pool.pages_for(pool.retention.back + pool.retention.align + overshoot_tokens) + 2
    saved = pool.pages_for(pool.retention.back) * _SAVED_WINDOWS_PER_SLOT
    return shape.num_slots * (live + saved) + pool.pages_for(2 * shape.chunk_tokens)
