"""Declaring a model and its drafter from their checkpoints, and settling their number formats. Nothing is loaded."""

from dataclasses import dataclass, replace
from typing import Any

from lockstep.layers.routed_experts import choice_stream
from lockstep.models import find_family, plan_model
from lockstep.models.base import Model
from lockstep.models.config import ModelConfig
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.speculation.drafters import plan_drafter, resolve_algorithm
from lockstep.speculation.drafters.base import Drafter
from lockstep.startup.drafter_files import adopt_drafter, drafter_beside, refuse_drafter_as_model
from lockstep.startup.resolve import resolve_sizes
from lockstep.system.gguf_hub import is_stand_in
from lockstep.system.hub import find_model, is_folder, is_gguf
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan
from lockstep.weights.sources import open_checkpoint
from lockstep.weights.sources.safetensors import is_downloaded


@dataclass(frozen=True)
class Models:
    """A target model and its drafter, with the weights and cache streams that each has declared."""

    settings: Settings  # With the drafter and the number formats resolved.
    target: WeightPlan
    model: Model
    draft: WeightPlan
    drafter: Drafter | None

    @property
    def host_table_bytes(self) -> int:
        """Of this rank's part of Engram's tables."""
        return sum(plan.host_table_bytes for plan in self.weight_plans)

    @property
    def weight_plans(self) -> tuple[WeightPlan, WeightPlan]:
        return self.target, self.draft


def declare_models(settings: Settings, layout: Layout) -> Models:
    """Downloads the checkpoints if need be, and checks the declarations against their headers.

    Weights that are still on the hub are first declared from their config or GGUF header, so that a fault in it, in
    the other checkpoint or in the flags is refused before the download.
    """
    target, model = _declare_target(settings, layout, download=False)
    models = _add_drafter(settings, target, model, download=False)
    is_complete = all(_is_here(plan.checkpoint) for plan in models.weight_plans)
    if is_complete or settings.load_format == "dummy":
        return models

    if settings.device != "auto":
        resolve_sizes(models.settings, model.config, models.drafter)
    if not _is_here(target.checkpoint):
        target, model = _declare_target(settings, layout, download=True)
    return _add_drafter(settings, target, model, download=True)


def _declare_target(settings: Settings, layout: Layout, *, download: bool) -> tuple[WeightPlan, Model]:
    overrides = settings.json_model_override_args
    checkpoint = _open(settings, settings.model_path, settings.revision, overrides, download=download)
    refuse_drafter_as_model(checkpoint)
    find_family(checkpoint)  # An unknown model is reported before an unknown quantisation.
    # A row that skips layers chooses no experts in them.
    runs_all_layers = settings.disable_prefill_skipping or settings.enable_return_routed_experts
    plan = _new_plan(settings, checkpoint, layout, may_skip_rows=not runs_all_layers)
    model = plan_model(plan)
    if settings.enable_return_routed_experts:
        plan.stream(choice_stream(model.config))
    plan.check()
    return plan, model


def _add_drafter(settings: Settings, target: WeightPlan, model: Model, *, download: bool) -> Models:
    path = settings.speculative_draft_model_path
    revision = None
    if path is None:
        path = drafter_beside(settings, target.checkpoint, model.config)
        revision = settings.revision
    checkpoint = _open(settings, path, revision, {}, download=download) if path else target.checkpoint
    of_file = adopt_drafter(checkpoint, target.checkpoint) if path else None
    draft = _new_plan(settings, checkpoint, target.layout)
    automatic = settings.speculative_algorithm == "AUTO"
    settings = resolve_algorithm(settings, model, target.checkpoint, of_file)
    settings = replace(settings, speculative_draft_model_path=path)
    drafter = plan_drafter(settings, draft, model, target.checkpoint, automatic=automatic)
    if draft.weights:
        draft.check()
    return Models(_resolve_formats(settings, target, model.config), target, model, draft, drafter)


def _open(
    settings: Settings, path: str, revision: str | None, overrides: dict[str, Any], *, download: bool
) -> Checkpoint:
    """Without `download`, a dummy checkpoint or a GGUF header stands in for weights that are not on this machine."""
    folder = find_model(path, revision, with_weights=download)
    is_here = download or is_gguf(folder) or is_folder(path) or is_downloaded(folder)
    return open_checkpoint(folder, settings.load_format if is_here else "dummy", overrides)


def _is_here(checkpoint: Checkpoint) -> bool:
    return checkpoint.headers is not None and not is_stand_in(checkpoint.folder)


def _new_plan(settings: Settings, checkpoint: Checkpoint, layout: Layout, *, may_skip_rows: bool = False) -> WeightPlan:
    return WeightPlan(
        checkpoint,
        layout,
        fuse_shared_experts=not settings.disable_shared_experts_fusion,
        quantization=settings.quantization,
        integer_experts=settings.integer_experts,
        tokenizer_path=settings.tokenizer_path,
        may_skip_rows=may_skip_rows,
    )


def _resolve_formats(settings: Settings, plan: WeightPlan, config: ModelConfig) -> Settings:
    family = find_family(plan.checkpoint)
    settings = replace(settings, page_size=settings.page_size or family.page_tokens)
    if settings.dtype == "auto":
        stored: Any = config.dtype if config.dtype in ("float16", "float32") else "bfloat16"
        settings = replace(settings, dtype=stored)
    if settings.kv_cache_dtype == "auto" and settings.dtype != "float32":
        settings = replace(settings, kv_cache_dtype=family.kv_cache_dtype)

    if settings.kv_cache_dtype == "fp8_e4m3" and not any(stream.fp8_channels for stream in plan.streams):
        raise SettingsError(f"--kv-cache-dtype fp8_e4m3 is for the DeepSeek families, not for {config.model_type}")
    if settings.kv_cache_dtype == "fp4_e2m1" and family.kv_cache_dtype != "fp4_e2m1":
        raise SettingsError(f"--kv-cache-dtype fp4_e2m1 is for DeepSeek-V4.1, not for {config.model_type}")
    if settings.kv_cache_dtype == "bfloat16" and settings.dtype != "bfloat16":
        raise SettingsError(f"--kv-cache-dtype bfloat16 needs --dtype bfloat16, not {settings.dtype}")
    if settings.integer_experts and not any(map(plan.has_mxfp4, plan.expert_layers)):
        raise SettingsError(
            "--integer-experts is for routed experts in MXFP4 safetensors, and this model has none: drop the flag. "
            "A GGUF file's quantised experts are multiplied in integers anyway"
        )
    block_type = next((source.block_type for source in plan.sources if source.block_type), None)
    if block_type and settings.quantization != "none":
        raise SettingsError(
            f"--quantization {settings.quantization}: the file is in {block_type} already; drop the flag"
        )
    if plan.fp8_block is None:
        return settings
    if settings.quantization not in ("none", "fp8"):
        raise SettingsError(f"--quantization {settings.quantization}: the checkpoint is in FP8 already; drop the flag")
    return replace(settings, quantization="none")
