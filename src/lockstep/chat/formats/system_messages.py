"""System messages, for the formats that have a place for them only at the start.

Agents add a system message on every turn. Moving it to the start would change the prompt's prefix, and nothing would
stay cached. So it stays where it is, as part of the user's side of the conversation.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from lockstep.chat.formats.conversation import Message


def split_system(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """The system messages that open a conversation, and all the messages after them."""
    opening = list(takewhile(lambda message: message.role == "system", messages))
    return opening, list(messages[len(opening) :])


def joined(messages: Sequence[Message]) -> str:
    return "\n\n".join(message.content for message in messages)


def fold_system(turns: Sequence[Message], into: Collection[str] = ("user", "developer", "tool")) -> list[Message]:
    """Append system text to the message before it, if that has a role among `into`.

    Otherwise the text opens a user message, which is the next one if there is one.
    """
    folded: list[Message] = []
    opened_user_message = False
    said = [turn for turn in turns if turn.content or turn.role != "system"]
    for is_system, group in groupby(said, key=lambda turn: turn.role == "system"):
        run = list(group)
        if not is_system:
            if opened_user_message and run[0].role == "user":
                run[0] = replace(run[0], content=joined([folded.pop(), run[0]]))
            folded += run
            continue
        opened_user_message = not folded or folded[-1].role not in into
        if opened_user_message:
            folded.append(Message("user", joined(run)))
        else:
            folded[-1] = replace(folded[-1], content=joined([folded[-1], *run]))
    return folded
