"""Finding stop strings and stop patterns in text that arrives piece by piece."""

from bisect import bisect_left
from collections.abc import Sequence

import re2

from lockstep.protocol.errors import RequestError

PATTERN_WINDOW_CHARS = 1024


class Stops:
    """A request's stop strings and patterns. Patterns are RE2's, so that none can take more than linear time."""

    def __init__(self, strings: Sequence[str] = (), patterns: Sequence[str] = (), *, keep: bool = False) -> None:
        if "" in strings or "" in patterns:
            raise RequestError("a stop string or stop_regex must not be empty")
        self.strings = sorted(set(strings))
        self.keep = keep  # Leave the stop string in the text.
        options = re2.Options()
        options.log_errors = False
        options.max_mem = 1 << 20
        try:
            self.patterns = {pattern: re2.compile(pattern, options) for pattern in patterns}
        except re2.error as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
            raise RequestError(f"stop_regex is not a valid RE2 pattern: {cause}") from error

    def may_begin_with(self, text: str) -> bool:
        at = bisect_left(self.strings, text)
        return at < len(self.strings) and self.strings[at].startswith(text)


class StopScanner:
    """Releases text as soon as no stop string can claim it, so that released text is never taken back."""

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        self._held = ""
        self._window = ""
        self.matched: str | None = None

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that `piece` releases. After a match, which sets `matched`, there is no more."""
        text = self._held + piece
        self._held = ""
        if may_stop and self._stops.strings:
            released = self._match_string(text)
            if released is not None:
                return released
        if self._stops.patterns:
            self._match_pattern(piece, may_stop)
        if self.matched is not None or not self._stops.strings:
            return text
        # The empty tail is the start of every string, so this finds something.
        cut = next(start for start in range(len(text) + 1) if self._is_partial(text[start:]))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _match_string(self, text: str) -> str | None:
        """The text up to the earliest stop string, if there is one. Of two that begin together, the shorter wins."""
        found = [string for string in self._stops.strings if string in text]
        if not found:
            return None
        self.matched = min(found, key=lambda string: (text.index(string), len(string)))
        end = text.index(self.matched)
        if self._stops.keep:
            end += len(self.matched)
        return text[:end]

    def _match_pattern(self, piece: str, may_stop: bool) -> None:
        # One character more than is searched, so that `^` and `\b` do not match where the window was cut.
        self._window = self._window[-PATTERN_WINDOW_CHARS - 1 :]
        start = max(len(self._window) - PATTERN_WINDOW_CHARS, 0)
        self._window += piece
        if not may_stop:
            return
        for source, pattern in self._stops.patterns.items():
            if pattern.search(self._window, start):
                self.matched = source
                return

    def _is_partial(self, tail: str) -> bool:
        return self._stops.may_begin_with(tail) and tail not in self._stops.strings
