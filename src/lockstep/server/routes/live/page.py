"""Serving the page itself."""

import base64
import hashlib
import re
from importlib import resources

from starlette.responses import HTMLResponse, Response

from lockstep.server.endpoint import RequestContext


def _content_security_policy(html: str) -> str:
    """Lets the page run its own script and style and reach this server, and nothing else."""
    directives = ["default-src 'none'"]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        directives.append(f"{tag}-src 'sha256-{digest}'")
    directives += ["connect-src 'self'", "img-src data:", "base-uri 'none'", "form-action 'none'"]
    directives.append("frame-ancestors 'none'")
    return "; ".join(directives)


# Read now, so that a server keeps the page of its own version when the package is upgraded under it.
_HTML = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
_POLICY = _content_security_policy(_HTML)


async def page(context: RequestContext) -> Response:
    """A page that shows a reply as it is drafted and verified. It holds no data, so it needs no key."""
    return HTMLResponse(_HTML, headers={"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff"})
