"""A rank other than 0 loads its shard and runs rank 0's plans: `python -m lockstep.cluster.follower SOCKET_FD RANK`."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial

import msgspec
import torch

from lockstep.cluster.channel import LOST_RANK_0, Channel, Message, Started, Stop
from lockstep.cluster.process import Assignment, FollowerInput
from lockstep.cluster.reporter import Reporter
from lockstep.cluster.watchdog import heartbeats
from lockstep.parallel.transport import join_store
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError, LockstepError
from lockstep.protocol.rollouts import RankOperation
from lockstep.protocol.step_plan import StepMasks, StepPlan
from lockstep.protocol.transfers import Transfer, Transferred
from lockstep.startup.device import prepare_rank_process
from lockstep.startup.rendezvous import Rendezvous
from lockstep.startup.start import LoadedRank, start
from lockstep.system.logs import start_logging
from lockstep.system.processes import die_with_parent, frozen_heap, ignore_stop_signals
from lockstep.system.progress import CollectiveTally
from lockstep.tiers.mover import Found
from lockstep.updates.updater import Updater

logger = logging.getLogger("lockstep.cluster.follower")


def follow(assignment: Assignment, channel: Channel) -> None:
    """Returns when rank 0 says to stop."""
    collectives = CollectiveTally()
    with ExitStack() as start_up:
        start_up.enter_context(heartbeats(collectives, channel.send))
        loaded = _load(assignment, collectives)
        runner = loaded.runner
        updater = Updater(loaded)
        orders = _orders(channel, loaded)
        is_first_of_dp_rank = loaded.models.target.layout.tensor.rank == 0
        reporter = Reporter(channel) if is_first_of_dp_rank else None
        with torch.inference_mode(), frozen_heap(), loaded.models.target.layout.naming_silent_ranks():
            for order in orders:
                match order:
                    case StepPlan() as plan:
                        begun = runner.begin(plan)
                        if reporter and plan.is_masked:
                            reporter.report_drafts(begun.masked_drafts)
                        readback = runner.finish(begun, _as_masks(next(orders)) if plan.is_masked else StepMasks())
                        if reporter:
                            reporter.report_outcomes(readback)
                    case Started():  # It follows the plans of the decoding check.
                        start_up.close()
                    case wire.Call(id, operation) if isinstance(operation, RankOperation):
                        with heartbeats(collectives, channel.send):
                            error = updater.perform(operation)
                        channel.send(wire.Reply(id, ok=error is None, error=error))
                    case wire.Call(id):  # Rank 0 alone keeps the cache's books, so to answer is all there is to do.
                        channel.send(wire.Reply(id, ok=True))
                    case Stop():
                        return
                    case unexpected:
                        raise AssertionError(f"rank 0 sent {unexpected}")


def _load(assignment: Assignment, collectives: CollectiveTally) -> LoadedRank:
    prepare_rank_process(assignment.settings)
    store = join_store(*assignment.store_address)
    return start(assignment.settings, Rendezvous(assignment.rank, store, assignment.host, collectives))


def _orders(channel: Channel, loaded: LoadedRank) -> Iterator[Message]:
    """Rank 0's messages, less the cache's transfers. Those start at once, since rank 0 may wait for one in mid-step."""
    while True:
        message = channel.receive()
        if isinstance(message, Transfer):
            assert loaded.lower_tiers is not None
            loaded.lower_tiers.mover.start(message).add_done_callback(partial(_answer, channel, message.id))
        else:
            yield message


def _answer(channel: Channel, transfer_id: int, result: Future[Found]) -> None:
    """On the thread that made the transfer."""
    with suppress(OSError):  # The main thread reports the loss of rank 0.
        try:
            answer: Message = Transferred(transfer_id, result.result())
        except Exception as error:
            logger.exception("a transfer of the cache failed")
            answer = wire.Failed.of(error)
        channel.send(answer)


def _as_masks(order: Message) -> StepMasks:
    if not isinstance(order, StepMasks):
        raise EngineError(LOST_RANK_0)
    return order


def _report(error: Exception, assignment: Assignment, channel: Channel) -> None:
    if isinstance(error, LockstepError):
        if assignment.settings.node_rank:  # On node 0, rank 0 writes it to the same log.
            logger.error("rank %d: %s", assignment.rank, error)
    elif channel.hangs_up(within_seconds=wire.CAUSE_SECONDS):  # A collective failed for lack of a peer.
        logger.error("rank %d: %s", assignment.rank, LOST_RANK_0)
    else:
        logger.error("rank %d failed", assignment.rank, exc_info=error)
    with suppress(OSError):
        channel.send(wire.Failed.of(error))


def main() -> int:
    ignore_stop_signals()
    given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=FollowerInput)
    die_with_parent(given.parent_pid)
    start_logging(given.log_level)
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        follow(given.assignment, channel)
    except Exception as error:
        _report(error, given.assignment, channel)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # A communicator's destructor may wait for peers that are gone.
