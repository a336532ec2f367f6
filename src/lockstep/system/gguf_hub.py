"""GGUF files on the Hugging Face hub. A repository holds many quantisations, of which only one is fetched."""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from lockstep.gguf.file_names import part_names
from lockstep.gguf.header import MAX_HEADER_BYTES, TruncatedError, parse_header
from lockstep.protocol.errors import CheckpointError

_FIRST_REQUEST_BYTES = 8 << 20  # Enough for DeepSeek's header.
_LATER_PART_REQUEST_BYTES = 256 << 10
_TIMEOUT_SECONDS = 60


class Repository(NamedTuple):
    id: str
    commit: str
    names: tuple[str, ...]


def list_repository(id: str, revision: str | None) -> Repository:
    """If the hub cannot be reached, the files that were downloaded earlier."""
    from huggingface_hub import model_info, snapshot_download  # Slow to import, and a file does not need it.

    try:
        info = model_info(id, revision=revision, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The hub client raises from several unrelated hierarchies.
        try:
            folder = Path(snapshot_download(id, revision=revision, local_files_only=True, allow_patterns=[]))
        except OSError:
            raise error from None
        return Repository(id, folder.name, tuple(path.relative_to(folder).as_posix() for path in folder.rglob("*")))
    return Repository(id, str(info.sha), tuple(file.rfilename for file in info.siblings or ()))


def fetch(repository: Repository, name: str, revision: str | None, *, with_weights: bool) -> Path:
    """The file `name` with its other parts. Without weights, one that is not here yet may be only a stand-in."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    parts = part_names(name)
    for number, part in enumerate(parts, start=1):
        if part not in repository.names:
            raise CheckpointError(f"{repository.id} lacks {part}, which is part {number} of {len(parts)}")
    cached = [try_to_load_from_cache(repository.id, part, revision=repository.commit) for part in parts]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[parts.index(name)]))
    if not with_weights:
        return _stand_in(repository, name)
    # Asking by `revision` lets the cache note its commit, for use offline. The other parts are of the same commit.
    path = Path(hf_hub_download(repository.id, name, revision=revision))
    commit = path.parents[name.count("/")].name
    for part in parts:
        hf_hub_download(repository.id, part, revision=commit)
    return path


def is_stand_in(path: Path) -> bool:
    return _stand_in_folder.cache_info().currsize > 0 and path.is_relative_to(_stand_in_folder().name)


@cache
def _stand_in(repository: Repository, name: str) -> Path:
    """Sparse files with the real headers and sizes. They serve to plan, and to refuse a model before its download."""
    folder = Path(_stand_in_folder().name, repository.commit, repository.id)
    for number, part in enumerate(part_names(name)):
        path = folder / part
        if not path.resolve().is_relative_to(folder.resolve()):
            raise CheckpointError(f"{repository.id} has a file with the unusable name {part!r}")
        header, file_bytes = _fetch_header(
            repository, part, _LATER_PART_REQUEST_BYTES if number else _FIRST_REQUEST_BYTES
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(header)
            file.truncate(file_bytes)
    return folder / name


@cache
def _stand_in_folder() -> "tempfile.TemporaryDirectory[str]":
    """It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="lockstep-headers-")


def _fetch_header(repository: Repository, name: str, num_bytes: int) -> tuple[bytes, int]:
    """At least the header of a file, and the file's size."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(repository.id, name, revision=repository.commit)
    while True:
        headers = build_hf_headers() | {"Range": f"bytes=0-{num_bytes - 1}", "Accept-Encoding": "identity"}
        response = get_session().get(url, headers=headers, timeout=_TIMEOUT_SECONDS)
        hf_raise_for_status(response)
        data = response.content
        file_bytes = int(response.headers.get("Content-Range", "").rpartition("/")[2] or len(data))
        try:
            parse_header(Path(repository.id, name), data, file_bytes)
        except TruncatedError:
            if len(data) >= file_bytes or num_bytes >= MAX_HEADER_BYTES:
                raise
            num_bytes *= 4
        else:
            return data, file_bytes
