"""The routes from which a router learns how busy the server is."""

from datetime import UTC, datetime

from msgspec import Struct

import lockstep
from lockstep.frontend.frontend import Frontend
from lockstep.protocol.errors import RequestError
from lockstep.server.endpoint import RequestContext


class BriefLoad(Struct, kw_only=True):
    dp_rank: int = 0
    num_reqs: int
    num_waiting_reqs: int
    num_tokens: int


class Load(Struct, kw_only=True):
    dp_rank: int = 0
    num_running_reqs: int
    num_waiting_reqs: int
    num_used_tokens: int
    num_total_tokens: int
    max_total_num_tokens: int
    max_running_requests: int
    token_usage: float
    gen_throughput: float


class Loads(Struct, kw_only=True):
    timestamp: str
    version: str
    process_start_time: int
    loads: list[Load]


async def get_load(context: RequestContext) -> list[BriefLoad]:
    """The open requests and their tokens, in the shape of SGLang before 1.0."""
    load = _load(context.frontend)
    num_requests = load.num_running_reqs + load.num_waiting_reqs
    return [BriefLoad(num_reqs=num_requests, num_waiting_reqs=load.num_waiting_reqs, num_tokens=load.num_total_tokens)]


async def loads(context: RequestContext) -> Loads:
    """The open requests, their tokens, and the room for more."""
    query = context.request.query_params
    if query.get("format", "json") != "json":
        raise RequestError("format must be json; /metrics has these figures for Prometheus")
    if query.get("dp_rank", "0") != "0":
        raise RequestError("dp_rank must be 0, since the server has no data parallelism")
    return Loads(
        timestamp=datetime.now(UTC).isoformat(),
        version=lockstep.__version__,
        process_start_time=context.service.created,
        loads=[_load(context.frontend)],
    )


def _load(frontend: Frontend) -> Load:
    """A request counts from when it is submitted, since the engine reports only between steps."""
    replies = frontend.open_replies
    stats = frontend.stats
    settings = frontend.info.settings
    num_running = min(stats.num_running, len(replies))
    pool_tokens = settings.max_total_tokens or 0
    return Load(
        num_running_reqs=num_running,
        num_waiting_reqs=len(replies) - num_running,
        num_used_tokens=stats.used_tokens,
        num_total_tokens=sum(reply.prompt_tokens + len(reply.tokens) for reply in replies),
        max_total_num_tokens=pool_tokens,
        max_running_requests=settings.max_running_requests or 0,
        token_usage=stats.used_tokens / max(pool_tokens, 1),
        gen_throughput=frontend.totals.tokens_per_second,
    )
