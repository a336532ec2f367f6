"""The errors that only HTTP has, and the status of every error. Each protocol gives them its own shape."""

import logging

from lockstep.protocol.errors import EngineError, LockstepError, OverloadError, PriorityError, RequestError

logger = logging.getLogger(__name__)


class HttpError(RequestError):
    """The request matches no route, or its body cannot be read as a JSON object."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class SchemaViolation(RequestError):
    """A field is missing or of the wrong type."""


class Unavailable(EngineError):
    """The server is starting or stopping."""


def status_of(error: LockstepError) -> int:
    match error:
        case HttpError():
            return error.status
        case PriorityError():
            return 503  # As in SGLang.
        case RequestError():
            return 400
        case OverloadError():
            return 429
        case Unavailable():
            return 503
    return 500


def presentable(error: Exception) -> LockstepError:
    """An error that was not raised on purpose goes to the log, and the client learns only its type."""
    if isinstance(error, LockstepError):
        return error
    logger.error("a request failed", exc_info=error)
    return EngineError(f"internal error ({type(error).__name__}); the server's log has the details")
