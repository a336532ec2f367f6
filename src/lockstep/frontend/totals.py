"""Throughput and acceptance over all replies."""

import time

from lockstep.frontend.acceptance import Acceptance
from lockstep.frontend.collapse import CollapseAlarm
from lockstep.frontend.reply import ReplyStep

_RATE_WINDOW_SECONDS = 1.0


class Totals:
    def __init__(self) -> None:
        self.acceptance = Acceptance()  # Since the cache was last flushed.
        self.collapse = CollapseAlarm()
        self.tokens_per_second = 0.0  # Over the last second or so in which there was work.
        self._window_start = 0.0
        self._window_tokens = 0

    def start_window(self) -> None:
        self._window_start = time.monotonic()
        self._window_tokens = 0

    def close_window(self) -> None:
        if self._window_tokens:
            self.tokens_per_second = self._window_tokens / max(time.monotonic() - self._window_start, 1e-6)
        self.start_window()

    def add(self, step: ReplyStep) -> None:
        if step.verified:
            self.acceptance.add(step.num_drafts, step.num_accepted)
            if not step.looked_up:
                self.collapse.add(step.num_drafts, step.num_accepted)
        self._window_tokens += step.num_tokens
        if time.monotonic() - self._window_start >= _RATE_WINDOW_SECONDS:
            self.close_window()
