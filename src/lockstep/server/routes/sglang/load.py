"""The routes from which a router learns how busy the server is."""

from datetime import UTC, datetime

from msgspec import Struct

import lockstep
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.reply import Reply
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
    return [
        BriefLoad(
            dp_rank=load.dp_rank,
            num_reqs=load.num_running_reqs + load.num_waiting_reqs,
            num_waiting_reqs=load.num_waiting_reqs,
            num_tokens=load.num_total_tokens,
        )
        for load in _loads(context.frontend)
    ]


async def loads(context: RequestContext) -> Loads:
    """The open requests, their tokens, and the room for more."""
    query = context.request.query_params
    if query.get("format", "json") != "json":
        raise RequestError("format must be json; /metrics has these figures for Prometheus")
    all_loads = _loads(context.frontend)
    wanted = [load for load in all_loads if query.get("dp_rank") in (None, str(load.dp_rank))]
    if not wanted:
        raise RequestError(f"dp_rank must be {' or '.join(str(load.dp_rank) for load in all_loads)}")
    return Loads(
        timestamp=datetime.now(UTC).isoformat(),
        version=lockstep.__version__,
        process_start_time=context.service.created,
        loads=wanted,
    )


def _loads(frontend: Frontend) -> list[Load]:
    """A request counts from when it is submitted, since the engine reports only between steps.

    Until its first token its DP rank is unknown here, so it counts for the one that has most requests unaccounted for.
    """
    stats = frontend.stats.by_dp_rank
    replies: list[list[Reply]] = [[] for _ in stats]

    def num_unaccounted(dp_rank: int) -> int:
        return stats[dp_rank].num_running + stats[dp_rank].num_waiting - len(replies[dp_rank])

    for reply in sorted(frontend.open_replies, key=lambda reply: reply.dp_rank is None):
        dp_rank = max(range(len(stats)), key=num_unaccounted) if reply.dp_rank is None else reply.dp_rank
        replies[dp_rank].append(reply)
    return [_load(frontend, dp_rank, of_rank) for dp_rank, of_rank in enumerate(replies)]


def _load(frontend: Frontend, dp_rank: int, replies: list[Reply]) -> Load:
    stats = frontend.stats.by_dp_rank[dp_rank]
    settings = frontend.info.settings
    num_running = min(stats.num_running, len(replies))
    pool_tokens = settings.max_total_tokens or 0
    all_running = frontend.stats.num_running
    throughput_share = stats.num_running / all_running if all_running else 1 / settings.attn_dp_size
    return Load(
        dp_rank=dp_rank,
        num_running_reqs=num_running,
        num_waiting_reqs=len(replies) - num_running,
        num_used_tokens=stats.used_tokens,
        num_total_tokens=sum(reply.prompt_tokens + len(reply.tokens) for reply in replies),
        max_total_num_tokens=pool_tokens,
        max_running_requests=(settings.max_running_requests or 0) // settings.attn_dp_size,
        token_usage=stats.used_tokens / max(pool_tokens, 1),
        gen_throughput=frontend.totals.tokens_per_second * throughput_share,
    )
