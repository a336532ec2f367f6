"""Where the rows of Engram's table lie, and how a step gets them."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.layers.step import Step
from lockstep.parallel.share import Share
from lockstep.weights.plan import WeightPlan


class HashTables:
    """The rows of some hashes. DP ranks share those out, since a copy for each would not fit in host memory."""

    def __init__(self, plan: WeightPlan, primes: Sequence[int], hashes: range, width: int) -> None:
        """`primes` are the numbers of rows of all the table's hashes."""
        self._group = plan.layout.data
        self._hashes_per_rank = math.ceil(len(hashes) / self._group.size)
        parts = [
            hashes[first : first + self._hashes_per_rank] for first in range(0, len(hashes), self._hashes_per_rank)
        ]
        own = parts[min(self._group.rank, len(parts) - 1)]  # A rank that is left over is never asked.
        starts = list(accumulate(primes, initial=0))
        first_rows = [starts[index] - starts[part.start] for part in parts for index in part]
        self.first_rows = plan.constant(torch.tensor(first_rows, dtype=torch.int32))  # Each in its holder's part.
        own_rows = Share(starts[-1], range(starts[own.start], starts[own.stop]))
        self._table = plan.host_table("embed", own_rows, width, cuts=starts)

    def fetch(self, step: Step, indices: Tensor, out: Tensor) -> None:
        """`Ops.fetch_rows`, whichever ranks hold the rows."""
        if self._group.is_alone:
            step.ops.fetch_rows(self._table.value, indices, out)
            return
        shape = self._group.size, self._hashes_per_rank
        asked = step.buffer("engram.asked", *shape, dtype=torch.int32).flatten(0, 1)
        answers = step.buffer("engram.answers", *shape, out.shape[2]).flatten(0, 1)
        step.ops.run_torch(partial(self._ask, indices, asked))
        step.ops.fetch_rows(self._table.value, asked, answers)
        step.ops.run_torch(partial(self._answer, answers, out))

    def _ask(self, indices: Tensor, asked: Tensor) -> None:
        num_ranks = self._group.size
        padded = F.pad(indices, (0, num_ranks * self._hashes_per_rank - indices.shape[1]), value=-1)
        by_holder = padded.unflatten(1, (num_ranks, -1)).transpose(0, 1).contiguous()
        self._group.transport.all_to_all(by_holder, asked.view_as(by_holder))

    def _answer(self, answers: Tensor, out: Tensor) -> None:
        by_asker = answers.unflatten(0, (self._group.size, -1))
        by_holder = torch.empty_like(by_asker)
        self._group.transport.all_to_all(by_asker, by_holder)
        out.copy_(by_holder.transpose(0, 1).flatten(1, 2)[:, : out.shape[1]])
