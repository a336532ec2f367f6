"""Anthropic's conventions: typed errors, named events and pings."""

from starlette.datastructures import Headers
from starlette.responses import Response

from lockstep.protocol.errors import LockstepError
from lockstep.server.errors import HttpError, status_of
from lockstep.server.protocol import json_response
from lockstep.server.routes.blocks.sequence import Event, named_frame
from lockstep.server.routes.openai.protocol import OPENAI

PING: Event = {"type": "ping"}

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class MessagesProtocol:
    end_of_stream = b""
    keep_alive = named_frame(PING)

    def read_key(self, headers: Headers) -> str | None:
        return OPENAI.read_key(headers)  # Every route also takes `x-api-key`.

    def unauthorized(self) -> Response:
        error = HttpError("the key is wrong or missing: send it in x-api-key, or as a bearer token", 401)
        return json_response(self.error_body(error), error.status, {"WWW-Authenticate": "Bearer"})

    def error_body(self, error: LockstepError) -> object:
        error_type = _ERROR_TYPES.get(status_of(error), "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": str(error)}}

    def frame(self, event: object) -> bytes:
        return named_frame(event)

    def frame_error(self, error: LockstepError) -> bytes:
        return named_frame(self.error_body(error))


MESSAGES = MessagesProtocol()
