"""The log's format, which the front end and the worker share."""

import logging

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def start_logging(level: int | str) -> None:
    """Log to standard error: Lockstep's messages from `level` up, and other libraries' warnings."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("lockstep").setLevel(level)
