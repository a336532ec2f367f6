"""The sizes and the FP8 format that the flags leave to the device."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch

from lockstep.models.config import ModelConfig
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.runner.shape import Shape
from lockstep.scheduler.scheduler import Limits
from lockstep.speculation.drafters.base import Drafter


@dataclass(frozen=True)
class DeviceDefaults:
    max_running_requests: int
    chunked_prefill_size: int
    min_recorded_rows: int  # Up to here a prompt's arithmetic takes less time than launching its ops from Python.
    asynchronous: bool


# Over NCCL, a CUDA graph of DP ranks sends every row to every rank. Above this, sending fewer pays for launches.
_MAX_PADDED_ROWS = 256
# A rank's share of a layer is launched more slowly than it runs, even for a default chunk beside decoding rows.
_MIN_RECORDED_ROWS_OF_A_SHARD = 8192 + 512
_MOST_REQUESTS = 1024  # By default, over all DP ranks. Scheduling more on rank 0 would take longer than their step.

DEVICE_DEFAULTS = {
    "cuda": DeviceDefaults(256, 8192, min_recorded_rows=4096, asynchronous=True),
    "cpu": DeviceDefaults(32, 512, min_recorded_rows=128, asynchronous=False),
}


def resolve_fp8_format(settings: Settings, device: torch.device) -> Settings:
    chip = getattr(torch.cuda.get_device_properties(device), "gcnArchName", "") if device.type == "cuda" else ""
    native: Literal["e4m3fn", "e4m3fnuz"] = "e4m3fnuz" if chip.startswith("gfx94") else "e4m3fn"
    if settings.fp8_format == "auto":
        return replace(settings, fp8_format=native)
    if settings.fp8_format != native and settings.kernel_backend == "cuda":
        raise SettingsError(f"--fp8-format {settings.fp8_format}: this GPU reads {native}")
    return settings


def moves_data_through_host(settings: Settings) -> bool:
    return settings.device == "cuda" and settings.dist_backend == "gloo" and settings.world_size > 1


def resolve_sizes(settings: Settings, config: ModelConfig, drafter: Drafter | None) -> tuple[Limits, Shape]:
    """The sizes that the flags ask for. The memory plan may lower them."""
    defaults = DEVICE_DEFAULTS[settings.device]
    context_length = settings.context_length or config.context_length
    if context_length > config.context_length:
        raise SettingsError(
            f"--context-length {context_length} is above the model's {config.context_length}; to go on regardless, "
            "raise max_position_embeddings with --json-model-override-args"
        )
    num_dp_ranks = settings.attn_dp_size  # They share out what the flags give, as in SGLang.
    num_requests = settings.max_running_requests or min(num_dp_ranks * defaults.max_running_requests, _MOST_REQUESTS)
    limits = Limits(
        num_slots=math.ceil(num_requests / num_dp_ranks),
        chunk_tokens=math.ceil((settings.chunked_prefill_size or defaults.chunked_prefill_size) / num_dp_ranks),
        depth=drafter.depth if drafter else 0,
        draft_rows=drafter.num_rows if drafter else 0,
    )
    return limits, Shape(
        num_slots=limits.num_slots,
        max_positions=min(context_length, settings.max_total_tokens or context_length) + limits.overshoot_tokens,
        chunk_tokens=limits.chunk_tokens,
        decode_rows=limits.decode_rows,
        max_recorded_rows=_max_recorded_rows(settings, limits),
        asynchronous=defaults.asynchronous,
    )


def _max_recorded_rows(settings: Settings, limits: Limits) -> int:
    if settings.disable_cuda_graph or settings.kernel_backend == "reference" or moves_data_through_host(settings):
        return 0
    if settings.cuda_graph_max_bs:
        return settings.cuda_graph_max_bs * (limits.depth + 1)
    if settings.device == "cuda" and settings.attn_dp_size > 1 and settings.disable_custom_all_reduce:
        return _MAX_PADDED_ROWS
    defaults = DEVICE_DEFAULTS[settings.device]
    most_verified = limits.num_slots * (limits.depth + 1) if defaults.asynchronous else 0
    if settings.device == "cuda" and settings.ranks_per_dp_rank > 1:
        return max(most_verified, _MIN_RECORDED_ROWS_OF_A_SHARD)
    return max(most_verified, defaults.min_recorded_rows)
