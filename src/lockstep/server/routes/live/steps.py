"""`/live`: a reply as the steps that made it, for the page to draw."""

import asyncio
from collections.abc import AsyncIterator
from itertools import islice

from msgspec import Struct

from lockstep.chat.tokenizer import Detokenizer
from lockstep.frontend.events import stream_events
from lockstep.frontend.group import ReplyGroup
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.prepare import ToolChoice
from lockstep.frontend.reply import FinishReason, ReplyStep
from lockstep.server.body import Body
from lockstep.server.endpoint import RequestContext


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


async def stream(context: RequestContext, body: LiveRequest) -> AsyncIterator[LiveEvent]:
    """Stream a reply step by step, for the page. It may change with any release."""
    group = context.admit(stream=True)
    frontend = context.frontend
    params = SamplingParams(max_new_tokens=body.max_tokens, temperature=body.temperature)
    if body.chat:
        conversation = await asyncio.to_thread(frontend.text.dialect.read, [{"role": "user", "content": body.prompt}])
        job = (await frontend.prepare.chat(conversation, params, ToolChoice())).job
    else:
        job = await frontend.prepare.completion(body.prompt, params)
    frontend.submit(group, [job])
    hidden_tokens = {*job.skipped, *job.request.sampling.stop_token_ids}
    return _live_events(group, Detokenizer(frontend.text.tokenizer, hidden_tokens))


async def _live_events(group: ReplyGroup, detokenizer: Detokenizer) -> AsyncIterator[LiveEvent]:
    num_steps_sent = 0
    async for event in stream_events(group):
        texts = (detokenizer.push(scored.token) for scored in event.tokens)
        steps = [_live_step(step, list(islice(texts, step.num_tokens))) for step in event.reply.steps[num_steps_sent:]]
        num_steps_sent += len(steps)
        yield LiveEvent(steps, event.finish_reason)


def _live_step(step: ReplyStep, token_texts: list[str]) -> LiveStep:
    return LiveStep(
        accepted="".join(token_texts[: step.num_accepted]),
        drawn="".join(token_texts[step.num_accepted :]),
        num_tokens=step.num_tokens,
        verified=step.verified,
        num_drafts=step.num_drafts,
        num_accepted=step.num_accepted,
        seconds=step.seconds,
    )
