"""What every route goes through: decoding, errors, streaming, and giving up when the client hangs up."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lockstep.frontend.frontend import Batch, Frontend
from lockstep.protocol.errors import EngineError, LockstepError
from lockstep.server import errors
from lockstep.server.body import Body, read_body
from lockstep.server.service import Phase, Service

MAX_READER_PAUSE_SECONDS = 300

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    """One request. What it holds is released when its last byte has been sent, or its client has gone."""

    service: Service
    request: Request
    held: ExitStack

    @property
    def frontend(self) -> Frontend:
        return self.service.frontend

    def admit(self, num_prompts: int = 1, num_choices: int = 1, *, stream: bool = False) -> Batch:
        interval = self.service.settings.stream_interval if stream else None
        return self.held.enter_context(self.frontend.admit(num_prompts, num_choices, interval))


@dataclass(frozen=True)
class Endpoint:
    """A route. `handler` takes the call and any body, and gives a `Response`, a JSON value, or a stream of those."""

    methods: str
    paths: str  # The first is its name, the others are aliases.
    handler: Callable[..., Awaitable[Any]]
    body: type[Body] | None = None
    reply: Any = None  # The type of a JSON reply, for the OpenAPI document.
    phases: tuple[Phase, ...] = ("serving",)


@dataclass(frozen=True)
class BoundEndpoint:
    """An endpoint as an ASGI application."""

    endpoint: Endpoint
    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            arguments = [await read_body(request, self.endpoint.body)] if self.endpoint.body else []
        except ClientDisconnect:
            return
        except Exception as error:
            await _error_response(error, scope)(scope, receive, send)
            return
        async with asyncio.TaskGroup() as tasks:
            responding = tasks.create_task(self._respond(request, arguments, send))
            while (await receive())["type"] != "http.disconnect" and not responding.done():
                pass
            responding.cancel()  # Too late to matter if the reply is complete, which also counts as a disconnect.

    async def _respond(self, request: Request, arguments: list[Body], send: Send) -> None:
        with ExitStack() as held:
            try:
                if self.service.phase not in self.endpoint.phases:
                    raise errors.Unavailable(f"the server is {self.service.phase}")
                reply = await self.endpoint.handler(Call(self.service, request, held), *arguments)
                if not isinstance(reply, Response | AsyncIterator):
                    reply = json_response(reply)
            except Exception as error:
                reply = _error_response(error, request.scope)
            if isinstance(reply, Response):
                await reply(request.scope, request.receive, send)
            else:
                await _stream(reply, send)


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def _stream(events: AsyncIterator[object], send: Send) -> None:
    async def write(data: bytes, more: bool = True) -> None:
        async with asyncio.timeout(MAX_READER_PAUSE_SECONDS):
            await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for event in events:
            await write(msgspec.json.encode(event))
    except TimeoutError:
        logger.warning("dropping a stream that was not read for %d s", MAX_READER_PAUSE_SECONDS)
        return  # The server closes the connection of an unfinished response.
    except Exception as error:
        await write(msgspec.json.encode(errors.nested(_presentable(error))))
    await write(b"[DONE]", more=False)


def _error_response(error: Exception, scope: Scope) -> Response:
    error = _presentable(error)
    status = errors.status_of(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return json_response(errors.body_of(error, scope["path"]), status, headers)


def _presentable(error: Exception) -> LockstepError:
    if isinstance(error, LockstepError):
        return error
    logger.error("a request failed", exc_info=error)
    return EngineError(f"internal error ({type(error).__name__}); the server's log has the details")
