"""All that the rest of Lockstep knows about a family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lockstep.models.base import Model
from lockstep.models.config import ModelConfig, read_config
from lockstep.models.drafting import DsparkNetwork, NextNLayer
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan


@dataclass(frozen=True, kw_only=True)
class Family:
    """Each function is given an instance of `config`. A drafter's is that of the drafter's own checkpoint."""

    config: type[ModelConfig]
    build: Callable[[WeightPlan, Any], Model]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For missing keys, as transformers has them.
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp4_e2m1"] = "auto"  # "auto" is the model's dtype.
    page_tokens: int | None = None  # None is the smallest page that suits its streams.

    # The drafters that its checkpoints may bring. The third argument is the target.
    build_nextn: Callable[[WeightPlan, Any, Any], NextNLayer] | None = None
    build_dspark: Callable[[WeightPlan, Any, Any, int | None], DsparkNetwork] | None = None
    # The `--speculative-algorithm` for the drafter that this checkpoint holds, if it holds one.
    find_own_drafter: Callable[[Checkpoint, Any], str | None] = lambda checkpoint, config: None

    def read_config(self, checkpoint: Checkpoint) -> ModelConfig:
        return read_config(checkpoint, self.config, self.defaults)
