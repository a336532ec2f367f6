"""What the readers of all tool-call formats share: telling markup from content."""

from abc import ABC, abstractmethod
from dataclasses import replace

from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Reading, Scanner
from lockstep.chat.parsers.tags import Lexer, Role, Tag, TagReader, Vocabulary


class CallReader(ABC):
    """Reads content and calls to the end of a reply.

    No tag has to be there. Any tag may begin a call, and what decides is whether a tool's name and arguments follow.
    Tags with only white space between them form a *run*. A run is markup if it touches a call.
    """

    def __init__(self, scanner: Scanner, out: Writer, vocabulary: Vocabulary, lexer: Lexer) -> None:
        self._scanner = scanner
        self._out = out
        self._tags = TagReader(scanner, vocabulary, lexer)
        self._run: list[Tag] = []  # The tags of this run that are not known to be markup yet.
        self._run_has_call = False
        self._has_read_marker = False

    def read(self) -> Reading[None]:
        yield from self._tags.peek()  # White space before a first tag belongs to that tag.
        while True:
            tag = yield from self._tags.next(self._out.content)
            if tag.role is Role.END:
                if not self._run_has_call:
                    self._out.content(tag.gap)
                return
            self._run_has_call = False
            yield from self._read_run(tag)

    @abstractmethod
    def _read_call(self, tag: Tag) -> Reading[None]:
        """Read the call that `tag` begins, if it begins one. Otherwise give back whatever was read.

        `tag` is the last of `_run`. Calls `_begin_call` or `_drop_run` as soon as it is certain of a call.
        """

    @property
    def _follows_markup(self) -> bool:
        """Whether the newest tag comes directly after another tag or a call."""
        return self._run_has_call or len(self._run) > 1

    def _is_cut_off(self) -> Reading[bool]:
        """Whether the reply was cut short here, or within the tag that comes next."""
        following = yield from self._tags.peek()
        if following and not following.is_whole:
            self._tags.skip()
            stump = following
            following = yield from self._tags.peek()
            self._tags.give_back(stump)
        return following is not None and following.role is Role.END and self._scanner.is_cut_short

    def _begin_call(self, name: str) -> None:
        self._drop_run()
        self._out.call(name, follows_marker=self._has_read_marker)

    def _drop_run(self) -> None:
        if self._run and not self._run_has_call:
            self._out.content(self._run[0].gap_before_its_line.removesuffix("\n"))  # Calls follow a blank line.
        self._run.clear()
        self._run_has_call = True

    def _is_markup(self, *, word_follows: bool, is_cut_off: bool) -> bool:
        """Whether a run that made no call is the remains of one, rather than something that the text speaks of."""
        first = self._run[0]
        last = self._run[-1]
        if is_cut_off and not last.closes and last.role is not Role.SYMBOL:
            return len(self._run) > 1 or first.text != "<" or not first.is_inline  # "x <" is no tag.
        marked = [tag for tag in self._run if tag.is_marked]
        main = marked[0] if marked else first
        is_mention = main.is_inline or (word_follows and main.is_whole and not main.closes)
        if marked:
            return len(marked) > 1 or not is_mention
        closes_a_call = self._out.num_calls > 0 and first.role is Role.CALL and first.closes  # After stray text.
        return closes_a_call and not is_mention and not self._out.is_in_code

    def _read_run(self, tag: Tag) -> Reading[None]:
        while True:
            if tag.closes or tag.role is not Role.PARAMETER:  # A value may well begin with a bracket.
                tag = replace(tag, text=tag.text + (yield from self._tags.skip_doubled_bracket()))
            self._run.append(tag)
            if self._out.marker in tag.text:
                self._has_read_marker = True
            yield from self._read_call(tag)
            following = yield from self._tags.peek()
            if following is None or following.role is Role.END:
                break
            self._tags.skip()
            tag = following
        word_follows = yield from self._tags.word_follows()
        is_cut_off = following is not None and self._scanner.is_cut_short
        if self._run_has_call or self._is_markup(word_follows=word_follows, is_cut_off=is_cut_off):
            self._drop_run()
        else:
            self._out.content("".join(tag.gap + tag.text for tag in self._run))
            self._run.clear()
        if following is None:
            self._run_has_call = False
