"""Noticing that drafts are no longer accepted, which the output itself never shows."""

import logging
from collections import deque

WINDOW_PASSES = 256
# Accept lengths. They lie apart, so that a length near either does not flood the log.
_COLLAPSED_BELOW = 1.1
_RECOVERED_ABOVE = 1.2

logger = logging.getLogger(__name__)


class CollapseAlarm:
    """Watches the latest verify passes that had drafts. A step at depth 0 says nothing about the drafter."""

    def __init__(self) -> None:
        self.is_raised = False
        self._accepted: deque[int] = deque()
        self._total = 0

    def add(self, num_drafts: int, num_accepted: int) -> None:
        if not num_drafts:
            return
        self._accepted.append(num_accepted)
        self._total += num_accepted
        if len(self._accepted) > WINDOW_PASSES:
            self._total -= self._accepted.popleft()
        if len(self._accepted) < WINDOW_PASSES:
            return
        length = 1 + self._total / WINDOW_PASSES
        if not self.is_raised and length < _COLLAPSED_BELOW:
            self.is_raised = True
            logger.warning(
                "the accept length has collapsed to %.2f over the last %d verify passes, so speculation gains nothing. "
                "`lockstep verify` with this server's flags tells a fault from text that is hard to draft",
                length,
                WINDOW_PASSES,
            )
        elif self.is_raised and length > _RECOVERED_ABOVE:
            self.is_raised = False
            logger.info("the accept length has recovered to %.2f", length)
