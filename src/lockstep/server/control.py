"""The routes that report on the server or control it."""

import asyncio
import dataclasses
import time
import uuid
from typing import Any

import msgspec
from starlette.responses import PlainTextResponse, Response

import lockstep
from lockstep.frontend import limits
from lockstep.frontend.params import SamplingParams
from lockstep.protocol.errors import EngineError, OverloadError, RequestError
from lockstep.server.body import Body
from lockstep.server.endpoint import Call

MAX_SILENT_SECONDS = 20
MAX_FLUSH_WAIT_SECONDS = 3600

_FLUSH_RETRY_SECONDS = 0.05
_SECRETS = ("api_key", "admin_api_key")
_UNBUILT_PARALLELISM = {"dp_size": 1, "pp_size": 1}  # SGLang's clients read these.


class AbortRequest(Body, kw_only=True):
    rid: str | None = None
    abort_all: bool = False


async def health(call: Call) -> Response:
    """200 if the step loop answers; 503 while starting or stopping, or after 20 s of silence."""
    is_up = call.service.phase == "serving" and await call.frontend.is_responsive(MAX_SILENT_SECONDS)
    return Response(status_code=200 if is_up else 503)


async def health_generate(call: Call) -> Response:
    """As `/health`, but an idle engine must also generate a token."""
    if call.service.phase != "serving" or call.frontend.is_busy:
        return await health(call)
    try:
        async with asyncio.timeout(MAX_SILENT_SECONDS):
            batch = call.admit()
            job = await call.frontend.prepare.completion([0], SamplingParams(max_new_tokens=1, temperature=0))
            call.frontend.submit(batch, [job], [uuid.uuid4().hex])
            await batch.finished()
    except OverloadError:
        return await health(call)
    except (TimeoutError, EngineError):
        return Response(status_code=503)
    return Response()


async def models(call: Call) -> dict[str, Any]:
    """List the one model."""
    return {"object": "list", "data": [await model(call)]}


async def model(call: Call) -> dict[str, Any]:
    """Describe the one model, whatever name is asked for."""
    name = call.service.model_name
    return {
        "id": name,
        "object": "model",
        "created": call.service.created,
        "owned_by": "lockstep",
        "root": name,
        "parent": None,
        "max_model_len": call.frontend.info.max_request_tokens,
    }


async def model_info(call: Call) -> dict[str, Any]:
    """The model's paths, type and parsers."""
    info, dialect = call.frontend.info, call.frontend.text.optional_dialect
    return {
        "model_path": info.settings.model_path,
        "tokenizer_path": info.settings.tokenizer_path or info.settings.model_path,
        "served_model_name": call.service.model_name,
        "is_generation": True,
        "weight_version": call.service.settings.weight_version,
        "model_type": info.model_type,
        "architectures": info.architectures,
        "reasoning_parser": dialect.selection.reasoning_parser if dialect else None,
        "tool_call_parser": dialect.selection.tool_call_parser if dialect else None,
    }


async def server_info(call: Call) -> dict[str, Any]:
    """The resolved flags and the engine's current state."""
    frontend = call.frontend
    info, settings = frontend.info, frontend.info.settings
    speculates = settings.speculative_algorithm != "NONE"
    length = frontend.totals.acceptance.tokens_per_pass
    acceptance = {"avg_spec_accept_length": length} if length else {}
    state = {
        "last_gen_throughput": frontend.totals.tokens_per_second,
        "memory_usage": {
            "weight": round(info.weight_bytes / 2**30, 3),
            "kvcache": round(info.cache_bytes / 2**30, 3),
            "token_capacity": settings.max_total_tokens,
        },
        **msgspec.structs.asdict(frontend.stats),
        **acceptance,
    }
    return {
        **_UNBUILT_PARALLELISM,
        **dataclasses.asdict(settings),
        **dataclasses.asdict(frontend.settings),
        **{key: value for key, value in dataclasses.asdict(call.service.settings).items() if key not in _SECRETS},
        **await model_info(call),
        "speculative_algorithm": settings.speculative_algorithm if speculates else None,
        "speculative_eagle_topk": 1 if speculates else None,
        "speculative_num_draft_tokens": (settings.speculative_num_steps or 0) + 1 if speculates else None,
        "spec_accept_collapsed": frontend.totals.collapse.is_raised,
        "max_total_num_tokens": settings.max_total_tokens,
        "max_req_input_len": info.max_request_tokens - 1,
        "system_fingerprint": info.fingerprint,
        "version": lockstep.__version__,
        "internal_states": [state],
        **acceptance,
    }


async def flush_cache(call: Call) -> Response:
    """Empty the prefix cache and reset the accept length. Waits up to `?timeout=` seconds for requests to end."""
    try:
        timeout = float(call.request.query_params.get("timeout", 0))
    except ValueError:
        timeout = -1
    if not 0 <= timeout <= MAX_FLUSH_WAIT_SECONDS:
        raise RequestError(f"timeout must be from 0 to {MAX_FLUSH_WAIT_SECONDS} seconds")
    deadline = time.monotonic() + timeout
    while not await call.frontend.flush_cache():
        if time.monotonic() >= deadline:
            return PlainTextResponse("Cache not flushed: requests are still in flight.\n", 400)
        await asyncio.sleep(_FLUSH_RETRY_SECONDS)
    return PlainTextResponse("Cache flushed.\n")


async def abort_request(call: Call, body: AbortRequest) -> Response:
    """End a request, or all of them. Each gets the reply that it has so far."""
    limits.at_most("the length of rid", len(body.rid or ""), limits.MAX_NAME_CHARS)
    if body.abort_all or body.rid:
        call.frontend.abort(None if body.abort_all else body.rid)
    return Response()


async def metrics(call: Call) -> Response:
    """Prometheus metrics."""
    assert call.service.metrics  # Without them, the route does not exist.
    return PlainTextResponse(call.service.metrics.render(), media_type="text/plain; version=0.0.4")
