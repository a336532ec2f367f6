"""Dividing the device's memory among experts, a step's scratch and the pools."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial

from lockstep.ops.interface import Ops
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.protocol.streams import Pool
from lockstep.runner.caches import CacheFormat
from lockstep.runner.shape import Shape
from lockstep.scheduler.scheduler import Limits
from lockstep.startup import memory
from lockstep.startup.placement import Room, Spill
from lockstep.startup.planned import Planned
from lockstep.startup.resolve import resolve_sizes

# Experts go to the host when a cache of the first size does not fit, and then leave room for the second.
_LEAST_CACHE_TOKENS, _CACHE_TOKENS = 16 << 10, 128 << 10
_OFFLOADING_SLOTS = 32  # A batch that size already reads half of all experts, and each slot's windows displace some.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sizes:
    limits: Limits
    shape: Shape
    pool_tokens: int
    num_pages: tuple[int, ...]
    cache_bytes: int

    @property
    def max_request_tokens(self) -> int:
        return self.shape.max_positions - self.limits.overshoot_tokens


class Sizer:
    """Every rank calls each method at once. They agree on the sizes, for which the tightest decides."""

    def __init__(
        self, planned: Planned, ops: Ops, pools: tuple[Pool, ...], cache_format: CacheFormat, num_sharers: int
    ) -> None:
        self._planned, self._ops, self._pools, self._cache_format = planned, ops, pools, cache_format
        self._settings, self._num_sharers = planned.settings, num_sharers
        self._everyone = partial(planned.target.layout.world.poll, ops.device)
        self._limits, self._shape = self._asked_sizes(self._settings)
        self._foreseen: memory.Memory | None = None  # What automatic placement counted on being left.
        self.weight_bytes = planned.weight_bytes(cache_format.dtype)  # On the device.

    def place_experts(self, room: Room) -> Spill | None:
        """With all else loaded. None leaves every expert on the device."""
        if room.host_bytes is None:
            return None
        settings, spill = self._settings, self._planned.measure_experts(self._ops, self._cache_format.dtype)
        if not spill.num_experts:
            if room.asked_bytes:
                raise SettingsError("--cpu-offload-gb moves routed experts alone, and this model has none")
            return None
        before = self._measure()
        left = replace(before, free_bytes=before.free_bytes - spill.expert_bytes)
        shape = replace(self._shape, chunk_tokens=self._affordable_chunk(left))
        if not any(self._everyone(bool(room.asked_bytes) or self._shortfall(left, shape, _LEAST_CACHE_TOKENS) > 0)):
            return None

        num_slots = settings.max_running_requests or min(self._shape.num_slots, _OFFLOADING_SLOTS)
        if num_slots < self._shape.num_slots:
            logger.info("at most %d requests run at once, to save memory: see --max-running-requests", num_slots)
        self._limits, self._shape = self._asked_sizes(replace(settings, max_running_requests=num_slots))
        if room.asked_bytes:
            spill = spill.as_asked(room)
        else:
            self._settle_chunk(before)  # Each chunk costs a crossing of the bus, so experts give way to its scratch.
            wanted, least = (self._shortfall(left, self._shape, size) for size in (_CACHE_TOKENS, _LEAST_CACHE_TOKENS))
            spill = spill.to_save(room, wanted, least) if least > 0 else spill
            self._foreseen = replace(left, free_bytes=left.free_bytes + spill.saved_bytes)
        self.weight_bytes -= spill.saved_bytes
        return spill if spill.total_on_host else None

    def fit(self) -> Sizes:
        """With everything loaded."""
        left, pools, overshoot = self._measure(), self._pools, self._limits.overshoot_tokens
        if self._foreseen:  # What loading and the self-check have kept since comes out of the reserve, not the cache.
            left = self._foreseen
        else:
            self._settle_chunk(left)
        shape, asked_tokens = self._shape, self._settings.max_total_tokens
        budget = min(self._everyone(self._cache_budget(left, shape)))
        own_tokens = memory.pool_tokens(pools, self._cache_format, shape, overshoot, budget, asked_tokens)
        num_tokens = min(self._everyone(own_tokens))
        num_pages = memory.pool_pages(pools, shape, overshoot, num_tokens)
        cache_bytes = memory.pool_bytes(pools, self._cache_format, num_pages)
        logger.info("cache: %d tokens in %s", num_tokens, memory.gigabytes(cache_bytes))
        shape = replace(shape, max_positions=min(shape.max_positions, num_tokens + overshoot))
        return Sizes(self._limits, shape, num_tokens, num_pages, cache_bytes)

    def _asked_sizes(self, settings: Settings) -> tuple[Limits, Shape]:
        drafter = self._planned.drafter
        depth, num_rows = (drafter.depth, drafter.num_rows) if drafter else (0, 0)
        return resolve_sizes(settings, self._planned.model.config, depth, num_rows)

    def _measure(self) -> memory.Memory:
        self._everyone(0)  # Ranks that share memory measure it once all have loaded.
        return memory.Memory.of(self._ops.device, self._num_sharers)

    @cached_property
    def _row_bytes(self) -> int:
        return memory.bytes_per_row(self._ops, self._planned.target.layout, self._planned.model)

    def _affordable_chunk(self, left: memory.Memory) -> int:
        return min(self._everyone(memory.affordable_chunk(left, self._row_bytes, self._shape.chunk_tokens)))

    def _settle_chunk(self, left: memory.Memory) -> None:
        size = self._affordable_chunk(left)
        if size < self._shape.chunk_tokens:
            logger.warning("prefill chunks are %d tokens, not %d, to save memory", size, self._shape.chunk_tokens)
        self._limits, self._shape = replace(self._limits, chunk_tokens=size), replace(self._shape, chunk_tokens=size)

    def _cache_budget(self, left: memory.Memory, shape: Shape) -> int:
        gathers, vocab_size = not self._planned.target.layout.world.is_alone, self._planned.model.config.vocab_size
        scratch = memory.scratch_bytes(self._row_bytes, vocab_size, shape, gathers=gathers)
        fraction = self._settings.mem_fraction_static
        return memory.cache_budget(left, self._ops.device, self.weight_bytes, scratch, fraction)

    def _shortfall(self, left: memory.Memory, shape: Shape, default_tokens: int) -> int:
        """The bytes that are missing for the cache that was asked for, or else for one of `default_tokens`."""
        num_tokens = self._settings.max_total_tokens or min(default_tokens, shape.num_slots * shape.max_positions)
        num_pages = memory.pool_pages(self._pools, shape, self._limits.overshoot_tokens, num_tokens)
        return memory.pool_bytes(self._pools, self._cache_format, num_pages) - self._cache_budget(left, shape)
