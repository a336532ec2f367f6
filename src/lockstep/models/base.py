"""What the runner needs of a model."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from lockstep.layers.basic import Embedding, RmsNorm
from lockstep.layers.decoder import Block, run_blocks
from lockstep.layers.step import Step
from lockstep.models.config import ModelConfig
from lockstep.weights.plan import WeightPlan


class Model(Protocol):
    @property
    def config(self) -> ModelConfig: ...

    def forward(self, step: Step, out: Tensor) -> Tensor:
        """Run the step's rows, and write their final normalised states to `out`."""

    def logits(self, step: Step, hidden: Tensor, out: Tensor) -> Tensor:
        """Write the float32 logits of final states to `out`."""


class Decoder:
    """A model under the names that transformers uses: `model.embed_tokens`, `model.layers`, `model.norm`, `lm_head`."""

    def __init__(
        self,
        plan: WeightPlan,
        config: ModelConfig,
        blocks: Sequence[Block],
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        self.config = config
        vocab_size, hidden = config.vocab_size, config.hidden_size
        self.embedding = Embedding(plan, "model.embed_tokens", vocab_size, hidden)
        self._blocks = blocks
        self._norm = RmsNorm(plan, "model.norm", hidden, config.rms_norm_eps)
        self._head = self.embedding if config.tie_word_embeddings else Embedding(plan, "lm_head", vocab_size, hidden)
        self._embedding_scale, self._residual_scale, self._logit_scale = embedding_scale, residual_scale, logit_scale
        plan.ignore(lambda name: name == "lm_head.weight" or name.endswith(".rotary_emb.inv_freq"))
        ignore_layers(plan, "model.layers.", config.num_hidden_layers)

    def forward(self, step: Step, out: Tensor) -> Tensor:
        residual = step.buffer("residual", self.config.hidden_size, dtype=torch.float32)
        self.embedding.look_up(step, residual, self._embedding_scale)
        return run_blocks(step, self._blocks, self._norm, residual, out, self._residual_scale)

    def logits(self, step: Step, hidden: Tensor, out: Tensor) -> Tensor:
        return self._head.project(step, hidden, out, self._logit_scale)


def ignore_layers(plan: WeightPlan, prefix: str, num_layers: int) -> None:
    """Excuse the layers that an override has cut off, and the drafter's, which follow the checkpoint's last."""
    stored = plan.checkpoint.stored_config
    num_stored = stored.get("num_hidden_layers", num_layers) + (stored.get("num_nextn_predict_layers") or 0)
    prefixes = tuple(f"{prefix}{index}." for index in range(num_layers, num_stored))
    plan.ignore(lambda name: name.startswith(prefixes))
