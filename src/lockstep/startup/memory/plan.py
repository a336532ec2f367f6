"""One candidate division of a rank's memory, and the cache that it leaves room for."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from lockstep.experts.placement import ExpertPlacement
from lockstep.protocol.messages import MAX_BIASES
from lockstep.runner.caches import CacheLayout
from lockstep.runner.shape import Shape
from lockstep.scheduler.cache.sizes import (
    CacheSizes,
    decoding_window_pages,
    request_window_pages,
    resume_point_pages,
    slot_window_pages,
)
from lockstep.scheduler.scheduler import Limits
from lockstep.startup.memory.budget import MemoryBudget
from lockstep.startup.memory.steps import StepMemory

_SHARED_MEMORY_SHARE = 0.5  # What the cache takes of a CPU's spare memory, unless --mem-fraction-static says more.


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    budget: MemoryBudget
    fraction: float | None  # Of the device, the most that weights and cache may take together.
    other_weight_bytes: int  # All but the routed experts.
    experts: ExpertPlacement
    limits: Limits
    largest_shape: Shape  # With room for the whole context, which a small cache then cuts down.
    steps: StepMemory
    cache: CacheLayout
    cache_tokens: int = 0
    num_pages: int = 0
    staging_bytes: int = 0  # For pages on their way to and from the host tier.
    host_ratio: float = 0  # The host tier's size as a multiple of the cache's, if it is set that way.
    other_pinned_bytes: int = 0  # Engram's tables, and a host tier whose size is given.

    # What the engine is built from

    @property
    def max_request_tokens(self) -> int:
        return min(self.largest_shape.max_positions - self.limits.overshoot_tokens, self.cache_tokens)

    @property
    def shape(self) -> Shape:
        return replace(self.largest_shape, max_positions=self.max_request_tokens + self.limits.overshoot_tokens)

    @property
    def cache_sizes(self) -> CacheSizes:
        overshoot = self.limits.overshoot_tokens
        chunk_tokens = min(self.limits.chunk_tokens, self.max_request_tokens)
        return CacheSizes(
            num_pages=self.num_pages,
            num_token_pages=self.cache.pools[0].pages_for(self.cache_tokens + overshoot),
            request_window_pages=request_window_pages(self.cache.pools, chunk_tokens, overshoot),
            overshoot_tokens=overshoot,
        )

    # Bytes on the device

    @property
    def weight_bytes(self) -> int:
        """With the room in which the host's experts are staged."""
        return self.other_weight_bytes + self.experts.expert_bytes - self.experts.saved_bytes

    @property
    def cache_bytes(self) -> int:
        return self.num_pages * self.cache.page_bytes

    @property
    def window_bytes_per_request(self) -> int:
        """The most of the cache that a decoding request takes beside its tokens."""
        return decoding_window_pages(self.cache.pools, self.limits.overshoot_tokens) * self.cache.page_bytes

    @property
    def table_bytes(self) -> int:
        """Each slot's tokens, page tables and biases."""
        positions = self.shape.max_positions
        num_words = positions + sum(self.cache.table_widths(positions)) + 3 * MAX_BIASES
        return 4 * self.limits.num_slots * num_words

    @property
    def margin_bytes(self) -> int:
        pinned_bytes = self.experts.host_bytes + self.other_pinned_bytes + int(self.host_ratio * self.cache_bytes)
        return self.budget.margin_bytes(pinned_bytes)

    @property
    def peak_bytes(self) -> int:
        """All that is in use at the worst step, with what the driver and other programs had taken before."""
        taken_before = self.budget.total_bytes - self.budget.free_bytes
        buffer_bytes = self.steps.total_bytes + self.table_bytes + self.staging_bytes
        return taken_before + self.weight_bytes + buffer_bytes + self.cache_bytes

    @property
    def spare_bytes(self) -> int:
        """What the cache could still grow by. Negative if the plan does not fit."""
        spare = self.budget.total_bytes - self.margin_bytes - self.peak_bytes
        if self.fraction is not None:
            return min(spare, int(self.fraction * self.budget.total_bytes) - self.weight_bytes - self.cache_bytes)
        if not self.budget.is_dedicated:
            share = _SHARED_MEMORY_SHARE / (1 + self.host_ratio)  # The host tier takes the same memory.
            return int((spare + self.cache_bytes) * share) - self.cache_bytes
        return spare

    # Other plans

    def with_tokens(self, cache_tokens: int) -> "MemoryPlan":
        """With the fewest pages that hold so many tokens and one request's windows, whether or not they fit."""
        plan = replace(self, cache_tokens=cache_tokens)
        sizes = plan.cache_sizes
        return replace(plan, num_pages=sizes.num_token_pages + sizes.request_window_pages)

    def with_every_slots_windows(self) -> "MemoryPlan":
        """With so many more pages that windows never take any from the tokens."""
        per_slot = slot_window_pages(self.cache.pools, self.limits.overshoot_tokens)
        num_running = min(self.limits.num_slots, self.cache_sizes.num_token_pages)  # Each has a page of tokens.
        return replace(self, num_pages=self.num_pages + num_running * per_slot)

    def filled(self, most_tokens: int) -> "MemoryPlan":
        """With as many tokens as fit, up to `most_tokens`. What is then left goes to windows."""
        too_many = bisect_left(range(most_tokens + 1), True, key=lambda count: self.with_tokens(count).spare_bytes < 0)
        plan = self.with_tokens(max(too_many - 1, 0))
        num_fitting = plan.num_pages + max(plan.spare_bytes, 0) // max(self.cache.page_bytes, 1)
        for_resuming = resume_point_pages(self.cache.pools, plan.cache_sizes.num_token_pages, self.cache.page_bytes)
        return replace(plan, num_pages=min(plan.with_every_slots_windows().num_pages + for_resuming, num_fitting))

    def agreed(self, least_of_ranks: Callable[[int], int]) -> "MemoryPlan":
        """With the sizes of the tightest rank, which then fit on all of them."""
        num_slots = least_of_ranks(self.limits.num_slots)
        chunk_tokens = least_of_ranks(self.limits.chunk_tokens)
        shape = replace(
            self.largest_shape,
            num_slots=num_slots,
            chunk_tokens=chunk_tokens,
            max_recorded_rows=least_of_ranks(self.largest_shape.max_recorded_rows),
        )
        return replace(
            self,
            limits=replace(self.limits, num_slots=num_slots, chunk_tokens=chunk_tokens),
            largest_shape=shape,
            cache_tokens=least_of_ranks(self.cache_tokens),
            num_pages=least_of_ranks(self.num_pages),
        )
