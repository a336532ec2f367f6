"""Loading the declared weights onto the device, and checking them there."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.experts.cells import cell_bytes
from lockstep.experts.numa import NumaPlace
from lockstep.experts.pinned import pinned
from lockstep.ops.interface import Ops
from lockstep.protocol.settings import Settings
from lockstep.runner.caches import CacheFormat
from lockstep.self_check.drafter import DrafterCheck
from lockstep.self_check.weights import check_weights
from lockstep.speculation.drafters import plan_drafter
from lockstep.startup.declare import Models
from lockstep.system.logs import reporting_progress
from lockstep.weights.audit import Audit
from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan
from lockstep.weights.weight import ExpertLayer

_NUM_PINNING_THREADS = 4

logger = logging.getLogger(__name__)


@torch.inference_mode()
def load_weights(models: Models, ops: Ops, num_on_host: Sequence[int], place: NumaPlace | None = None) -> None:
    """`num_on_host` says how many experts of each layer stay in host memory: the target's, then the drafter's.

    A second call reads the checkpoints again, into the memory of the first.
    """
    with ExitStack() as stack:
        loaders = [stack.enter_context(_open_loader(plan, ops, models.settings)) for plan in models.weight_plans]
        stack.enter_context(reporting_progress(lambda: _log_progress(models)))
        layers = []
        for plan, loader in zip(models.weight_plans, loaders, strict=True):
            plan.load_all_but_experts(loader)
            layers += [(layer, loader) for layer in plan.expert_layers]
        _load_experts(layers, num_on_host, ops.device, place)


def _log_progress(models: Models) -> None:
    weights = [weight for plan in models.weight_plans for weight in plan.weights]
    loaded_bytes = sum(source.nbytes for weight in weights if weight.value is not None for source in weight.sources)
    total_bytes = sum(source.nbytes for weight in weights for source in weight.sources)
    logger.info("loaded %d%% of the weights", 100 * loaded_bytes // total_bytes)


@contextmanager
def _open_loader(plan: WeightPlan, ops: Ops, settings: Settings) -> Iterator[Loader]:
    loader = Loader(plan.checkpoint, ops, getattr(torch, settings.dtype), moves_matrices=settings.has_releasable_memory)
    if plan.checkpoint.headers is None:  # Made-up weights are finite, and follow from the config.
        yield loader
        return
    with closing(plan.checkpoint), Audit() as audit:
        yield replace(loader, audit=audit)
    plan.digests.update(audit.digests)


def _load_experts(
    layers: Sequence[tuple[ExpertLayer, Loader]],
    num_on_host: Sequence[int],
    device: torch.device,
    place: NumaPlace | None,
) -> None:
    """Other threads pin the host memory of later layers while the earlier ones load."""

    def pin(count: int, size: int) -> Tensor | None:
        return pinned(count * size, device, place=place).view(count, size) if size else None

    # Only packing an expert tells the exact size of its cell.
    sizes = [
        cell_bytes(layer.read(loader, 0)) if count and not layer.is_loaded else 0
        for (layer, loader), count in zip(layers, num_on_host, strict=True)
    ]
    with ThreadPoolExecutor(_NUM_PINNING_THREADS) as threads, closing(threads.map(pin, num_on_host, sizes)) as hosts:  # type: ignore[type-var]
        for index, ((layer, loader), host) in enumerate(zip(layers, hosts, strict=True)):
            layer.load(replace(loader, host_cells=host, expert_layer=index, is_late_layer=layer.is_late))


def check_loaded(models: Models, ops: Ops, cache_format: CacheFormat) -> None:
    """Compare what was loaded with the checkpoints. Every rank calls this at once."""
    began = time.monotonic()
    for plan in models.weight_plans:
        check_weights(plan, ops, cache_format.dtype)
    if models.drafter and models.draft.weights:
        check = DrafterCheck(models.target, models.model, models.draft, models.drafter, ops, cache_format)
        check.run(lambda plan, model: plan_drafter(models.settings, plan, model, models.target.checkpoint))
    for plan in models.weight_plans:
        plan.checkpoint.close()
    logger.info("self-check: what was loaded matches the checkpoint (%.1f s)", time.monotonic() - began)
