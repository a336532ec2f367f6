"""Errors as SGLang's clients expect them: each family of routes has its own shape."""

from http import HTTPStatus
from typing import Any

from lockstep.protocol.errors import EngineError, OverloadError, RequestError
from lockstep.server.body import MalformedBody, SchemaViolation


class Unavailable(EngineError):
    """The server is starting or stopping."""


def status_of(error: Exception) -> int:
    match error:
        case MalformedBody():
            return error.status
        case RequestError():
            return 400
        case OverloadError():
            return 429
        case Unavailable():
            return 503
    return 500


def flat(message: str, status: int) -> dict[str, Any]:
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"object": "error", "message": message, "type": kind, "param": None, "code": status}


def nested(error: Exception) -> dict[str, Any]:
    """Inside a stream, on any route."""
    fields = flat(str(error), status_of(error))
    return {"error": {key: fields[key] for key in ("message", "type", "code")}}


def body_of(error: Exception, path: str) -> dict[str, Any]:
    if path != "/generate" or isinstance(error, MalformedBody):
        return flat(str(error), status_of(error))
    return {"error": str(error) if isinstance(error, SchemaViolation) else {"message": str(error)}}
