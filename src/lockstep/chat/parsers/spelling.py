"""Finds a tag that is spelt right, or that has one slip anywhere in it.

A *slip* is a character that is added or replaced, two that are swapped, a few that are lost, a start that is lost, or
another kind of brackets. This knows nothing of what tags mean. Greater damage is left to each format's lexer.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from lockstep.chat.parsers.scanner import Reading, Scanner

NAME = "\0"  # Stands for a tool's or a parameter's name in a spelling.
OTHER_BRACKETS = (("[", "]"), ("＜", "＞"), ("&lt;", "&gt;"), (">", "<"))

_NAME_WINDOW = re.compile(r'[^"\n｜]{0,256}')
_AFTER_WORD = re.compile(r"[^\w.-].*")
_MAX_LOST_CHARS = 3
_MIN_TAIL_CHARS = 4
_OPENING_CHARS = 3


class Match(NamedTuple):
    spelling: str
    length: int  # Of the text as it was written.
    name: str


class _End(NamedTuple):
    offset: int  # From the cursor.
    name: str


class Speller:
    """Each of `spellings` is in angle brackets. Of those that fit equally well, the first wins."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._spellings = spellings
        # What is left of a tag under a slip that affects its start, by the text up to its name.
        self._variants: dict[str, list[tuple[str, str]]] = {}
        for spelling in spellings:
            for variant in _variants(spelling):
                self._variants.setdefault(variant.partition(NAME)[0], []).append((spelling, variant))
        self._beginnings = {head[:length] for head in self._variants for length in range(1, len(head))}
        self._opening_chars = set("".join(spelling[1:][: _OPENING_CHARS + _MAX_LOST_CHARS] for spelling in spellings))

    def match(self, scanner: Scanner) -> Reading[Match | None]:
        """The tag at the cursor. This consumes nothing."""
        head = yield from self._read_head(scanner)
        for spelling, variant in self._variants.get(head, ()):
            if found := (yield from _follow(scanner, 0, variant, may_slip=False)):
                return Match(spelling, *found)
        if not (yield from self._may_hold_a_slip(scanner)):
            return None
        matches = []
        for spelling in self._spellings:
            if found := (yield from _follow(scanner, 1, spelling[1:], may_slip=True)):
                matches.append(Match(spelling, *found))
        return max(matches, key=lambda match: match.length, default=None)

    def _may_hold_a_slip(self, scanner: Scanner) -> Reading[bool]:
        """A quick test, which spares the tags of HTML and the like the search."""
        if (yield from scanner.next_char()) != "<":
            return False
        opening = yield from scanner.ahead(1, _OPENING_CHARS)
        return sum(char not in self._opening_chars for char in opening) <= 1

    def _read_head(self, scanner: Scanner) -> Reading[str]:
        """The text at the cursor, as far as it could become one of the variants."""
        head = yield from scanner.next_char()
        while head in self._beginnings and (char := (yield from scanner.ahead(len(head), 1))):
            head += char
        return head


def _variants(spelling: str) -> Iterator[str]:
    """The spelling itself, and what becomes of it under each slip at its start."""
    head = spelling.partition(NAME)[0]
    for start in range(len(head) - _MIN_TAIL_CHARS + 1):
        yield spelling[start:]
    yield spelling[1] + spelling[0] + spelling[2:]
    for opening, closing in OTHER_BRACKETS:
        yield opening + spelling[1:-1] + closing


def _follow(scanner: Scanner, offset: int, rest: str, *, may_slip: bool) -> Reading[_End | None]:
    """Where the text from `offset` on has spelt `rest`, and the name in it. None if it goes another way."""
    literal, has_name, after_name = rest.partition(NAME)
    length = yield from scanner.agreement(offset, literal)
    offset += length
    if length < len(literal):
        return (yield from _follow_slip(scanner, offset, rest[length:])) if may_slip else None
    if not has_name:
        return _End(offset, "")
    return (yield from _follow_name(scanner, offset, after_name, may_slip=may_slip))


def _follow_name(scanner: Scanner, offset: int, after_name: str, *, may_slip: bool) -> Reading[_End | None]:
    """`_follow` from a name on."""
    name, next_char = yield from scanner.window(_NAME_WINDOW, offset)
    # Where the slip has hit its closing quote, the name runs on into the rest of the tag.
    word_length = len(_AFTER_WORD.sub("", name))
    shorter_lengths = range(word_length, max(word_length - len(after_name), 0), -1) if may_slip else ()
    for length in (len(name), *shorter_lengths):
        if end := (yield from _follow(scanner, offset + length, after_name, may_slip=may_slip)):
            return _End(end.offset, name[:length])
    if not (may_slip and next_char):
        return None
    end = yield from _follow_name(scanner, offset + len(name) + 1, after_name, may_slip=False)  # A stray character.
    return _End(end.offset, name + end.name) if end else None


def _follow_slip(scanner: Scanner, offset: int, rest: str) -> Reading[_End | None]:
    """`_follow` from a slip on. The closing bracket must be there: without it, the tag is one that was cut short."""
    char = yield from scanner.ahead(offset, 1)
    # Text may well end in "<" before a tag, and a slash may well be meant.
    if not char or (offset == 1 and char in "</"):
        return None
    literal = rest.partition(NAME)[0]
    max_lost = len(literal) if NAME in rest else len(literal) - 1
    readings = [(offset + 1, rest)]  # Added.
    if len(literal) > 1:
        readings.append((offset, rest[1] + rest[0] + rest[2:]))  # Swapped.
    readings += [(offset, rest[num_lost:]) for num_lost in range(1, min(max_lost, _MAX_LOST_CHARS) + 1)]
    if max_lost:
        readings.append((offset + 1, rest[1:]))  # Replaced.
    ends = []
    for start, expected in readings:
        if found := (yield from _follow(scanner, start, expected, may_slip=False)):
            ends.append(found)
    return max(ends, key=lambda end: (end.offset, len(end.name)), default=None)
