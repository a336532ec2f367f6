"""Moving experts between DP ranks while they serve, so that each rank gets about as many rows."""

import logging
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from lockstep.parallel.dealing import DealtLayer, Loads, Move, cell_loads, improve, moves_between
from lockstep.parallel.group import Group

_MOVES_PER_RANK = 2  # In one layer at a time. It bounds how long a step is held up.

logger = logging.getLogger(__name__)


class Balancer:
    """Every rank of the group calls each method at once. They see the same loads, and so choose the same moves.

    A move is queued behind the steps that were launched before it, like any collective.
    """

    def __init__(self, group: Group, layers: Sequence[DealtLayer], period_steps: int) -> None:
        self.deals = [layer.home.copy() for layer in layers]
        self.num_moves = 0
        self._group = group
        self._layers = layers
        self._period_steps = period_steps
        self._steps_left = period_steps
        self._due: deque[tuple[int, Loads]] = deque()  # The layers that have yet to be dealt by their measured loads.

    def between_steps(self) -> None:
        """At the end of a period it reads the loads, which waits for the device. Each step then deals one layer."""
        self._steps_left -= 1
        if self._steps_left <= 0 and self._layers and not self._due:
            self._steps_left = self._period_steps
            self._due.extend(enumerate(self._take_loads()))
        if self._due:
            index, loads = self._due.popleft()
            self._carry_out(index, improve(self.deals[index], loads, _MOVES_PER_RANK * self._group.size))

    def send_experts_home(self) -> None:
        """Put every expert back into the cell that it was loaded into."""
        for index, layer in enumerate(self._layers):
            self._carry_out(index, list(moves_between(self.deals[index], layer.home)))

    def _take_loads(self) -> list[Loads]:
        """Of each layer, over all ranks' rows since the last call."""
        counts = [layer.counts for layer in self._layers]
        own = torch.cat(counts)
        of_ranks = own.new_empty((self._group.size, len(own)))
        self._group.transport.all_gather(own, of_ranks)
        for of_layer in counts:
            of_layer.zero_()
        totals = of_ranks.cpu().sum(dim=0).double().split([len(of_layer) for of_layer in counts])
        loads = [total.numpy() for total in totals]

        by_rank = np.array([cell_loads(*pair).sum(axis=1) for pair in zip(self.deals, loads, strict=True)])
        excess = by_rank.max(axis=1).sum() / max(by_rank.mean(axis=1).sum(), 1)
        logger.info("experts: a layer's busiest rank has had %.2f times the mean rank's rows", excess)
        return loads

    def _carry_out(self, index: int, moves: Iterable[Move]) -> None:
        layer = self._layers[index]
        deal = self.deals[index]
        num_moves_before = self.num_moves
        for move in moves:
            self._move(layer, move)
            move.apply(deal)
            self.num_moves += 1
        if self.num_moves > num_moves_before:
            layer.follow(deal)

    def _move(self, layer: DealtLayer, move: Move) -> None:
        """Ranks that have no part in it exchange nothing."""
        num_cells = layer.home.shape[1]
        ends = divmod(move.source, num_cells), divmod(move.target, num_cells)
        trips = [ends, ends[::-1]] if move.is_swap else [ends]
        num_sent = [0] * self._group.size
        num_received = [0] * self._group.size
        sent = []
        received = []
        for (sender, source), (receiver, target) in trips:
            if sender == self._group.rank:
                num_sent[receiver] += 1
                sent.append(layer.cell(source))
            if receiver == self._group.rank:
                num_received[sender] += 1
                received.append(layer.cell(target))

        like = layer.cell(0)
        outgoing = torch.stack(sent) if sent else like.new_empty((0, len(like)))
        incoming = like.new_empty((len(received), len(like)))
        self._group.transport.all_to_all_rows(outgoing, incoming, num_sent, num_received)
        for cell, values in zip(received, incoming, strict=True):
            cell.copy_(values)
