"""What the tools show: progress bars, and JSON and HTML files."""

import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from tqdm import tqdm

from lockstep.client.errors import DataError

_LOG_INTERVAL_SECONDS = 30


def progress(name: str, total: int, done: int = 0) -> "tqdm[NoReturn]":
    """A bar on standard error, redrawn seldom if that is a log."""
    interval = 0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
    return tqdm(desc=name, total=total, initial=done, unit="req", mininterval=interval, maxinterval=60, smoothing=0)


def printable(text: str) -> str:
    """Text from a model or a file, with escapes for what a terminal would obey or cannot encode."""
    inert = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda char: ascii(char[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return inert.encode(encoding, "backslashreplace").decode(encoding)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def write_html(path: Path, package: str, template: str, **values: Any) -> None:
    """Render one of `package`'s templates. Every value is escaped, and the page can load and run nothing."""
    import jinja2  # Not needed until a run has ended.

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, "") for name in (package, "lockstep.client")])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    write_bytes(path, environment.get_template(template).render(values).encode())


def write_bytes(path: Path, data: bytes) -> None:
    """The file appears whole or not at all."""
    check_writable(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Find out before a run whether its file can be written. This leaves nothing behind."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise DataError(f"cannot write {path}: it is not an ordinary file")
        nearest = next(folder for folder in path.parents if folder.exists() or folder.is_symlink())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b".")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}") from error
