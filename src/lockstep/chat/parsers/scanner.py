"""Reads text that arrives in chunks, so that a parser can be written as if it had all of it."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from os.path import commonprefix
from typing import TypeAlias, TypeVar

T = TypeVar("T")

# A parser is a generator that yields when it needs more text. Call one from another with `yield from`.
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")


class Scanner:
    """A cursor over a growing text.

    A method waits until later text can no longer change its answer, so the way the text was split cannot show.
    It never looks more than a marker or a window ahead, which keeps the time linear. Of the markers given to one
    call, none may be the start of another.
    """

    def __init__(self) -> None:
        self._text = ""
        self._cursor = 0
        self._ended = False
        self.is_cut_short = False  # The text has ended, and not because the model had finished.
        self.last_char = ""  # The one before the cursor.

    def extend(self, text: str, *, ended: bool, cut_short: bool = False) -> None:
        self._text = self._text[self._cursor :] + text
        self._cursor = 0
        self._ended = ended
        self.is_cut_short = ended and cut_short

    def put_back(self, text: str) -> None:
        """Have `text` read next. This copies the unread text, so it is not for use in a loop."""
        self._text = text + self._text[self._cursor :]
        self._cursor = 0
        self.last_char = ""

    def take(self, num_chars: int) -> str:
        """Consume characters that another method has shown to be there."""
        text = self._text[self._cursor : self._cursor + num_chars]
        self._cursor += len(text)
        self.last_char = text[-1:] or self.last_char
        return text

    def next_char(self) -> Reading[str]:
        """The character at the cursor, or "" at the end."""
        while self._cursor == len(self._text) and not self._ended:
            yield
        return self._text[self._cursor : self._cursor + 1]

    def ahead(self, offset: int, num_chars: int) -> Reading[str]:
        """The characters from `offset` beyond the cursor on. There are fewer only at the end."""
        while self._cursor + offset + num_chars > len(self._text) and not self._ended:
            yield
        start = self._cursor + offset
        return self._text[start : start + num_chars]

    def agreement(self, offset: int, expected: str) -> Reading[int]:
        """How far the text from `offset` beyond the cursor on goes as `expected` does."""
        while True:
            start = self._cursor + offset
            text = self._text[start : start + len(expected)]
            length = shared_length(text, [expected])
            if length < len(text) or length == len(expected) or self._ended:
                return length
            yield

    def window(self, pattern: re.Pattern[str], offset: int = 0) -> Reading[tuple[str, str]]:
        """What `pattern` matches `offset` beyond the cursor, and the character after that, or "" at the end.

        The pattern must be of bounded length, and must match every start of a text that it matches.
        """
        while True:
            match = pattern.match(self._text, self._cursor + offset)
            assert match is not None
            if match.end() < len(self._text) or self._ended:
                return match[0], self._text[match.end() : match.end() + 1]
            yield

    def marker_here(self, *markers: str) -> Reading[str]:
        """The marker at the cursor, or "" if there is none."""
        pattern = _marker_or_start(markers)
        while match := pattern.match(self._text, self._cursor):
            if match["marker"] is not None:
                return match["marker"]
            if self._ended:
                break
            yield
        return ""

    def accept(self, *markers: str) -> Reading[str]:
        """As `marker_here`, and consume the marker."""
        return self.take(len((yield from self.marker_here(*markers))))

    def skip_to(self, sink: Sink, *markers: str) -> Reading[str]:
        """Send text to `sink` up to the first marker. Return that marker, or "" at the end."""
        pattern = _marker_or_start(markers)
        while True:
            match = pattern.search(self._text, self._cursor)
            assert match is not None
            if match["marker"] is None and self._ended:
                self._advance(len(self._text), sink)
                return ""
            self._advance(match.start(), sink)
            if match["marker"] is not None:
                return match["marker"]
            yield

    def until(self, sink: Sink, *markers: str) -> Reading[str]:
        """As `skip_to`, and consume the marker."""
        return self.take(len((yield from self.skip_to(sink, *markers))))

    def spaces(self, sink: Sink) -> Reading[None]:
        """Send white space to `sink` up to the next other character."""
        while True:
            match = _SPACE.match(self._text, self._cursor)
            assert match is not None
            self._advance(match.end(), sink)
            if self._cursor < len(self._text) or self._ended:
                return
            yield

    def _advance(self, end: int, sink: Sink) -> None:
        if end > self._cursor:
            sink(self.take(end - self._cursor))


def shared_length(text: str, spellings: Iterable[str]) -> int:
    """How far `text` goes on as one of `spellings` does."""
    return max((len(commonprefix([text, spelling])) for spelling in spellings), default=0)  # noqa: RUF071


@cache
def _marker_or_start(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a whole marker, or else the text's end together with anything before it that may become one."""
    assert not any(one != other and other.startswith(one) for one in markers for other in markers)
    starts = sorted({marker[:length] for marker in markers for length in range(1, len(marker))})
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    partial = "|".join(map(re.escape, starts))
    first_char = "|".join(sorted({re.escape(marker[0]) for marker in markers})) or "(?!)"
    # The look-ahead spares most positions the test of every alternative.
    return re.compile(rf"(?={first_char}|\Z)(?:(?P<marker>{whole})|(?:{partial}|)\Z)")
