"""OpenAI's API, with SGLang's extensions."""

from typing import Any

from lockstep.server.endpoint import Endpoint
from lockstep.server.routes.openai import chat, completions, models
from lockstep.server.routes.openai.chat_request import ChatRequest
from lockstep.server.routes.openai.envelope import Envelope
from lockstep.server.routes.openai.protocol import OPENAI

ENDPOINTS = [
    Endpoint(
        OPENAI,
        ["POST"],
        ["/v1/completions"],
        completions.complete,
        body=completions.CompletionRequest,
        reply=Envelope[completions.CompletionChoice],
    ),
    Endpoint(OPENAI, ["POST"], ["/v1/chat/completions"], chat.chat, body=ChatRequest, reply=Envelope[chat.ChatChoice]),
    Endpoint(OPENAI, ["GET"], ["/v1/models"], models.list_models, reply=dict[str, Any]),
    Endpoint(OPENAI, ["GET"], ["/v1/models/{name:path}"], models.describe_model, reply=dict[str, Any]),
]
