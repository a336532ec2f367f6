"""GPQA Diamond: graduate-level multiple choice, answered after reasoning."""

import random
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from lockstep.client.download import Source
from lockstep.client.records import read_records
from lockstep.evals.results import Run
from lockstep.evals.scores import by_repeat
from lockstep.evals.task import LETTERS, Grade, Question, Selection, Task, data_file, without_reasoning

_INSTRUCTION = (
    "Answer the following multiple choice question. The last line of your response should be of the following "
    "format: 'Answer: $LETTER' (without quotes) where LETTER is one of ABCD. Think step by step before answering."
)
_OPTIONS = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")
_SGLANG_ANSWER = re.compile(r"Answer\s*:\s*([A-D])", re.IGNORECASE)
_ANSWER = re.compile(
    r"""
    (?i:answer) [\s*_]* [:：] (?: [\s*_$(\[{] | \\[a-z]+\{ | \\[(\[] )*  # Markdown and LaTeX may dress the letter.
    ( [A-D] (?![A-Za-z0-9]) (?!(?<=A)\ (?!is\b|because\b)[a-z])  # "A photon ..." and "a photon ..." begin sentences.
    | [a-d] (?=[^\w\n]*$) )
    """,
    re.VERBOSE | re.MULTILINE,
)


def load(path: Path, selection: Selection) -> list[Question]:
    file = data_file(path, ("gpqa_diamond",))
    rows = list(enumerate(read_records(file, dict.fromkeys(("Question", *_OPTIONS), ()))))
    rng = random.Random(0)  # Drawn from in SGLang's order, so that the questions and their letters are SGLang's.
    if selection.num_questions:
        rows = rng.sample(rows, min(selection.num_questions, len(rows)))
    questions = []
    for index, record in rows:
        order = rng.sample(range(4), 4)
        options = "\n".join(f"{letter}) {record.text(_OPTIONS[at])}" for letter, at in zip(LETTERS, order, strict=True))
        text = f"{record.text('Question')}\n\n{options}"
        expected = LETTERS[order.index(0)]
        questions.append(Question(id=str(index), prompt=f"{_INSTRUCTION}\n\n{text}", text=text, expected=expected))
    return questions


def grade(reply: str, expected: str, sglang_scoring: bool) -> Grade:
    if sglang_scoring:
        letters = _SGLANG_ANSWER.findall(reply)
        answer = letters[0] if letters else None
    else:
        letters = _ANSWER.findall(without_reasoning(reply))
        answer = letters[-1].upper() if letters else None
    return Grade(answer, answer == expected)


def lines(run: Run) -> Iterator[str]:
    scores = [score.value for score in by_repeat(run.scored)]
    yield f"Repeat: {len(scores)}, mean: {statistics.fmean(scores):.3f}"
    yield f"Scores: {[f'{score:.3f}' for score in scores]}"
    yield f"[METRIC] gpqa_mean_score={statistics.fmean(scores):.4f}"


TASK = Task(
    name="gpqa",
    summary="Graduate-level multiple choice (Diamond).",
    source=Source("https://openaipublic.blob.core.windows.net/simple-evals/gpqa_diamond.csv", "gpqa/gpqa_diamond.csv"),
    load=load,
    grade=grade,
    lines=lines,
    params={"temperature": 0.0, "top_p": 1.0, "max_tokens": 2048},
    parallel=512,
)
