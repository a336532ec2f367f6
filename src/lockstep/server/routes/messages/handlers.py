"""`/v1/messages` and `/v1/messages/count_tokens`."""

import asyncio
from collections.abc import AsyncIterator

from msgspec import UNSET, Struct

from lockstep.chat.formats import Conversation
from lockstep.frontend.events import stream_events, whole_replies
from lockstep.frontend.query import ChatQuery
from lockstep.server.endpoint import RequestContext
from lockstep.server.routes.blocks.request import new_id
from lockstep.server.routes.blocks.sequence import Event
from lockstep.server.routes.messages.conversation import MessagesReader
from lockstep.server.routes.messages.reply import AssistantMessage, MessageWriter, usage_of
from lockstep.server.routes.messages.request import CountRequest, MessagesRequest
from lockstep.server.stream import EventStream


class TokenCount(Struct):
    input_tokens: int


async def create(context: RequestContext, body: MessagesRequest) -> object:
    """Answer a conversation in Anthropic's Messages format."""
    frontend = context.frontend
    model = body.model_name(context)
    group = context.admit(stream=body.stream)
    reader = await asyncio.to_thread(MessagesReader, body)
    query = ChatQuery(
        conversation=await _conversation(context, body, reader),
        params=body.sampling_params(body.max_tokens, frontend.text.chat_sampling),
        tool_choice=body.chosen_tools,
        answer_format=body.answer_format(),
        priority=body.priority,
        routed_dp_rank=body.dp_rank,
        cache_salt=body.salt,
        field_names=body.field_names(),
    )
    job = await frontend.prepare.chat(query)
    message_id = body.rid or new_id("msg")
    frontend.submit(group, [job], [message_id])
    (reply,) = group.replies
    message = AssistantMessage(
        id=message_id,
        model=model,
        usage=usage_of(reply, with_output=False),
        context_management={"applied_edits": []} if body.context_management else UNSET,
        seed=job.seed,
        skipped_tools=reader.skipped_tools or UNSET,
        truncation_details=job.truncation or UNSET,
    )
    writer = MessageWriter(message, reply)

    async def events() -> AsyncIterator[Event]:
        async for reply_event in stream_events(group):
            for event in writer.events(reply_event):
                yield event

    if body.stream:
        return EventStream(events(), writer.keep_alive)
    (whole,) = await whole_replies(group, writer.whole)
    return whole


async def count_tokens(context: RequestContext, body: CountRequest) -> TokenCount:
    """Count the tokens of a conversation's prompt, whether or not it fits the context."""
    context.admit()
    reader = await asyncio.to_thread(MessagesReader, body)
    conversation = await _conversation(context, body, reader)
    return TokenCount(len(await context.frontend.prepare.chat_ids(conversation, body.chosen_tools, body.salt)))


async def _conversation(context: RequestContext, body: CountRequest, reader: MessagesReader) -> Conversation:
    history = reader.history
    return await body.conversation(context, history, reader.tools, continues=history.ends_in_assistant_text)
