"""Sharing a step's prompt rows, and bounding the time that they take from the requests that decode.

Within a priority, half of a step goes to the oldest prompts, so that none starves, and the rest to the smallest, so
that they pass. Prompts of one size therefore still run one after the other.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

from lockstep.scheduler.sequence import Sequence, SlotState

Rank = tuple[int, int, int]  # The least is served first.

_ROW_MULTIPLE = 16  # The CPU records each size of step at its first use, so sizes should recur.


@dataclass(frozen=True, kw_only=True)
class StepBound:
    """How much prefill a step takes while others wait for it. A row at position 0 costs 1."""

    max_cost: float = math.inf
    min_rows: int = 1  # However much they cost, since fewer would leave the device idle.
    cost_per_position: float = 0.0  # What attention adds to a row for each position before it.

    def row_cost(self, position: int) -> float:
        return 1 + position * self.cost_per_position

    def num_rows(self, max_cost: float, position: int) -> int:
        """How many rows from `position` on cost about that much."""
        num_rows = int(max_cost / self.row_cost(position))
        return max(num_rows - num_rows % _ROW_MULTIPLE, self.min_rows)


def rank_by_age(sequence: Sequence) -> Rank:
    return -sequence.group.priority, sequence.group.arrival, sequence.arrival


def rank_by_size(sequence: Sequence, num_rows: int) -> Rank:
    """`num_rows` includes the earlier prompts of its client request, so that many small prompts count as one large."""
    return -sequence.group.priority, num_rows, sequence.arrival


@dataclass
class _Room:
    num_rows: int
    time: float  # In multiples of the bound.


class PrefillShares:
    def __init__(self, chunk_tokens: int, bound: StepBound) -> None:
        self._chunk_tokens = chunk_tokens
        self._bound = bound

    def share(
        self, prompts: Mapping[Sequence, SlotState], decoding: Iterable[Sequence], num_deferred: int
    ) -> dict[Sequence, int]:
        """The rows that each of `prompts` gets in a step, if any. `num_deferred` more prompts wait for these."""
        is_bounded = self._bound.max_cost < math.inf and self._keeps_others_waiting(prompts, decoding)
        shares: dict[Sequence, int] = {}
        # The bound is what one client request may cost the others. Under a backlog, small steps would only slow all.
        num_backlogged = len({sequence.group for sequence, state in prompts.items() if not self._is_short(state)})
        room = _Room(self._chunk_tokens, max(num_backlogged + num_deferred, 1))

        def serve(sequences: Iterable[Sequence], kept: _Room) -> None:
            """Give out all of the room but `kept`."""
            for sequence in sequences:
                state = prompts[sequence]
                num_rows = min(_most_rows(sequence, state) - shares.get(sequence, 0), room.num_rows - kept.num_rows)
                if is_bounded:
                    row_time = self._row_time(state)
                    num_rows = min(num_rows, round((room.time - kept.time) / row_time))
                    room.time -= max(num_rows, 0) * row_time
                if num_rows > 0:
                    room.num_rows -= num_rows
                    shares[sequence] = shares.get(sequence, 0) + num_rows

        for _, level in groupby(sorted(prompts, key=rank_by_age), key=lambda sequence: sequence.group.priority):
            by_age = list(level)
            by_size = sorted(by_age, key=lambda sequence: rank_by_size(sequence, prompts[sequence].size))
            serve(by_age, kept=_Room(room.num_rows // 2, room.time / 2))
            serve(by_size, kept=_Room(0, 0.0))
        return shares

    def _keeps_others_waiting(self, prompts: Mapping[Sequence, SlotState], decoding: Iterable[Sequence]) -> bool:
        """Whether another client request has a token, or the end of a short prompt, to get from this step."""
        prefilling = {sequence.group for sequence in prompts}
        waiting = {sequence.group for sequence in decoding}
        waiting.update(sequence.group for sequence, state in prompts.items() if self._is_short(state))
        return bool(waiting) and len(waiting | prefilling) > 1

    def _is_short(self, state: SlotState) -> bool:
        return len(state.prefill) * self._bound.row_cost(state.prefill.start) <= self._chunk_tokens

    def _row_time(self, state: SlotState) -> float:
        """Short prompts may take as long as a chunk at position 0: they delay the others only once."""
        bound = self._bound
        if self._is_short(state):
            return 1 / bound.num_rows(max(bound.max_cost, self._chunk_tokens), state.prefill.start)
        return 1 / bound.num_rows(bound.max_cost, state.max_length)


def _most_rows(sequence: Sequence, state: SlotState) -> int:
    num_rows = min(state.num_unplanned, sequence.request.chunk_tokens or state.num_unplanned)
    num_early = state.page_table.late_from - state.max_length
    return min(num_rows, num_early) if num_early > 0 else num_rows  # A run's rows all pass the same layers.
