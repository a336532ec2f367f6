"""GSM8K: grade-school word problems, as raw few-shot text."""

import re
from fractions import Fraction
from pathlib import Path

from lockstep.client.download import Source
from lockstep.client.errors import DataError
from lockstep.client.records import Record, read_records
from lockstep.evals.task import Grade, Question, Selection, Task, data_file, without_reasoning

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)%-]) [-−] (?:\\?[$€£])? )?          # After an operand, a dash subtracts or spans a range.
    (?P<size> (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?: / (?P<divisor> [1-9]\d*) (?![\d,.]?\d) )?
    """,
    re.VERBOSE | re.ASCII,
)
_HEADING = re.compile(r"[^0-9]*[A-Za-z]|\s*[0-9]+[.)] +\w")  # Markdown's "#### Step 1" and "#### 1. Add them".
_MAX_DIGITS = 100


def load(path: Path, selection: Selection) -> list[Question]:
    file = data_file(path, ("test", "word_problems"))
    records = read_records(file, {"question": (), "answer": ()})
    shots = "".join(
        f"Question: {shot.text('question')}\nAnswer: {shot.text('answer')}\n\n"
        for shot in records[: selection.num_shots]
    )
    first = 0 if selection.sglang_scoring else selection.num_shots
    if len(records) <= first:
        raise DataError(f"{file} has {len(records)} rows, and --num-shots {first} leaves none to ask")
    return [
        Question(
            id=str(index),
            prompt=f"{shots}Question: {record.text('question')}\nAnswer:",
            text=record.text("question"),
            expected=_expected(record, selection.sglang_scoring),
        )
        for index, record in list(enumerate(records))[first:][: selection.num_questions]
    ]


def grade(reply: str, expected: str, sglang_scoring: bool) -> Grade:
    answer = _last_digits(reply) if sglang_scoring else _final_number(without_reasoning(reply))
    return Grade(answer, answer == expected)


def _expected(record: Record, sglang_scoring: bool) -> str:
    solution = record.text("answer")
    final = solution.rpartition("####")[2].strip()
    match = _NUMBER.fullmatch(final.lstrip("$").rstrip("."))
    value = _value(match) if match else None
    if value is None:
        record.refuse(f"'answer' must be a number or end in '#### <number>', not {final[-40:]!r}")
    return (_last_digits(solution) or value) if sglang_scoring else value


def _final_number(reply: str) -> str | None:
    """The number after `####`, as in the shots, or else the last one."""
    reply = reply.replace("{,}", ",")
    for line in re.findall(r"####(.*)", reply):
        match = _NUMBER.search(line)
        if match and not _HEADING.match(line):
            return _value(match)
    matches = list(_NUMBER.finditer(reply))
    return _value(matches[-1]) if matches else None


def _value(match: re.Match[str]) -> str | None:
    if len(match[0]) > _MAX_DIGITS:  # A model that is stuck in a loop.
        return None
    value = Fraction(match["size"].replace(",", "")) / int(match["divisor"] or 1)
    if match["minus"]:
        value = -value
    return str(value if value.denominator == 1 else float(value))


def _last_digits(reply: str) -> str | None:
    runs = re.findall(r"[0-9]+", reply.replace(",", ""))
    if not runs:
        return None
    if re.match(r"0+[1-9]", runs[-1]):  # SGLang reads the digits as a Python literal, which may not begin with a zero.
        return None
    return str(runs[-1].lstrip("0") or "0")


TASK = Task(
    name="gsm8k",
    summary="Grade-school word problems, few-shot.",
    source=Source(
        "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/test.jsonl",
        "gsm8k/test.jsonl",
        "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    ),
    load=load,
    grade=grade,
    is_chat=False,
    params={"temperature": 0.0, "max_tokens": 512},
    stops=("Question", "Assistant:", "<|separator|>"),
    num_questions=200,
    num_shots=5,
)
