"""The value of a DSML parameter: where it ends, and the JSON that it stands for."""

from collections.abc import Callable, Collection

from lockstep.chat.formats.fields import NOT_JSON, parse_json, to_json
from lockstep.chat.parsers.scanner import Reading, Scanner, Sink
from lockstep.chat.parsers.tags import Role, Tag, TagReader


def opens_parameter(tag: Tag) -> bool:
    """A tag with all of an opening tag's attributes is one, even if it has a slash."""
    return tag.role is Role.PARAMETER and tag.name is not None and (not tag.closes or tag.is_string is not None)


def closes_parameter(tag: Tag) -> bool:
    """A tag without a name may be a closing tag that has lost its slash."""
    if tag.role is Role.PARAMETER:
        return not opens_parameter(tag)
    return tag.role is Role.UNKNOWN and (tag.closes or tag.name is None)


def value_as_json(text: str, is_string: bool | None, types: Collection[str] | None) -> str:
    """`is_string` is what the tag says, and `types` are those that the schema allows. The schema wins."""
    value = parse_json(text)
    if value is NOT_JSON or _is_raw(is_string, types):
        return to_json(text)
    if _allows_only_text(types) and not (value is None or isinstance(value, str)):
        return to_json(text)
    return text


class ValueReader:
    """Reads one value, and its closing tag if it has one.

    A value is not escaped, so it may quote any tag. A tag ends the value only if the call can go on from there.
    `may_come_next` says whether an opening tag could follow this parameter.
    """

    def __init__(self, scanner: Scanner, tags: TagReader, opener: Tag, may_come_next: Callable[[Tag], bool]) -> None:
        self._scanner = scanner
        self._tags = tags
        self._opener = opener
        self._may_come_next = may_come_next
        self._quoted = dict.fromkeys(Role, 0)  # How many tags the value has opened and not yet closed.

    def read(self, write: Sink, types: Collection[str] | None) -> Reading[None]:
        """Writes the value as JSON. If the reply is cut short in it, that JSON stays open."""
        is_string = self._opener.is_string
        if _is_raw(is_string, types):
            write('"')
            if (yield from self._read_text(lambda text: write(to_json(text)[1:-1]), in_json=False)):
                write('"')
            return
        first_char = yield from self._tags.peek_char()
        if first_char in ("{", "[") and not is_string and not _allows_only_text(types):
            yield from self._read_text(write, in_json=True)
            return
        # A scalar is short enough to check first, and so is a value on which the tag and the schema disagree.
        parts: list[str] = []
        is_closed = yield from self._read_text(parts.append, in_json=first_char == '"' and not is_string)
        text = "".join(parts)
        write(value_as_json(text, is_string, types) if is_closed else text)

    def _read_text(self, sink: Sink, *, in_json: bool) -> Reading[bool]:
        """Returns False if the reply was cut short."""
        while True:
            tag = yield from self._tags.next(sink, in_json=in_json)
            following = None
            if tag.role is not Role.END and not (opens_parameter(tag) and tag.is_whole):
                following = yield from self._tags.peek()
            is_last = following is not None and following.role is Role.END
            if tag.role is Role.END or (is_last and not tag.is_whole and self._scanner.is_cut_short):
                sink(tag.gap_before_its_line)
                return not self._scanner.is_cut_short
            if (yield from self._is_own_closer(tag, following)):
                sink(tag.gap)
                return True
            if self._shows_closer_is_lost(tag, following):
                sink(tag.gap_before_its_line)
                self._tags.give_back(tag)
                return True
            self._note_quoted(tag)
            sink(tag.gap + tag.text)

    def _is_own_closer(self, tag: Tag, following: Tag | None) -> Reading[bool]:
        repeats_opener = tag.closes and tag.role is Role.PARAMETER and tag.name == self._opener.name
        if repeats_opener and self._counts(tag):
            return True
        if not closes_parameter(tag):
            # Another level's closing tag, directly after the value, where the call then goes on.
            if not (tag.closes and self._counts(tag) and following and not tag.gap and not self._quoted[tag.role]):
                return False
            return opens_parameter(following) or (following.role is Role.CALL and following.closes)
        if self._quoted[Role.PARAMETER] and (self._quoted[Role.CALL] or self._quoted[Role.BLOCK]):
            return False
        if self._call_goes_on_with(following):
            return True
        if not (tag.is_marked and tag.closes) or self._quoted[Role.PARAMETER]:
            return False
        return not (tag.is_inline and (yield from self._tags.line_goes_on()))

    def _shows_closer_is_lost(self, tag: Tag, following: Tag | None) -> bool:
        if not self._counts(tag) or closes_parameter(tag):
            return False
        if tag.closes and not opens_parameter(tag):
            return not self._quoted[tag.role] and self._call_goes_on_with(following)
        return not (self._quoted[Role.CALL] or self._quoted[Role.BLOCK]) and self._may_come_next(tag)

    def _call_goes_on_with(self, tag: Tag | None) -> bool:
        return tag is not None and (tag.role is Role.END or (self._counts(tag) and not closes_parameter(tag)))

    def _counts(self, tag: Tag) -> bool:
        """Without the DSML token a tag is just text, unless the model is leaving that token out."""
        return tag.is_marked or not self._opener.is_marked

    def _note_quoted(self, tag: Tag) -> None:
        if self._counts(tag) and not tag.closes_itself:
            change = -1 if tag.closes else 1
            self._quoted[tag.role] = max(self._quoted[tag.role] + change, 0)


def _is_raw(is_string: bool | None, types: Collection[str] | None) -> bool:
    return is_string is not False and (types is None or "string" in types)


def _allows_only_text(types: Collection[str] | None) -> bool:
    return types is not None and "string" in types and set(types) <= {"string", "null"}
