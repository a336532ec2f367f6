"""The model families, by config.json's `model_type`."""

from lockstep.models import deepseek_v3, deepseek_v4, deepseek_v41, llama
from lockstep.models.base import Model
from lockstep.models.family import Family
from lockstep.protocol.errors import CheckpointError
from lockstep.weights.checkpoint import Checkpoint, effective_config
from lockstep.weights.plan import WeightPlan

FAMILIES: dict[str, Family] = {
    "deepseek_v2": deepseek_v3.V2,
    "deepseek_v3": deepseek_v3.V3,
    "deepseek_v32": deepseek_v3.V32,
    "deepseek_v4": deepseek_v4.V4,
    "deepseek_v41": deepseek_v41.V41,
    "granitemoe": llama.GRANITE_MOE,
    "llama": llama.LLAMA,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_moe": llama.QWEN3_MOE,
}


def find_family(checkpoint: Checkpoint) -> Family:
    config = effective_config(checkpoint)
    if "eagle3" in str(config.get("architectures")).lower():
        raise CheckpointError(f"{checkpoint.folder} is an EAGLE3 drafter, which is not supported")
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"{checkpoint.folder}: the model_type {model_type} is not supported; these are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]


def plan_model(plan: WeightPlan) -> Model:
    """The checkpoint's model, with its weights declared in `plan` but not loaded."""
    checkpoint = plan.checkpoint
    family = find_family(checkpoint)
    config = family.read_config(checkpoint)
    if any("NextN" in name for name in config.architectures or ()):
        raise CheckpointError(
            f"{checkpoint.folder} is a NextN drafter: give it as --speculative-draft-model-path, with NEXTN"
        )
    return family.build(plan, config)
