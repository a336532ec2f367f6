"""How the first rank of a DP rank tells rank 0 what its steps have yielded."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from lockstep.cluster.channel import Channel
from lockstep.protocol import wire
from lockstep.protocol.step_plan import StepDrafts, StepOutcomes
from lockstep.runner.readback import MaskedDrafts, Readback

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._thread = ThreadPoolExecutor(1, "outcomes")

    def report_drafts(self, drafts: MaskedDrafts) -> None:
        self._channel.send(StepDrafts(list(drafts.wait())))

    def report_outcomes(self, readback: Readback) -> None:
        """A thread waits for the device, so that the next step can be queued meanwhile."""
        self._thread.submit(self._send_outcomes, readback)

    def _send_outcomes(self, readback: Readback) -> None:
        with suppress(OSError):  # The main thread reports the loss of rank 0.
            try:
                outcomes = readback.wait()
            except Exception as error:
                logger.exception("a step failed")
                self._channel.send(wire.Failed.of(error))
                return
            proposals = readback.results.proposals.buffer.tobytes() if readback.plan.drafting else b""
            self._channel.send(StepOutcomes(outcomes, proposals))
