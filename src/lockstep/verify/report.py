"""What verifying one engine found, for `--json` and for the terminal."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from lockstep.verify.conditions import Conditions

DrafterVerdict = Literal["alive", "dead", "unknown"]


class Check(Struct, frozen=True, kw_only=True):
    """The result of running every probe under one set of conditions."""

    conditions: str
    num_requests: int
    num_differing: int
    num_tokens: int
    cached_tokens: int
    accepted_drafts: int

    def row(self) -> tuple[object, ...]:
        result = f"{self.num_differing} DIFFER" if self.num_differing else "same bits"
        return self.conditions, self.num_requests, self.num_tokens, self.cached_tokens, self.accepted_drafts, result


class Mismatch(Struct, frozen=True, kw_only=True):
    """The simplest conditions under which the first failing check still fails."""

    conditions: str
    options: Conditions
    repeats: bool  # It failed again when it was run again.
    request: str
    input_ids: list[int]
    index: int  # Of the first output token that differs.
    description: str

    def lines(self) -> Iterator[str]:
        yield f"FAILED: the smallest set of options that differs is: {self.conditions}."
        yield f"In {self.request}: {self.description}."
        if not self.repeats:
            yield "A second run did not differ, which points to a race or to memory that was never written."


class DrafterHealth(Struct, frozen=True, kw_only=True):
    """How well the drafter did in those verify passes of the greedy requests that had drafts."""

    verdict: DrafterVerdict
    depth: int
    num_passes: int
    accept_length: float | None

    def lines(self) -> Iterator[str]:
        length = f"accept length {self.accept_length:.2f}" if self.accept_length else "no draft"
        yield f"Drafter: {length} in {self.num_passes} passes at depth {self.depth}."
        if self.verdict == "dead":
            yield "FAILED: the drafter is dead. Its weights are damaged, or belong to another model."
        elif self.verdict == "unknown":
            yield "That cannot show whether it works: it takes real weights, and --prompts on which it drafts."


class Report(Struct, frozen=True, kw_only=True):
    fingerprint: str | None = None
    self_check_error: str | None = None  # If the self-check failed, nothing else was run.
    checks: list[Check] = []
    mismatch: Mismatch | None = None
    drafter: DrafterHealth | None = None

    @property
    def ok(self) -> bool:
        if self.self_check_error or self.mismatch:
            return False
        return self.drafter is None or self.drafter.verdict != "dead"

    def lines(self) -> Iterator[str]:
        if self.self_check_error:
            yield f"FAILED: {self.self_check_error}"
            return
        yield f"{self.fingerprint}\n"
        headings = ("Against plain decoding", "Requests", "Tokens", "Cached", "Accepted", "Result")
        yield from table(headings, [check.row() for check in self.checks])
        yield ""
        if self.drafter:
            yield from self.drafter.lines()
        if self.mismatch:
            yield from self.mismatch.lines()
        if self.ok:
            yield "OK: every token and logprob equals that of plain decoding."


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """The lines of a text table. Columns of integers are aligned to the right."""
    columns = zip(headings, *rows, strict=True)
    widths = [max(len(str(cell)) for cell in column) for column in columns]
    aligners = [str.rjust if isinstance(cell, int) else str.ljust for cell in rows[0]]
    for row in (headings, *rows):
        cells = [align(str(cell), width) for cell, align, width in zip(row, aligners, widths, strict=True)]
        yield "  ".join(cells).rstrip()
