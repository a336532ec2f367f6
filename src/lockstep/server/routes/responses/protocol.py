"""The conventions of the Responses API: a bearer key, errors with a code, and named events."""

from collections.abc import Iterator
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response

from lockstep.frontend.context import ContextOverflowError
from lockstep.frontend.field_names import field_of
from lockstep.protocol.errors import LockstepError
from lockstep.server import long_json
from lockstep.server.errors import HttpError, status_of
from lockstep.server.protocol import SSE_COMMENT, json_response
from lockstep.server.routes.blocks.sequence import frame_opening, named_frame
from lockstep.server.routes.openai.protocol import OPENAI
from lockstep.server.routes.responses.request import ResponsesRequest

_FIELDS = (*ResponsesRequest.__struct_fields__, *ResponsesRequest.unbuilt)


class ResponsesProtocol:
    end_of_stream = b""
    keep_alive = SSE_COMMENT

    def read_key(self, headers: Headers) -> str | None:
        return OPENAI.read_key(headers)

    def unauthorized(self) -> Response:
        error = HttpError("the key is wrong or missing: send it as a bearer token", 401)
        return json_response(self.error_body(error), error.status, {"WWW-Authenticate": "Bearer"})

    def error_body(self, error: LockstepError) -> object:
        return {"error": error_object(error)}

    def frame(self, event: object) -> bytes | Iterator[bytes]:
        return long_json.encode(event, prefix=frame_opening(event), suffix=b"\n\n")

    def frame_error(self, error: LockstepError) -> bytes:
        return named_frame(error_object(error) | {"type": "error"})


def error_object(error: LockstepError) -> dict[str, Any]:
    status = status_of(error)
    fields = {"message": str(error), "type": "invalid_request_error", "param": None, "code": None}
    if isinstance(error, ContextOverflowError):
        return fields | {"param": "input", "code": error.code}
    if status == 401:
        return fields | {"code": "invalid_api_key"}
    if status == 429:
        return fields | {"type": "rate_limit_error", "code": "rate_limit_exceeded"}
    if status >= 500:
        return fields | {"type": "server_error", "code": "server_error"}
    return fields | {"param": field_of(error, _FIELDS)}


RESPONSES = ResponsesProtocol()
