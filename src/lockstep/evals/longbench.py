"""LongBench v2: multiple choice about long documents."""

import re
from collections.abc import Iterator
from pathlib import Path

from lockstep.client.download import Source
from lockstep.client.records import read_records
from lockstep.evals.results import Run
from lockstep.evals.scores import accuracy, by_group
from lockstep.evals.task import LETTERS, Grade, Question, Selection, Task, data_file, without_reasoning

_PROMPT = """\
Please read the following text and answer the question below.

<text>
{context}
</text>

What is the correct answer to this question: {text}

Format your response as follows: "The correct answer is (insert answer here)"."""
_DIFFICULTIES = ("easy", "hard")
_LENGTHS = ("short", "medium", "long")
_COLUMNS = ("difficulty", "length", "question", *(f"choice_{x}" for x in LETTERS), "answer", "context")
_PUBLISHED_ANSWERS = (r"The correct answer is \(([A-D])\)", r"The correct answer is ([A-D])")
_ANSWERS = (r"[Tt]he correct answer is:?\s*\(([A-D])\)", r"[Tt]he correct answer is:?\s*([A-D])\b")


def load(path: Path, selection: Selection) -> list[Question]:
    records = read_records(data_file(path, ("data",)), dict.fromkeys(_COLUMNS, ()), {"_id": ()})
    questions: dict[str, Question] = {}
    for index, record in enumerate(records[: selection.num_questions]):
        id = record.text("_id").strip() if "_id" in record.fields else str(index)
        if id in questions:
            record.refuse(f"an earlier row also has the _id {id!r}")
        options = "".join(f"\n({x}) {record.text(f'choice_{x}').strip()}" for x in LETTERS)
        text = f"{record.text('question').strip()}\nChoices:{options}"
        questions[id] = Question(
            id=id,
            prompt=_PROMPT.format(context=record.text("context").strip(), text=text),
            text=text,
            expected=record.choice("answer", LETTERS),
            groups=[record.choice("difficulty", _DIFFICULTIES), record.choice("length", _LENGTHS)],
        )
    return list(questions.values())


def grade(reply: str, expected: str, sglang_scoring: bool) -> Grade:
    if sglang_scoring and not reply:
        return Grade(None, None)
    text = reply if sglang_scoring else without_reasoning(reply)
    patterns = _PUBLISHED_ANSWERS if sglang_scoring else _ANSWERS
    for pattern in patterns:
        if match := re.search(pattern, text.replace("*", "")):
            return Grade(match[1], match[1] == expected)
    return Grade(None, False)


def lines(run: Run) -> Iterator[str]:
    scores = by_group(run.scored) | {"overall": accuracy(run.scored)}
    columns = ("overall", *_DIFFICULTIES, *_LENGTHS)
    yield "\t".join(["Model", *map(str.title, columns)])
    cells = [f"{100 * scores[column].value:.1f}" if column in scores else "-" for column in columns]
    yield "\t".join([run.setup.served.model, *cells])


TASK = Task(
    name="longbench-v2",
    summary="Multiple choice about long documents.",
    source=Source(
        "https://huggingface.co/datasets/zai-org/LongBench-v2/resolve/main/data.json", "longbench-v2/data.json"
    ),
    load=load,
    grade=grade,
    lines=lines,
    params={"temperature": 0.1, "max_tokens": 128},
    cuts_long_prompts=True,
    parallel=16,
)
