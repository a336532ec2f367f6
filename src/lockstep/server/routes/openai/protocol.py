"""OpenAI's conventions, as SGLang speaks them: a bearer key, flat errors, and `data:` events that end in `[DONE]`."""

from collections.abc import Iterator
from http import HTTPStatus

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response

from lockstep.frontend.context import ContextOverflowError
from lockstep.frontend.field_names import field_of
from lockstep.protocol.errors import LockstepError
from lockstep.server import long_json
from lockstep.server.body import Body
from lockstep.server.errors import status_of
from lockstep.server.protocol import SSE_COMMENT, json_response
from lockstep.server.routes.openai.chat_request import ChatRequest
from lockstep.server.routes.openai.completions import CompletionRequest


class OpenAIProtocol:
    end_of_stream = b"data: [DONE]\n\n"
    keep_alive = SSE_COMMENT

    def __init__(self, *bodies: type[Body]) -> None:
        """An error's `param` is a field of one of `bodies`."""
        self._fields = {name for body in bodies for name in (*body.__struct_fields__, *body.unbuilt)}

    def read_key(self, headers: Headers) -> str | None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return key if scheme.lower() == "bearer" else None

    def unauthorized(self) -> Response:
        return json_response({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})

    def error_body(self, error: LockstepError) -> object:
        status = status_of(error)
        return {
            "object": "error",
            "message": str(error),
            "type": _error_type(status),
            "param": field_of(error, self._fields),
            "code": error.code if isinstance(error, ContextOverflowError) else status,
        }

    def frame(self, event: object) -> bytes | Iterator[bytes]:
        return long_json.encode(event, prefix=b"data: ", suffix=b"\n\n")

    def frame_error(self, error: LockstepError) -> bytes:
        status = status_of(error)
        event = {"error": {"message": str(error), "type": _error_type(status), "code": status}}
        return b"data: " + msgspec.json.encode(event) + b"\n\n"


def _error_type(status: int) -> str:
    """Such as "BadRequestError" or "InternalServerError"."""
    return HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"


OPENAI = OpenAIProtocol(CompletionRequest, ChatRequest)
