"""Declaring a model and its drafter from their checkpoints, and settling their number formats. Nothing is loaded."""

from dataclasses import dataclass, replace

from lockstep.models import plan_model
from lockstep.models.base import Model
from lockstep.models.config import ModelConfig
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.speculation.drafters import plan_drafter, resolve_algorithm
from lockstep.speculation.drafters.base import Drafter
from lockstep.system.hub import find_model
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan


@dataclass(frozen=True)
class Models:
    """A target model and its drafter, with the weights and cache streams that each has declared."""

    settings: Settings  # With the drafter and the number formats resolved.
    target: WeightPlan
    model: Model
    draft: WeightPlan
    drafter: Drafter | None

    @property
    def weight_plans(self) -> tuple[WeightPlan, WeightPlan]:
        return self.target, self.draft


def declare_models(settings: Settings, layout: Layout) -> Models:
    """Downloads the checkpoints if need be, and checks the declarations against their headers."""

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
    return Models(_resolve_formats(settings, target, model.config), target, model, draft, drafter)


def _resolve_formats(settings: Settings, plan: WeightPlan, config: ModelConfig) -> Settings:
    dtype, kv = settings.dtype, settings.kv_cache_dtype
    if dtype == "auto":
        stored = plan.checkpoint.config.get("dtype") or plan.checkpoint.config.get("torch_dtype")
        dtype = stored if stored in ("float16", "float32") else "bfloat16"
    if kv == "auto" and config.model_type == "deepseek_v4" and dtype != "float32":
        kv = "fp8_e4m3"  # V4 was trained with its cache so rounded.
    if kv == "fp8_e4m3" and not any(stream.fp8_channels for stream in plan.streams):
        raise SettingsError(f"--kv-cache-dtype fp8_e4m3 is for the DeepSeek families, not for {config.model_type}")
    if kv == "bfloat16" and dtype != "bfloat16":
        raise SettingsError(f"--kv-cache-dtype bfloat16 needs --dtype bfloat16, not {dtype}")
    if settings.quantization not in (plan.quantization, "fp8"):
        raise SettingsError(f"--quantization {settings.quantization}: the checkpoint is in FP8 already; drop the flag")
    if plan.quantization == "none":
        settings = replace(settings, quantization="none")
    return replace(settings, dtype=dtype, kv_cache_dtype=kv)
