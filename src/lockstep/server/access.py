"""API keys. The check comes before routing, so a route is closed unless it is listed as open."""

import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from lockstep.server.errors import HttpError
from lockstep.server.protocol import ApiProtocol, json_response
from lockstep.server.service import ServerSettings
from lockstep.server.sites import is_loopback

OPEN_PATHS = frozenset({"/", "/health", "/health_generate", "/ready", "/liveness", "/metrics"})
TRAINER_PATHS = frozenset(  # Whoever may call these can replace the model, or stop it.
    {
        "/pause_generation",
        "/continue_generation",
        "/update_weight_version",
        "/update_weights_from_disk",
        "/update_weights_from_distributed",
        "/update_weights_from_tensor",
        "/init_weights_update_group",
        "/destroy_weights_update_group",
        "/begin_weight_update",
        "/end_weight_update",
        "/release_memory_occupation",
        "/resume_memory_occupation",
    }
)
ADMIN_PATHS = TRAINER_PATHS | frozenset(
    {"/flush_cache", "/hicache/storage-backend/clear", "/clear_hicache_storage_backend", "/abort_request"}
)
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class KeyCheck:
    def __init__(self, app: ASGIApp, settings: ServerSettings, protocol_of: Callable[[Scope], ApiProtocol]) -> None:
        self._app = app
        self._settings = settings
        self._protocol_of = protocol_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        required = self._required_key(scope["path"])
        if required is None and scope["path"] in TRAINER_PATHS and not self._is_private(scope):
            error = HttpError(f"{scope['path']} is off, since other machines could call it: set --admin-api-key", 403)
            await json_response(self._protocol_of(scope).error_body(error), error.status)(scope, receive, send)
            return
        if required is not None:
            protocol = self._protocol_of(scope)
            headers = Headers(scope=scope)
            # Anthropic's clients use `x-api-key` on every route. They may also send a second key from the environment.
            given = [key for key in (protocol.read_key(headers), headers.get("x-api-key")) if key is not None]
            # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
            if not any(hmac.compare_digest(key.encode("latin-1"), required.encode()) for key in given):
                await protocol.unauthorized()(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _is_private(self, scope: Scope) -> bool:
        """Whether only this machine can reach the server. A proxy opens even one that listens on loopback."""
        headers = Headers(scope=scope)
        has_proxy = bool(self._settings.allowed_hosts) or any(name in headers for name in _PROXY_HEADERS)
        return is_loopback(self._settings.host) and not has_proxy

    def _required_key(self, path: str) -> str | None:
        if path in OPEN_PATHS:
            return None
        if path in ADMIN_PATHS and self._settings.admin_api_key:
            return self._settings.admin_api_key
        return self._settings.api_key
