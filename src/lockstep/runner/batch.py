"""A step's runs on the device, and the rows that they are laid out as.

The host knows only upper bounds. The ops `lay_out`, `pick` and `accept` read true lengths and numbers of drafts.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lockstep.ops.transfer import download, upload
from lockstep.ops.types import Rows, Runs
from lockstep.protocol.step_plan import Run
from lockstep.runner.readback import Results


class Batch:
    def __init__(self, max_runs: int, max_rows: int, max_picks: int, depth: int, device: torch.device) -> None:
        def zeros(num_fields: int, size: int) -> Tensor:
            """Each field starts on 16 bytes."""
            return torch.zeros((num_fields, size + -size % 4), dtype=torch.int32, device=device)

        self._inputs = zeros(5, max_runs)
        self._loaded: list[tuple[int, int, int, bool]] | None = None
        slots, num_known, depths, samples, draft_slots = self._inputs
        self.cursors = Rows(draft_slots, *zeros(3, max_runs))
        self.rows, self.picks = Rows(*zeros(4, max_rows)), Rows(*zeros(4, max_picks))

        # All that the host reads back lies in one tensor.
        sizes = [len(slots)] * 2 + [len(self.picks)] * 2 + [(2 + depth) * (max_runs + 1)]
        self._results = zeros(1, sum(sizes))[0]
        num_drafts, num_accepted, self.drawn, logprobs, summary = self._results[: sum(sizes)].split(sizes)
        self.summary = summary.view(2 + depth, -1)  # Of the proposals, for `Drafts`.
        ends = list(accumulate(sizes))
        self._parts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        # Once a step has emptied the caches, a call of NumPy takes a fraction of the time of one of PyTorch.
        self._array = self._results.numpy() if device.type == "cpu" else None
        self.logprobs = logprobs.view(torch.float32)
        row_starts, pick_starts, last_rows = zeros(3, max_runs)
        self.runs = Runs(
            slots, num_known, depths, samples, num_drafts, row_starts, pick_starts, num_accepted, last_rows
        )

    def load(self, runs: Sequence[Run]) -> None:
        wanted = [(run.slot, run.num_known, run.depth, run.samples) for run in runs]
        if wanted == self._loaded:  # As in most decoding steps.
            return
        columns = [[run[field] for run in wanted] for field in range(4)] + [[run.slot for run in runs if run.depth]]
        fields = [
            values + [filler] * (len(self.runs) - len(values))
            for values, filler in zip(columns, (-1, 0, 0, 0, -1), strict=True)
        ]
        self._inputs.copy_(upload(fields, torch.int32, self._inputs.device))
        self._loaded = wanted

    def download(self) -> Results:
        """As they will be at this point of the device's queue. Read them after a `Fence`."""
        values = download(self._results).numpy() if self._array is None else self._array.copy()
        num_drafts, num_accepted, drawn, logprobs, summary = map(values.__getitem__, self._parts)
        return Results(num_drafts, num_accepted, drawn, logprobs.view("float32"), summary.reshape(self.summary.shape))
