"""How rank 0 hands each transfer to its own mover and to the other ranks, and hears back from them all."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from lockstep.protocol.transfers import Transfer, Transferred
from lockstep.tiers.mover import Found, Mover


class AllRanks:
    """Those of one DP rank."""

    def __init__(self, mover: Mover | None) -> None:
        """`mover` is None for a DP rank that rank 0 is no part of."""
        self.num_ranks = 1 if mover else 0
        self._mover = mover
        self._send_to_others: Callable[[Transfer], None] | None = None
        self._answers: queue.SimpleQueue[Transferred | BaseException] = queue.SimpleQueue()

    def connect(self, num_others: int, send: Callable[[Transfer], None]) -> None:
        """The other ranks get each transfer through `send`. Their answers are to be given to `deliver`."""
        self.num_ranks += num_others
        self._send_to_others = send

    def deliver(self, answer: Transferred) -> None:
        """From any thread."""
        self._answers.put(answer)

    def send(self, transfer: Transfer) -> None:
        if self._send_to_others:
            self._send_to_others(transfer)
        if self._mover:
            self._mover.start(transfer).add_done_callback(partial(self._finish, transfer.id))

    def receive(self, timeout: float | None) -> Transferred | None:
        """Raises the error of a transfer that has failed on this rank."""
        try:
            answer = self._answers.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _finish(self, transfer_id: int, result: Future[Found]) -> None:
        self._answers.put(result.exception() or Transferred(transfer_id, result.result()))
