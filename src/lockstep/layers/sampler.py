"""From logits to tokens and logprobs, when each rank has the logits of its own slice of the vocabulary.

Each rank surveys its slice, and only the surveys cross between ranks. Top-k, top-p and min-p *truncate* by a ranking of
all tokens, so a row that asks for one is first drawn from its whole logits, and the surveys then score that token. The
way that a row goes follows from its own request, and its normaliser is always that of the surveys.
"""

import math

import torch
from torch import Tensor

from lockstep.layers.step import Step
from lockstep.ops.footprint import round_up
from lockstep.ops.interface import Ops
from lockstep.ops.types import Draws, SlotTable, Surveyed
from lockstep.ops.workspace import SAMPLED_TOKENS
from lockstep.parallel.group import Group

_SURVEY_WORDS = 8
_MAX_GATHERED_ROWS = 32  # Of more, each rank draws only its own share.
_SHARE_UNIT = 4  # Rows, so that a share's tokens make an aligned message.


def tokens_per_rank(vocab_size: int, num_ranks: int) -> int:
    """The width of every rank's logits. The last rank's may end in unused columns."""
    return math.ceil(vocab_size / num_ranks)


class Sampler:
    def __init__(self, ranks: Group, vocab_size: int, table: SlotTable) -> None:
        self.width = tokens_per_rank(vocab_size, ranks.size)
        self.is_sliced = ranks.size > 1
        self._ranks = ranks
        self._vocab_size = vocab_size
        self._tokens = ranks.share(vocab_size, self.width).span
        self._table = table

    def draw(self, step: Step, logits: Tensor, out: Draws, *, truncates: bool, masks: Tensor | None = None) -> None:
        """As `Ops.sample` and then `Ops.score`. Without `truncates`, no row's request may truncate."""
        if not self.is_sliced:
            step.ops.sample(logits, self._table, step.rows, out.tokens, masks)
            step.ops.score(logits, out.tokens, out.logprobs, out.normalizers)
            return
        given = self._draw_from_whole_rows(step, logits, masks) if truncates else None
        self._conclude(
            step, logits, Surveyed(self._tokens.start, self._vocab_size, self._table, step.rows, masks, given), out
        )

    def score(self, step: Step, logits: Tensor, out: Draws) -> None:
        """As `Ops.score`, for the tokens that `out` holds already."""
        if not self.is_sliced:
            step.ops.score(logits, out.tokens, out.logprobs, out.normalizers)
            return
        self._conclude(step, logits, Surveyed(self._tokens.start, self._vocab_size, given=out.tokens), out)

    def whole_rows(self, ops: Ops, logits: Tensor) -> Tensor:
        """All ranks' `logits` side by side. The result is valid until the group's next collective."""
        return self._side_by_side(ops, self._ranks.gather(ops, logits)) if self.is_sliced else logits

    def _conclude(self, step: Step, logits: Tensor, surveyed: Surveyed, out: Draws) -> None:
        num_chunks = math.ceil(self.width / SAMPLED_TOKENS)
        surveys = step.buffer("sampler.surveys", num_chunks, _SURVEY_WORDS, dtype=torch.int32)
        step.ops.survey(logits[:, : len(self._tokens)], surveyed, surveys)
        step.ops.conclude(self._ranks.gather(step.ops, surveys), out)

    def _draw_from_whole_rows(self, step: Step, logits: Tensor, masks: Tensor | None) -> Tensor:
        ops = step.ops
        ranks = self._ranks
        num_rows = len(logits)
        drawn = step.buffer("sampler.drawn", dtype=torch.int32)
        if num_rows <= _MAX_GATHERED_ROWS:
            ops.sample(self.whole_rows(ops, logits), self._table, step.rows, drawn, masks)
            return drawn

        share_rows = round_up(math.ceil(num_rows / ranks.size), _SHARE_UNIT)
        shares = ranks.outgoing(logits.dtype, logits.device, ranks.size, share_rows, self.width)
        ops.copy(logits, shares.flatten(0, 1)[:num_rows])
        slices = ranks.all_to_all(ops, shares)
        own = slice(ranks.rank * share_rows, (ranks.rank + 1) * share_rows)
        rows = step.rows.part(own)
        if len(rows):
            whole = self._side_by_side(ops, slices[:, : len(rows)])
            ops.sample(whole, self._table, rows, drawn[: len(rows)], None if masks is None else masks[own])
        return ranks.gather(ops, drawn[:share_rows]).view(-1)[:num_rows]

    def _side_by_side(self, ops: Ops, slices: Tensor) -> Tensor:
        """[ranks, rows, width] to [rows, vocabulary]."""
        by_row = slices.transpose(0, 1)
        whole = self._ranks.outgoing(slices.dtype, slices.device, *by_row.shape)
        ops.copy(by_row, whole)
        return whole.flatten(1)[:, : self._vocab_size]
