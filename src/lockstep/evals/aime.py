"""AIME 2025: competition mathematics, sampled many times and graded symbolically."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from lockstep.client.download import Source
from lockstep.client.records import read_records
from lockstep.evals.results import Outcome, Run
from lockstep.evals.scores import Score, accuracy, by_question, invalid_share, mean
from lockstep.evals.task import Grade, Question, Selection, Task, data_file, without_reasoning

_INSTRUCTION = "Solve the following math problem. Make sure to put the answer (and only answer) inside \\boxed{}."
_INTEGER = re.compile(r"\s*(-?[0-9]{1,18})(\.0*)?\s*")
_MAX_BOXED_CHARS = 1000


def load(path: Path, selection: Selection) -> list[Question]:
    columns = {"problem": ("question",), "expected_answer": ("answer",)}
    records = read_records(data_file(path, ("test", "aime25")), columns, {"id": ()})
    questions: dict[str, Question] = {}
    for index, record in enumerate(records[: selection.num_questions]):
        id = record.text("id").strip() if "id" in record.fields else str(index)
        if id in questions:
            record.refuse(f"an earlier row also has the id {id!r}")
        given = record.text("expected_answer")
        expected = _INTEGER.fullmatch(given)
        if not expected:
            record.refuse(f"'expected_answer' must be an integer, not {given[:40]!r}")
        text = record.text("problem")
        questions[id] = Question(id=id, prompt=f"{_INSTRUCTION}\n\n{text}", text=text, expected=str(int(expected[1])))
    return list(questions.values())


def grade(reply: str, expected: str, sglang_scoring: bool) -> Grade:
    """Call from the main thread: math-verify limits its time with a signal."""
    boxed = _last_boxed(without_reasoning(reply))
    if boxed is None:
        return Grade(None, False)
    if integer := _INTEGER.fullmatch(boxed):
        return Grade(str(int(integer[1])), int(integer[1]) == int(expected))

    import math_verify  # It imports SymPy, which takes a second.

    parsed = math_verify.parse(f"\\boxed{{{boxed}}}", [math_verify.LatexExtractionConfig()])
    if math_verify.verify(math_verify.parse(expected), parsed):
        return Grade(expected, True)
    # Wrong answers vote too, and 14/2 must vote with 7.
    is_rational = bool(parsed) and getattr(parsed[0], "is_Rational", False)
    return Grade(str(parsed[0]) if is_rational else "".join(boxed.split()), False)


def scores(run: Run) -> dict[str, Score]:
    k = run.setup.num_repeats
    samples = by_question(run.scored).values()
    return {
        f"pass@1[avg-of-{k}]": accuracy(run.scored),
        f"majority@{k}": mean([_majority(outcomes) for outcomes in samples]),
        f"pass@{k}": mean([any(outcome.correct for outcome in outcomes) for outcomes in samples]),
    }


def lines(run: Run) -> Iterator[str]:
    for name, score in scores(run).items():
        yield f"{name}: {score.value:.2%} (95% CI {score.low:.2%} to {score.high:.2%})"
    yield f"no_answer: {invalid_share(run.scored):.2%}"


def _majority(outcomes: Sequence[Outcome]) -> float:
    """The chance that the commonest answer is right, if a tie is broken at random."""
    votes = Counter((outcome.answer, bool(outcome.correct)) for outcome in outcomes if outcome.answer is not None)
    winners = [correct for (_, correct), count in votes.items() if count == max(votes.values())]
    return sum(winners) / len(winners) if winners else 0.0


def _last_boxed(text: str) -> str | None:
    """The content of the last box that is closed and not empty."""
    for box in reversed(list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))):
        content = _until_closing_brace(text[box.end() : box.end() + _MAX_BOXED_CHARS]).strip()
        if content:
            return content
    return None


def _until_closing_brace(text: str) -> str:
    """`text` follows an opening brace. The result is empty if that is never closed."""
    depth = 1
    for match in re.finditer(r"\\.|[{}]", text):  # An escaped brace is matched so as to be skipped.
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            return text[: match.start()]
    return ""


TASK = Task(
    name="aime25",
    summary="Competition mathematics, sampled many times.",
    source=Source("https://huggingface.co/datasets/math-ai/aime25/resolve/main/test.jsonl", "aime25/test.jsonl"),
    load=load,
    grade=grade,
    lines=lines,
    scores=scores,
    params={"temperature": 1.0, "top_p": 0.95, "chat_template_kwargs": {"thinking": True}},
    num_repeats=16,
    parallel=512,
)
