"""`--allow-auto-truncate` for chats: making a conversation fit while it stays a conversation.

The oldest turns go first. Only if the latest turn is itself too long do its messages lose their middles. Both steps
bisect a list of candidates, so a conversation is rendered a few dozen times at most.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import Struct

from lockstep.chat.formats import Conversation, Message

_QUESTION_ROLES = ("user", "developer")
_MARKUP_BYTES = 16  # Stands for what a format writes around a message.
# The numbers of characters that a shortened text may keep, from above the longest prompt down to a few words.
_TEXT_LIMITS = [int(32 * 1.1**step) for step in reversed(range(140))]


class Truncation(Struct, frozen=True, kw_only=True):
    """What was taken out of a prompt to make it fit."""

    dropped_tokens: int
    dropped_messages: int = 0
    shortened_messages: int = 0


def truncate_chat(
    conversation: Conversation,
    encode: Callable[[Conversation], list[int] | None],
    *,
    num_tokens: int,
    context_tokens: int,
    reply_tokens: int | None,
) -> tuple[Conversation, Truncation] | None:
    """Shorten a conversation of `num_tokens` tokens. None if even its system text and tools leave no room.

    `encode` gives a conversation's prompt, or None for one that is clearly beyond the context. The reply gets room for
    `reply_tokens`, but for no more than a quarter of what the shortest possible prompt would leave.
    """

    def count(messages: Sequence[Message]) -> int:
        ids = encode(replace(conversation, messages=tuple(messages)))
        return context_tokens + 1 if ids is None else len(ids)

    history = _History(conversation.messages, step_bytes=context_tokens)
    cuts = history.cuts()
    latest_turn = history.cut_at(cuts[-1])
    num_free_tokens = context_tokens - count(_shortened(latest_turn, _TEXT_LIMITS[-1]))
    if num_free_tokens < 1:
        return None
    reserved_tokens = num_free_tokens // 4
    if reply_tokens is not None:
        reserved_tokens = min(reserved_tokens, reply_tokens)
    max_prompt_tokens = context_tokens - max(reserved_tokens, 1)

    def fits(messages: Sequence[Message]) -> bool:
        return count(messages) <= max_prompt_tokens

    # Each search leaves out its last candidate, which is known to fit and is taken if no other does.
    if count(latest_turn) < context_tokens:
        found = bisect_left(cuts[:-1], True, key=lambda cut: fits(history.cut_at(cut)))
        whole = kept = history.cut_at(cuts[found])
    else:
        found = bisect_left(_TEXT_LIMITS[:-1], True, key=lambda limit: fits(_shortened(latest_turn, limit)))
        whole = latest_turn
        kept = _shortened(latest_turn, _TEXT_LIMITS[found])
    truncation = Truncation(
        dropped_tokens=num_tokens - count(kept),
        dropped_messages=len(conversation.messages) - len(kept),
        shortened_messages=sum(before != after for before, after in zip(whole, kept, strict=True)),
    )
    return replace(conversation, messages=tuple(kept)), truncation


class _History:
    """Messages, and the places at which their oldest may be cut off.

    Those places lie about `step_bytes` apart, and depend only on the messages before them. A growing conversation is
    therefore cut at the same place for many turns, and its prompts go on hitting the prefix cache.
    """

    def __init__(self, messages: Sequence[Message], step_bytes: int) -> None:
        self._messages = messages
        self._step_bytes = step_bytes
        self._pinned = self._find_pinned()

    def cuts(self) -> list[int]:
        """Indices of questions and of the assistant's messages, so that a result is never parted from its call."""
        cuts = []
        last_possible = 0
        num_bytes = 0
        for index, message in enumerate(self._messages):
            if message.role in (*_QUESTION_ROLES, "assistant"):
                last_possible = index
                if num_bytes >= self._step_bytes:
                    cuts.append(index)
                    num_bytes = 0
            if index not in self._pinned:
                num_bytes += _num_bytes(message)
        return sorted({*cuts, last_possible})

    def cut_at(self, cut: int) -> list[Message]:
        """The messages from `cut` on, after the pinned ones and the question that they answer."""
        questions = [
            index for index, message in enumerate(self._messages[: cut + 1]) if message.role in _QUESTION_ROLES
        ]
        kept = self._pinned.union(questions[-1:])
        return [message for index, message in enumerate(self._messages) if index >= cut or index in kept]

    def _find_pinned(self) -> set[int]:
        """What no cut removes: tools and system text.

        Agents add a system message to every turn, and those would fill the context in the end. So of the ones after the
        first turn has begun, only a step's worth are pinned.
        """
        pinned = set()
        has_begun = False
        num_later_bytes = 0
        for index, message in enumerate(self._messages):
            if message.role != "system":
                has_begun = True
            elif has_begun:
                num_later_bytes += _num_bytes(message)
            if message.tools or (message.role == "system" and num_later_bytes <= self._step_bytes):
                pinned.add(index)
        return pinned


def _num_bytes(message: Message) -> int:
    texts = [message.content, message.reasoning, *(call.arguments_json for call in message.calls)]
    return _MARKUP_BYTES + sum(len(text.encode()) for text in texts)


def _shortened(messages: Sequence[Message], max_chars: int) -> list[Message]:
    def shorten(message: Message) -> Message:
        if message.role == "system":
            return message
        content = _without_middle(message.content, max_chars)
        return replace(message, content=content, reasoning=_without_middle(message.reasoning, max_chars))

    return [shorten(message) for message in messages]


def _without_middle(text: str, max_chars: int) -> str:
    """A question stands at the start or at the end of a long text, so both stay."""
    num_end_chars = max_chars // 2
    note = f"\n[{len(text) - 2 * num_end_chars} characters left out]\n"
    if len(text) <= max_chars + len(note):
        return text
    return text[:num_end_chars] + note + text[-num_end_chars:]
