"""`/v1/responses` and the routes below it."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Literal, NoReturn

from msgspec import UNSET, Struct

from lockstep.frontend.context import ContextOverflowError
from lockstep.frontend.events import stream_events, whole_replies
from lockstep.frontend.group import ReplyGroup
from lockstep.frontend.query import ChatQuery
from lockstep.protocol.errors import LockstepError
from lockstep.protocol.messages import LogprobQuery
from lockstep.server.endpoint import RequestContext
from lockstep.server.errors import HttpError, presentable
from lockstep.server.routes.blocks.request import new_id
from lockstep.server.routes.blocks.sequence import Event
from lockstep.server.routes.responses.conversation import ResponsesReader
from lockstep.server.routes.responses.reply import ResponseObject, ResponseWriter
from lockstep.server.routes.responses.request import ResponsesRequest, TextConfig
from lockstep.server.stream import EventStream


class InputTokenCount(Struct):
    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"


async def create(context: RequestContext, body: ResponsesRequest) -> object:
    """Answer a conversation in OpenAI's Responses format."""
    frontend = context.frontend
    group = context.admit(stream=body.stream)
    reader = await asyncio.to_thread(ResponsesReader, body)
    query = ChatQuery(
        conversation=await body.conversation(context, reader.history, reader.toolbox.chat_tools),
        params=body.sampling_params(body.max_new_tokens, frontend.text.chat_sampling),
        tool_choice=reader.tool_choice,
        answer_format=body.answer_format(),
        logprobs=LogprobQuery(num_top=body.top_logprobs),
        truncate=None if body.truncation is None else body.truncation == "auto",
        priority=body.priority,
        routed_dp_rank=body.dp_rank,
        cache_salt=body.salt,
        field_names=body.field_names(),
    )
    response = _new_response(context, body, reader, query)
    writer = ResponseWriter(response, body, reader.toolbox, frontend.text.tokenizer)
    try:
        job = await frontend.prepare.chat(query)
    except ContextOverflowError as error:
        if body.stream:  # Codex recognises a full context only in a stream's last event.
            return _refusal(writer, error)
        raise
    response.seed = job.seed
    response.truncation_details = job.truncation or UNSET
    frontend.submit(group, [job], [response.id])
    if body.stream:
        return EventStream(_events(writer, group), writer.keep_alive)
    (whole,) = await whole_replies(group, writer.whole)
    return whole


async def count_tokens(context: RequestContext, body: ResponsesRequest) -> InputTokenCount:
    """Count the tokens of a conversation's prompt, whether or not it fits the context."""
    context.admit()
    reader = await asyncio.to_thread(ResponsesReader, body)
    conversation = await body.conversation(context, reader.history, reader.toolbox.chat_tools)
    ids = await context.frontend.prepare.chat_ids(conversation, reader.tool_choice, body.salt)
    return InputTokenCount(len(ids))


async def refuse_stored(context: RequestContext) -> NoReturn:
    """Always 404, since no response is stored."""
    raise HttpError("stored responses are not supported, so none can be fetched, cancelled, compacted or deleted", 404)


def _new_response(
    context: RequestContext, body: ResponsesRequest, reader: ResponsesReader, query: ChatQuery
) -> ResponseObject:
    truncates = context.frontend.settings.allow_auto_truncate if query.truncate is None else query.truncate
    unenforced = context.frontend.text.dialect.unenforced_grammars(query.conversation)
    return ResponseObject(
        id=body.rid or new_id("resp"),
        created_at=int(time.time()),
        model=body.model_name(context),
        instructions=body.instructions,
        tools=reader.toolbox.accepted,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning={"effort": query.conversation.effort, "summary": None},
        text=TextConfig(body.text_format, verbosity="medium"),
        temperature=query.params.temperature,
        top_p=query.params.top_p,
        max_output_tokens=body.max_output_tokens,
        truncation="auto" if truncates else "disabled",
        metadata=body.metadata or {},
        system_fingerprint=context.frontend.info.fingerprint,
        weight_version=context.frontend.rollouts.weights.version,
        unenforced_grammars=unenforced or UNSET,
    )


async def _events(writer: ResponseWriter, group: ReplyGroup) -> AsyncIterator[Event]:
    for event in writer.opening():
        yield event
    try:
        async for reply_event in stream_events(group):
            for event in writer.events(reply_event):
                yield event
    except Exception as error:  # Codex sends the request again if a stream has no last event.
        yield writer.failure(presentable(error))


async def _refusal(writer: ResponseWriter, error: LockstepError) -> AsyncIterator[Event]:
    for event in writer.opening():
        yield event
    yield writer.failure(error)
