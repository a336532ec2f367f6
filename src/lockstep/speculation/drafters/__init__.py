"""The drafters, by `--speculative-algorithm`."""

from dataclasses import replace

from lockstep.models.base import Model
from lockstep.protocol.settings import Settings
from lockstep.speculation.drafters.base import Drafter
from lockstep.speculation.drafters.dspark import DsparkDrafter
from lockstep.speculation.drafters.nextn import NextNDrafter
from lockstep.speculation.drafters.ngram import Lookup, NgramDrafter
from lockstep.speculation.drafters.standalone import StandaloneDrafter
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan


def plan_drafter(
    settings: Settings, plan: WeightPlan, target: Model, target_checkpoint: Checkpoint, *, automatic: bool = False
) -> Drafter | None:
    """The drafter that `settings` name, with its weights and streams declared in `plan`.

    One that AUTO found, and whose depth adapts, is mixed with lookup.
    """
    matches = settings.speculative_ngram_min_match, settings.speculative_ngram_max_match
    lookup = Lookup(*matches, has_rival=True) if automatic and settings.speculative_adaptive else None
    depth = settings.speculative_num_steps
    chain = depth or (7 if settings.speculative_adaptive else 3)  # Each draft of a chain costs a pass.
    match settings.speculative_algorithm:
        case "AUTO":
            raise AssertionError("see resolve_algorithm")
        case "NONE":
            return None
        case "NGRAM":
            return NgramDrafter(depth or 7, Lookup(*matches, has_rival=False))
        case "NEXTN":
            return NextNDrafter(plan, target, chain, lookup)
        case "STANDALONE":
            return StandaloneDrafter(plan, target, target_checkpoint, chain)
        case "DSPARK":
            return DsparkDrafter(plan, target, depth, lookup)


def resolve_algorithm(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """AUTO is the checkpoint's own drafter, or else n-gram lookup. Its depth adapts unless one is given."""
    if settings.speculative_algorithm != "AUTO":
        return settings
    config, names = checkpoint.stored_config, checkpoint.headers
    adaptive = settings.speculative_adaptive or settings.speculative_num_steps is None
    settings = replace(settings, speculative_adaptive=adaptive, speculative_algorithm="NGRAM")
    # Some copies of a model keep the config's word for a drafter but drop its tensors.
    prefixes = "mtp.0.", f"model.layers.{config.get('num_hidden_layers')}."
    if not config.get("num_nextn_predict_layers") or (
        names is not None and not any(n.startswith(prefixes) for n in names)
    ):
        return settings
    if not config.get("dspark_block_size"):
        return replace(settings, speculative_algorithm="NEXTN")
    whole = "num_hidden_layers" not in settings.json_model_override_args  # DSpark taps the last layers.
    return replace(settings, speculative_algorithm="DSPARK") if whole else settings
