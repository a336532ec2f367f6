"""The page at `/`: a chat that shows each reply as it is drafted and verified."""

from lockstep.server.endpoint import Endpoint
from lockstep.server.routes.live import page, steps
from lockstep.server.routes.openai.protocol import OPENAI
from lockstep.server.service import ALL_PHASES

ENDPOINTS = [
    Endpoint(OPENAI, ["GET"], ["/"], page.page, phases=ALL_PHASES),
    Endpoint(OPENAI, ["POST"], ["/live"], steps.stream, body=steps.LiveRequest, reply=steps.LiveEvent),
]
