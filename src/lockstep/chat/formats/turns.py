"""The parts of a prompt that V3.2, V4 and V4.1 write alike."""

from collections.abc import Iterator, Sequence

from lockstep.chat.formats.conversation import Conversation, Message
from lockstep.chat.formats.markers import EOS, THINK, THINK_END
from lockstep.chat.formats.prompt import Piece, Prompt, markup, plain
from lockstep.chat.formats.tool_styles import ToolStyle
from lockstep.chat.formats.tools import Tool


def tools_section(tools: Sequence[Tool], style: ToolStyle) -> Iterator[Piece]:
    if tools:
        yield markup("\n\n")
        yield from style.describe(tools)


def assistant_turn(message: Message, style: ToolStyle, thinks: bool) -> Iterator[Piece]:
    if thinks:
        yield from (markup(THINK), plain(message.reasoning))
    yield markup(THINK_END)
    yield from answer(message, style)


def answer(message: Message, style: ToolStyle) -> Iterator[Piece]:
    yield plain(message.content)
    if message.calls:
        yield from style.calls(message.calls)
    yield markup(EOS)


def open_reply(conversation: Conversation, history: Sequence[Piece], lead_in: str) -> Prompt:
    if not conversation.add_generation_prompt:
        return Prompt.join(history, "undecided")
    thinks = conversation.reply_thinks
    pieces = [*history, markup(lead_in), markup(THINK if thinks else THINK_END)]
    return Prompt.join(pieces, "open" if thinks else "closed").continued(conversation.unfinished)
