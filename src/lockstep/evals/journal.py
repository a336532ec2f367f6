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
from lockstep.client.reports import check_writable, write_bytes, writing
from lockstep.evals.results import FORMAT, JOURNAL, REPORT, RESULTS, VERSION, Outcome, Run, Setup, read_run

DEFAULT_ROOT = Path("eval-results")


class Journal:
    def __init__(self, file: IO[bytes], earlier: Run) -> None:
        self._file = file
        self.earlier = earlier

    def append(self, entry: Run | Outcome) -> None:
        with writing(Path(self._file.name)):
            self._file.write(msgspec.json.encode(entry) + b"\n")
            self._file.flush()


def check_folder(folder: Path | None) -> None:
    """Raise unless a run can write to `folder`, or without one to a new folder."""
    for name in (JOURNAL, RESULTS, REPORT):
        check_writable((folder or DEFAULT_ROOT) / name)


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
        with writing(path):
            journal = None if restart else _resume(path, file, setup)
            journal = journal or _begin(path, file, setup, url)
        yield journal


def _resume(path: Path, file: IO[bytes], setup: Setup) -> Journal | None:
    stored = path.read_bytes()
    earlier = read_run(path) if b"\n" in stored else None
    if not (earlier and earlier.num_missing and earlier.scored):
        return None
    if changes := list(_differences(msgspec.to_builtins(earlier.setup), msgspec.to_builtins(setup))):
        raise DataError(
            f"{path.parent} holds an unfinished run with other settings ({'; '.join(changes)}). "
            "Give --restart, or another --output-dir"
        )
    file.truncate(stored.rfind(b"\n") + 1)
    return Journal(file, earlier)


def _begin(path: Path, file: IO[bytes], setup: Setup, url: str) -> Journal:
    if stored := path.read_bytes():
        write_bytes(_unused_backup(path.parent), stored)
    for name in (RESULTS, REPORT):
        path.with_name(name).unlink(missing_ok=True)
    file.truncate(0)
    started = datetime.now(UTC).isoformat(timespec="seconds")
    journal = Journal(file, Run(format=FORMAT, version=VERSION, started=started, url=url, setup=setup))
    journal.append(journal.earlier)
    return journal


def _unused_backup(folder: Path) -> Path:
    paths = (folder / f"answers.{number}.jsonl" for number in count(1))
    return next(path for path in paths if not path.exists())


@contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    try:
        with writing(path):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DataError(f"another run is writing to {path.parent}") from None
        yield file
    finally:
        with writing(path):  # Closing tries again to write what a full disk refused.
            file.close()


def _differences(before: dict[str, object], now: dict[str, object]) -> Iterator[str]:
    for name in before | now:
        old = before.get(name)
        new = now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new)
        elif old != new:
            yield "the questions differ" if name == "questions_sha256" else f"{name} was {old}, now {new}"
