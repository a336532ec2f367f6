"""The page at `/`, and the stream of verify passes that it draws."""

import asyncio
import base64
import hashlib
import re
import uuid
from collections.abc import AsyncIterator
from importlib import resources

from msgspec import Struct
from starlette.responses import HTMLResponse, Response

from lockstep.chat.tokenizer import Detokenizer
from lockstep.frontend.frontend import Batch
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.prepare import ToolChoice
from lockstep.frontend.reply import FinishReason
from lockstep.server.body import Body
from lockstep.server.endpoint import Call


class LiveRequest(Body, kw_only=True):
    prompt: str
    chat: bool = True
    max_tokens: int = 256
    temperature: float = 0.0


class LiveStep(Struct):
    """What one step added. The text is `accepted`, from the drafts, and then `drawn`, from the target itself."""

    accepted: str
    drawn: str
    num_tokens: int
    verified: bool
    num_drafts: int
    num_accepted: int
    seconds: float  # Since the step before, or since the request arrived.


class LiveEvent(Struct):
    steps: list[LiveStep]
    finish_reason: FinishReason | None


async def page(call: Call) -> Response:
    """A page that shows a reply as it is drafted and verified. It holds no data, so it needs no key."""
    return HTMLResponse(_HTML, headers={"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff"})


async def stream(call: Call, body: LiveRequest) -> AsyncIterator[LiveEvent]:
    """Stream a reply step by step, for the page. It may change with any release."""
    batch, frontend = call.admit(stream=True), call.frontend
    params = SamplingParams(max_new_tokens=body.max_tokens, temperature=body.temperature)
    if body.chat:
        conversation = await asyncio.to_thread(frontend.text.dialect.read, [{"role": "user", "content": body.prompt}])
        job = (await frontend.prepare.chat(conversation, params, ToolChoice())).job
    else:
        job = await frontend.prepare.completion(body.prompt, params)
    frontend.submit(batch, [job], [uuid.uuid4().hex])
    return _events(batch, Detokenizer(frontend.text.tokenizer, {*job.skipped, *job.request.sampling.stop_token_ids}))


async def _events(batch: Batch, detokenizer: Detokenizer) -> AsyncIterator[LiveEvent]:
    num_sent = 0
    async for reply in batch.changes():
        tokens, steps = iter(reply.read().tokens), []
        for block in reply.blocks[num_sent:]:
            texts = [detokenizer.push(next(tokens).token) for _ in range(block.num_tokens)]
            accepted, drawn = "".join(texts[: block.num_accepted]), "".join(texts[block.num_accepted :])
            counts = block.num_tokens, block.verified, block.num_drafts, block.num_accepted
            steps.append(LiveStep(accepted, drawn, *counts, block.seconds))
        num_sent += len(steps)
        yield LiveEvent(steps, reply.finish_reason)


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
_HTML = (resources.files(__package__) / "live.html").read_text(encoding="utf-8")
_POLICY = _content_security_policy(_HTML)
