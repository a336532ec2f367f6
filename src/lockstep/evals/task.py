"""What a task declares. The runner does the rest."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.client.download import Source
from lockstep.client.errors import DataError
from lockstep.evals.results import Run
from lockstep.evals.scores import Score

LETTERS = ("A", "B", "C", "D")

_DATA_SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv")


@dataclass(frozen=True, kw_only=True)
class Question:
    id: str
    prompt: str
    text: str  # For reports: the prompt without shots, instructions or documents.
    expected: str
    groups: Sequence[str] = ()  # The parts of the set that it belongs to, which are also scored apart.


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which questions to ask, and how to word them."""

    num_questions: int | None = None
    num_shots: int = 0
    sglang_scoring: bool = False
    subjects: Sequence[str] = ()
    num_subjects: int | None = None


@dataclass(frozen=True)
class Grade:
    answer: str | None  # In a canonical form, so that equal answers are equal strings.
    correct: bool | None  # None leaves the reply out of the score.


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    summary: str
    source: Source
    load: Callable[[Path, Selection], list[Question]]
    grade: Callable[[str, str, bool], Grade]  # From the reply, the expected answer and `sglang_scoring`.
    lines: Callable[[Run], Iterator[str]] = lambda run: iter(())  # Printed before the lines that all tasks share.
    scores: Callable[[Run], dict[str, Score]] = lambda run: {}  # Beyond the accuracy.

    is_chat: bool = True
    params: Mapping[str, Any] = field(default_factory=dict)  # The defaults of a request.
    stops: Sequence[str] = ()  # Of a raw completion.
    cuts_long_prompts: bool = False
    num_questions: int | None = None
    num_shots: int | None = None  # None if the task has no shots.
    num_repeats: int = 1
    parallel: int = 64


def data_file(path: Path, preferred: Iterable[str]) -> Path:
    """`path` itself, or the data file in that folder: the first with a preferred stem, or else the only one."""
    if not path.is_dir():
        return path
    files = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in _DATA_SUFFIXES and file.is_file())
    named = files
    for stem in preferred:
        if matching := [file for file in files if file.stem.lower() == stem]:
            named = matching
            break
    found = [file for file in named if file.parent == path] or named
    if len(found) != 1:
        held = ", ".join(str(file.relative_to(path)) for file in found[:5]) or "no JSON or CSV file"
        raise DataError(f"{path} holds {held}; name the file itself in --data-path")
    return found[0]


def without_reasoning(reply: str) -> str:
    """What follows the reasoning, from a server that does not separate the two."""
    answer = reply.rpartition("</think>")[2]
    return "" if answer.lstrip().startswith("<think>") else answer
