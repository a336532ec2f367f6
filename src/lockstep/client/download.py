"""Fetching a data set once, into a cache."""

import hashlib
import http.client
import os
import tempfile
import urllib.request
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Self

from tqdm import tqdm

import lockstep
from lockstep.client.errors import DataError
from lockstep.client.reports import check_writable

_SILENCE_SECONDS = 60


@dataclass(frozen=True)
class Source:
    url: str
    file: str  # Its place in the cache.
    sha256: str | None = None

    def mirrored_at(self, url: str) -> Self:
        """Cached apart, so that it can never pass for the publisher's copy."""
        return replace(self, url=url, file=f"{hashlib.sha256(url.encode()).hexdigest()[:12]}/{self.file}", sha256=None)


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep" / "data"


def fetch(source: Source, cache: Path) -> Path:
    """The cached file. It appears whole or not at all."""
    path = cache / source.file
    if os.path.isfile(path):
        return path
    check_writable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder, path.name)
            with partial.open("wb") as file:
                _download(source, file)
            partial.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(
            f"downloading {source.url} failed: {error}. "
            f"Fetch that file some other way and save it as {path}, or give its path on the command line"
        ) from error
    return path


def _download(source: Source, file: IO[bytes]) -> None:
    request = urllib.request.Request(source.url, headers={"User-Agent": f"lockstep/{lockstep.__version__}"})
    with urllib.request.urlopen(request, timeout=_SILENCE_SECONDS) as response:
        if response.headers.get_content_type() == "text/html":
            raise ValueError("the reply is a web page, perhaps a proxy's or a login form")
        size = int(response.headers.get("Content-Length", 0))
        digest = hashlib.sha256()
        with tqdm(desc=source.file, total=size or None, unit="B", unit_scale=True, disable=None) as bar:
            while block := response.read(1 << 20):
                file.write(block)
                digest.update(block)
                bar.update(len(block))
    if file.tell() < max(size, 1):
        raise ValueError(f"the reply ended after {file.tell()} bytes")
    if source.sha256 not in (None, digest.hexdigest()):
        raise ValueError(f"its SHA-256 is {digest.hexdigest()}, not {source.sha256}")
