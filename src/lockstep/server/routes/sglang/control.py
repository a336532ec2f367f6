"""The routes that check the server's health or control it."""

import asyncio
import time
from contextlib import suppress

from starlette.responses import PlainTextResponse, Response

from lockstep.frontend import limits
from lockstep.frontend.params import SamplingParams
from lockstep.protocol.errors import EngineError, OverloadError, RequestError
from lockstep.server.body import Body
from lockstep.server.endpoint import RequestContext

MAX_SILENT_SECONDS = 20
MAX_FLUSH_WAIT_SECONDS = 3600

_FLUSH_RETRY_SECONDS = 0.05


class AbortRequest(Body, kw_only=True):
    rid: str | None = None
    abort_all: bool = False


async def liveness(context: RequestContext) -> Response:
    """200 for as long as the process answers, also while it loads or drains."""
    return Response()


async def health(context: RequestContext) -> Response:
    """200 if the step loop answers; 503 while starting or stopping, after 20 s of silence, or with damaged weights."""
    frontend = context.frontend
    has_model = context.service.phase == "serving" and not frontend.rollouts.state.is_damaged
    is_up = has_model and await frontend.is_responsive(MAX_SILENT_SECONDS)
    return Response(status_code=200 if is_up else 503)


async def health_generate(context: RequestContext) -> Response:
    """As `/health`, but an idle engine must also generate a token, unless a trainer has stopped it."""
    if context.service.phase != "serving" or context.frontend.is_busy:
        return await health(context)
    rollouts = context.frontend.rollouts
    if rollouts.state.stands_still or rollouts.is_performing:
        return await health(context)
    try:
        async with asyncio.timeout(MAX_SILENT_SECONDS):
            group = context.admit()
            job = await context.frontend.prepare.completion([0], SamplingParams(max_new_tokens=1, temperature=0))
            context.frontend.submit(group, [job])
            await group.finished()
    except OverloadError:
        return await health(context)
    except (TimeoutError, EngineError):
        return Response(status_code=503)
    return Response()


async def flush_cache(context: RequestContext) -> Response:
    """Empty the prefix cache and reset the accept length. Waits up to `?timeout=` seconds for requests to end."""
    deadline = time.monotonic() + _read_timeout(context.request.query_params.get("timeout", "0"))
    while not await context.frontend.flush_cache():
        if time.monotonic() >= deadline:
            return PlainTextResponse("Cache not flushed: requests are still in flight.\n", 400)
        await asyncio.sleep(_FLUSH_RETRY_SECONDS)
    if context.frontend.info.settings.hicache_storage_backend:
        return PlainTextResponse("Cache flushed.\nPages on disk stay: /hicache/storage-backend/clear removes them.\n")
    return PlainTextResponse("Cache flushed.\n")


async def clear_storage(context: RequestContext) -> Response:
    """Remove the prefix cache's pages from the disk, which `/flush_cache` leaves."""
    if not await context.frontend.clear_storage():
        return PlainTextResponse("There is no cache on disk: see --hicache-storage-backend.\n", 400)
    return PlainTextResponse("Cache storage cleared.\n")


async def abort_request(context: RequestContext, body: AbortRequest) -> Response:
    """End a request, or all of them. Each gets the reply that it has so far."""
    limits.at_most("the length of rid", len(body.rid or ""), limits.MAX_NAME_CHARS)
    if body.abort_all:
        context.frontend.abort(None)
    elif body.rid:
        context.frontend.abort(body.rid)
    return Response()


def _read_timeout(text: str) -> float:
    with suppress(ValueError):
        seconds = float(text)
        if 0 <= seconds <= MAX_FLUSH_WAIT_SECONDS:
            return seconds
    raise RequestError(f"timeout must be from 0 to {MAX_FLUSH_WAIT_SECONDS} seconds")
