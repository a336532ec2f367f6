"""From the target's final states to tokens: project the rows that sample, draw, and keep the drafts that match."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lockstep.layers.sampler import Sampler
from lockstep.layers.step import Step
from lockstep.models.base import Model
from lockstep.ops.transfer import upload
from lockstep.ops.types import Draws, Rows, SlotTable
from lockstep.runner.batch import Batch


class Verifier:
    """It owns the buffer of logits, which always holds this rank's slice of those of its latest call."""

    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        table: SlotTable,
        batch: Batch,
        hidden: Tensor,
        num_logit_rows: int,
        target_step: Callable[[Rows], Step],
    ) -> None:
        self.logits = torch.empty((num_logit_rows, sampler.width), device=hidden.device)
        self.normalizers = torch.empty(num_logit_rows, device=hidden.device)
        self._model = model
        self._sampler = sampler
        self._table = table
        self._batch = batch
        self._hidden = hidden
        self._target_step = target_step

    def verify(self, num_picks: int, *, masks: Tensor | None, truncates: bool) -> None:
        """`masks` has a row for every pick that a step can have."""
        batch = self._batch
        step = self._target_step(batch.picks.head(num_picks))
        if num_picks:
            picked = step.buffer("picked", self._hidden.shape[1])
            step.ops.pick(batch.runs, batch.rows.head(len(self._hidden)), self._hidden, step.rows, picked)
            logits = self._model.logits(step, picked, self.logits[:num_picks])
            draws = Draws(batch.drawn[:num_picks], batch.logprobs[:num_picks], self.normalizers[:num_picks])
            masks = None if masks is None else masks[:num_picks]
            self._sampler.draw(step, logits, draws, truncates=truncates, masks=masks)
        step.ops.accept(batch.runs, self._table, batch.drawn)

    def take_back(self, max_tokens: Mapping[int, int]) -> None:
        """After `verify`: let the runs of these indices keep only so many tokens. The rest go as rejected drafts do."""
        runs = self._batch.runs
        device = self.logits.device
        indices = upload(list(max_tokens), torch.int64, device)
        num_kept = upload(list(max_tokens.values()), torch.int32, device)
        changes = (num_kept - 1 - runs.num_accepted[indices]).clamp_(max=0)
        self._table.lengths[runs.slots[indices].long()] += changes

    def score(self, hidden: Tensor, tokens: Tensor, logprobs: Tensor) -> None:
        """Write the logprobs of given tokens, each after one of the final states `hidden`."""
        step = self._target_step(self._batch.rows.head(len(hidden)))
        logits = self._model.logits(step, hidden, self.logits[: len(hidden)])
        self._sampler.score(step, logits, Draws(tokens, logprobs, self.normalizers[: len(hidden)]))

    def whole_logits(self, rows: Tensor | slice) -> Tensor:
        """Some rows of the latest logits, for the whole vocabulary. Every rank calls this at once."""
        return self._sampler.whole_rows(self._target_step(self._batch.rows).ops, self.logits[rows])
