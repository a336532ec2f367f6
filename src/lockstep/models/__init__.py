"""The model families, by config.json's `model_type`."""

from collections.abc import Callable

from lockstep.models import llama
from lockstep.models.base import Model
from lockstep.models.deepseek_v3 import DeepseekV3
from lockstep.models.deepseek_v4 import DeepseekV4
from lockstep.protocol.errors import CheckpointError
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan

_FAMILIES: dict[str, Callable[[WeightPlan], Model]] = {
    "deepseek_v2": DeepseekV3,
    "deepseek_v3": DeepseekV3,
    "deepseek_v32": DeepseekV3,
    "deepseek_v4": DeepseekV4,
    "granitemoe": llama.build,
    "llama": llama.build,
    "qwen2": llama.build,
    "qwen3": llama.build,
    "qwen3_moe": llama.build,
}


def refuse_eagle3(checkpoint: Checkpoint) -> None:
    if "eagle3" in str(checkpoint.config.get("architectures")).lower():
        raise CheckpointError(f"{checkpoint.folder} is an EAGLE3 drafter, which is not supported")


def plan_model(plan: WeightPlan) -> Model:
    """The checkpoint's model, with its weights declared in `plan` but not loaded."""
    config, folder = plan.checkpoint.config, plan.checkpoint.folder
    model_type, architectures = str(config.get("model_type")), str(config.get("architectures"))
    refuse_eagle3(plan.checkpoint)
    if "NextN" in architectures:
        raise CheckpointError(f"{folder} is a NextN drafter: give it as --speculative-draft-model-path, with NEXTN")
    if model_type not in _FAMILIES:
        name = "DeepSeek-V4.1 (deepseek_v41)" if model_type == "deepseek_v41" else f"the model_type {model_type}"
        raise CheckpointError(f"{folder}: {name} is not supported; these are: {', '.join(_FAMILIES)}")
    return _FAMILIES[model_type](plan)
