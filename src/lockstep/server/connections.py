"""Clients that stall: in their headers, in their body, or in reading their reply."""

import logging
import time

from starlette.types import Message, Receive
from uvicorn.protocols.http.h11_impl import H11Protocol

from lockstep.server.errors import HttpError

TICK_SECONDS = 1.0
MAX_HEADER_SECONDS = 30
MAX_READER_PAUSE_SECONDS = 300
MAX_UPLOAD_LAG_SECONDS = 60
MIN_UPLOAD_BYTES_PER_SECOND = 1024

logger = logging.getLogger(__name__)


class Connection(H11Protocol):
    """An HTTP connection with deadlines. Unlike httptools, h11 also bounds the size of headers.

    Time is counted in ticks, so that it stands still while the process does.
    """

    _header_seconds: float | None = 0.0  # None unless the client owes the rest of a request's head.
    _unread_seconds = 0.0
    _unsent_bytes = 0

    @property
    def owes_reply(self) -> bool:
        """Whether a request has arrived whole, and some of its reply has yet to be handed to the system."""
        is_working = self._has_request and not self.cycle.more_body
        return is_working or self.transport.get_write_buffer_size() > 0

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._has_request:
            self._header_seconds = None
        elif self._header_seconds is None:  # The next request has begun, or the body of a refused one goes on.
            self._header_seconds = 0.0

    def tick(self) -> None:
        """To be called every `TICK_SECONDS`."""
        if self._header_seconds is not None:
            self._header_seconds += TICK_SECONDS
            if self._header_seconds > MAX_HEADER_SECONDS:
                self.transport.close()

        unsent_bytes = self.transport.get_write_buffer_size()
        is_unread = unsent_bytes > 0 and unsent_bytes >= self._unsent_bytes
        self._unread_seconds = self._unread_seconds + TICK_SECONDS if is_unread else 0.0
        self._unsent_bytes = unsent_bytes
        if self._unread_seconds > MAX_READER_PAUSE_SECONDS:
            logger.warning("dropping a reply that was not read for %d s", MAX_READER_PAUSE_SECONDS)
            self.transport.abort()

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete


class PacedUpload:
    """A `Receive` that fails a body which trickles in. Only the time spent waiting for the client counts."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._lag_seconds = 0.0  # How far the client is behind the lowest rate.

    async def __call__(self) -> Message:
        began = time.monotonic()
        message = await self._receive()
        earned_seconds = len(message.get("body", b"")) / MIN_UPLOAD_BYTES_PER_SECOND
        self._lag_seconds = max(self._lag_seconds + time.monotonic() - began - earned_seconds, 0.0)
        if message.get("more_body") and self._lag_seconds > MAX_UPLOAD_LAG_SECONDS:
            raise HttpError(f"the body arrives at less than {MIN_UPLOAD_BYTES_PER_SECOND} bytes a second", 408)
        return message
