"""A reply as text and tags, however the tags are spelt.

A format's *lexer* says what the text at the cursor would be if it were a tag. Whether it is meant as one is left to
the format's reader, which can see what comes before and after.
"""

import difflib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from itertools import takewhile

from lockstep.chat.formats.markers import QWEN_CALL_END
from lockstep.chat.parsers.scanner import Reading, Scanner, Sink

_LINE_BREAKS = ("\n", "\r\n")
_MARKUP_LINES = ("<｜", "</｜", "```<｜", QWEN_CALL_END)
_BEFORE_A_MENTION = (" ", "`", '"', "'", "(")
_MIN_SIMILARITY = 0.75
_ATTRIBUTES = re.compile(r"\s[\w-]+\s*=.*")


class Role(Enum):
    BLOCK = auto()  # Encloses calls.
    CALL = auto()
    PARAMETER = auto()
    SEPARATOR = auto()  # Stands between a name and its arguments.
    UNKNOWN = auto()  # Too little of it is left to tell.
    SYMBOL = auto()  # No tag, but punctuation that a reader stops at.
    END = auto()  # The end of the reply.


@dataclass(frozen=True)
class Tag:
    role: Role
    text: str  # As it was written.
    closes: bool = False
    is_marked: bool = False  # It holds characters that ordinary text does not, such as the DSML token.
    is_whole: bool = True  # It is not cut short.
    gap: str = ""  # White space before it that has not been sent on as text.
    is_inline: bool = False  # It stands in a line as a word or a quotation would.

    # The attributes of a DSML tag.
    name: str | None = None
    name_is_cut: bool = False  # So `name` may lack its end, and run on into the text after the tag.
    is_string: bool | None = None
    value: str = ""
    closes_itself: bool = False

    @property
    def starts_line(self) -> bool:
        return "\n" in self.gap

    @property
    def gap_before_its_line(self) -> str:
        """`gap` without the line break and the indentation that put the tag on a line of its own."""
        return self.gap.rpartition("\n")[0].removesuffix("\r")


@dataclass(frozen=True)
class Lexer:
    starts: tuple[str, ...]  # Every tag begins with one of these.
    # Consumes the tag at the cursor, or else consumes nothing and returns None.
    lex: Callable[[Scanner], Reading[Tag | None]]


class TagReader:
    """Reads from tag to tag. A reader can look one tag ahead, and give back tags and text that it has read."""

    def __init__(self, scanner: Scanner, lexer: Lexer) -> None:
        self._scanner = scanner
        self._lexer = lexer
        self._ahead: list[Tag | str] = []  # Read before anything else, from the last to the first.
        self._gap = ""  # White space between those and the cursor.

    def next(self, sink: Sink, *, in_json: bool = False, symbols: tuple[str, ...] = ()) -> Reading[Tag]:
        """Send text to `sink` up to the next tag, one of `symbols`, or the end. `in_json` skips over JSON strings."""
        while self._ahead:
            item = self._ahead.pop()
            if isinstance(item, Tag):
                return item
            sink(item)
        quote = ('"',) if in_json else ()
        stops = (*_LINE_BREAKS, *self._lexer.starts, *symbols, *quote)
        while True:
            if not self._gap:
                stop = yield from self._scanner.skip_to(sink, *stops)
                if stop in _LINE_BREAKS and stop not in symbols:
                    yield from self._read_gap()
            tag = yield from self._tag_here(symbols)
            if tag:
                return tag
            char = self._scanner.take(1)
            sink(self._gap + char)
            self._gap = ""
            if char in quote:
                yield from self._read_json_string(sink)

    def peek(self) -> Reading[Tag | None]:
        """The tag that comes after nothing but white space, or None if text comes first."""
        if not self._ahead:
            yield from self._read_gap()
            tag = yield from self._tag_here(())
            if tag is None:
                return None
            self._ahead.append(tag)
        item = self._ahead[-1]
        return item if isinstance(item, Tag) else None

    def peek_char(self) -> Reading[str]:
        """The first character of the text that comes next, white space aside, or "" if a tag comes first."""
        if (yield from self.peek()):
            return ""
        if self._ahead:
            return str(self._ahead[-1]).lstrip()[:1]
        return (yield from self._scanner.next_char())

    def line_goes_on(self) -> Reading[bool]:
        """Whether text comes next, on the same line."""
        return (yield from self.peek()) is None and "\n" not in self._gap

    def skip(self) -> None:
        """Drop the tag that `peek` has returned, or else the white space before the text that it has found."""
        if self._ahead:
            self._ahead.pop()
        else:
            self._gap = ""

    def skip_doubled_bracket(self) -> Reading[None]:
        if not self._ahead and not self._gap and self._scanner.last_char == ">":
            yield from self._scanner.accept(">")

    def give_back(self, *items: Tag | str) -> None:
        """Have these read next, in this order. Text is not searched for tags again."""
        self._ahead += [item for item in reversed(items) if item]

    def _read_json_string(self, sink: Sink) -> Reading[None]:
        """Send the rest of an open JSON string. A line that begins with markup shows that its quote is lost."""
        while True:
            marker = yield from self._scanner.until(sink, '"', "\n", '\\"', "\\\\")
            sink(marker)
            if marker in ("", '"') or (marker == "\n" and (yield from self._scanner.marker_here(*_MARKUP_LINES))):
                return

    def _read_gap(self) -> Reading[None]:
        spaces = [self._gap]
        yield from self._scanner.spaces(spaces.append)
        self._gap = "".join(spaces)

    def _tag_here(self, symbols: tuple[str, ...]) -> Reading[Tag | None]:
        scanner = self._scanner
        is_inline = scanner.last_char in _BEFORE_A_MENTION and "\n" not in self._gap
        start = yield from scanner.marker_here(*self._lexer.starts, *symbols)
        tag: Tag | None = None
        if start in symbols:
            tag = Tag(Role.SYMBOL, scanner.take(len(start)))
        elif start:
            tag = yield from self._lexer.lex(scanner)
        elif not (yield from scanner.next_char()):
            tag = Tag(Role.END, "")
        if tag is None:
            return None
        tag = replace(tag, gap=self._gap, is_inline=is_inline)
        self._gap = ""
        return tag


@lru_cache(maxsize=1024)
def closest_name(word: str, names: tuple[str, ...]) -> str | None:
    """The one of `names` that `word` is a misspelling of. Only its letters count, up to any attribute."""
    letters = "".join(filter(str.isalpha, _ATTRIBUTES.sub("", word))).lower()
    return next(iter(difflib.get_close_matches(letters, names, n=1, cutoff=_MIN_SIMILARITY)), None)


def shared_length(text: str, spellings: Collection[str]) -> int:
    """How far `text` goes on as one of `spellings` does."""
    agreements = (map(str.__eq__, text, spelling) for spelling in spellings)
    return max((sum(takewhile(bool, agreement)) for agreement in agreements), default=0)


def lex_stump(scanner: Scanner, ahead: str, spellings: Collection[str]) -> Tag | None:
    """The first characters of one of `spellings`, where a line or the reply ends, or another tag begins.

    `ahead` is the text at the cursor, with at least one character beyond those unless the reply ends there.
    """
    length = shared_length(ahead, spellings)
    if not length or ahead[length : length + 1] not in ("", "\r", "\n", "<"):
        return None
    return Tag(Role.UNKNOWN, scanner.take(length), closes=ahead.startswith("</"), is_whole=False)
