"""What can go wrong for an HTTP tool."""

import re

from lockstep.protocol.errors import LockstepError


class DataError(LockstepError):
    """A data set or a stored result cannot be fetched, read or written."""


class ServerError(LockstepError):
    """A request failed. `status` is that of HTTP, if the server got as far as refusing it."""

    def __init__(self, message: str, status: int | None = None, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_seconds = retry_after_seconds

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500

    @property
    def is_starting(self) -> bool:
        """Lockstep says "the server is starting", and llama.cpp "Loading model"."""
        return self.status == 503 and re.search("starting|loading model", str(self), re.IGNORECASE) is not None
