"""Choosing a rank's memory plan. It depends on the declared models, the flags and the budget alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from lockstep.experts.offload import most_unstaged_pairs
from lockstep.experts.placement import ExpertPlacement
from lockstep.protocol.errors import CapacityError, SettingsError
from lockstep.protocol.settings import Settings
from lockstep.runner.caches import CacheFormat, CacheLayout
from lockstep.startup.declare import Models
from lockstep.startup.memory.budget import MemoryBudget
from lockstep.startup.memory.host_layers import count_host_layers
from lockstep.startup.memory.plan import MemoryPlan
from lockstep.startup.memory.steps import measure_steps
from lockstep.startup.resolve import resolve_sizes
from lockstep.system.memory import gigabytes
from lockstep.tiers.sizes import given_host_bytes, host_ratio, staging_bytes
from lockstep.weights.host_table import SHORTER_TABLES

_LEAST_CACHE_TOKENS = 16 << 10  # Experts go to the host if no such cache fits,
_OFFLOADING_CACHE_TOKENS = 128 << 10  # and then leave room for one of this size.
_OFFLOADING_SLOTS = 32  # A batch of this size already reads half of all experts.
_OFFLOADING_STEP_SHARE = 0.25  # Of the device. Each chunk costs a crossing of the bus, so experts give way to steps.
_MOST_OFFLOAD_GIB = 2**30  # Any more means all experts too.
# Steps shrink to these sizes for the sake of a larger cache. Below them the server would lose more than it gains.
_MODEST_CHUNK_TOKENS = 2048
_MODEST_SLOTS = 32
# To save memory, the chunk and the slots are halved down to each of these pairs in turn.
_SHRINKING = ((_MODEST_CHUNK_TOKENS, math.inf), (_MODEST_CHUNK_TOKENS, _MODEST_SLOTS), (512, _MODEST_SLOTS), (512, 1))


def lay_out_cache(models: Models, least_of_ranks: Callable[[int], int] = int) -> CacheLayout:
    settings = models.settings
    streams = models.target.streams + models.draft.streams
    return CacheLayout.of(streams, CacheFormat.of(settings), settings.page_size, least_of_ranks)


def weights_of(models: Models) -> tuple[int, ExpertPlacement]:
    """The bytes of all but the routed experts, and those experts, with none on the host."""
    backend = models.settings.kernel_backend
    dtype = getattr(torch, models.settings.dtype)
    layers = [(plan, layer) for plan in models.weight_plans for layer in plan.expert_layers]
    num_experts = [layer.count for _, layer in layers]
    integer_widths = [layer.first[0].k for plan, layer in layers if plan.has_block_experts(layer)]
    most_pairs = most_unstaged_pairs(max(num_experts, default=1), models.target.layout.ep_size)
    experts = ExpertPlacement(
        num_experts,
        [plan.bytes_per_expert(layer, backend, dtype) for plan, layer in layers],
        term_bytes=most_pairs * max(integer_widths, default=0) * torch.float32.itemsize,
    )
    return sum(plan.bytes_without_experts(backend, dtype) for plan in models.weight_plans), experts


def plan_memory(models: Models, cache: CacheLayout, budget: MemoryBudget) -> MemoryPlan:
    """Raises `CapacityError` if no plan fits."""
    return _Planner(models, cache, _beside_host_tables(models, budget)).plan()


def _beside_host_tables(models: Models, budget: MemoryBudget) -> MemoryBudget:
    """A GPU needs Engram's tables pinned. The CPU maps their file, whose pages give way like any cached file's."""
    num_bytes = models.host_table_bytes if budget.is_dedicated else 0
    if num_bytes > budget.host_bytes:
        is_dummy = models.settings.load_format == "dummy"
        remedy = f". Dummy tables can be shortened with {SHORTER_TABLES}" if is_dummy else ""
        raise CapacityError(
            f"Engram's tables take {gigabytes(num_bytes)} of host memory for each rank, but "
            f"{_describe_host(budget)}{remedy}"
        )
    return replace(budget, host_bytes=budget.host_bytes - num_bytes)


def is_cramped(plan: MemoryPlan, settings: Settings) -> bool:
    """Whether the plan fits only with experts on the host that no flag put there, or with few requests at once."""
    if plan.experts.total_on_host > plan.experts.least_on_host and not settings.cpu_offload_gb:
        return True
    num_wanted = min(settings.max_running_requests or _MODEST_SLOTS, _MODEST_SLOTS)
    return plan.limits.num_slots * settings.attn_dp_size < num_wanted


class _Planner:
    def __init__(self, models: Models, cache: CacheLayout, budget: MemoryBudget) -> None:
        self._models = models
        self._settings = models.settings
        self._cache = cache
        self._budget = budget
        self._other_weight_bytes, experts = weights_of(models)
        self._experts = experts.with_host_layers(count_host_layers(models) if budget.is_dedicated else 0)
        asked_gib = self._settings.cpu_offload_gb
        self._asked_host_bytes = None if asked_gib is None else math.ceil(min(asked_gib, _MOST_OFFLOAD_GIB) * 2**30)
        self._may_offload = budget.is_dedicated and self._settings.kernel_backend != "reference" and asked_gib is None
        self._may_offload &= self._settings.attn_dp_size == 1

    def plan(self) -> MemoryPlan:
        if self._asked_host_bytes:
            self._check_offload_flag()
        self._check_host_layers()
        self._check_weights_fit()
        asked, _ = resolve_sizes(self._settings, self._models.model.config, self._models.drafter)
        offloading_slots = self._settings.max_running_requests or min(asked.num_slots, _OFFLOADING_SLOTS)
        if self._asked_host_bytes:
            return self._fill_cache(self._fit_steps(self._experts_as_asked(), asked.chunk_tokens, offloading_slots))
        num_slots = offloading_slots if self._experts.total_on_host else asked.num_slots
        plan = self._fit_steps(self._experts, asked.chunk_tokens, num_slots)
        if self._may_offload and self._experts.num_experts and self._with_least_cache(plan).spare_bytes < 0:
            plan = self._offload(asked.chunk_tokens, offloading_slots)
        return self._fill_cache(plan)

    # The steps and the cache

    def _candidate(self, experts: ExpertPlacement, chunk_tokens: int, num_slots: int) -> MemoryPlan:
        """A plan with no cache yet."""
        num_dp_ranks = self._settings.attn_dp_size
        settings = replace(
            self._settings,
            chunked_prefill_size=chunk_tokens * num_dp_ranks,
            max_running_requests=num_slots * num_dp_ranks,
        )
        limits, shape = resolve_sizes(settings, self._models.model.config, self._models.drafter)
        return MemoryPlan(
            budget=self._budget,
            fraction=settings.mem_fraction_static,
            other_weight_bytes=self._other_weight_bytes,
            experts=experts,
            limits=limits,
            largest_shape=shape,
            steps=measure_steps(self._models, self._cache, shape),
            cache=self._cache,
            staging_bytes=staging_bytes(settings, self._cache.page_bytes),
            host_ratio=host_ratio(settings),
            other_pinned_bytes=self._models.host_table_bytes + given_host_bytes(settings),
        )

    def _fit_steps(self, experts: ExpertPlacement, chunk_tokens: int, num_slots: int) -> MemoryPlan:
        """The largest steps that do not crowd out the cache, or else the smallest. Their size changes no result."""
        for sizes in _ever_smaller(chunk_tokens, num_slots):
            plan = self._candidate(experts, *sizes)
            if self._with_least_cache(plan).spare_bytes >= 0 and not self._crowds_out_cache(plan):
                break
        return plan

    def _crowds_out_cache(self, plan: MemoryPlan) -> bool:
        """Whether large steps take more than the cache does, while the cache could use more."""
        if plan.limits.chunk_tokens <= _MODEST_CHUNK_TOKENS and plan.limits.num_slots <= _MODEST_SLOTS:
            return False
        filled = plan.filled(self._most_tokens(plan))
        if filled.cache_tokens == self._most_tokens(plan):
            return False
        room_bytes = filled.cache_bytes + self._budget.total_bytes - filled.margin_bytes - filled.peak_bytes
        return plan.steps.total_bytes + filled.table_bytes > room_bytes

    def _most_tokens(self, plan: MemoryPlan) -> int:
        context_tokens = plan.largest_shape.max_positions - plan.limits.overshoot_tokens
        return self._settings.max_total_tokens or plan.limits.num_slots * context_tokens

    def _with_cache(self, plan: MemoryPlan, default_tokens: int) -> MemoryPlan:
        return plan.with_tokens(self._settings.max_total_tokens or min(default_tokens, self._most_tokens(plan)))

    def _with_least_cache(self, plan: MemoryPlan) -> MemoryPlan:
        return self._with_cache(plan, _LEAST_CACHE_TOKENS)

    def _fill_cache(self, plan: MemoryPlan) -> MemoryPlan:
        filled = plan.filled(self._most_tokens(plan))
        asked_tokens = self._settings.max_total_tokens
        if filled.cache_tokens < (asked_tokens or 1):
            wanted = f"--max-total-tokens {asked_tokens}" if asked_tokens else "any cache"
            missing_bytes = -plan.with_tokens(asked_tokens or 1).spare_bytes
            raise CapacityError(
                f"too little memory for {wanted}: {gigabytes(missing_bytes)} is missing even with the smallest steps, "
                f"and {filled.cache_tokens} tokens would fit. {self._remedy()}"
            )
        return filled

    # Experts on the host

    def _offload(self, chunk_tokens: int, num_slots: int) -> MemoryPlan:
        """The fewest experts on the host that leave room for a useful cache, or as many as the host holds."""
        for sizes in _ever_smaller(chunk_tokens, num_slots):
            plan = self._candidate(self._experts, *sizes)
            if plan.steps.total_bytes <= self._budget.free_bytes * _OFFLOADING_STEP_SHARE:
                break
        most = self._experts.within_host_bytes(self._budget.host_bytes)
        wanted = self._with_cache(plan, _OFFLOADING_CACHE_TOKENS).with_every_slots_windows()
        experts = self._fewest_for(wanted)
        plan = replace(plan, experts=min(experts, most, key=lambda placement: placement.total_on_host))
        if self._with_least_cache(plan).spare_bytes >= 0:
            return plan
        plan = self._fit_steps(most, chunk_tokens, num_slots)
        if self._with_least_cache(plan).spare_bytes >= 0:
            return plan
        raise self._explain_failed_offload(self._with_least_cache(plan))

    def _fewest_for(self, plan: MemoryPlan) -> ExpertPlacement:
        """The fewest experts on the host with which the plan fits, or else all of them."""
        return self._experts.fewest(lambda experts: replace(plan, experts=experts).spare_bytes >= 0)

    def _explain_failed_offload(self, plan: MemoryPlan) -> CapacityError:
        least = self._fewest_for(plan)
        missing_bytes = -replace(plan, experts=least).spare_bytes
        if missing_bytes > 0:
            return CapacityError(
                f"too little memory for the cache: {gigabytes(missing_bytes)} is missing even "
                f"with every expert in host memory. {self._remedy()}"
            )
        return CapacityError(
            f"to leave room for a cache, {gigabytes(least.host_bytes)} of each rank's experts must stay in host "
            f"memory, but {_describe_host(self._budget)}"
        )

    def _experts_as_asked(self) -> ExpertPlacement:
        experts = self._experts.with_host_bytes(self._asked_host_bytes or 0)
        if experts.host_bytes > self._budget.host_bytes:
            raise CapacityError(
                f"--cpu-offload-gb takes {gigabytes(experts.host_bytes)}, but {_describe_host(self._budget)}"
            )
        return experts

    def _check_offload_flag(self) -> None:
        if self._settings.kernel_backend == "reference":
            raise SettingsError("--cpu-offload-gb needs kernels that read host memory: drop --kernel-backend reference")
        if not self._experts.num_experts:
            raise SettingsError("--cpu-offload-gb moves routed experts alone, and this model has none")

    def _check_host_layers(self) -> None:
        experts = self._experts
        if experts.host_bytes > self._budget.host_bytes:
            raise CapacityError(
                f"--cpu-moe, --n-cpu-moe or -ngl puts {gigabytes(experts.host_bytes)} of experts in host memory, but "
                f"{_describe_host(self._budget)}. Without them, as many experts stay on the GPU as fit"
            )

    def _check_weights_fit(self) -> None:
        """Refuse weights that do not fit even with as many experts on the host as may be."""
        expert_bytes = self._experts.expert_bytes
        weight_bytes = self._other_weight_bytes + expert_bytes
        allowed_bytes = (
            expert_bytes if self._may_offload else max(self._asked_host_bytes or 0, self._experts.host_bytes)
        )
        on_host = min(expert_bytes, allowed_bytes, self._budget.host_bytes)
        if weight_bytes <= self._budget.free_bytes + on_host:
            return
        if self._asked_host_bytes == 0:
            why = ", and --cpu-offload-gb 0 keeps experts off the host"
        elif not allowed_bytes:
            why = ""
        elif on_host == expert_bytes:
            others = gigabytes(self._other_weight_bytes)
            why = (
                f", and only the {gigabytes(on_host)} of routed experts can stay in host memory, which leaves {others}"
            )
        elif on_host == self._asked_host_bytes:
            why = f", and --cpu-offload-gb puts only {gigabytes(on_host)} in host memory"
        else:
            why = f", and {_describe_host(self._budget)}"
        raise CapacityError(
            f"the weights need {gigabytes(weight_bytes)} on each rank, but its device has only "
            f"{gigabytes(self._budget.free_bytes)} of memory free for it{why}"
        )

    def _remedy(self) -> str:
        """The chunk and the slots are as small as they get by now."""
        settings = self._settings
        remedies = []
        if settings.mem_fraction_static is not None:
            remedies.append("raise --mem-fraction-static")
        if settings.max_total_tokens:
            remedies.append("lower --max-total-tokens")
        if settings.cpu_offload_gb is not None and self._experts.num_experts:
            remedies.append("raise or drop --cpu-offload-gb")
        remedies.append("use more GPUs with --tp-size" if self._budget.is_dedicated else "free some memory")
        return "To make room, " + ", or ".join(remedies)


def _describe_host(budget: MemoryBudget) -> str:
    return (
        f"the host has {gigabytes(budget.host_bytes)} of memory to spare for each rank "
        "(what is available, within the cgroup's limit, less a reserve)"
    )


def _ever_smaller(chunk_tokens: int, num_slots: int) -> Iterator[tuple[int, int]]:
    yield chunk_tokens, num_slots
    for least_chunk_tokens, least_slots in _SHRINKING:
        while chunk_tokens > least_chunk_tokens:
            chunk_tokens = max(chunk_tokens // 2, least_chunk_tokens)
            yield chunk_tokens, num_slots
        while num_slots > least_slots:
            num_slots //= 2
            yield chunk_tokens, num_slots
