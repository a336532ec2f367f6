"""MMLU: multiple choice in 57 subjects, as raw few-shot text that one token answers."""

import random
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePath

from lockstep.client.download import Source
from lockstep.client.errors import DataError
from lockstep.client.records import Record, parse_records, read_bytes
from lockstep.evals.results import Run
from lockstep.evals.scores import accuracy, by_group
from lockstep.evals.task import LETTERS, Grade, Question, Selection, Task

# SGLang drops shots above 1,536 tokens of an OpenAI vocabulary. Characters need no download, and no model changes them.
_MAX_SHOT_CHARS = 7000
_COLUMNS = {"question": (), **{x: (f"choice {x}", f"option {x}") for x in LETTERS}, "answer": ("target",)}
_FILE_NAME = re.compile(r"([^.].*)_(dev|test)\.[ct]sv", re.IGNORECASE)

_Files = dict[tuple[str, str], tuple[str, bytes]]  # From (subject, split) to (name, content).


def load(path: Path, selection: Selection) -> list[Question]:
    files = _find_files(path)
    subjects = sorted(subject for subject, split in files if split == "test")
    if not subjects:
        raise DataError(f"{path} holds no file named <subject>_test.csv")
    if unknown := sorted(set(selection.subjects) - set(subjects)):
        raise DataError(f"{path} has no subject {unknown[0]!r}; it has {', '.join(subjects)}")
    questions = []
    for subject in sorted(set(selection.subjects) or subjects)[: selection.num_subjects]:
        opening = _opening(path, files, subject, selection.num_shots)
        for index, record in enumerate(_records(files, subject, "test")):
            text = _text(record)
            expected = record.choice("answer", LETTERS)
            prompt = f"{opening}{text}\nAnswer:"
            questions.append(
                Question(id=f"{subject}/{index}", prompt=prompt, text=text, expected=expected, groups=[subject])
            )
    # A sample from all subjects, kept in order so that questions with the same shots are asked together.
    num_kept = min(selection.num_questions or len(questions), len(questions))
    kept = random.Random(0).sample(range(len(questions)), num_kept)
    return [questions[index] for index in sorted(kept)]


def grade(reply: str, expected: str, sglang_scoring: bool) -> Grade:
    first = reply.strip()[:1]
    # A token such as " Both" begins with a letter but does not choose it.
    is_letter = first in LETTERS and (sglang_scoring or not reply.strip()[1:2].isalnum())
    return Grade(first if is_letter else None, is_letter and first == expected)


def lines(run: Run) -> Iterator[str]:
    for subject, score in by_group(run.scored).items():
        yield f"subject: {subject}, #q:{score.num_questions}, acc: {score.value:.3f}"
    yield f"Total latency: {run.seconds:.3f}"
    yield f"Average accuracy: {accuracy(run.scored).value:.3f}"


def _opening(path: Path, files: _Files, subject: str, num_shots: int) -> str:
    if num_shots and (subject, "dev") not in files:
        raise DataError(f"found no {subject}_dev.csv for the shots of {path}; add it, or give --num-shots 0")
    records = _records(files, subject, "dev")[:num_shots] if num_shots else []
    parts = [f"The following are multiple choice questions (with answers) about {subject.replace('_', ' ')}.\n\n"]
    parts += (f"{_text(record)}\nAnswer: {record.choice('answer', LETTERS)}\n\n" for record in records)
    while len(parts) > 1 and sum(map(len, parts)) > _MAX_SHOT_CHARS:
        parts.pop()
    return "".join(parts)


def _text(record: Record) -> str:
    return record.text("question") + "".join(f"\n{x}. {record.text(x, may_be_empty=True)}" for x in LETTERS)


def _records(files: _Files, subject: str, split: str) -> list[Record]:
    return parse_records(*files[subject, split], _COLUMNS, header_is_optional=True)


def _find_files(path: Path) -> _Files:
    """From a folder, the publisher's archive, or one subject's test file with its dev file nearby."""
    if path.is_dir():
        found = [(str(file), read_bytes(file)) for file in sorted(path.rglob("*")) if _FILE_NAME.fullmatch(file.name)]
    elif path.suffix.lower() in (".csv", ".tsv"):
        return _one_subject(path)
    else:
        found = list(_archived(path))
    files: _Files = {}
    for name, data in found:
        subject, _, split = PurePath(name).stem.lower().rpartition("_")
        other, _ = files.setdefault((subject, split), (name, data))
        if other != name:
            raise DataError(f"both {other} and {name} hold the {split} rows of {subject}; remove one")
    return files


def _one_subject(test_file: Path) -> _Files:
    subject = test_file.stem.lower().removesuffix("_test")
    files = {(subject, "test"): (str(test_file), read_bytes(test_file))}
    dev_folder = test_file.resolve().parent.parent / "dev"
    for file in (*test_file.parent.glob("*"), *dev_folder.glob("*")):
        if file.stem.lower() == f"{subject}_dev":
            files[subject, "dev"] = (str(file), read_bytes(file))
            break
    return files


def _archived(path: Path) -> Iterator[tuple[str, bytes]]:
    """Read in place: nothing is unpacked, so no member's name can reach the disk."""
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and _FILE_NAME.fullmatch(PurePath(member.name).name):
                    file = archive.extractfile(member)
                    assert file
                    yield f"{path}/{member.name}", file.read()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from error
    except (tarfile.TarError, EOFError) as error:
        raise DataError(f"{path} is not a folder, a CSV file or a whole tar archive") from error


TASK = Task(
    name="mmlu",
    summary="Multiple choice in 57 subjects, few-shot.",
    source=Source("https://huggingface.co/datasets/cais/mmlu/resolve/main/data.tar", "mmlu/data.tar"),
    load=load,
    grade=grade,
    lines=lines,
    is_chat=False,
    params={"temperature": 0.0, "max_tokens": 1},
    num_shots=5,
)
