"""Time for deadlines that a paused process must not miss."""

import time


class RunningClock:
    """Seconds for which this process has run. SIGSTOP, a frozen container and a debugger hardly move it.

    Its owner reads it regularly. A gap between two readings counts for at most `max_gap_seconds`.
    """

    def __init__(self, max_gap_seconds: float) -> None:
        self._max_gap_seconds = max_gap_seconds
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, self._max_gap_seconds)
        self._read_at = now
        return self._seconds
