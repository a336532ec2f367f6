"""`/live`: a reply as the steps that made it, for the page to draw."""

from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import Literal

import msgspec
from msgspec import Struct

from lockstep.chat.parsers import Delta
from lockstep.chat.tokenizer import Detokenizer, Tokenizer
from lockstep.frontend.events import stream_events
from lockstep.frontend.group import ReplyGroup
from lockstep.frontend.job import Job
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.query import ChatQuery, Query
from lockstep.frontend.reply import FinishReason, ReplyStep
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import Scored
from lockstep.server.body import Body
from lockstep.server.endpoint import RequestContext

_FIELD_NAMES = {"max_new_tokens": "max_tokens"}


class LiveMessage(Struct):
    role: Literal["user", "assistant"]
    content: str


class LiveRequest(Body, kw_only=True):
    prompt: str
    history: tuple[LiveMessage, ...] = ()
    chat: bool = True
    thinking: bool | None = None
    max_tokens: int = 256
    temperature: float = 0.0


class LiveStep(Struct, kw_only=True):
    """What one step added. Its text is `accepted`, from the drafts, and then `drawn`, from the target itself."""

    accepted: str = ""
    drawn: str = ""
    reasoning_accepted: str = ""
    reasoning_drawn: str = ""
    num_tokens: int = 0  # Text that was held back until the reply ended comes in a last step without tokens.
    verified: bool = False
    num_drafts: int = 0
    num_accepted: int = 0
    seconds: float = 0.0  # Since the step before, or since the request arrived.


class LiveEvent(Struct):
    steps: list[LiveStep]
    finish_reason: FinishReason | None
    dropped_tokens: int  # Of the prompt, under --allow-auto-truncate.


async def stream(context: RequestContext, body: LiveRequest) -> AsyncIterator[LiveEvent]:
    """Stream a reply step by step, for the page. It may change with any release."""
    group = context.admit(stream=True)
    prepare = context.frontend.prepare
    params = SamplingParams(max_new_tokens=body.max_tokens, temperature=body.temperature)
    if body.chat:
        messages = [*map(msgspec.structs.asdict, body.history), {"role": "user", "content": body.prompt}]
        switches = {} if body.thinking is None else {"thinking": body.thinking}
        conversation = await prepare.conversation(messages, chat_template_kwargs=switches)
        job = await prepare.chat(ChatQuery(conversation=conversation, params=params, field_names=_FIELD_NAMES))
    elif body.history:
        raise RequestError("history needs chat")
    else:
        job = await prepare.completion(body.prompt, Query(params=params, field_names=_FIELD_NAMES))
    context.frontend.submit(group, [job])
    return _live_events(group, job, context.frontend.text.tokenizer)


async def _live_events(group: ReplyGroup, job: Job, tokenizer: Tokenizer) -> AsyncIterator[LiveEvent]:
    reader = _StepReader(job, tokenizer)
    dropped_tokens = job.truncation.dropped_tokens if job.truncation else 0
    num_steps_sent = 0
    async for event in stream_events(group):
        tokens = iter(event.tokens)
        new_steps = event.reply.steps[num_steps_sent:]
        num_steps_sent += len(new_steps)
        steps = [reader.read(step, list(islice(tokens, step.num_tokens))) for step in new_steps]
        if event.finish_reason and (last := reader.finish()):
            steps.append(last)
        yield LiveEvent(steps, event.finish_reason, dropped_tokens)


class _StepReader:
    """Parses a reply in pieces that end where its accepted drafts do. A `ReplyEvent` does not tell them apart."""

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self._detokenizer = Detokenizer(tokenizer, {*job.skipped, *job.request.sampling.stop_token_ids})
        self._parser = job.parsing.new_parser() if job.parsing else None

    def read(self, step: ReplyStep, tokens: list[Scored]) -> LiveStep:
        accepted = self._parse(self._text(tokens[: step.num_accepted]))
        drawn = self._parse(self._text(tokens[step.num_accepted :]))
        return LiveStep(
            accepted=accepted.content,
            drawn=drawn.content,
            reasoning_accepted=accepted.reasoning,
            reasoning_drawn=drawn.reasoning,
            num_tokens=step.num_tokens,
            verified=step.verified,
            num_drafts=step.num_drafts,
            num_accepted=step.num_accepted,
            seconds=step.seconds,
        )

    def finish(self) -> LiveStep | None:
        rest = self._parse(self._detokenizer.flush(), final=True)
        return LiveStep(drawn=rest.content, reasoning_drawn=rest.reasoning) if rest.content or rest.reasoning else None

    def _text(self, tokens: Iterable[Scored]) -> str:
        return "".join(self._detokenizer.push(scored.token) for scored in tokens)

    def _parse(self, text: str, *, final: bool = False) -> Delta:
        return self._parser.feed(text, final=final) if self._parser else Delta(content=text)
