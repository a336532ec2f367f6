"""NextN (MTP): the checkpoint's extra layer, run again on its own state for each further draft."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from lockstep.layers.step import Array, Step
from lockstep.models import deepseek_v3, deepseek_v4, refuse_eagle3
from lockstep.models.base import Model
from lockstep.protocol.errors import CheckpointError
from lockstep.speculation.drafters.base import Drafts, Observation, Stage
from lockstep.weights.plan import WeightPlan


class Layer(Protocol):
    """Its row at position i takes the state at i and token i + 1, and predicts token i + 2."""

    state_width: int

    def target_state(self, step: Step, hidden: Tensor) -> Tensor:
        """The state that the target's pass has left."""

    def state_buffer(self, step: Step) -> Tensor:
        """Where `forward` writes. It may also be its input."""

    def remember(self, step: Step, state: Tensor) -> None:
        """The part of `forward` that writes the rows' cache entries."""

    def forward(self, step: Step, state: Tensor) -> Tensor: ...

    def read_out(self, step: Step, state: Tensor) -> Tensor:
        """The input of the target's output head."""


class NextNDrafter:
    """Later rows read nothing of a row but its cache entries, so the layer runs in full only where it drafts."""

    observes = True

    def __init__(self, plan: WeightPlan, target: Model, depth: int, lookup: Stage | None) -> None:
        self.lookup = lookup
        self._layer = _plan_layer(plan, target)
        self._target = target
        self.depth = self.num_rows = depth
        self.carry_width = self._layer.state_width

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        rows, following = step.rows, step.buffer("nextn.tokens", dtype=torch.int32)
        state = self._layer.target_state(step, seen.hidden)

        def look_ahead(_: Array, out: Array, tokens: Array, slots: Array, positions: Array, *rest: Array) -> None:
            carried, states, run_slots, last_rows = rest
            out[:] = tokens[slots, positions + 1]
            carried[run_slots] = states[last_rows]

        carrying = self._carried(drafts, state), state.flatten(1), seen.slots, seen.last_rows
        step.glue(look_ahead, following, drafts.table.tokens, rows.slots, rows.positions, *carrying)
        self._layer.remember(replace(step, rows=replace(rows, tokens=following)), state)

    def stages(self) -> Sequence[Stage]:
        return [self._first] + [self._further] * (self.depth - 1)

    def _first(self, step: Step, drafts: Drafts) -> None:
        state = self._layer.state_buffer(step)

        def restore(_: Array, out: Array, carried: Array, slots: Array) -> None:
            out[:] = carried[slots]

        step.glue(restore, state.flatten(1), self._carried(drafts, state), step.rows.slots)
        self._further(step, drafts)

    def _further(self, step: Step, drafts: Drafts) -> None:
        positions = step.buffer("nextn.positions", dtype=torch.int32)

        def step_back(_: Array, out: Array, positions: Array) -> None:
            out[:] = positions - 1 + (positions == 0)

        step.glue(step_back, positions, step.rows.positions)
        shifted = replace(step, rows=replace(step.rows, positions=positions))
        state = self._layer.forward(shifted, self._layer.state_buffer(step))
        drafts.draw(step, self._target.logits(step, self._layer.read_out(step, state), drafts.logits[: len(state)]))

    def _carried(self, drafts: Drafts, state: Tensor) -> Tensor:
        return drafts.carried.view(state.dtype)[:, : self.carry_width]


def _plan_layer(plan: WeightPlan, target: Model) -> Layer:
    checkpoint, family = plan.checkpoint, target.config.model_type
    config = checkpoint.config
    refuse_eagle3(checkpoint)
    if config.get("dspark_block_size"):
        raise CheckpointError(f"{checkpoint.folder} has DSpark in place of MTP: use --speculative-algorithm DSPARK")
    if not config.get("num_nextn_predict_layers"):
        raise CheckpointError(
            f"{checkpoint.folder} has no NextN layer: use --speculative-algorithm NGRAM or STANDALONE"
        )
    if config.get("model_type") != family:
        raise CheckpointError(f"{checkpoint.folder} drafts for {config.get('model_type')}, but the model is {family}")
    plan.lookahead = 1
    if isinstance(target, deepseek_v4.DeepseekV4):
        return deepseek_v4.Mtp(plan.only("mtp.0"), target)
    if isinstance(target, deepseek_v3.DeepseekV3):
        index = checkpoint.stored_config.get("num_hidden_layers")
        standalone = index == 1 and not plan.has("model.layers.1.eh_proj.weight")
        return deepseek_v3.NextN(plan.only(f"model.layers.{0 if standalone else index}"), target)
    raise CheckpointError(f"NextN is not supported for {family}")
