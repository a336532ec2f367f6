"""The log's format, which the front end and the worker share, and reports on work that takes long."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
PROGRESS_SECONDS = 10.0


def start_logging(level: int | str) -> None:
    """Log to standard error: Lockstep's messages from `level` up, and other libraries' warnings."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("lockstep").setLevel(level)


@contextmanager
def reporting_progress(report: Callable[[], None]) -> Iterator[None]:
    """Call `report` every `PROGRESS_SECONDS` until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(PROGRESS_SECONDS):
            report()

    # A daemon, so that the start-up watchdog does not take its reports for progress.
    thread = threading.Thread(target=repeat, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
