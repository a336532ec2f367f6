"""Resolving each "auto" in the settings, from the device and the checkpoint."""

import logging
from dataclasses import dataclass, replace
from typing import Literal

import torch

from lockstep.models.config import ModelConfig
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.runner.shape import Shape
from lockstep.scheduler.scheduler import Limits
from lockstep.weights.plan import WeightPlan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceDefaults:
    max_running_requests: int
    chunked_prefill_size: int
    min_recorded_rows: int  # Up to here a prompt's arithmetic takes less time than launching its ops from Python.
    asynchronous: bool


DEVICE_DEFAULTS = {
    "cuda": DeviceDefaults(256, 8192, min_recorded_rows=4096, asynchronous=True),
    "cpu": DeviceDefaults(32, 512, min_recorded_rows=128, asynchronous=False),
}


def resolve_formats(settings: Settings, plan: WeightPlan, config: ModelConfig, device: torch.device) -> Settings:
    dtype, kv, fp8_format = settings.dtype, settings.kv_cache_dtype, settings.fp8_format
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
    chip = getattr(torch.cuda.get_device_properties(device), "gcnArchName", "") if device.type == "cuda" else ""
    native: Literal["e4m3fn", "e4m3fnuz"] = "e4m3fnuz" if chip.startswith("gfx94") else "e4m3fn"
    if fp8_format not in ("auto", native) and settings.kernel_backend == "cuda":
        raise SettingsError(f"--fp8-format {fp8_format}: this GPU reads {native}")
    return replace(settings, dtype=dtype, kv_cache_dtype=kv, fp8_format=native if fp8_format == "auto" else fp8_format)


def resolve_sizes(settings: Settings, config: ModelConfig, depth: int, draft_rows: int) -> tuple[Limits, Shape]:
    defaults, context_length = DEVICE_DEFAULTS[settings.device], settings.context_length or config.context_length
    if context_length > config.context_length:
        raise SettingsError(
            f"--context-length {context_length} is above the model's {config.context_length}; to go on regardless, "
            "raise max_position_embeddings with --json-model-override-args"
        )
    num_slots = settings.max_running_requests or defaults.max_running_requests
    limits = Limits(num_slots, settings.chunked_prefill_size or defaults.chunked_prefill_size, depth, draft_rows)
    through_host = settings.device == "cuda" and settings.dist_backend == "gloo" and settings.tp_size > 1
    if through_host:
        logger.warning("Gloo moves GPU data through the host, so there are no CUDA graphs")
    if settings.disable_cuda_graph or settings.kernel_backend == "reference" or through_host:
        max_recorded_rows = 0
    elif settings.cuda_graph_max_bs:
        max_recorded_rows = settings.cuda_graph_max_bs * (depth + 1)
    else:
        max_recorded_rows = num_slots * (depth + 1) if defaults.asynchronous else 0
        max_recorded_rows = max(max_recorded_rows, defaults.min_recorded_rows)
    return limits, Shape(
        num_slots=num_slots,
        max_positions=min(context_length, settings.max_total_tokens or context_length) + limits.overshoot_tokens,
        chunk_tokens=limits.chunk_tokens,
        decode_rows=limits.decode_rows,
        max_recorded_rows=max_recorded_rows,
        asynchronous=defaults.asynchronous,
    )
