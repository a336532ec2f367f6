"""OpenAI's Responses API, without stored state."""

from lockstep.server.endpoint import Endpoint
from lockstep.server.routes.responses import handlers
from lockstep.server.routes.responses.protocol import RESPONSES
from lockstep.server.routes.responses.reply import ResponseObject
from lockstep.server.routes.responses.request import ResponsesRequest

ENDPOINTS = [
    Endpoint(RESPONSES, ["POST"], ["/v1/responses"], handlers.create, body=ResponsesRequest, reply=ResponseObject),
    Endpoint(
        RESPONSES,
        ["POST"],
        ["/v1/responses/input_tokens"],
        handlers.count_tokens,
        body=ResponsesRequest,
        reply=handlers.InputTokenCount,
    ),
    Endpoint(RESPONSES, ["GET", "POST", "DELETE"], ["/v1/responses/{name:path}"], handlers.refuse_stored),
]
