"""The routes that report on the server."""

import dataclasses
from typing import Any

import msgspec
from starlette.responses import PlainTextResponse, Response

import lockstep
from lockstep.frontend.frontend import Frontend
from lockstep.protocol.messages import EngineStats
from lockstep.protocol.settings import Settings
from lockstep.server.endpoint import RequestContext

_SECRETS = ("api_key", "admin_api_key")


async def model_info(context: RequestContext) -> dict[str, Any]:
    """The model's paths, type and parsers."""
    info = context.frontend.info
    dialect = context.frontend.text.optional_dialect
    return {
        "model_path": context.frontend.rollouts.state.model_path,
        "tokenizer_path": info.settings.tokenizer_path or info.settings.model_path,
        "served_model_name": context.service.model_name,
        "is_generation": True,
        "weight_version": context.frontend.rollouts.weights.version,
        "model_type": info.model_type,
        "architectures": info.architectures,
        "reasoning_parser": dialect.selection.reasoning_parser if dialect else None,
        "tool_call_parser": dialect.selection.tool_call_parser if dialect else None,
    }


async def server_info(context: RequestContext) -> dict[str, Any]:
    """The resolved flags and the engine's current state."""
    frontend = context.frontend
    info = frontend.info
    server_flags = dataclasses.asdict(context.service.settings)
    return {
        **_parallelism_flags(info.settings),
        **dataclasses.asdict(info.settings),
        **dataclasses.asdict(frontend.settings),
        **{name: value for name, value in server_flags.items() if name not in _SECRETS},
        **await model_info(context),
        **_speculation_flags(info.settings),
        **_accept_length(frontend),
        "spec_accept_collapsed": frontend.totals.collapse.is_raised,
        "max_total_num_tokens": info.settings.max_total_tokens,
        "max_req_input_len": info.max_request_tokens - 1,
        "system_fingerprint": info.fingerprint,
        "is_paused": frontend.rollouts.state.is_paused,
        "version": lockstep.__version__,
        "internal_states": [_internal_state(frontend, stats) for stats in frontend.stats.by_dp_rank],
    }


async def metrics(context: RequestContext) -> Response:
    """Prometheus metrics."""
    assert context.service.metrics  # Without them, the route does not exist.
    return PlainTextResponse(context.service.metrics.render(), media_type="text/plain; version=0.0.4")


def _parallelism_flags(settings: Settings) -> dict[str, Any]:
    """SGLang's clients and its router read these."""
    return {"dp_size": settings.attn_dp_size, "enable_dp_attention": settings.attn_dp_size > 1, "pp_size": 1}


def _speculation_flags(settings: Settings) -> dict[str, Any]:
    """In SGLang's terms, in which the drafts form a tree of one branch that includes the token before them."""
    if settings.speculative_algorithm == "NONE":
        return {"speculative_algorithm": None, "speculative_eagle_topk": None, "speculative_num_draft_tokens": None}
    return {"speculative_eagle_topk": 1, "speculative_num_draft_tokens": (settings.speculative_num_steps or 0) + 1}


def _internal_state(frontend: Frontend, stats: EngineStats) -> dict[str, Any]:
    info = frontend.info
    return {
        "last_gen_throughput": frontend.totals.tokens_per_second,
        "memory_usage": {
            "weight": round(info.weight_bytes / 2**30, 3),
            "kvcache": round(info.cache_bytes / 2**30, 3),
            "token_capacity": info.settings.max_total_tokens,
        },
        **{name: value for name, value in msgspec.structs.asdict(stats).items() if name != "dp_ranks"},
        **_accept_length(frontend),
    }


def _accept_length(frontend: Frontend) -> dict[str, float]:
    """The key is absent until there has been a verify pass."""
    length = frontend.totals.acceptance.tokens_per_pass
    return {"avg_spec_accept_length": length} if length else {}
