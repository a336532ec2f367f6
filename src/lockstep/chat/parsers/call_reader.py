"""What the readers of all tool-call formats share: telling markup from content."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Reading, Scanner
from lockstep.chat.parsers.tags import Lexer, Role, Tag, TagReader


class CallReader(ABC):
    """Reads content and calls to the end of a reply.

    No tag has to be there. Any tag may begin a call, and what decides is whether a tool's name and arguments follow.
    Tags with only white space between them form a *run*. A run is markup if it touches a call.
    """

    def __init__(self, scanner: Scanner, out: Writer, lexer: Lexer) -> None:
        self._scanner = scanner
        self._out = out
        self._tags = TagReader(scanner, lexer)
        self._run: list[Tag] = []  # The tags of this run that are not known to be markup yet.
        self._run_has_call = False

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

        `tag` is the last of `_run`. Calls `_drop_run` as soon as it is certain of a call.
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

    def _drop_run(self) -> None:
        if self._run and not self._run_has_call:
            self._out.content(self._run[0].gap_before_its_line.removesuffix("\n"))  # Calls follow a blank line.
        self._run.clear()
        self._run_has_call = True

    def _read_run(self, tag: Tag) -> Reading[None]:
        while True:
            self._run.append(tag)
            if self._run_has_call:
                yield from self._tags.skip_doubled_bracket()
            yield from self._read_call(tag)
            following = yield from self._tags.peek()
            if following is None or following.role is Role.END:
                break
            self._tags.skip()
            tag = following
        line_goes_on = yield from self._tags.line_goes_on()
        is_cut_off = following is not None and self._scanner.is_cut_short
        if self._run_has_call or _is_markup(self._run, line_goes_on=line_goes_on, is_cut_off=is_cut_off):
            self._drop_run()
        else:
            self._out.content("".join(tag.gap + tag.text for tag in self._run))
            self._run.clear()
        if following is None:
            self._run_has_call = False


def _is_markup(run: Sequence[Tag], *, line_goes_on: bool, is_cut_off: bool) -> bool:
    """Whether tags that made no call are the remains of one, rather than something that the text speaks of."""
    first = run[0]
    if is_cut_off and not run[-1].closes and run[-1].role is not Role.SYMBOL:
        return len(run) > 1 or first.text != "<" or not first.is_inline  # "x <" is no tag.
    num_marked = sum(tag.is_marked for tag in run)
    is_mention = first.is_inline or (line_goes_on and not first.closes)
    return num_marked > 1 or (num_marked == 1 and not is_mention)
