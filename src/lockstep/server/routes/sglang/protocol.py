"""SGLang's conventions. They are OpenAI's, except for the errors of `/generate`."""

from lockstep.frontend.context import ContextOverflowError
from lockstep.protocol.errors import LockstepError
from lockstep.server.errors import HttpError, SchemaViolation
from lockstep.server.routes.openai.protocol import OpenAIProtocol


class GenerateProtocol(OpenAIProtocol):
    def error_body(self, error: LockstepError) -> object:
        match error:
            case HttpError():
                return super().error_body(error)
            case SchemaViolation():
                return {"error": str(error)}
            case ContextOverflowError():
                return {"error": {"message": str(error), "code": error.code}}
        return {"error": {"message": str(error)}}


SGLANG = OpenAIProtocol()
GENERATE = GenerateProtocol()
