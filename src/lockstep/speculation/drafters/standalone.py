"""A small model of the same vocabulary, drafting for a large one."""

from collections.abc import Sequence

from torch import Tensor

from lockstep.layers.step import Step
from lockstep.models import plan_model
from lockstep.models.base import Model
from lockstep.protocol.errors import CheckpointError
from lockstep.speculation.drafters.base import Drafts, Observation, Stage
from lockstep.system.hub import read_json
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan


class StandaloneDrafter:
    """Past its own context length its drafts get worse, and nothing else happens: no table is indexed by position."""

    carry_width = 0
    observes = True
    lookup = None

    def __init__(self, plan: WeightPlan, target: Model, target_checkpoint: Checkpoint, depth: int) -> None:
        self._model = plan_model(plan)
        self.depth = self.num_rows = depth
        ours, theirs = self._model.config.vocab_size, target.config.vocab_size
        difference = (
            f"{ours} tokens against {theirs}"
            if ours != theirs
            else _first_difference(plan.checkpoint, target_checkpoint)
        )
        if difference:
            raise CheckpointError(
                f"the vocabulary of the drafter {plan.checkpoint.folder} is unlike that of {target_checkpoint.folder}: "
                + difference
            )

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        self._forward(step)

    def stages(self) -> Sequence[Stage]:
        return [self._draft] * self.depth

    def _draft(self, step: Step, drafts: Drafts) -> None:
        drafts.draw(step, self._model.logits(step, self._forward(step), drafts.logits[: len(step.rows)]))

    def _forward(self, step: Step) -> Tensor:
        return self._model.forward(step, step.buffer("standalone.hidden", self._model.config.hidden_size))


def _first_difference(drafter: Checkpoint, target: Checkpoint) -> str:
    """Compares the tokenizers' learned pieces. Added tokens may differ: those are markup, which drafters only guess."""
    paths = [checkpoint.folder / "tokenizer.json" for checkpoint in (drafter, target)]
    if not all(path.exists() for path in paths):
        return ""
    ours, theirs = (read_json(path).get("model", {}).get("vocab", {}) for path in paths)
    if ours == theirs:
        return ""
    piece = next(
        (piece for piece in theirs if piece not in ours or (isinstance(ours, dict) and ours[piece] != theirs[piece])),
        None,
    )
    return "their tokenizers differ" + ("" if piece is None else f", first at {piece!r}")
