"""The memory plan of a server that has not been started, from config.json alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CapacityError, SettingsError
from lockstep.protocol.settings import Settings
from lockstep.startup.declare import Models, declare_models
from lockstep.startup.device import place_rank, resolve_device
from lockstep.startup.memory.budget import MemoryBudget
from lockstep.startup.memory.fit import fit_models
from lockstep.startup.memory.plan import MemoryPlan
from lockstep.startup.memory.planner import is_cramped, weights_of

_USUAL_TP_SIZES = 2, 4, 8, 16, 32, 64


@dataclass(frozen=True)
class Forecast:
    """For rank 0, which takes the largest share of whatever does not divide evenly."""

    models: Models
    budget: MemoryBudget
    plan: MemoryPlan | None
    failure: str | None = None  # Why there is no plan.

    @property
    def all_weight_bytes(self) -> int:
        """With no expert on the host."""
        other_bytes, experts = weights_of(self.models)
        return other_bytes + experts.expert_bytes

    @property
    def needs_more_gpus(self) -> bool:
        return self.plan is None or is_cramped(self.plan, self.models.settings)


class _Unconnected:
    """The transport of a rank that is only planned."""

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        raise AssertionError("planning sends nothing")

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        raise AssertionError("planning sends nothing")

    def all_to_all_rows(self, rows: Tensor, out: Tensor, num_sent: Sequence[int], num_received: Sequence[int]) -> None:
        raise AssertionError("planning sends nothing")


def forecast(settings: Settings, gpu_bytes: int | None) -> Forecast:
    """On GPUs of `gpu_bytes` each, or else on this machine's device as it is now."""
    settings = replace(settings, load_format="dummy")
    settings = resolve_device(settings) if gpu_bytes is None else _on_gpus(settings)
    layout = Layout.of(settings, 0, lambda name, members: _Unconnected()) if settings.tp_size > 1 else Layout()
    if gpu_bytes is None:
        budget = MemoryBudget.measure(*place_rank(settings, 0), settings.ranks_per_node)
    else:
        budget = MemoryBudget.of_gpu(gpu_bytes)
    if budget.is_dedicated:
        budget = budget.after_joining(sum(not group.is_alone for group in layout.groups))
    try:
        with torch.inference_mode():
            models, plan = fit_models(settings, layout, budget)
    except CapacityError as error:
        if settings.speculative_algorithm == "AUTO":  # The last attempt was without the checkpoint's drafter.
            settings = replace(settings, speculative_algorithm="NGRAM", speculative_draft_model_path=None)
        return Forecast(declare_models(settings, layout), budget, None, str(error))
    return Forecast(models, budget, plan)


def suggest_tp_size(current: Forecast) -> int | None:
    """The least usual number of such GPUs that holds the same models without being cramped, if more of them help."""
    settings = current.models.settings
    for tp_size in _USUAL_TP_SIZES:
        divisors = settings.ep_size, settings.attn_cp_size * settings.attn_dp_size
        if tp_size <= settings.tp_size or any(tp_size % divisor for divisor in divisors):
            continue
        if current.all_weight_bytes * settings.tp_size // tp_size > 2 * current.budget.total_bytes:
            continue  # Far too few, which saves declaring the model again.
        wider = replace(settings, tp_size=tp_size, nnodes=1, node_rank=0, cpu_offload_gb=0)
        try:
            if not forecast(wider, current.budget.total_bytes).needs_more_gpus:
                return tp_size
        except SettingsError:  # The model cannot be cut so finely.
            return None
    return None


def _on_gpus(settings: Settings) -> Settings:
    if "cpu" in (settings.device, settings.kernel_backend):
        raise SettingsError("--gpu plans for a GPU: drop it, or the flag that asks for the CPU")
    return replace(
        settings,
        device="cuda",
        kernel_backend="cuda" if settings.kernel_backend == "auto" else settings.kernel_backend,
        dist_backend="nccl" if settings.dist_backend == "auto" else settings.dist_backend,
    )
