"""From settings to one rank's loaded runner, and the scheduler that feeds it."""

import logging
import re
import time
import zlib
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import cast

import torch

from lockstep import __version__
from lockstep.experts.cells import HousedExperts
from lockstep.experts.offload import Offload
from lockstep.ops import load_ops
from lockstep.ops.cores import available_cores
from lockstep.ops.interface import Ops
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CapacityError, SettingsError
from lockstep.protocol.messages import EngineInfo
from lockstep.protocol.settings import Settings
from lockstep.protocol.streams import group_streams
from lockstep.runner.caches import CacheFormat, Caches
from lockstep.runner.runner import Runner
from lockstep.sampling.grammar import Grammars
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.scheduler import Scheduler
from lockstep.speculation.policy.depth import DepthPolicy
from lockstep.startup.device import place_rank, resolve_device
from lockstep.startup.memory import gigabytes
from lockstep.startup.placement import Room
from lockstep.startup.planned import Planned
from lockstep.startup.rendezvous import Join
from lockstep.startup.resolve import resolve_formats
from lockstep.startup.sizing import Sizer
from lockstep.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    info: EngineInfo
    runner: Runner
    scheduler: Scheduler
    grammars: Grammars
    offload: Offload | None


@torch.inference_mode()
def start(settings: Settings, join: Join | None = None) -> Parts:
    """Every rank calls this at once, each with its own `join`."""
    try:
        return _start(resolve_device(settings), join)
    except torch.OutOfMemoryError as error:
        raise CapacityError(
            "the GPU ran out of memory while starting. Lower --mem-fraction-static, --chunked-prefill-size or "
            f"--max-running-requests. PyTorch says: {error}"
        ) from error


