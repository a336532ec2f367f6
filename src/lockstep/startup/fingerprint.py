"""`system_fingerprint`: a name for everything that a request's bits depend on."""

import re
import zlib

import torch

from lockstep import __version__
from lockstep.ops.interface import Ops
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.startup.declare import Models
from lockstep.weights.checkpoint import Checkpoint


def take_fingerprint(models: Models, ops: Ops) -> str:
    """Every rank calls this at once, after loading. Ranks that differ are refused."""
    fingerprint = _fingerprint(models.settings, ops, models.target.checkpoint)
    own = zlib.crc32((fingerprint + models.draft.checkpoint.digest).encode())
    if len(set(models.target.layout.world.poll(ops.device, own))) > 1:
        raise SettingsError(f"the ranks differ in their checkpoint, build or processor; this one is {fingerprint}")
    return fingerprint


def _fingerprint(settings: Settings, ops: Ops, checkpoint: Checkpoint) -> str:
    build = f"{__version__}+torch{torch.__version__.split('+')[0]}"
    hardware = re.sub(r"\W+", "_", ops.hardware.lower())
    formats = settings.dtype + ("+kv_fp8" if settings.kv_cache_dtype == "fp8_e4m3" else "")
    formats += "" if settings.quantization == "none" else f"+{settings.quantization}"
    formats += "+a16" if settings.disable_fp8_activations else ""
    layout = f"tp{settings.tp_size}ep{settings.ep_size}cp{settings.attn_cp_size}"
    layout += "+unfused" if settings.disable_shared_experts_fusion else ""
    return "-".join(["lockstep", build, ops.name, hardware, formats, layout, checkpoint.digest])
