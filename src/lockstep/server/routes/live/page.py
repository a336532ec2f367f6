"""Serving the page itself."""

import base64
import hashlib
import re
from importlib import resources

from starlette.responses import HTMLResponse, Response

from lockstep.server.endpoint import RequestContext


def _read(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def _assemble() -> str:
    """The page with its style and scripts inside it, so that it is one reply of one version."""
    html = _read("page.html")
    html = re.sub(r'<link rel="stylesheet" href="(.+?)">', lambda link: f"<style>{_read(link[1])}</style>", html)
    return re.sub(r'<script src="(.+?)">', lambda script: f"<script>{_read(script[1])}", html)


def _content_security_policy(html: str) -> str:
    """Lets the page run its own scripts and style and reach this server, and nothing else."""
    directives = ["default-src 'none'"]
    for tag in ("style", "script"):
        digests = [hashlib.sha256(code.encode()).digest() for code in re.findall(f"(?s)<{tag}>(.*?)</{tag}>", html)]
        sources = [f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests]
        directives.append(f"{tag}-src {' '.join(sources)}")
    directives += ["connect-src 'self'", "img-src data:", "base-uri 'none'", "form-action 'none'"]
    directives.append("frame-ancestors 'none'")
    return "; ".join(directives)


# Read now, so that a server keeps the page of its own version when the package is upgraded under it.
_HTML = _assemble()
_HEADERS = {"Content-Security-Policy": _content_security_policy(_HTML), "X-Content-Type-Options": "nosniff"}


async def page(context: RequestContext) -> Response:
    """A chat that shows each reply as it is drafted and verified. It holds no data, so it needs no key."""
    return HTMLResponse(_HTML, headers=_HEADERS)
