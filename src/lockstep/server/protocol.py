"""What differs between HTTP APIs besides their routes and bodies."""

from collections.abc import Iterator
from typing import Protocol

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response

from lockstep.protocol.errors import LockstepError

SSE_COMMENT = b": keep-alive\n\n"


class ApiProtocol(Protocol):
    """Where an API's clients put their key, how its errors look, and how it frames a stream."""

    end_of_stream: bytes  # Follows the last event, or an error.
    keep_alive: bytes  # A whole frame that clients skip. It may come before the first event, or between any two.

    def read_key(self, headers: Headers) -> str | None: ...

    def unauthorized(self) -> Response: ...

    def error_body(self, error: LockstepError) -> object:
        """The JSON body for an error that comes before the reply has begun."""

    def frame(self, event: object) -> bytes | Iterator[bytes]:
        """The bytes of one event that a streaming handler yields, or their chunks from `long_json.encode`."""

    def frame_error(self, error: LockstepError) -> bytes:
        """The bytes of an error that cuts a stream short."""


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")
