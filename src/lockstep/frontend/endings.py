"""Where a reply's text ends it: at a stop string outside the reasoning, or after the one call that it may make.

Text arrives here one token at a time, so the end does not depend on how speculation grouped the tokens.
"""

from lockstep.chat.parsers import ReplyParser
from lockstep.chat.stops import StopScanner
from lockstep.frontend.job import Job, Parsing


class TextWatcher:
    def __init__(self, job: Job) -> None:
        self._scanner = StopScanner(job.stops)
        self._reasoning_parser: ReplyParser | None = None  # Until the answer begins.
        self._call_parser: ReplyParser | None = None
        self._undecided = ""  # Text that may yet turn out to be the start of the answer.
        parsing = job.parsing
        if parsing and parsing.reasoning and (job.stops.strings or job.stops.patterns):
            self._reasoning_parser = Parsing(reasoning=parsing.reasoning, think_state=parsing.think_state).new_parser()
        if parsing and parsing.tool_format and parsing.single_call:
            self._call_parser = parsing.new_parser()

    @property
    def matched_stop(self) -> str | None:
        return self._scanner.matched

    @property
    def in_reasoning(self) -> bool:
        return self._reasoning_parser is not None and self._reasoning_parser.in_reasoning

    @property
    def has_made_its_call(self) -> bool:
        return self._call_parser is not None and self._call_parser.num_closed_calls > 0

    def push(self, piece: str, *, may_stop: bool) -> str:
        """The text that `piece` releases."""
        reasoning, answer = self._split(piece)
        released = reasoning + self._scanner.push(answer, may_stop=may_stop) if answer else reasoning
        if self._call_parser:
            self._call_parser.feed(piece)
        return released

    def flush(self) -> str:
        """The text that was held back."""
        held = self._undecided + self._scanner.flush()
        self._undecided = ""
        return held

    def _split(self, piece: str) -> tuple[str, str]:
        """The text that is now known to be the reasoning or its markup, and that known to be the answer."""
        if self._reasoning_parser is None:
            return "", piece
        parsed = self._reasoning_parser.feed(piece)
        text = self._undecided + piece
        if not parsed:
            self._undecided = text
            return "", ""
        self._undecided = ""
        if parsed.content:
            self._reasoning_parser = None
        return text.removesuffix(parsed.content), parsed.content
