"""A prompt as pieces of markup and plain text, so that text which spells a special token stays text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple, Protocol, Self

from lockstep.chat.formats.conversation import Conversation, Message, ReadingRules
from lockstep.chat.formats.markers import THINK, THINK_END
from lockstep.protocol.errors import RequestError

# Whether a prompt ends inside a thinking block, has ruled one out, or leaves that to the model.
ThinkState = Literal["open", "closed", "undecided"]


class Piece(NamedTuple):
    text: str
    is_markup: bool


def markup(text: str) -> Piece:
    return Piece(text, True)


def plain(text: str) -> Piece:
    return Piece(text, False)


@dataclass(frozen=True)
class Prompt:
    """Non-empty pieces, markup and plain in turn. The tokenizer adds no BOS to them.

    An added token, flagged special or not, counts only where it lies inside one markup piece. All text between two
    such tokens is tokenised as one string, across pieces. The ids then equal those of `text` unless a plain piece
    spells an added token.
    """

    pieces: tuple[Piece, ...]
    think_state: ThinkState

    @classmethod
    def join(cls, pieces: Iterable[Piece], think_state: ThinkState) -> Self:
        merged = []
        non_empty = (piece for piece in pieces if piece.text)
        for is_markup, run in groupby(non_empty, key=lambda piece: piece.is_markup):
            merged.append(Piece("".join(piece.text for piece in run), is_markup))
        prompt = cls(tuple(merged), think_state)
        try:
            prompt.text.encode()
        except UnicodeEncodeError:
            raise RequestError("the conversation holds a lone surrogate, which is not valid Unicode") from None
        return prompt

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def num_chars(self) -> int:
        return sum(len(piece.text) for piece in self.pieces)

    def continued(self, message: Message | None) -> Self:
        """Add the start of the assistant's reply. Reasoning without content is left open."""
        if message is None or not (message.reasoning or message.content):
            return self
        pieces = list(self.pieces)
        is_open = self.think_state == "open"
        if message.reasoning and self.think_state == "undecided":
            pieces.append(markup(THINK + "\n"))
            is_open = True
        if is_open:
            pieces.append(plain(message.reasoning))
            if message.content:
                pieces.append(markup(THINK_END))
                is_open = False
        pieces.append(plain(message.content))
        return self.join(pieces, "open" if is_open else "closed")


class ChatFormat(Protocol):
    @property
    def rules(self) -> ReadingRules: ...

    def encode(self, conversation: Conversation) -> Prompt:
        """Raises RequestError for a conversation that the format cannot express."""
        ...


def separated(separator: str, groups: Iterable[Iterable[Piece]]) -> Iterator[Piece]:
    """`separator.join`, for pieces."""
    for index, group in enumerate(groups):
        if index:
            yield markup(separator)
        yield from group
