"""Keeping other sites' pages away from the server.

A browser lets any page send a request to any address, this machine's included. It hides the reply from a page of
another origin, but the request still takes effect. A page can also point its own name at this machine (DNS rebinding),
and then reads the replies too. The browser's own headers give both away, and no page can forge them.
"""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from lockstep.server import sites
from lockstep.server.access import ADMIN_PATHS
from lockstep.server.errors import HttpError
from lockstep.server.protocol import ApiProtocol, json_response
from lockstep.server.service import ServerSettings

_SHOWN_CHARS = 200


class BrowserCheck:
    """Answers 403 to foreign pages, and gives CORS headers to admitted ones.

    It goes in front of the key check, because a preflight carries no key.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, protocol_of: Callable[[Scope], ApiProtocol]) -> None:
        self._protocol_of = protocol_of
        self._origins = sites.Patterns(sites.read_origins(settings.cors_origins or ()))
        allowed_hosts = sites.read_hosts(settings.allowed_hosts or ())
        self._hosts = sites.Patterns([*sites.LOCAL_NAMES, settings.host.lower(), *allowed_hosts])
        # Any other server is reached under names that only its operator knows.
        self._checks_host = bool(allowed_hosts) or sites.is_loopback(settings.host)
        self._app = app
        if settings.cors_origins:
            self._app = CORSMiddleware(
                app,
                allow_origin_regex=self._origins.regex,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if refusal := self._refuse_host(headers) or self._refuse_page(scope, headers):
            body = self._protocol_of(scope).error_body(HttpError(refusal, 403))
            await json_response(body, 403)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refuse_host(self, headers: Headers) -> str | None:
        if not self._checks_host or "host" not in headers:
            return None
        host = sites.Authority.parse(headers["host"])
        if host and (host.is_address or host.name in self._hosts):  # Only a name can be rebound.
            return None
        name = host.name if host else headers["host"]
        return f"this server does not answer to the name {name[:_SHOWN_CHARS]!r}; --allowed-hosts adds names"

    def _refuse_page(self, scope: Scope, headers: Headers) -> str | None:
        if headers.get("sec-fetch-site") == "same-origin":  # The browser knows this even if a proxy rewrote `Host`.
            return None
        origin = headers.get("origin")
        if origin is None:
            return _refuse_unnamed_page(scope, headers)
        if origin in self._origins or sites.is_origin_of(origin, headers.get("host", "")):
            return None
        return f"pages from {origin[:_SHOWN_CHARS]!r} may not use this server; --cors-origins admits them"


def _refuse_unnamed_page(scope: Scope, headers: Headers) -> str | None:
    """A page's images, frames and links are fetched with no `Origin`."""
    is_admin = scope["path"] in ADMIN_PATHS
    match headers.get("sec-fetch-site"):
        case "cross-site" | "same-site":
            is_harmless_link = headers.get("sec-fetch-mode") == "navigate" and not is_admin
            return None if is_harmless_link else "another site's page may not make this request"
        case None if is_admin and scope["method"] in ("GET", "HEAD"):
            # Over plain HTTP to another machine, browsers do not say which site asked.
            is_browser = "referer" in headers or headers.get("user-agent", "").startswith("Mozilla/")
            return f"a browser must use POST for {scope['path']}" if is_browser else None
    return None
