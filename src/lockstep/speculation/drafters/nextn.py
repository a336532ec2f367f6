"""NextN (MTP): the checkpoint's extra layer, run again on its own state for each further draft."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.layers.step import Array, Step
from lockstep.models.drafting import NextNLayer
from lockstep.protocol.errors import CheckpointError
from lockstep.speculation.drafters.base import Drafts, Observation, Stage
from lockstep.speculation.drafters.request import DrafterRequest


class NextNDrafter:
    """Later rows read nothing of a row but its cache entries, so the layer runs in full only where it drafts."""

    observes = True

    def __init__(self, request: DrafterRequest) -> None:
        self._layer = _plan_layer(request)
        self._target = request.target
        self.lookup = request.lookup
        self.depth = request.chain_depth
        self.num_rows = self.depth
        self.carry_width = self._layer.state_width

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        rows = step.rows
        following = step.buffer("nextn.tokens", dtype=torch.int32)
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
        hidden = self._layer.read_out(step, state)
        drafts.draw(step, self._target.logits(step, hidden, drafts.logits[: len(state)]))

    def _carried(self, drafts: Drafts, state: Tensor) -> Tensor:
        return drafts.carried.view(state.dtype)[:, : self.carry_width]


def _plan_layer(request: DrafterRequest) -> NextNLayer:
    plan = request.plan
    config = request.read_config_for_target()
    build = request.target_family.build_nextn
    if build is None or not config.num_nextn_predict_layers:
        raise CheckpointError(
            f"{plan.checkpoint.folder} has no NextN layer: use --speculative-algorithm NGRAM or STANDALONE"
        )
    plan.lookahead = 1
    return build(plan, config, request.target)
