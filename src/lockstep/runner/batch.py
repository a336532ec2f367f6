"""A step's runs on the device, and the rows that they are laid out as.

The host knows only upper bounds. The ops `lay_out`, `pick` and `accept` read true lengths and numbers of drafts.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from lockstep.ops.footprint import round_up
from lockstep.ops.transfer import download, upload
from lockstep.ops.types import DraftTable, Rows, Runs
from lockstep.protocol.step_plan import Run
from lockstep.runner.readback import Results
from lockstep.runner.shape import Shape
from lockstep.speculation.proposals import Proposals

_NO_SLOT = -1  # Marks padding, which kernels skip.


def allocate_rows(num_rows: int, device: torch.device) -> Rows:
    return Rows(*_zeros(4, num_rows, device))


def view_as_draft_table(buffer: Tensor, num_slots: int, depth: int) -> DraftTable:
    """`buffer` is laid out as `Proposals` reads it. The logprobs are seldom read back, so they lie apart."""
    counts, matches, sources, confidences = torch.split(buffer, Proposals.field_sizes(num_slots, depth))
    return DraftTable(
        counts=counts,
        matches=matches,
        sources=sources.view(num_slots, depth),
        confidences=confidences.view(torch.float32).view(num_slots, depth),
        logprobs=torch.zeros((num_slots, depth), device=buffer.device),
    )


def _zeros(num_fields: int, size: int, device: torch.device) -> Tensor:
    """Int32 [num_fields, at least size]. Each field starts on 16 bytes."""
    return torch.zeros((num_fields, round_up(size, 4)), dtype=torch.int32, device=device)


class Batch:
    def __init__(self, shape: Shape, depth: int, device: torch.device) -> None:
        self._num_slots = shape.num_slots
        self._depth = depth

        # All that the host writes lies in one tensor.
        self._inputs = _zeros(5, shape.num_slots, device)
        self._loaded: list[tuple[int, int, int, bool]] | None = None
        slots, num_known, depths, samples, drafting_slots = self._inputs
        self.cursors = Rows(drafting_slots, *_zeros(3, shape.num_slots, device))
        self.rows = allocate_rows(shape.max_rows, device)
        self.picks = allocate_rows(shape.max_picks, device)

        # So does all that it reads back, in the order of `Results`.
        proposals_size = Proposals.buffer_size(shape.num_slots, depth)
        sizes = [len(slots), len(slots), len(self.picks), len(self.picks), proposals_size]
        self._parts = [slice(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]
        self._results = _zeros(1, sum(sizes), device)[0]
        num_drafts, num_accepted, drawn, logprobs, proposals = (self._results[part] for part in self._parts)
        self.drawn = drawn
        self.logprobs = logprobs.view(torch.float32)
        self.proposals = view_as_draft_table(proposals, shape.num_slots, depth)
        self._proposals_buffer = proposals
        # Once a step has emptied the CPU's caches, a call of NumPy takes a fraction of the time of one of PyTorch.
        self._results_array = self._results.numpy() if device.type == "cpu" else None

        row_starts, pick_starts, last_rows = _zeros(3, shape.num_slots, device)
        self.runs = Runs(
            slots, num_known, depths, samples, num_drafts, row_starts, pick_starts, num_accepted, last_rows
        )

    def load(self, runs: Sequence[Run]) -> None:
        wanted = [(run.slot, run.num_known, run.depth, run.samples) for run in runs]
        if wanted == self._loaded:  # As in most decoding steps.
            return
        inputs = [
            self._padded([run.slot for run in runs], _NO_SLOT),
            self._padded([run.num_known for run in runs], 0),
            self._padded([run.depth for run in runs], 0),
            self._padded([run.samples for run in runs], 0),
            self._padded([run.slot for run in runs if run.depth], _NO_SLOT),
        ]
        self._inputs.copy_(upload(inputs, torch.int32, self._inputs.device))
        self._loaded = wanted

    def download(self) -> Results:
        """The results as they will be at this point of the device's queue. Read them after a `Fence`."""
        values = download(self._results).numpy() if self._results_array is None else self._results_array.copy()
        num_drafts, num_accepted, drawn, logprobs, buffer = [values[part] for part in self._parts]
        proposals = Proposals(buffer, self._num_slots, self._depth)
        return Results(num_drafts, num_accepted, drawn, logprobs.view(np.float32), proposals)

    def proposals_on_host(self) -> Proposals:
        """The very memory of `proposals`, as NumPy arrays. Only the CPU has that."""
        return Proposals(self._proposals_buffer.numpy(), self._num_slots, self._depth)

    def _padded(self, values: list[int], filler: int) -> list[int]:
        return values + [filler] * (len(self.runs) - len(values))
