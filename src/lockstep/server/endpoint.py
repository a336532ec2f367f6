"""What every route goes through: decoding, errors, streaming, and giving up when the client hangs up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lockstep.frontend.budget import Account
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.group import ReplyGroup
from lockstep.frontend.threads import working_on
from lockstep.server.body import Body, RoutableBody, decode_body, receive_body
from lockstep.server.connections import PacedUpload
from lockstep.server.errors import Unavailable, presentable, status_of
from lockstep.server.long_json import long_json_response
from lockstep.server.protocol import ApiProtocol, json_response
from lockstep.server.service import Phase, Service
from lockstep.server.stream import EventStream, StreamWriter


@dataclass(frozen=True)
class RequestContext:
    """What a handler gets beside the body."""

    service: Service
    request: Request
    cleanup: ExitStack  # Runs when the last byte has been sent, or the client has gone.
    account: Account  # The request's share of the memory budget.

    @property
    def frontend(self) -> Frontend:
        return self.service.frontend

    def admit(self, num_prompts: int = 1, num_choices: int = 1, *, stream: bool = False) -> ReplyGroup:
        """Hold places in the queue until the request ends."""
        if refusal := self.frontend.rollouts.state.refusal:
            raise Unavailable(refusal)
        interval = self.service.settings.stream_interval if stream else None
        return self.cleanup.enter_context(self.frontend.admit(num_prompts, num_choices, interval, self.account))


@dataclass(frozen=True)
class Endpoint:
    """A route.

    `handler` takes a `RequestContext` and the body, if there is one. It returns a `Response`, a value to send as JSON,
    an `EventStream`, or just the async iterator of one. Its docstring goes into the OpenAPI document.
    """

    protocol: ApiProtocol
    methods: list[str]
    paths: list[str]
    handler: Callable[..., Awaitable[Any]]
    body: type[Body] | None = None
    reply: Any = None  # The type of a JSON reply, for the OpenAPI document.
    phases: tuple[Phase, ...] = ("serving",)  # At other times the route answers 503.
    needs_body: bool = True  # Otherwise an empty body stands for `{}`.


@dataclass(frozen=True)
class BoundEndpoint:
    """An endpoint as an ASGI application."""

    endpoint: Endpoint
    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.service.frontend.budget.account() as account:
            await self._serve(account, scope, receive, send)

    async def _serve(self, account: Account, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, PacedUpload(receive))
        try:
            data = await receive_body(request, account) if self.endpoint.body else bytearray()
        except ClientDisconnect:
            return
        except Exception as error:
            await self._error_response(error)(scope, receive, send)
            return
        async with asyncio.TaskGroup() as tasks:
            with working_on(len(data)):
                responding = tasks.create_task(self._respond(request, data, account, send))
            while not responding.done():
                message = await receive()
                if message["type"] == "http.disconnect":  # The server also sends this once the reply is complete.
                    break
            responding.cancel()

    async def _respond(self, request: Request, data: bytearray, account: Account, send: Send) -> None:
        turns = self.service.frontend.turns
        with ExitStack() as cleanup:
            try:
                if self.service.phase not in self.endpoint.phases:
                    raise Unavailable(f"the server is {self.service.phase}")
                if not data and not self.endpoint.needs_body:
                    data += b"{}"
                arguments = [await decode_body(data, self.endpoint.body, account)] if self.endpoint.body else []
                if arguments and isinstance(arguments[0], RoutableBody):
                    arguments[0].take_header(request.headers)
                reply = await self.endpoint.handler(RequestContext(self.service, request, cleanup, account), *arguments)
                if isinstance(reply, AsyncIterator):
                    reply = EventStream(reply)
                elif not isinstance(reply, Response | EventStream):
                    reply = long_json_response(reply, turns)
            except Exception as error:
                reply = self._error_response(error)
            if isinstance(reply, Response):
                await reply(request.scope, request.receive, send)
            else:
                writer = StreamWriter(self.endpoint.protocol, send, self.service.settings.stream_keep_alive, turns)
                await writer.write_all(reply)

    def _error_response(self, exception: Exception) -> Response:
        error = presentable(exception)
        status = status_of(error)
        headers = {"Retry-After": "1"} if status in (429, 503) else None
        return json_response(self.endpoint.protocol.error_body(error), status, headers)
