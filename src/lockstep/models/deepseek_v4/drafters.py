"""The two drafters that DeepSeek-V4's checkpoints bring. Either one is stored under `mtp.`."""

import torch
from torch import Tensor

from lockstep.layers.basic import Embedding, Linear, RmsNorm
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step, Tap
from lockstep.models.deepseek_v4.blocks import (
    NUM_STREAMS,
    SCALE_STYLE,
    Block,
    HyperBlock,
    Readout,
    run_hyper_blocks,
    window_rotary,
)
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v4.model import DeepseekV4, HyperModel, streams_buffer
from lockstep.models.drafting import holds_tensors
from lockstep.protocol.errors import CheckpointError
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan

_COPIES_OF_THE_TARGET = "emb.tok_emb.weight", "head.weight"  # The Base releases have them.


def find_own_drafter(checkpoint: Checkpoint, config: V4Config) -> str | None:
    if not config.num_nextn_predict_layers or not holds_tensors(checkpoint, "mtp.0."):
        return None
    if not config.dspark_block_size:
        return "NEXTN"
    is_whole = config.num_hidden_layers == config.num_stored_layers  # DSpark taps the last layers.
    return "DSPARK" if is_whole else None


class Mtp:
    """One more block, fed the next token and the four streams."""

    def __init__(self, plan: WeightPlan, config: V4Config, target: DeepseekV4) -> None:
        if config.dspark_block_size:
            raise CheckpointError(
                f"{plan.checkpoint.folder} has DSpark in place of MTP: use --speculative-algorithm DSPARK"
            )
        plan = plan.only("mtp.0")
        plan.scale_style = SCALE_STYLE
        plan.ignore_tensors(*_COPIES_OF_THE_TARGET)
        hidden = config.hidden_size
        self._enorm = RmsNorm(plan, "enorm", hidden, config.rms_norm_eps)
        self._hnorm = RmsNorm(plan, "hnorm", hidden, config.rms_norm_eps)
        self._e_proj = Linear(plan, hidden, {"e_proj": hidden}, float32=True)
        self._h_proj = Linear(plan, hidden, {"h_proj": hidden}, float32=True)
        self._block = HyperBlock(plan, config, window_rotary(plan, config))
        self._readout = Readout.with_own_connection(plan, config)
        self._target = target
        self.state_width = NUM_STREAMS * hidden
        self.tap: Tap | None = target.streams_tap

    def state_buffer(self, step: Step) -> Tensor:
        return streams_buffer(step, self._target.config.hidden_size)

    def remember(self, step: Step, state: Tensor) -> None:
        x = self._block.attention.read(step, self._join_in_place(step, state), None)
        self._block.heads.remember(step, step.spread(x))

    def forward(self, step: Step, state: Tensor) -> Tensor:
        run_hyper_blocks(step, [self._block], self._join_in_place(step, state))
        return step.spread(state)

    def read_out(self, step: Step, state: Tensor) -> Tensor:
        return self._readout(step, step.kept(state))

    def _join_in_place(self, step: Step, state: Tensor) -> Tensor:
        """Project each stream of the kept rows, and add the projection of the row's token. Returns those streams."""
        hidden = state.shape[2]
        streams = step.kept(state)
        normed = step.kept(step.buffer("mtp.normed", NUM_STREAMS, hidden)).flatten(0, 1)
        self._h_proj(step, self._hnorm(step, streams.flatten(0, 1), normed), streams.flatten(0, 1))
        embedded = self._target.embedding.look_up(step, step.buffer("embedded", hidden, dtype=torch.float32))
        token = self._enorm(step, step.kept(embedded), step.kept(step.buffer("mtp.token", hidden)))
        projected = self._e_proj(step, token, step.kept(embedded))
        step.ops.add(projected[:, None].expand_as(streams), streams)
        return streams


class Dspark:
    """A few blocks whose windows are made from the target's taps, and the heads that draw from their result."""

    remedy = "use NEXTN for its MTP layer"  # For a checkpoint without DSpark.
    markov_names = "markov_head.markov_w1", "markov_head.markov_w2"

    def __init__(self, plan: WeightPlan, config: V4Config, target: HyperModel, depth: int | None) -> None:
        folder = plan.checkpoint.folder
        if not config.dspark_block_size:
            raise CheckpointError(f"{folder} has no DSpark drafter (no dspark_block_size): {self.remedy}")
        taps = config.dspark_target_layer_ids
        valid_taps = set(taps) & set(range(target.config.num_hidden_layers))
        if not taps or len(valid_taps) < len(taps):
            raise CheckpointError(
                f"{folder}: dspark_target_layer_ids {list(taps)} are not distinct layers of the model"
            )
        if config.dspark_noise_token_id is None or config.dspark_noise_token_id >= config.vocab_size:
            raise CheckpointError(f"{folder}: dspark_noise_token_id is missing, or is outside the vocabulary")
        self.tap = target.means_tap(taps)
        self.block_size = config.dspark_block_size
        self.num_rows = max(depth or 0, self.block_size)
        self.noise_token = config.dspark_noise_token_id
        self._target = target

        plan = plan.only("mtp")
        plan.scale_style = SCALE_STYLE
        layers = [plan / index for index in range(config.num_dspark_stages)]
        for layer in layers:
            layer.ignore_tensors(*_COPIES_OF_THE_TARGET)
        first = layers[0]
        last = layers[-1]
        hidden = config.hidden_size
        rank = config.dspark_markov_rank
        rotary = window_rotary(plan, config)
        self._main_proj = Linear(first, len(taps) * hidden, {"main_proj": hidden})
        self._main_norm = RmsNorm(first, "main_norm", hidden, config.rms_norm_eps)
        self._blocks = [self.plan_stage(layer, config, rotary) for layer in layers]
        self._readout = self.plan_readout(last, config)
        w1_name, w2_name = self.markov_names
        self.markov_w1 = Embedding(last, w1_name, config.vocab_size, rank, replicated=True)
        self.markov_w2 = Embedding(last, w2_name, config.vocab_size, rank)
        self.confidence_head = Linear(last, hidden + rank, {"confidence_head.proj": 1}, published="dense", float32=True)

    def plan_stage(self, plan: WeightPlan, config: V4Config, rotary: Rotary) -> Block:
        return HyperBlock(plan, config, rotary, block_rows=self.num_rows)

    def plan_readout(self, plan: WeightPlan, config: V4Config) -> Readout:
        return Readout.with_own_connection(plan, config)

    def remember(self, step: Step, tapped: Tensor) -> None:
        context = self._main_norm(step, self._main_proj(step, tapped.flatten(1)))
        for block in self._blocks:
            block.heads.remember(step, context)

    def forward(self, step: Step) -> tuple[Tensor, Tensor]:
        streams = step.kept(streams_buffer(step, self._target.config.hidden_size))
        self._target.embed(step, streams)
        run_hyper_blocks(step, self._blocks, streams)
        states = self._readout.mixed(step, streams)
        return states, self._readout.norm(step, states)