def _start(settings: Settings, join: Join | None) -> Parts:
    rank, is_real = (join.rank, join.is_real) if join else (0, True)
    device, num_sharers = place_rank(settings, rank)
    num_sharers = num_sharers if is_real else 1
    if device.type == "cuda":
        torch.cuda.set_device(device)
    layout = join.layout(settings, device) if join else Layout()
    room = Room.of(settings, device, num_sharers)
    planned = Planned.within(settings, layout, device, room)
    settings = planned.settings
    model, drafter, config = planned.model, planned.drafter, planned.model.config
    pools = group_streams(planned.target.streams + planned.draft.streams, settings.page_size)
    settings = resolve_formats(settings, planned.target, config, device)

    dtype = getattr(torch, settings.dtype)
    num_threads = settings.cpu_threads or max(available_cores() // num_sharers, 1)
    fnuz = settings.fp8_format == "e4m3fnuz"
    ops = load_ops(
        settings.kernel_backend,
        device,
        dtype,
        num_threads,
        fnuz=fnuz,
        fp8_inputs=not settings.disable_fp8_activations,
        simd=settings.cpu_simd,
    )
    if ops.name == "reference":
        logger.warning("the reference back end is slow, and its bits may depend on the batch")

    fingerprint = _fingerprint(settings, ops, planned.target.checkpoint)
    if len(set(layout.world.poll(device, zlib.crc32((fingerprint + planned.draft.checkpoint.digest).encode())))) > 1:
        raise SettingsError(f"the ranks differ in their checkpoint, build or processor; this one is {fingerprint}")
    cache_format = CacheFormat(dtype, fp8=settings.kv_cache_dtype == "fp8_e4m3")
    sizer = Sizer(planned, ops, pools, cache_format, num_sharers)
    offload = _load(planned, ops, dtype, room, sizer)
    if not settings.skip_self_check and is_real:
        planned.check(ops, cache_format)

    sizes = sizer.fit()
    shape, context_length = sizes.shape, settings.context_length or config.context_length
    if sizes.max_request_tokens < context_length:
        logger.warning(
            "the pool limits a request to %d tokens, below the context of %d", sizes.pool_tokens, context_length
        )

    caches = Caches(pools, sizes.num_pages, cache_format, shape.num_slots, shape.max_positions, device)
    served_ops, between_steps = (cast(Ops, offload), offload.between_steps) if offload else (ops, lambda: None)
    runner = Runner(served_ops, layout, model, drafter, caches, planned.draft.streams, shape, between_steps)
    if shape.asynchronous and ops.name != "reference":
        began = time.monotonic()
        with offload.on_padding() if offload else nullcontext():
            runner.warm_up()
        logger.info("compiled and recorded every step size in %.1f s", time.monotonic() - began)

    info = EngineInfo(
        settings=replace(
            settings,
            context_length=context_length,
            max_total_tokens=sizes.pool_tokens,
            cpu_offload_gb=offload.stats().host_bytes / 2**30 if offload else settings.cpu_offload_gb,
            max_running_requests=shape.num_slots,
            chunked_prefill_size=shape.chunk_tokens,
            page_size=pools[0].page_tokens,
            speculative_num_steps=drafter.depth if drafter else None,
            disable_overlap_schedule=settings.disable_overlap_schedule or not shape.asynchronous,
        ),
        model_type=config.model_type,
        architectures=list(config.architectures or ()),
        vocab_size=config.vocab_size,
        max_request_tokens=sizes.max_request_tokens,
        weight_bytes=sizer.weight_bytes,
        cache_bytes=sizes.cache_bytes,
        fingerprint=fingerprint,
    )
    policy = (
        DepthPolicy(
            shape.num_slots,
            drafter.depth,
            len(drafter.stages()),
            looks_up=bool(drafter.lookup),
            cuts=not shape.asynchronous,
        )
        if drafter and settings.speculative_adaptive
        else None
    )
    ledger = Ledger(pools, sizes.num_pages, share_prefixes=not settings.disable_radix_cache)
    tokenizer_path = settings.tokenizer_path or str(planned.target.checkpoint.folder)
    return Parts(
        info,
        runner,
        Scheduler(ledger, sizes.limits, policy),
        Grammars(tokenizer_path, config.vocab_size, config.eos_token_id),
        offload,
    )


def _load(planned: Planned, ops: Ops, dtype: torch.dtype, room: Room, sizer: Sizer) -> Offload | None:
    began, layout = time.monotonic(), planned.target.layout
    planned.load_all_but_experts(ops, dtype, room)
    if spill := sizer.place_experts(room):
        logger.warning(
            "%s%d of %d experts (%s) stay in host memory, up to %d in a layer, and are read over the bus",
            "" if layout.world.is_alone else f"rank {layout.world.rank}: ",
            *(spill.total_on_host, sum(spill.num_experts), gigabytes(spill.host_bytes), max(spill.num_on_host)),
        )
    planned.load_experts(ops, dtype, spill)
    logger.info("weights: %s in %.1f s, on %s", gigabytes(sizer.weight_bytes), time.monotonic() - began, ops.hardware)
    if not spill:
        return None
    target, draft = (
        [cast(HousedExperts, layer.weight.value) for layer in plan.expert_layers]
        for plan in (planned.target, planned.draft)
    )
    return Offload(ops, target, draft, layout.ep_size)


def _fingerprint(settings: Settings, ops: Ops, checkpoint: Checkpoint) -> str:
    build = f"{__version__}+torch{torch.__version__.split('+')[0]}"
    hardware = re.sub(r"\W+", "_", ops.hardware.lower())
    formats = settings.dtype + ("+kv_fp8" if settings.kv_cache_dtype == "fp8_e4m3" else "")
    formats += "" if settings.quantization == "none" else f"+{settings.quantization}"
    formats += "+a16" if settings.disable_fp8_activations else ""
    layout = f"tp{settings.tp_size}ep{settings.ep_size}cp{settings.attn_cp_size}"
    layout += "+unfused" if settings.disable_shared_experts_fusion else ""
    return "-".join(["lockstep", build, ops.name, hardware, formats, layout, checkpoint.digest])
