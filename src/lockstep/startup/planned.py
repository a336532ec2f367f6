"""A model and its drafter, from their declaration to loaded and checked weights."""

import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.experts.cells import cell_bytes
from lockstep.experts.pinned import pinned
from lockstep.models import plan_model
from lockstep.models.base import Model
from lockstep.ops.interface import Ops
from lockstep.parallel.layout import Layout
from lockstep.protocol.settings import Settings
from lockstep.runner.caches import CacheFormat
from lockstep.self_check.drafter import DrafterCheck
from lockstep.self_check.weights import check_weights
from lockstep.speculation.drafters import plan_drafter, resolve_algorithm
from lockstep.speculation.drafters.base import Drafter
from lockstep.startup.placement import Room, Spill
from lockstep.system.hub import find_model
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.loader import Loader
from lockstep.weights.plan import ExpertLayer, WeightPlan

_MAX_WEIGHT_SHARE = 0.9  # Of the free memory: a drafter that nobody asked for must leave room for a cache.
_MAX_OFFLOADING_WEIGHT_SHARE = 0.75  # And for staging.
_NUM_PINNING_THREADS = 4
_PROGRESS_SECONDS = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Planned:
    """A model and its drafter, declared and checked against their checkpoints."""

    settings: Settings
    target: WeightPlan
    model: Model
    draft: WeightPlan
    drafter: Drafter | None

    @classmethod
    def of(cls, settings: Settings, layout: Layout) -> "Planned":
        def plan(checkpoint: Checkpoint) -> WeightPlan:
            fuse = not settings.disable_shared_experts_fusion
            return WeightPlan(checkpoint, layout, fuse_shared_experts=fuse, quantization=settings.quantization)

        dummy, draft_path = settings.load_format == "dummy", settings.speculative_draft_model_path
        folder = find_model(settings.model_path, settings.revision, with_weights=not dummy)
        target = plan(Checkpoint(folder, settings.json_model_override_args, dummy=dummy))
        draft = plan(
            Checkpoint(find_model(draft_path, with_weights=not dummy), dummy=dummy) if draft_path else target.checkpoint
        )
        model = plan_model(target)
        target.check()
        automatic = settings.speculative_algorithm == "AUTO"
        settings = resolve_algorithm(settings, target.checkpoint)
        drafter = plan_drafter(settings, draft, model, target.checkpoint, automatic=automatic)
        if draft.weights:
            draft.check()
        return cls(settings, target, model, draft, drafter)

    @classmethod
    def within(cls, settings: Settings, layout: Layout, device: torch.device, room: Room) -> "Planned":
        """Without the drafter that AUTO found, if on any rank it does not fit."""
        planned = cls.of(settings, layout)
        if settings.speculative_algorithm != "AUTO" or not planned.draft.weights:
            return planned
        if all(layout.world.poll(device, planned._drafter_fits(room))):
            return planned
        logger.warning("the checkpoint's drafter does not fit in memory: serving with n-gram lookup instead")
        return cls.of(replace(planned.settings, speculative_algorithm="NGRAM"), layout)

    def _drafter_fits(self, room: Room) -> bool:
        """It may add to the experts on the host, but is never the reason that there are some."""
        dtype, ample = torch.bfloat16, room.device_bytes * _MAX_WEIGHT_SHARE
        if (weight_bytes := self.weight_bytes(dtype)) < ample:
            return True
        if not room.asked_bytes and self.target.loaded_bytes(dtype) < ample:
            return False
        on_host = room.most_on_host(self.weight_bytes(dtype, experts_only=True))
        return weight_bytes - on_host < room.device_bytes * _MAX_OFFLOADING_WEIGHT_SHARE

    def weight_bytes(self, dtype: torch.dtype, *, experts_only: bool = False) -> int:
        return sum(plan.loaded_bytes(dtype, experts_only=experts_only) for plan in (self.target, self.draft))

    def load_all_but_experts(self, ops: Ops, dtype: torch.dtype, room: Room) -> None:
        """First refuses weights that cannot fit."""
        if (weight_bytes := self.weight_bytes(dtype)) > room.device_bytes:
            room.check(ops.device, weight_bytes, self.weight_bytes(dtype, experts_only=True))
        for plan in self.target, self.draft:
            plan.load_all_but_experts(Loader(plan.checkpoint, ops, dtype))

    def measure_experts(self, ops: Ops, dtype: torch.dtype) -> Spill:
        """With none on the host. Only packing an expert tells its size."""
        layers = self._expert_layers(ops, dtype)
        return Spill([layer.count for layer, _ in layers], [cell_bytes(layer.read(by, 0)) for layer, by in layers])

    def load_experts(self, ops: Ops, dtype: torch.dtype, spill: Spill | None) -> None:
        """Host memory is pinned in other threads, for later layers while the earlier ones load."""
        layers, reported = self._expert_layers(ops, dtype), time.monotonic()
        shapes = zip(spill.num_on_host, spill.cell_bytes, strict=True) if spill else [(0, 0)] * len(layers)

        def pin(shape: tuple[int, int]) -> Tensor | None:
            return pinned(math.prod(shape), ops.device).view(shape) if shape[0] else None

        with ThreadPoolExecutor(_NUM_PINNING_THREADS) as threads, closing(threads.map(pin, shapes)) as hosts:  # type: ignore[type-var]
            for index, ((layer, loader), host) in enumerate(zip(layers, hosts, strict=True)):
                layer.load(replace(loader, host_cells=host))
                if time.monotonic() > reported + _PROGRESS_SECONDS:
                    logger.info("loaded %d of %d layers of experts", index + 1, len(layers))
                    reported = time.monotonic()
        for plan in self.target, self.draft:
            plan.checkpoint.close()

    def _expert_layers(self, ops: Ops, dtype: torch.dtype) -> list[tuple[ExpertLayer, Loader]]:
        plans = self.target, self.draft
        return [(layer, Loader(plan.checkpoint, ops, dtype)) for plan in plans for layer in plan.expert_layers]

    def check(self, ops: Ops, cache_format: CacheFormat) -> None:
        """Compare what was loaded with the checkpoints. Every rank calls this at once."""
        began, checkpoint = time.monotonic(), self.target.checkpoint
        for plan in (self.target, self.draft):
            check_weights(plan, ops, cache_format.dtype)
        if self.drafter and self.draft.weights:
            check = DrafterCheck(self.target, self.model, self.draft, self.drafter, ops, cache_format)
            check.run(lambda plan, model: plan_drafter(self.settings, plan, model, checkpoint))
        for plan in (self.target, self.draft):
            plan.checkpoint.close()
        logger.info("self-check: what was loaded matches the checkpoint (%.1f s)", time.monotonic() - began)
