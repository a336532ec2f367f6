"""From settings to one rank's loaded runner."""

import logging
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import torch

from lockstep.experts.cells import HousedExperts
from lockstep.experts.offload import Offload
from lockstep.experts.sharing import Cores
from lockstep.ops import load_ops
from lockstep.ops.cores import available_cores
from lockstep.ops.interface import Ops
from lockstep.ops.releasable import ReleasableMemory
from lockstep.parallel.balancer import Balancer
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CapacityError
from lockstep.protocol.messages import EngineInfo
from lockstep.protocol.rollouts import MemoryTag
from lockstep.protocol.settings import Settings
from lockstep.runner.caches import Caches
from lockstep.runner.runner import Runner
from lockstep.sampling.grammar import Grammars
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.data_parallel import DataParallelScheduler
from lockstep.scheduler.prefill import StepBound
from lockstep.scheduler.priority import Priorities
from lockstep.scheduler.scheduler import Scheduler
from lockstep.speculation.policy import DepthPolicy
from lockstep.startup.declare import Models
from lockstep.startup.device import choose_expert_cores, place_rank, resolve_device
from lockstep.startup.fingerprint import FileDigests, take_fingerprint
from lockstep.startup.load import check_loaded, load_weights
from lockstep.startup.memory.budget import MemoryBudget
from lockstep.startup.memory.fit import fit_models
from lockstep.startup.memory.plan import MemoryPlan
from lockstep.startup.peer_exchange import connect_experts
from lockstep.startup.rendezvous import Join
from lockstep.startup.resolve import moves_data_through_host, resolve_fp8_format, resolve_sizes
from lockstep.startup.step_bound import choose_step_bound
from lockstep.startup.tiers import LowerTiers, check_host_tier, name_pages, plan_host_tier
from lockstep.system.memory import gigabytes
from lockstep.tiers.files import PageFiles
from lockstep.tiers.opening import open_files, open_mover
from lockstep.tiers.sizes import HostTier
from lockstep.weights.plan import WeightPlan

_HOST_SHARE_THAT_PRICES_ROWS = 0.1  # With fewer of the experts on the host, a row's price is mostly the GPU's own work.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRank:
    """What start-up leaves on every rank. Only rank 0 asks for the scheduler and the grammars."""

    info: EngineInfo
    models: Models
    memory: MemoryPlan
    runner: Runner
    offload: Offload | None
    lower_tiers: LowerTiers | None
    file_digests: FileDigests
    releasable: Mapping[MemoryTag, ReleasableMemory]  # Empty unless this is a GPU with --enable-memory-saver.

    def new_scheduler(self, lower_tiers: LowerTiers | None = None) -> Scheduler:
        """With an empty cache. Only one scheduler may be in use at a time."""
        return self._new_scheduler(lower_tiers, self._new_policy(num_dp_ranks=1), dp_rank=0)

    def new_data_parallel_scheduler(self, lower_tiers: LowerTiers | None = None) -> DataParallelScheduler:
        """As `new_scheduler`, for all DP ranks."""
        num_dp_ranks = self.info.settings.attn_dp_size
        policy = self._new_policy(num_dp_ranks)
        schedulers = [self._new_scheduler(lower_tiers, policy, dp_rank) for dp_rank in range(num_dp_ranks)]
        return DataParallelScheduler(schedulers, policy, self.memory.limits.num_slots, self.memory.cache_tokens)

    def _new_policy(self, num_dp_ranks: int) -> DepthPolicy | None:
        drafter = self.models.drafter
        shape = self.memory.shape
        if not drafter or not self.info.settings.speculative_adaptive:
            return None
        return DepthPolicy(
            num_dp_ranks * shape.num_slots,
            drafter.depth,
            len(drafter.stages()),
            looks_up=bool(drafter.lookup),
            cuts=not shape.asynchronous and num_dp_ranks == 1,  # DP ranks agree on a step's size before they draft.
            has_host_experts=self.memory.experts.host_share >= _HOST_SHARE_THAT_PRICES_ROWS,
        )

    def _new_scheduler(self, lower_tiers: LowerTiers | None, policy: DepthPolicy | None, dp_rank: int) -> Scheduler:
        settings = self.info.settings
        ledger = Ledger(
            self.memory.cache.pools,
            self.memory.cache_sizes,
            share_prefixes=not settings.disable_radix_cache,
            tiers=lower_tiers.new_books(dp_rank) if lower_tiers else None,
            namespace=lower_tiers.namespace if lower_tiers else "",
        )
        return Scheduler(ledger, self.memory.limits, policy, Priorities.of(settings), self._step_bound, dp_rank)

    @cached_property
    def _step_bound(self) -> StepBound:
        return choose_step_bound(self.models, self.memory)

    @cached_property
    def grammars(self) -> Grammars:
        settings = self.info.settings
        tokenizer_path = settings.tokenizer_path
        if tokenizer_path is None or tokenizer_path == settings.model_path:  # So that --revision holds for it too.
            tokenizer_path = str(self.models.target.checkpoint.folder)
        config = self.models.model.config
        return Grammars(tokenizer_path, config.vocab_size, config.eos_token_id)


