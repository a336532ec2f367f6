"""Which DP rank holds which routed expert.

A layer's *deal* is [ranks, cells]: the expert in each cell of each rank. Every expert has a cell, and the cells that
are left hold copies. A row's terms are added at its own rank, so no deal changes a bit.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lockstep.parallel.exchange import RowShape

Deal = NDArray[np.int64]
Loads = NDArray[np.float64]  # The rows that chose each expert.

NUM_TURNS = 12  # A rank's rows take turns among an expert's copies. One to four of those get equal shares.
_LEAST_GAIN = 0.01  # A move must take so much of a rank's mean load off the busiest rank.
_COPY_GAIN = 1.25  # A copy goes to another expert only if that one's copies are so much busier.


class DealtLayer(Protocol):
    """One rank's part of a layer of experts, as start-up and the balancer see it."""

    @property
    def row_shape(self) -> RowShape: ...

    @property
    def home(self) -> Deal:
        """The deal in which the weights are loaded."""

    @property
    def counts(self) -> Tensor:
        """For each expert, how many of this rank's rows have chosen it. The reader may zero them."""

    def cell(self, index: int) -> Tensor:
        """The bytes of one of this rank's cells."""

    def follow(self, deal: Deal) -> None:
        """Send the rows of later steps to where `deal` has their experts."""


class Move(NamedTuple):
    """One expert goes from a cell to another. Cells are numbered over all ranks, as in `deal.flat`."""

    source: int
    target: int
    is_swap: bool  # The target's expert goes the other way. Otherwise that one has another copy, and is dropped.

    def apply(self, deal: Deal) -> None:
        displaced = deal.flat[self.target]
        deal.flat[self.target] = deal.flat[self.source]
        if self.is_swap:
            deal.flat[self.source] = displaced


def home_deal(num_experts: int, num_ranks: int, num_redundant: int) -> Deal:
    """Experts are dealt out one by one. Each rank fills the cells that are left with copies of the next ranks'."""
    num_cells = min(math.ceil((num_experts + num_redundant) / num_ranks), num_experts)
    hands = [range(rank, num_experts, num_ranks) for rank in range(num_ranks)]
    return np.array([[*chain(*hands[rank:], *hands[:rank])][:num_cells] for rank in range(num_ranks)])


def destinations(deal: Deal, rank: int, num_shared: int) -> NDArray[np.int32]:
    """[NUM_TURNS, 1 + experts + shared, 2]: where row r of `rank` sends id i, at [r % NUM_TURNS, 1 + i].

    That is a rank and a cell of it, or -1s for the id -1. Every rank has the shared experts after its cells.
    """
    num_cells = deal.shape[1]
    num_copies = np.bincount(deal.flatten())
    by_expert = np.argsort(deal, axis=None, kind="stable")
    turns = rank + np.arange(NUM_TURNS)[:, None]
    chosen = by_expert[np.cumsum(num_copies) - num_copies + turns % num_copies]

    table = np.full((NUM_TURNS, 1 + len(num_copies) + num_shared, 2), -1, np.int32)
    table[:, 1 : 1 + len(num_copies)] = np.stack(np.divmod(chosen, num_cells), axis=2)
    for index in range(num_shared):
        table[:, 1 + len(num_copies) + index] = rank, num_cells + index
    return table


def cell_loads(deal: Deal, loads: Loads) -> Loads:
    """Shaped like `deal`. An expert's copies share its rows."""
    per_copy: Loads = loads / np.bincount(deal.flatten())
    return per_copy[deal]


def improve(deal: Deal, loads: Loads, max_moves: int) -> list[Move]:
    """Moves that even out the ranks' loads: spare cells go to the busiest experts, and then ranks swap experts."""
    deal = deal.copy()
    moves: list[Move] = []
    while len(moves) < max_moves and (move := _best_copy(deal, loads) or _best_swap(deal, loads)):
        move.apply(deal)
        moves.append(move)
    return moves


def moves_between(deal: Deal, wanted: Deal) -> Iterator[Move]:
    deal = deal.copy()
    for target, expert in enumerate(wanted.flat):
        if deal.flat[target] == expert:
            continue
        holders = np.flatnonzero(deal == expert)
        misplaced = holders[wanted.flat[holders] != expert]
        if len(misplaced):
            move = Move(int(misplaced[0]), target, is_swap=True)
        else:
            if np.count_nonzero(deal == deal.flat[target]) == 1:  # Its expert must first get to a cell of its own.
                yield from _send_on(deal, wanted, target)
            move = Move(int(holders[0]), target, is_swap=False)
        move.apply(deal)
        yield move


def _send_on(deal: Deal, wanted: Deal, cell: int) -> Iterator[Move]:
    """Swap the expert in `cell` to where it is wanted, until `cell` has one that can be dropped."""
    while np.count_nonzero(deal == deal.flat[cell]) == 1:
        move = Move(cell, int(np.flatnonzero(wanted == deal.flat[cell])[0]), is_swap=True)
        move.apply(deal)
        yield move


def _best_copy(deal: Deal, loads: Loads) -> Move | None:
    """Give the expert with the busiest copies a cell of the expert that would miss one least."""
    num_copies = np.bincount(deal.flatten())
    per_copy = np.where(num_copies < len(deal), loads / num_copies, 0)
    with_one_fewer = np.where(num_copies > 1, loads / np.maximum(num_copies - 1, 1), np.inf)
    busiest = per_copy.argmax()
    donor = with_one_fewer.argmin()
    if per_copy[busiest] <= _COPY_GAIN * with_one_fewer[donor]:
        return None
    rank_loads = cell_loads(deal, loads).sum(axis=1, keepdims=True)
    target = np.where(deal == donor, rank_loads, np.inf).argmin()
    return Move(int(np.flatnonzero(deal == busiest)[0]), int(target), is_swap=False)


def _best_swap(deal: Deal, loads: Loads) -> Move | None:
    """Between the busiest rank and another: the swap that leaves the busier of the two with least."""
    of_cells = cell_loads(deal, loads)
    of_ranks = of_cells.sum(axis=1)
    busiest = int(of_ranks.argmax())
    shifted = of_cells[busiest][:, None, None] - of_cells  # [its cells, ranks, their cells]
    peaks = np.maximum(of_ranks[busiest] - shifted, of_ranks[:, None] + shifted)
    if peaks.min() >= of_ranks[busiest] - _LEAST_GAIN * of_ranks.mean():
        return None
    own_cell, target = divmod(int(peaks.argmin()), deal.size)
    return Move(busiest * deal.shape[1] + own_cell, target, is_swap=True)
