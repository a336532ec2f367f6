"""What a drafter is built from."""

from dataclasses import dataclass

from lockstep.models import find_family
from lockstep.models.base import Model
from lockstep.models.config import ModelConfig
from lockstep.models.family import Family
from lockstep.protocol.errors import CheckpointError
from lockstep.protocol.settings import Settings
from lockstep.speculation.drafters.base import Lookup
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan

DEFAULT_DEPTH = 7
_DEFAULT_FIXED_CHAIN_DEPTH = 3


@dataclass(frozen=True, kw_only=True)
class DrafterRequest:
    settings: Settings
    plan: WeightPlan  # For the drafter's weights and streams. Its checkpoint may be the target's.
    target: Model
    target_checkpoint: Checkpoint
    lookup: Lookup | None  # To mix with its own proposals.

    @property
    def chain_depth(self) -> int:
        """For a drafter that takes a pass for each draft."""
        default = DEFAULT_DEPTH if self.settings.speculative_adaptive else _DEFAULT_FIXED_CHAIN_DEPTH
        return self.settings.speculative_num_steps or default

    @property
    def target_family(self) -> Family:
        return find_family(self.target_checkpoint)

    def read_config_for_target(self) -> ModelConfig:
        """The config of a drafter that takes the target's states, embedding and head, and so must fit them."""
        checkpoint = self.plan.checkpoint
        config = find_family(checkpoint).read_config(checkpoint)
        target = self.target.config
        if config.model_type != target.model_type:
            raise CheckpointError(
                f"{checkpoint.folder} drafts for {config.model_type}, but the model is {target.model_type}"
            )
        for key in ("hidden_size", "vocab_size"):
            if getattr(config, key) != getattr(target, key):
                raise CheckpointError(
                    f"{checkpoint.folder} has {key} {getattr(config, key)}, but the model has {getattr(target, key)}"
                )
        return config
