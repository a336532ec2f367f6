"""SGLang's own API."""

from typing import Any

from lockstep.server.endpoint import Endpoint
from lockstep.server.routes.sglang import control, generate, info, load, rollouts, tokens
from lockstep.server.routes.sglang.protocol import GENERATE, SGLANG
from lockstep.server.service import ALL_PHASES, RUNNING_PHASES

ENDPOINTS = [
    Endpoint(
        GENERATE,
        ["POST", "PUT"],
        ["/generate"],
        generate.generate,
        body=generate.GenerateRequest,
        reply=generate.GenerateReply | list[generate.GenerateReply],
    ),
    Endpoint(
        SGLANG,
        ["POST"],
        ["/tokenize", "/v1/tokenize"],
        tokens.tokenize,
        body=tokens.TokenizeRequest,
        reply=tokens.TokenizeReply,
    ),
    Endpoint(
        SGLANG,
        ["POST"],
        ["/detokenize", "/v1/detokenize"],
        tokens.detokenize,
        body=tokens.DetokenizeRequest,
        reply=tokens.DetokenizeReply,
    ),
    Endpoint(SGLANG, ["GET"], ["/model_info", "/get_model_info"], info.model_info, reply=dict[str, Any]),
    Endpoint(
        SGLANG,
        ["GET"],
        ["/server_info", "/get_server_info"],
        info.server_info,
        reply=dict[str, Any],
        phases=RUNNING_PHASES,
    ),
    Endpoint(SGLANG, ["GET"], ["/get_load"], load.get_load, reply=list[load.BriefLoad], phases=RUNNING_PHASES),
    Endpoint(SGLANG, ["GET"], ["/v1/loads"], load.loads, reply=load.Loads, phases=RUNNING_PHASES),
    Endpoint(SGLANG, ["GET"], ["/liveness"], control.liveness, phases=ALL_PHASES),
    Endpoint(SGLANG, ["GET"], ["/health", "/ready"], control.health, phases=ALL_PHASES),
    Endpoint(SGLANG, ["GET"], ["/health_generate"], control.health_generate, phases=ALL_PHASES),
    Endpoint(SGLANG, ["GET", "POST"], ["/flush_cache"], control.flush_cache),
    Endpoint(
        SGLANG, ["POST"], ["/hicache/storage-backend/clear", "/clear_hicache_storage_backend"], control.clear_storage
    ),
    Endpoint(
        SGLANG, ["POST"], ["/abort_request"], control.abort_request, body=control.AbortRequest, phases=RUNNING_PHASES
    ),
    *rollouts.ENDPOINTS,
]
METRICS_ENDPOINT = Endpoint(SGLANG, ["GET"], ["/metrics"], info.metrics, phases=RUNNING_PHASES)
