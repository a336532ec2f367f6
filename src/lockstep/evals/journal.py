"""A run's folder: outcomes are appended as they arrive, so that an interrupted run can go on."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import IO

import msgspec

from lockstep.client.errors import DataError
from lockstep.evals.results import FORMAT, JOURNAL, REPORT, RESULTS, VERSION, Outcome, Run, Setup, read_run

DEFAULT_ROOT = Path("eval-results")


class Journal:
    def __init__(self, file: IO[bytes], earlier: Run) -> None:
        self._file = file
        self.earlier = earlier

    def append(self, entry: Run | Outcome) -> None:
        try:
            self._file.write(msgspec.json.encode(entry) + b"\n")
            self._file.flush()
        except OSError as error:
            raise DataError(f"cannot write {self._file.name}: {error.strerror}") from error


def choose_folder(setup: Setup, *, restart: bool) -> Path:
    """The newest folder with this setup if its run was left unfinished, or else a new one."""
    unfinished = None if restart else _unfinished_folder(setup)
    return unfinished or _new_folder(setup)


def _unfinished_folder(setup: Setup) -> Path | None:
    for path in sorted(DEFAULT_ROOT.glob(f"{setup.task}-*/{JOURNAL}"), reverse=True):
        with suppress(DataError), _locked(path):  # One that is damaged or in use is no candidate.
            run = read_run(path)
            if run.setup == setup:
                return path.parent if run.num_missing else None
    return None


def _new_folder(setup: Setup) -> Path:
    stem = f"{setup.task}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count():
        folder = DEFAULT_ROOT / (f"{stem}_{number}" if number else stem)
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise DataError(f"cannot create {folder}: {error.strerror}; choose another --output-dir") from error
        return folder
    raise AssertionError


@contextmanager
def open_journal(folder: Path, setup: Setup, url: str, *, restart: bool) -> Iterator[Journal]:
    """Continue the folder's unfinished run. A finished one is set aside: a gate must not pass on stored answers."""
    path = folder / JOURNAL
    with _locked(path) as file:
        stored = path.read_bytes()
        earlier = read_run(path) if b"\n" in stored and not restart else None
        if earlier and earlier.num_missing and earlier.scored:
            if changes := list(_differences(msgspec.to_builtins(earlier.setup), msgspec.to_builtins(setup))):
                raise DataError(
                    f"{folder} holds an unfinished run with other settings ({'; '.join(changes)}). "
                    "Give --restart, or another --output-dir"
                )
            file.truncate(stored.rfind(b"\n") + 1)
            yield Journal(file, earlier)
            return
        if stored:
            _unused_backup(folder).write_bytes(stored)
        for name in (RESULTS, REPORT):
            (folder / name).unlink(missing_ok=True)
        file.truncate(0)
        started = datetime.now(UTC).isoformat(timespec="seconds")
        journal = Journal(file, Run(format=FORMAT, version=VERSION, started=started, url=url, setup=setup))
        journal.append(journal.earlier)
        yield journal


def _unused_backup(folder: Path) -> Path:
    paths = (folder / f"answers.{number}.jsonl" for number in count(1))
    return next(path for path in paths if not path.exists())


@contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataError(f"another run is writing to {path.parent}") from None
        yield file


def _differences(before: dict[str, object], now: dict[str, object]) -> Iterator[str]:
    for name in before | now:
        old = before.get(name)
        new = now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new)
        elif old != new:
            yield "the questions differ" if name == "questions_sha256" else f"{name} was {old}, now {new}"
