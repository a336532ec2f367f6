"""The logprobs that only some requests ask for: those of the prompt, of the top tokens and of named tokens."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.ops.transfer import download, upload
from lockstep.ops.types import SlotTable
from lockstep.protocol.messages import LogprobQuery
from lockstep.protocol.step_plan import Run
from lockstep.runner.batch import Batch
from lockstep.runner.readback import Details, Extras, ScoredRows
from lockstep.runner.replay import buckets
from lockstep.runner.verifier import Verifier
from lockstep.sampling.logprobs import describe

DESCRIBED_ROWS = 64  # At a time: ranking takes several 64-bit copies of each row's logits.


class ExtraLogprobs:
    """This work is not recorded. It leaves host tensors in a step's `Extras`."""

    def __init__(self, verifier: Verifier, table: SlotTable, batch: Batch, hidden: Tensor, max_rows: int) -> None:
        """`max_rows` of a prompt are scored at a time."""
        self._verifier = verifier
        self._table = table
        self._batch = batch
        self._hidden = hidden
        self._max_rows = max_rows
        self._device = hidden.device

    def warm_up(self) -> None:
        query = LogprobQuery(num_top=1, token_ids=(0,))
        for num_rows in buckets(self._max_rows):
            self._score_rows(self._batch.runs.row_starts[:1].repeat(num_rows), query)

    def score_prompts(self, runs: Sequence[Run], extras: Extras) -> None:
        """Call this after the target's pass and before the verifier, whose logits it would overwrite."""
        for index, run in enumerate(runs):
            scored = run.scored
            for start in range(scored.start, scored.stop, self._max_rows):
                offsets = torch.arange(start, min(start + self._max_rows, scored.stop), device=self._device)
                row_indices = self._batch.runs.row_starts[index] + offsets
                extras.prompts.setdefault(index, []).append(self._score_rows(row_indices, run.logprobs))

    def describe_picks(self, runs: Sequence[Run], extras: Extras) -> None:
        """Call this after the verifier. Runs with the same query are described together."""
        runs_by_query: dict[LogprobQuery, list[int]] = defaultdict(list)
        for index, run in enumerate(runs):
            if run.samples and run.logprobs.is_detailed:
                runs_by_query[run.logprobs].append(index)
        for query, indices in runs_by_query.items():
            max_picks = 1 + max(runs[index].depth for index in indices)
            starts = self._batch.runs.pick_starts[upload(indices, torch.int64, self._device), None]
            picks = starts + torch.arange(max_picks, device=self._device)
            details = self._describe(picks.flatten().clamp_(max=len(self._verifier.logits) - 1), query)
            for place, index in enumerate(indices):
                own = slice(place * max_picks, (place + 1) * max_picks)
                extras.details[index] = Details(details.tokens[own], details.logprobs[own])

    def _score_rows(self, row_indices: Tensor, query: LogprobQuery) -> ScoredRows:
        """Score the token that follows each of these rows."""
        rows = self._batch.rows
        tokens = self._table.tokens[rows.slots[row_indices], rows.positions[row_indices] + 1]
        logprobs = torch.empty(len(tokens), device=self._device)
        self._verifier.score(self._hidden[row_indices], tokens, logprobs)
        details = None
        if query.is_detailed:
            details = self._describe(torch.arange(len(tokens), device=self._device), query)
        return ScoredRows(download(tokens), download(logprobs), details)

    def _describe(self, logit_rows: Tensor, query: LogprobQuery) -> Details:
        named_tokens = upload(query.token_ids, torch.int64, self._device)
        tokens = []
        logprobs = []
        for rows in logit_rows.split(DESCRIBED_ROWS):
            logits = self._verifier.whole_logits(rows)
            part = Details(*describe(logits, self._verifier.normalizers[rows], query.num_top, named_tokens))
            tokens.append(part.tokens)
            logprobs.append(part.logprobs)
        return Details(download(torch.cat(tokens)), download(torch.cat(logprobs)))
