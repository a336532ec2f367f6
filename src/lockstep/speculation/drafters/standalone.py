"""A small model of the same vocabulary, drafting for a large one."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from lockstep.layers.step import Step
from lockstep.models import plan_model
from lockstep.protocol.errors import CheckpointError
from lockstep.speculation.drafters.base import Drafts, Observation, Stage
from lockstep.speculation.drafters.request import DrafterRequest
from lockstep.system.hub import has_file, read_json


class StandaloneDrafter:
    """Past its own context length its drafts get worse, and nothing else happens: no table is indexed by position."""

    carry_width = 0
    observes = True
    lookup = None
    taps = ()

    def __init__(self, request: DrafterRequest) -> None:
        self._model = plan_model(request.plan)
        self.depth = request.chain_depth
        self.num_rows = self.depth
        _check_vocabulary(request, self._model.config.vocab_size)

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        self._forward(step)

    def stages(self) -> Sequence[Stage]:
        return [self._draft] * self.depth

    def _draft(self, step: Step, drafts: Drafts) -> None:
        drafts.draw(step, self._model.logits(step, self._forward(step), drafts.logits[: len(step.rows)]))

    def _forward(self, step: Step) -> Tensor:
        return self._model.forward(step, step.buffer("standalone.hidden", self._model.config.hidden_size))


def _check_vocabulary(request: DrafterRequest, vocab_size: int) -> None:
    folder = request.plan.checkpoint.folder
    target_folder = request.target_checkpoint.folder
    target_size = request.target.config.vocab_size
    if vocab_size != target_size:
        difference = f"{vocab_size} tokens against {target_size}"
    else:
        difference = _compare_tokenizers(folder / "tokenizer.json", target_folder / "tokenizer.json")
    if difference:
        raise CheckpointError(f"the vocabulary of the drafter {folder} is unlike that of {target_folder}: {difference}")


def _compare_tokenizers(drafter_file: Path, target_file: Path) -> str:
    """How their learned pieces differ, if they do. Added tokens may: those are markup, which drafters only guess."""
    if not has_file(drafter_file) or not has_file(target_file):
        return ""
    ours = _learned_pieces(drafter_file)
    theirs = _learned_pieces(target_file)
    if ours == theirs:
        return ""
    if isinstance(ours, dict) and isinstance(theirs, dict):  # A unigram model's is a list.
        for piece, token in theirs.items():
            if ours.get(piece) != token:
                return f"their tokenizers differ, first at {piece!r}"
    return "their tokenizers differ"


def _learned_pieces(file: Path) -> object:
    """Some vocabularies list the added tokens too, as that of a GGUF file does."""
    tokenizer = read_json(file)
    pieces = tokenizer.get("model", {}).get("vocab", {})
    if not isinstance(pieces, dict):
        return pieces
    added = {token.get("content") for token in tokenizer.get("added_tokens") or ()}
    return {piece: token for piece, token in pieces.items() if piece not in added}
