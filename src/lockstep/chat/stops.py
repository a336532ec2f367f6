"""Finding stop strings and stop patterns in text that arrives piece by piece."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import re2

from lockstep.protocol.errors import RequestError

PATTERN_WINDOW_CHARS = 1024
# Of all of a prompt's patterns. A search takes at most the window times this, and compiling takes its square.
MAX_PATTERN_INSTRUCTIONS = 1 << 14

_PATTERN_BYTES = 288 << 10  # Just enough for that many instructions, so that RE2 gives up early on more.
_CACHED_PATTERNS = 512


class Stops:
    """A request's stop strings and patterns. Patterns are RE2's, so that none can take more than linear time."""

    def __init__(self, strings: Sequence[str] = (), patterns: Sequence[str] = (), *, keep: bool = False) -> None:
        if "" in strings or "" in patterns:
            raise RequestError("a stop string or stop_regex must not be empty")
        self.strings = tuple(sorted(set(strings)))
        self.patterns = tuple(dict.fromkeys(patterns))
        self.keep = keep  # Leave the stop string in the text.
        num_instructions = 0
        for pattern in self.patterns:
            num_instructions += _compiled(pattern).programsize
            if num_instructions > MAX_PATTERN_INSTRUCTIONS:
                raise _too_large()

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
            released = self._match_string(text, len(piece))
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

    def _match_string(self, text: str, num_new_chars: int) -> str | None:
        """The text up to the earliest stop string that ends in the new characters, if there is one.

        Of two that begin together, the shorter wins.
        """
        strings = self._stops.strings
        spans = []
        for end in range(len(text) - num_new_chars + 1, len(text) + 1):
            if text.endswith(strings, 0, end):
                spans += [(end - len(string), end) for string in strings if text.endswith(string, 0, end)]
        if not spans:
            return None
        start, end = min(spans)
        self.matched = text[start:end]
        return text[:end] if self._stops.keep else text[:start]

    def _match_pattern(self, piece: str, may_stop: bool) -> None:
        # One character more than is searched, so that `^` and `\b` do not match where the window was cut.
        self._window = self._window[-PATTERN_WINDOW_CHARS - 1 :]
        start = max(len(self._window) - PATTERN_WINDOW_CHARS, 0)
        self._window += piece
        if not may_stop:
            return
        for pattern in self._stops.patterns:
            if _compiled(pattern).search(self._window, start):
                self.matched = pattern
                return

    def _is_partial(self, tail: str) -> bool:
        return self._stops.may_begin_with(tail) and tail not in self._stops.strings


@lru_cache(_CACHED_PATTERNS)
def _compiled(pattern: str) -> Any:
    """Only this cache holds compiled patterns, so their memory is bounded however many requests have them."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = _PATTERN_BYTES
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        if cause.startswith("pattern too large"):
            raise _too_large() from error
        raise RequestError(f"stop_regex is not a valid RE2 pattern: {cause}") from error


def _too_large() -> RequestError:
    return RequestError(
        f"stop_regex is above the limit of {MAX_PATTERN_INSTRUCTIONS} RE2 instructions for all patterns together; "
        "counted repeats such as .{900} take the most"
    )
