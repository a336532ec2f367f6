"""A reply as text and tags, however the tags are spelt.

A format's `Vocabulary` finds the tags that have at most one slip, and its *lexer* those with greater damage. Both only
say what the text at the cursor would be if it were a tag. Whether it is meant as one is left to the format's reader,
which can see what comes before and after.
"""

import difflib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import TypeAlias

from lockstep.chat.formats.markers import QWEN_CALL_END
from lockstep.chat.parsers.scanner import Reading, Scanner, Sink, shared_length
from lockstep.chat.parsers.spelling import NAME, OTHER_BRACKETS, Speller

_LINE_BREAKS = ("\n", "\r\n")
_MARKED_STARTS = ("<｜", "</｜")
_TAGS_WINDOW = re.compile(r'(?:<[^<>"\r\n]{0,32}>?){0,3}')
_MARKUP_LINES = (*_MARKED_STARTS, "```<｜", QWEN_CALL_END)
_BEFORE_A_MENTION = (" ", "`", '"', "'", "(")
_MARKS = "｜|▁"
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
    value: str = ""  # Where an attribute seems to hold it.
    closes_itself: bool = False

    @property
    def starts_line(self) -> bool:
        return "\n" in self.gap

    @property
    def gap_before_its_line(self) -> str:
        """`gap` without the line break and the indentation that put the tag on a line of its own."""
        return self.gap.rpartition("\n")[0].removesuffix("\r")


# Consumes the tag at the cursor, or else consumes nothing and returns None.
Lexer: TypeAlias = Callable[[Scanner], Reading[Tag | None]]


class Vocabulary:
    """A format's tags, each with its right spelling as its text. Within a line, a tag begins with one of `starts`."""

    def __init__(self, tags: Collection[Tag], starts: Collection[str]) -> None:
        self._tags = {tag.text: tag for tag in tags}
        self._speller = Speller(self._tags)
        self.starts = tuple(starts)
        # The reader stops at these too, but only `read` knows a tag in other brackets.
        other_starts = {opening + tag.text[1:3] for tag in tags for opening, _ in OTHER_BRACKETS}
        self.stops = (*starts, *sorted(start for start in other_starts if not start.startswith(self.starts)))

    def read(self, scanner: Scanner) -> Reading[Tag | None]:
        """A `Lexer` of the tags that have at most one slip."""
        match = yield from self._speller.match(scanner)
        if match is None:
            return None
        tag = self._tags[match.spelling]
        text = scanner.take(match.length)
        is_marked = tag.is_marked and any(char in text for char in _MARKS)
        return replace(tag, text=text, is_marked=is_marked, name=match.name if NAME in match.spelling else None)


class TagReader:
    """Reads from tag to tag. A reader can look one tag ahead, and give back tags and text that it has read."""

    def __init__(self, scanner: Scanner, vocabulary: Vocabulary, lexer: Lexer) -> None:
        self._scanner = scanner
        self._vocabulary = vocabulary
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
        stops = (*_LINE_BREAKS, *self._vocabulary.stops, *symbols, *quote)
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

    def word_follows(self) -> Reading[bool]:
        """Whether a space and text come next, on the same line."""
        return (yield from self.line_goes_on()) and bool(self._gap)

    def skip(self) -> None:
        """Drop the tag that `peek` has returned, or else the white space before the text that it has found."""
        if self._ahead:
            self._ahead.pop()
        else:
            self._gap = ""

    def skip_doubled_bracket(self) -> Reading[str]:
        if self._ahead or self._gap or self._scanner.last_char != ">":
            return ""
        return (yield from self._scanner.accept(">"))

    def skip_repeat(self, opener: Tag) -> Reading[None]:
        """Drop the next tag if it is `opener` over again."""
        following = yield from self.peek()
        if following and following.text == opener.text and not following.gap:
            self.skip()

    def give_back(self, *items: Tag | str) -> None:
        """Have these read next, in this order. Text is not searched for tags again."""
        self._ahead += [item for item in reversed(items) if item]

    def _read_json_string(self, sink: Sink) -> Reading[None]:
        """Send the rest of an open JSON string. Markup at a line's start or end shows that its quote is lost."""
        scanner = self._scanner
        while True:
            marker = yield from scanner.skip_to(sink, '"', "\n", '\\"', "\\\\", *_MARKED_STARTS)
            if marker in _MARKED_STARTS:
                tags, next_char = yield from scanner.window(_TAGS_WINDOW)
                if tags.endswith(">") and next_char in ("", "\r", "\n"):
                    return
            sink(scanner.take(len(marker)))
            if marker in ("", '"') or (marker == "\n" and (yield from scanner.marker_here(*_MARKUP_LINES))):
                return

    def _read_gap(self) -> Reading[None]:
        spaces = [self._gap]
        yield from self._scanner.spaces(spaces.append)
        self._gap = "".join(spaces)

    def _tag_here(self, symbols: tuple[str, ...]) -> Reading[Tag | None]:
        scanner = self._scanner
        is_inline = scanner.last_char in _BEFORE_A_MENTION and "\n" not in self._gap
        start = yield from scanner.marker_here(*self._vocabulary.starts, *symbols)
        tag: Tag | None
        if start in symbols:
            tag = Tag(Role.SYMBOL, scanner.take(len(start)))
        elif not (yield from scanner.next_char()):
            tag = Tag(Role.END, "")
        else:
            tag = yield from self._vocabulary.read(scanner)
            if tag is None and start:
                tag = yield from self._lexer(scanner)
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


def lex_stump(scanner: Scanner, ahead: str, spellings: Collection[str]) -> Tag | None:
    """The first characters of one of `spellings`, where a line or the reply ends, or another tag begins.

    `ahead` is the text at the cursor, with at least one character beyond those unless the reply ends there.
    """
    length = shared_length(ahead, spellings)
    if not length or ahead[length : length + 1] not in ("", "\r", "\n", "<"):
        return None
    return Tag(Role.UNKNOWN, scanner.take(length), closes=ahead.startswith("</"), is_whole=False)
