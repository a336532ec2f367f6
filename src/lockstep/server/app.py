"""The routes of every protocol, as one ASGI application."""

from collections.abc import Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Scope

from lockstep.server import openapi
from lockstep.server.access import KeyCheck
from lockstep.server.browsers import BrowserCheck
from lockstep.server.endpoint import BoundEndpoint, Endpoint, RequestContext
from lockstep.server.errors import HttpError
from lockstep.server.protocol import ApiProtocol, json_response
from lockstep.server.routes import live, messages, openai, responses, sglang
from lockstep.server.routes.openai.protocol import OPENAI
from lockstep.server.service import ALL_PHASES, Service

_DEFAULT_PROTOCOL = OPENAI  # For paths that belong to no protocol.


def endpoints(with_metrics: bool) -> list[Endpoint]:
    table = [*sglang.ENDPOINTS, *openai.ENDPOINTS, *messages.ENDPOINTS, *responses.ENDPOINTS, *live.ENDPOINTS]
    if with_metrics:
        table.append(sglang.METRICS_ENDPOINT)

    async def describe(context: RequestContext) -> dict[str, Any]:
        """This document."""
        return openapi.document(table)

    table.append(
        Endpoint(_DEFAULT_PROTOCOL, ["GET"], ["/openapi.json"], describe, reply=dict[str, Any], phases=ALL_PHASES)
    )
    return table


def build_app(service: Service, table: Sequence[Endpoint]) -> ASGIApp:
    routes: list[tuple[Route, ApiProtocol]] = []
    for endpoint in table:
        for path in endpoint.paths:
            routes.append((Route(path, BoundEndpoint(endpoint, service), methods=endpoint.methods), endpoint.protocol))

    def protocol_of(scope: Scope) -> ApiProtocol:
        for route, protocol in routes:
            match, _ = route.matches(scope)
            if match != Match.NONE:  # The path is enough, so that a wrong method gets the protocol's own error.
                return protocol
        return _DEFAULT_PROTOCOL

    async def no_route(request: Request, exception: Exception) -> Response:
        assert isinstance(exception, HTTPException)
        error = HttpError(f"{request.method} {request.scope['path']}: {exception.detail}", exception.status_code)
        body = protocol_of(request.scope).error_body(error)
        return json_response(body, error.status, dict(exception.headers or {}))

    router = Starlette(routes=[route for route, _ in routes], exception_handlers={HTTPException: no_route})
    return BrowserCheck(KeyCheck(router, service.settings, protocol_of), service.settings, protocol_of)
