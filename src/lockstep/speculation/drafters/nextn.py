"""NextN (MTP): the checkpoint's extra layer, run again on its own state for each further draft."""

from collections.abc import Sequence
from dataclasses import replace

from lockstep.layers.step import Step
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
        self.taps = [self._layer.tap] if self._layer.tap else []

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        state = seen.taps[self._layer.tap] if self._layer.tap else seen.hidden
        drafts.carry(step, state.flatten(1))
        self._layer.remember(replace(step, rows=replace(step.rows, tokens=seen.next_tokens)), state)

    def stages(self) -> Sequence[Stage]:
        return [self._first] + [self._further] * (self.depth - 1)

    def _first(self, step: Step, drafts: Drafts) -> None:
        drafts.restore(step, self._layer.state_buffer(step).flatten(1))
        self._further(step, drafts)

    def _further(self, step: Step, drafts: Drafts) -> None:
        """The layer takes the cursor's token at the position before it."""
        shifted = step.expanded("nextn.rows", shift=-1)
        state = self._layer.forward(shifted, self._layer.state_buffer(step))
        hidden = self._layer.read_out(step, state)
        drafts.draw(step, self._target.logits(step, hidden, drafts.logits[: len(state)]))


def _plan_layer(request: DrafterRequest) -> NextNLayer:
    plan = request.plan
    config = request.read_config_for_target()
    build = request.target_family.build_nextn
    if build is None or not config.num_nextn_predict_layers:
        others = "DSPARK" if build is None and request.target_family.build_dspark else "NGRAM or STANDALONE"
        raise CheckpointError(f"{plan.checkpoint.folder} has no NextN layer: use --speculative-algorithm {others}")
    plan.lookahead = 1
    return build(plan, config, request.target)
