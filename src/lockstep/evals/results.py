"""The stored form of a run. Every later release must open every version, so add fields only with defaults."""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from lockstep.client.connection import ServedModel
from lockstep.client.errors import DataError
from lockstep.client.records import read_bytes

FORMAT = "lockstep-eval"
VERSION = 1
JOURNAL = "answers.jsonl"
RESULTS = "results.json"
REPORT = "report.html"


class Setup(Struct, frozen=True, kw_only=True):
    """All that must be equal for one run to continue another."""

    task: str
    served: ServedModel
    route: str
    params: dict[str, Any]
    seed: int | None
    num_questions: int
    num_shots: int
    num_repeats: int
    sglang_scoring: bool
    max_prompt_tokens: int | None
    max_prompt_chars: int | None
    questions_sha256: str


class Outcome(Struct, frozen=True, kw_only=True):
    """One repeat of one question. With an `error` it has no reply, and is in no score."""

    id: str
    repeat: int
    question: str
    expected: str
    groups: list[str] = []
    error: str | None = None
    reply: str = ""
    reasoning: str = ""
    answer: str | None = None
    correct: bool | None = None
    finish_reason: str | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    verify_passes: int = 0
    cut_chars: int = 0  # Taken from the middle of a prompt that was too long.
    elapsed_seconds: float = 0  # Of the run, without the time between an interruption and its resumption.

    @property
    def verdict(self) -> Literal["error", "left out", "correct", "invalid", "wrong"]:
        if self.correct is None:
            return "error" if self.error else "left out"
        if self.correct:
            return "correct"
        return "invalid" if self.answer is None else "wrong"


class Run(Struct, frozen=True, kw_only=True):
    """`results.json` is this. `answers.jsonl` is this without outcomes, then an outcome per line as they arrive."""

    format: str
    version: int
    started: str
    url: str
    setup: Setup
    summary: dict[str, Any] = {}  # Derived from the outcomes, for other programs to read.
    outcomes: list[Outcome] = []

    @property
    def scored(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.correct is not None]

    @property
    def num_missing(self) -> int:
        """Requests that failed or were never sent."""
        num_answered = sum(not outcome.error for outcome in self.outcomes)
        return self.setup.num_questions * self.setup.num_repeats - num_answered

    @property
    def seconds(self) -> float:
        return max((outcome.elapsed_seconds for outcome in self.outcomes), default=0.0)


def read_run(path: Path) -> Run:
    """From either file of a run, or from its folder."""
    if path.is_dir():
        path /= JOURNAL if (path / JOURNAL).exists() else RESULTS
    data = read_bytes(path)
    if path.suffix != ".jsonl":
        return _decode_run(str(path), data)
    lines = data.split(b"\n")[:-1]  # What follows the last newline is a line that was still being written.
    run = _decode_run(f"{path}, line 1", lines[0] if lines else b"")
    latest = {}  # A reply replaces an earlier error.
    for number, line in enumerate(lines[1:], start=2):
        if line.strip():
            outcome = _decode_outcome(f"{path}, line {number}", line)
            latest[outcome.id, outcome.repeat] = outcome
    return msgspec.structs.replace(run, outcomes=list(latest.values()))


def _decode_run(where: str, data: bytes) -> Run:
    try:
        fields = json.loads(data)
    except ValueError as error:
        raise DataError(f"{where} is not a result of `lockstep eval`: {error}") from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise DataError(f"{where} is not a result of `lockstep eval`")
    if fields.get("version") != VERSION:
        raise DataError(
            f"{where} has format version {fields.get('version')}, and this release reads {VERSION}: upgrade"
        )
    try:
        return msgspec.convert(fields, Run)
    except msgspec.ValidationError as error:
        raise DataError(f"{where} is damaged: {error}") from error


def _decode_outcome(where: str, data: bytes) -> Outcome:
    try:
        return msgspec.json.decode(data, type=Outcome)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DataError(f"{where} is damaged: {error}") from error
