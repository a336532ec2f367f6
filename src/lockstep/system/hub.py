"""Finding a model's files, on this machine or on the Hugging Face hub.

A GGUF file takes the place of a folder: `has_file` and `read_file` find the config and the tokenizer within it.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lockstep.gguf.file_names import (
    DEFAULT_TAG,
    SUFFIX,
    choose_model,
    is_folder_of_tag,
    list_some,
    model_names,
    rank_drafters,
)
from lockstep.gguf.folder import make_file, stands_for
from lockstep.gguf.header import MAGIC
from lockstep.protocol.errors import CheckpointError
from lockstep.system.gguf_hub import Repository, fetch, list_repository
from lockstep.system.logs import reporting_progress
from lockstep.system.memory import gigabytes

# No Python and no pickles: nothing that a checkpoint ships is ever run.
_SMALL_FILES = ["*.json", "*.jinja"]
_WEIGHT_FILES = ["*.safetensors"]

logger = logging.getLogger(__name__)


def is_folder(path: str) -> bool:
    return Path(path).expanduser().is_dir()


def is_gguf(model: Path) -> bool:
    """Of a model that `find_model` has found."""
    return model.is_file()


def find_model(path: str, revision: str | None = None, *, with_weights: bool) -> Path:
    """The folder that holds the model `path`, or its GGUF file. It is downloaded first if `path` is a hub id.

    After a folder or an id, `:TAG` chooses among its GGUF files.
    """
    local = _find_local(path)
    if local:
        return local
    id, tag = _split_tag(path)
    with _fetching(id):
        if tag:
            return _download_gguf(list_repository(id, revision), tag, revision, with_weights=with_weights)
        return _download(id, revision, _SMALL_FILES + _WEIGHT_FILES if with_weights else _SMALL_FILES)


def find_drafters(path: str, revision: str | None, model: Path, algorithm: str, *, on_hub: bool) -> list[str]:
    """The drafter files for `algorithm` beside the GGUF file `model`, which `path` led to. The nearest is first.

    Only with `on_hub` do those count that would have to be downloaded.
    """
    if on_hub and not _find_local(path):
        id, tag = _split_tag(path)
        with _fetching(id):
            on_offer = list_repository(id, revision).names
        own_name = choose_model(on_offer, tag or DEFAULT_TAG, id)
        return [f"{id}:{name}" for name in rank_drafters(on_offer, own_name, algorithm)]
    model = model.absolute()
    root = model.parent.parent if is_folder_of_tag(model.parent.name, model.name) else model.parent
    names = _gguf_names(root)
    return [str(root / name) for name in rank_drafters(names, model.relative_to(root).as_posix(), algorithm)]


def _find_local(path: str) -> Path | None:
    """None if `path` can only be a hub id."""
    local = Path(path).expanduser()
    if local.is_dir():
        return _model_in(local)
    if local.is_file():
        if not _looks_like_gguf(local):
            raise CheckpointError(f"{path} is a file; give the folder that holds config.json, or a GGUF file")
        return local
    place, tag = _split_tag(path)
    if tag and is_folder(place):
        folder = Path(place).expanduser()
        return folder / choose_model(_gguf_names(folder), tag, place)
    if place.lower().endswith(SUFFIX):
        raise CheckpointError(f"the GGUF file {path} does not exist")
    if place.startswith(("/", ".", "~")) or place.count("/") > 1:
        raise CheckpointError(f"the folder {place} does not exist")
    return None


def _split_tag(path: str) -> tuple[str, str]:
    place, _, tag = path.partition(":")
    return place.rstrip("/") or place, tag


def _looks_like_gguf(path: Path) -> bool:
    """Files in the caches of the hub and of Ollama have no suffix."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return path.suffix.lower() == SUFFIX


def _model_in(folder: Path) -> Path:
    """Safetensors come first. A repository of GGUF files may have a config.json too, so that says nothing."""
    if any(folder.glob("*.safetensors")):
        return folder
    names = model_names(_gguf_names(folder))
    if len(names) > 1:
        raise CheckpointError(
            f"{folder} holds several GGUF models: {list_some(names)}. Give one of them, or add its tag: {folder}:Q4_K_M"
        )
    return folder / names[0] if names else folder


def _gguf_names(folder: Path) -> list[str]:
    paths = [*folder.glob(f"*{SUFFIX}"), *folder.glob(f"*/*{SUFFIX}")]
    return [path.relative_to(folder).as_posix() for path in paths]


@contextmanager
def _fetching(id: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # The hub client raises from several unrelated hierarchies.
        cause = " ".join(str(error).split())
        raise CheckpointError(f"{id} is not a folder, and fetching it from Hugging Face failed: {cause}") from error


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download  # Slow to import, and a folder does not need it.
    from huggingface_hub.errors import EntryNotFoundError

    # The commit is that of the config, as in transformers, since a mirror's metadata may be ahead of its files.
    commit = revision
    with suppress(EntryNotFoundError):  # A tokenizer's repository has none.
        commit = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    with reporting_progress(lambda: _log_download(name)):
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns="*/*"))
    if (folder / "tokenizer.json").exists() or any(folder.glob("*.safetensors*")):
        return folder
    try:
        repository = list_repository(name, revision)
    except Exception as error:  # A mirror may serve files and no list of them.
        logger.warning("cannot list the files of %s, to look for GGUF ones: %s", name, error)
        return folder
    if not model_names(repository.names) or any(file.endswith(".safetensors") for file in repository.names):
        return folder
    return _download_gguf(repository, DEFAULT_TAG, revision, with_weights=patterns != _SMALL_FILES)


def _download_gguf(repository: Repository, tag: str, revision: str | None, *, with_weights: bool) -> Path:
    name = choose_model(repository.names, tag, repository.id)
    with reporting_progress(lambda: _log_download(repository.id)):
        return fetch(repository, name, revision, with_weights=with_weights)


def _log_download(name: str) -> None:
    """The hub client draws its bar of bytes only on a terminal, and most servers write to a log."""
    from huggingface_hub import constants

    blobs = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")
    num_bytes = 0
    for blob in blobs.glob("*"):
        with suppress(FileNotFoundError):  # A file is renamed when it is complete.
            num_bytes += blob.stat().st_size
    logger.info("downloading %s: %s on disk so far", name, gigabytes(num_bytes))


def has_file(path: Path) -> bool:
    """`path` is a name after a model that `find_model` has found."""
    return stands_for(path.parent, path.name) if is_gguf(path.parent) else path.is_file()


def read_file(path: Path) -> bytes:
    """Raises `OSError` if there is no such file."""
    if is_gguf(path.parent) and has_file(path):
        return make_file(path.parent, path.name)
    return path.read_bytes()


def config_place(model: Path) -> Path:
    """Where a message should send the reader for the model's config."""
    return model if is_gguf(model) else model / "config.json"


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files."""
    try:
        value = json.loads(read_file(path))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value