@torch.inference_mode()
def start(settings: Settings, join: Join | None = None) -> LoadedRank:
    """Every rank calls this at once, each with its own `join`."""
    try:
        return _start(resolve_device(settings), join)
    except torch.OutOfMemoryError as error:
        raise CapacityError(
            "the GPU ran out of memory while starting. Lower --mem-fraction-static, --chunked-prefill-size or "
            f"--max-running-requests. PyTorch says: {error}"
        ) from error


def _start(settings: Settings, join: Join | None) -> LoadedRank:
    device, num_sharers = place_rank(settings, join.rank if join else 0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    layout = join.layout(settings, device) if join else Layout()

    budget = MemoryBudget.measure(device, num_sharers, settings.ranks_per_node)
    settings = resolve_fp8_format(settings, device)
    if layout.exchange and not layout.data.peers:  # Fewer steps are then recorded.
        settings = replace(settings, disable_custom_all_reduce=True)
    least_of_ranks = partial(_least_of_ranks, layout, device)
    models, memory = fit_models(settings, layout, budget, least_of_ranks)
    _report(models, memory)
    host_tier = plan_host_tier(settings, memory, least_of_ranks)
    files = None
    if host_tier:  # Before the weights, so that a wrong size or folder is refused at once.
        check_host_tier(settings, memory, host_tier)
        files = open_files(settings, host_tier, layout.world.rank)

    releasable: dict[MemoryTag, ReleasableMemory] = {}
    if models.settings.has_releasable_memory:
        releasable = {"weights": ReleasableMemory(device), "kv_cache": ReleasableMemory(device)}
    ops = _open_ops(models.settings, device, num_sharers, releasable.get("weights"))
    cores = choose_expert_cores(settings, device)
    _load(models, memory, ops, cores)
    file_digests = FileDigests.of(models, ops)
    fingerprint = take_fingerprint(models, ops, file_digests)
    _reserve_buffers(memory, ops, layout)
    connect_experts(models, ops, memory.shape.max_rows)
    if not settings.skip_self_check:
        check_loaded(models, ops, memory.cache.format)

    offload = _open_offload(models, memory, ops, cores) if memory.experts.total_on_host else None
    runner = _build_runner(models, memory, ops, offload, releasable.get("kv_cache"))
    lower_tiers = _open_lower_tiers(models, memory, runner, host_tier, files, fingerprint) if host_tier else None
    info = _describe(models, memory, offload, fingerprint)
    return LoadedRank(info, models, memory, runner, offload, lower_tiers, file_digests, releasable)


def _least_of_ranks(layout: Layout, device: torch.device, value: int) -> int:
    return min(layout.world.poll(device, value))


def _report(models: Models, memory: MemoryPlan) -> None:
    """Say where the plan falls short of the flags."""
    settings = models.settings
    config = models.model.config
    asked, _ = resolve_sizes(settings, config, models.drafter)
    if memory.limits.chunk_tokens < asked.chunk_tokens:
        logger.warning(
            "prefill chunks are %d tokens, not %d, to save memory", memory.limits.chunk_tokens, asked.chunk_tokens
        )
    if memory.limits.num_slots < asked.num_slots:
        logger.warning(
            "at most %d requests run at once, not %d, to save memory", memory.limits.num_slots, asked.num_slots
        )
    if memory.experts.total_on_host:
        _report_host_experts(models, memory)
    context_length = settings.context_length or config.context_length
    if memory.max_request_tokens < context_length:
        logger.warning(
            "the pool limits a request to %d tokens, below the context of %d", memory.cache_tokens, context_length
        )
    if moves_data_through_host(settings):
        logger.warning("Gloo moves GPU data through the host, so there are no CUDA graphs")
    logger.info("cache: %d tokens in %s", memory.cache_tokens, gigabytes(memory.cache_bytes))


def _report_host_experts(models: Models, memory: MemoryPlan) -> None:
    world = models.target.layout.world
    experts = memory.experts
    logger.warning(
        "%s%d of %d experts (%s) stay in host memory, up to %d in a layer",
        "" if world.is_alone else f"rank {world.rank}: ",
        experts.total_on_host,
        sum(experts.num_experts),
        gigabytes(experts.host_bytes),
        max(experts.num_on_host),
    )
    target = models.target
    if not target.integer_experts and any(map(target.has_mxfp4, target.expert_layers)):
        logger.warning(
            "they are read over the bus. With --integer-experts the CPU's cores compute most of them instead"
        )
    if not memory.budget.is_dedicated:
        logger.warning("--cpu-offload-gb saves nothing on --device cpu, where experts only move within its memory")


def _open_ops(
    settings: Settings, device: torch.device, num_sharers: int, weight_memory: ReleasableMemory | None
) -> Ops:
    if settings.kernel_backend == "reference":
        logger.warning("the reference back end is slow, and its bits may depend on the batch")
    return load_ops(
        settings.kernel_backend,
        device,
        getattr(torch, settings.dtype),
        settings.cpu_threads or max(available_cores() // num_sharers, 1),
        fnuz=settings.fp8_format == "e4m3fnuz",
        fp8_inputs=not settings.disable_fp8_activations,
        simd=settings.cpu_simd,
        portable=settings.portable_gpu_kernels,
        weight_memory=weight_memory,
    )


def _load(models: Models, memory: MemoryPlan, ops: Ops, cores: Cores) -> None:
    began = time.monotonic()
    load_weights(models, ops, memory.experts.num_on_host, cores.place)
    logger.info("weights: %s in %.1f s, on %s", gigabytes(memory.weight_bytes), time.monotonic() - began, ops.hardware)


def _reserve_buffers(memory: MemoryPlan, ops: Ops, layout: Layout) -> None:
    """At their final sizes, since a buffer that grows leaves its earlier copies behind."""
    ops.reserve_workspaces(memory.steps.lane_bytes)
    for group, sizes in zip(layout.groups, memory.steps.group_buffers, strict=True):
        group.reserve_buffers(ops.device, sizes)


def _open_offload(models: Models, memory: MemoryPlan, ops: Ops, cores: Cores) -> Offload:
    def housed(plan: WeightPlan) -> list[HousedExperts]:
        return [cast(HousedExperts, layer.weight.value) for layer in plan.expert_layers]

    ep_size = models.target.layout.ep_size
    return Offload(ops, housed(models.target), housed(models.draft), memory.experts.buffer_bytes, cores, ep_size)


def _build_runner(
    models: Models, memory: MemoryPlan, ops: Ops, offload: Offload | None, cache_memory: ReleasableMemory | None
) -> Runner:
    shape = memory.shape
    if ops.device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # The self-check left one, which keeps a large block alive.
        # Or small buffers would be cut from the large blocks that loading freed, and would keep them alive.
        torch.cuda.empty_cache()
    caches = Caches(memory.cache, memory.num_pages, shape.num_slots, shape.max_positions, ops.device, cache_memory)
    layout = models.target.layout
    runner = Runner(ops, layout, models.model, models.drafter, caches, models.draft.streams, shape, offload)
    if models.settings.enable_eplb:
        layers = [layer for plan in models.weight_plans for layer in plan.dealt_layers]
        runner.balancer = Balancer(layout.data, layers, models.settings.eplb_rebalance_num_iterations)
    if shape.asynchronous and ops.name != "reference":
        began = time.monotonic()
        with offload.on_padding() if offload else nullcontext():
            runner.warm_up()
        logger.info("compiled and recorded every step size in %.1f s", time.monotonic() - began)
    return runner


def _open_lower_tiers(
    models: Models, memory: MemoryPlan, runner: Runner, tier: HostTier, files: PageFiles | None, fingerprint: str
) -> LowerTiers:
    mover = open_mover(models.settings, tier, files, runner.caches.page_parts(), models.target.layout.world)
    num_tokens = tier.num_pages * memory.cache.pools[0].page_tokens
    logger.info("host tier: %d tokens in %s on each node", num_tokens, gigabytes(tier.node_bytes))
    if files:
        logger.info("disk tier: %s", files.folder)
    return LowerTiers(
        mover=mover,
        num_host_pages=tier.num_pages,
        has_disk=models.settings.hicache_storage_backend is not None,
        namespace=name_pages(models, memory.cache, fingerprint, runner.ops.device),
        num_dp_ranks=models.settings.attn_dp_size,
    )


def _describe(models: Models, memory: MemoryPlan, offload: Offload | None, fingerprint: str) -> EngineInfo:
    settings = models.settings
    config = models.model.config
    resolved = replace(
        settings,
        context_length=settings.context_length or config.context_length,
        max_total_tokens=memory.cache_tokens,
        cpu_offload_gb=offload.stats().host_bytes / 2**30 if offload else settings.cpu_offload_gb,
        max_running_requests=memory.limits.num_slots * settings.attn_dp_size,
        chunked_prefill_size=memory.limits.chunk_tokens * settings.attn_dp_size,
        page_size=memory.cache.pools[0].page_tokens,
        speculative_num_steps=models.drafter.depth if models.drafter else None,
        disable_overlap_schedule=settings.disable_overlap_schedule or not memory.shape.asynchronous,
    )
    return EngineInfo(
        settings=resolved,
        model_type=config.model_type,
        architectures=list(config.architectures or ()),
        vocab_size=config.vocab_size,
        max_request_tokens=memory.max_request_tokens,
        weight_bytes=memory.weight_bytes,
        cache_bytes=memory.cache_bytes,
        fingerprint=fingerprint,
    )
