"""DSpark: a few V4 blocks draft a whole block of tokens at once, and a Markov head chains them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.layers.basic import Embedding, Linear, RmsNorm
from lockstep.layers.step import Array, Step
from lockstep.models.base import Model
from lockstep.models.deepseek_v4 import SCALE_STYLE, Block, DeepseekV4, Readout, run_blocks
from lockstep.models.deepseek_v4_config import V4Config
from lockstep.ops.types import Rows
from lockstep.protocol.errors import CheckpointError
from lockstep.speculation.drafters.base import Drafts, Observation, Stage
from lockstep.weights.plan import WeightPlan

_DEFAULT_NUM_STAGES = 3


class DsparkDrafter:
    """The block's rows see one another, so below the trained size the whole block still runs and fewer are drawn.

    Their window entries lie past the committed length, where `observe` later writes the real ones.
    """

    carry_width = 0
    observes = True

    def __init__(self, plan: WeightPlan, target: Model, depth: int | None, lookup: Stage | None) -> None:
        folder = plan.checkpoint.folder
        if not isinstance(target, DeepseekV4):
            raise CheckpointError(f"DSpark is supported for DeepSeek-V4, not for {target.config.model_type}")
        own, config = plan.checkpoint.parse_config(V4Config), target.config
        if not own.dspark_block_size:
            raise CheckpointError(f"{folder} has no DSpark drafter (no dspark_block_size): use NEXTN for its MTP layer")
        taps = own.dspark_target_layer_ids
        if not taps or not set(taps) <= set(range(config.num_hidden_layers)) or len(set(taps)) < len(taps):
            raise CheckpointError(
                f"{folder}: dspark_target_layer_ids {list(taps)} are not distinct layers of the model"
            )
        if own.dspark_noise_token_id >= config.vocab_size:
            raise CheckpointError(f"{folder}: dspark_noise_token_id is outside the vocabulary")
        target.tapped_layers = taps
        self.lookup = lookup
        self.depth = depth or own.dspark_block_size
        self.num_rows = max(self.depth, own.dspark_block_size)
        self._target, self._noise_token = target, own.dspark_noise_token_id

        plan.scale_style = SCALE_STYLE
        hidden, rank, mtp = config.hidden_size, own.dspark_markov_rank, plan.only("mtp")
        stages = [mtp / index for index in range(own.n_mtp_layers or _DEFAULT_NUM_STAGES)]
        self._main_proj = Linear(stages[0], len(taps) * hidden, {"main_proj": hidden})
        self._main_norm = RmsNorm(stages[0], "main_norm", hidden, config.rms_norm_eps)
        self._blocks = [Block(stage, config, target.rotary, block=self.num_rows) for stage in stages]
        self._readout = Readout(stages[-1], config)
        self._markov_w1 = Embedding(stages[-1], "markov_head.markov_w1", config.vocab_size, rank, replicated=True)
        self._markov_w2 = Embedding(stages[-1], "markov_head.markov_w2", config.vocab_size, rank, replicated=True)
        self._confidence = Linear(
            stages[-1], hidden + rank, {"confidence_head.proj": 1}, published="dense", float32=True
        )

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        context = self._main_norm(step, self._main_proj(step, self._target.taps(step).flatten(1)))
        for block in self._blocks:
            block.attention.remember(step, context)

    def stages(self) -> Sequence[Stage]:
        return [self._propose]

    def _propose(self, step: Step, drafts: Drafts) -> None:
        num_slots, wide = len(step.rows), self._block_step(step)
        streams = self._target.embed(wide)
        run_blocks(wide, self._blocks, streams)
        states = self._readout.mixed(wide, streams)
        logits = self._target.logits(wide, self._readout.norm(wide, states), drafts.logits[: len(states)])
        biased = drafts.logits[len(states) :][:num_slots]
        states, logits = (tensor.view(num_slots, self.num_rows, -1) for tensor in (states, logits))
        for index in range(self.depth):
            self._draw(step, drafts, states[:, index], logits[:, index], biased)

    def _block_step(self, step: Step) -> Step:
        """For each cursor, its token and then noise tokens."""
        cursor, size = step.rows, self.num_rows
        fields = [step.scratch.take(f"dspark.rows.{i}", len(cursor) * size, (), torch.int32) for i in range(4)]

        def lay_out(_: Array, index: Array, slot: Array, position: Array, token: Array, *out: Array) -> None:
            slots, positions, tokens, offsets = out
            slots[:], offsets[:] = slot, index * (slot >= 0)
            positions[:] = position + offsets
            tokens[:, :1], tokens[:, 1:] = token, self._noise_token

        columns = (field[:, None] for field in (cursor.slots, cursor.positions, cursor.tokens))
        index = torch.arange(size, device=cursor.slots.device)
        step.glue(lay_out, index, *columns, *(field.view(-1, size) for field in fields))
        return replace(step, rows=Rows(*fields))

    def _draw(self, step: Step, drafts: Drafts, state: Tensor, logits: Tensor, biased: Tensor) -> None:
        hidden, rank = state.shape[1], self._markov_w1.width
        joined = step.buffer("dspark.joined", hidden + rank)
        previous = self._markov_w1.look_up(step, step.buffer("dspark.previous", rank, dtype=torch.float32))
        step.copy(state, joined[:, :hidden])
        self._markov_w2.project(step, step.copy(previous, joined[:, hidden:]), biased)

        def add_logits() -> None:
            biased.add_(logits)

        step.ops.glue(add_logits)
        drafts.draw(step, biased, self._confidence(step, joined)[:, 0])
