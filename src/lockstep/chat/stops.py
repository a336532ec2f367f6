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
        stops, text = self._stops, self._held + piece
        self._held = ""
        if may_stop and (found := [(at, len(s), s) for s in stops.strings if (at := text.find(s)) >= 0]):
            at, length, self.matched = min(found)
            return text[: at + length if stops.keep else at]
        if stops.patterns:
            # One character more than is searched, so that `^` and `\b` do not match where the window was cut.
            self._window = self._window[-PATTERN_WINDOW_CHARS - 1 :]
            start = max(len(self._window) - PATTERN_WINDOW_CHARS, 0)
            self._window += piece
            for source, pattern in stops.patterns.items():
                if may_stop and pattern.search(self._window, start):
                    self.matched = source
                    return text
        if not stops.strings:
            return text
        at = next(at for at in range(len(text) + 1) if self._is_partial(text[at:]))
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _is_partial(self, tail: str) -> bool:
        return self._stops.may_begin_with(tail) and tail not in self._stops.strings
