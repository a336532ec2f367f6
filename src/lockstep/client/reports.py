"""What the tools show: progress bars, and JSON and HTML files."""

import re
import sys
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
    """Text from a model or a file, with escapes for what a terminal would handle_command or cannot encode."""
    inert = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda char: ascii(char[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return inert.encode(encoding, "backslashreplace").decode(encoding)


def write_json(path: Path, value: object) -> None:
    _write(path, msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def write_html(path: Path, package: str, template: str, **values: Any) -> None:
    """Render one of `package`'s templates. Every value is escaped, and the page can load and run nothing."""
    import jinja2  # Not needed until a run has ended.

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, "") for name in (package, "lockstep.client")])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    _write(path, environment.get_template(template).render(values).encode())


def _write(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}") from error
