"""Anthropic's Messages API."""

from lockstep.server.endpoint import Endpoint
from lockstep.server.routes.messages import handlers
from lockstep.server.routes.messages.protocol import MESSAGES
from lockstep.server.routes.messages.reply import AssistantMessage
from lockstep.server.routes.messages.request import CountRequest, MessagesRequest

ENDPOINTS = [
    Endpoint(MESSAGES, ["POST"], ["/v1/messages"], handlers.create, body=MessagesRequest, reply=AssistantMessage),
    Endpoint(
        MESSAGES,
        ["POST"],
        ["/v1/messages/count_tokens"],
        handlers.count_tokens,
        body=CountRequest,
        reply=handlers.TokenCount,
    ),
]
