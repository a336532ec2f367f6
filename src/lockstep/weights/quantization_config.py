"""How a checkpoint says that it is quantised. Block FP8 is read, and anything else is refused by name."""

import json
from pathlib import Path

from lockstep.protocol.errors import CheckpointError
from lockstep.system.hub import read_json
from lockstep.weights.checkpoint import Checkpoint, effective_config

_SUPPORTED = "Lockstep reads unquantised weights, block FP8, and DeepSeek-V4's MXFP4 experts"
_BLOCK_SIZES = (32, 64, 128)
_ALLOWED_VALUES = {
    "activation_scheme": ("dynamic",),
    "fmt": ("e4m3",),
    "scale_fmt": ("ue8m0", "float"),
    "expert_dtype": ("fp4", "fp8"),
}
# These say which matrices are quantised, which their stored dtypes show too, or how another library holds them.
_REDUNDANT_KEYS = (
    "modules_to_not_convert",
    "modules_to_convert",
    "ignored_layers",
    "dequantize",
    "is_checkpoint_fp8_serialized",
)
# Older exports have no quantization_config, and only one of these files.
_FILES_OF_OTHER_METHODS = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ", "quant_cfg.json": "W4AFP8"}


def read_fp8_block(checkpoint: Checkpoint) -> tuple[int, int] | None:
    """The outputs and inputs that share an FP8 scale, or None if the checkpoint has no FP8 weights."""
    folder = checkpoint.folder
    _refuse_modelopt(folder / "hf_quant_config.json")
    config = effective_config(checkpoint).get("quantization_config")
    if config is None:
        for name, method in _FILES_OF_OTHER_METHODS.items():
            if (folder / name).exists():
                raise CheckpointError(f"{folder / name} declares {method} quantisation. {_SUPPORTED}")
        return None

    def unsupported(key: str, value: object) -> CheckpointError:
        return CheckpointError(f"{folder / 'config.json'}: {key} {json.dumps(value)} is not supported. {_SUPPORTED}")

    if not isinstance(config, dict):
        raise unsupported("quantization_config", config)
    if config.get("quant_algo"):
        raise unsupported("quantization_config.quant_algo", config["quant_algo"])
    if config.get("quant_method") != "fp8":
        raise unsupported("quantization_config.quant_method", config.get("quant_method"))
    for key, value in config.items():
        is_harmless = key in _REDUNDANT_KEYS or not value or value in _ALLOWED_VALUES.get(key, ())
        if key not in ("quant_method", "weight_block_size") and not is_harmless:
            raise unsupported(f"quantization_config.{key}", value)
    match config.get("weight_block_size"):
        case [int(outputs), int(inputs)] if outputs in _BLOCK_SIZES and inputs in _BLOCK_SIZES:
            return outputs, inputs
        case other:
            raise unsupported("quantization_config.weight_block_size", other)


def _refuse_modelopt(path: Path) -> None:
    """NVIDIA's exports may keep the original's quantization_config, and name their own method only in this file."""
    if not path.exists():
        return
    config = read_json(path)
    section = config.get("quantization")
    if isinstance(section, dict):
        config = section
    for key in ("quant_algo", "kv_cache_quant_algo"):
        if config.get(key):
            layers = json.dumps(config.get("quantized_layers"))
            detail = " (W4AFP8)" if "W4A8" in layers else ""
            raise CheckpointError(f"{path}: {key} {config[key]}{detail} is not supported. {_SUPPORTED}")
