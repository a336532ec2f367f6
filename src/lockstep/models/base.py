"""What the runner needs of a model, and the outline that most families share."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from lockstep.layers.basic import Embedding, RmsNorm
from lockstep.layers.decoder import DecoderBlock, run_blocks
from lockstep.layers.step import Step
from lockstep.models.config import ModelConfig
from lockstep.weights.plan import WeightPlan


class Model(Protocol):
    @property
    def config(self) -> ModelConfig: ...

    def forward(self, step: Step, out: Tensor) -> Tensor:
        """Run the step's rows, and write their final normalised states to `out`."""

    def logits(self, step: Step, hidden: Tensor, out: Tensor) -> Tensor:
        """Write the float32 logits of final states to `out`, for this rank's slice of the vocabulary."""


@runtime_checkable
class SplitModel(Protocol):
    """A model whose `forward` is these two parts. The streams of the second say which rows need it: `tail_tokens`."""

    skips_rows: bool  # False if every row is to run both.

    def forward_early(self, step: Step) -> None:
        """Leaves its results in the step's scratch."""

    def forward_late(self, step: Step, out: Tensor) -> Tensor:
        """`step` has the first rows of the step that `forward_early` has just run."""


class Decoder:
    """A model under the names that transformers uses: `model.embed_tokens`, `model.layers`, `model.norm`, `lm_head`."""

    def __init__(
        self,
        plan: WeightPlan,
        config: ModelConfig,
        blocks: Sequence[DecoderBlock],
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        self.config = config
        self.embedding = Embedding(plan, "model.embed_tokens", config.vocab_size, config.hidden_size)
        self._blocks = blocks
        self._norm = RmsNorm(plan, "model.norm", config.hidden_size, config.rms_norm_eps)
        if config.tie_word_embeddings:
            self._head = self.embedding
            plan.ignore_tensors("lm_head.weight")
        else:
            self._head = Embedding(plan, "lm_head", config.vocab_size, config.hidden_size)
        self._embedding_scale = embedding_scale
        self._residual_scale = residual_scale
        self._logit_scale = logit_scale
        plan.ignore(lambda name: name.endswith(".rotary_emb.inv_freq"))
        ignore_unused_layers(plan, "model.layers.", config)

    def forward(self, step: Step, out: Tensor) -> Tensor:
        residual = step.buffer("residual", self.config.hidden_size, dtype=torch.float32)
        self.embedding.look_up(step, residual, self._embedding_scale)
        return run_blocks(step, self._blocks, self._norm, residual, out, self._residual_scale)

    def logits(self, step: Step, hidden: Tensor, out: Tensor) -> Tensor:
        return self._head.project(step, hidden, out, self._logit_scale)


def ignore_unused_layers(plan: WeightPlan, prefix: str, config: ModelConfig) -> None:
    """Excuse the layers that an override has cut off, and the drafter's, which follow the checkpoint's last."""
    unused = range(config.num_hidden_layers, config.num_stored_layers + config.num_stored_nextn_layers)
    prefixes = tuple(f"{prefix}{index}." for index in unused)
    plan.ignore(lambda name: name.startswith(prefixes))
