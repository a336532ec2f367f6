"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.protocol.errors import CheckpointError
from lockstep.system.logs import reporting_progress
from lockstep.system.memory import gigabytes

# No Python and no pickles: nothing that a checkpoint ships is ever run.
_SMALL_FILES = ["*.json", "*.jinja"]
_WEIGHT_FILES = ["*.safetensors"]

logger = logging.getLogger(__name__)


def is_folder(path: str) -> bool:
    """If not, `path` can only be a hub id."""
    return Path(path).expanduser().is_dir()


def find_model(path: str, revision: str | None = None, *, with_weights: bool) -> Path:
    """The folder that holds the model `path`, downloaded first if `path` is a hub id."""
    local = Path(path).expanduser()
    if is_folder(path):
        return local
    if path.lower().endswith(".gguf"):
        raise CheckpointError(f"{path}: GGUF files are not supported; give a folder of safetensors files")
    if local.exists():
        raise CheckpointError(f"{path} is a file; give the folder that holds config.json")
    if path.startswith(("/", ".", "~")) or path.rstrip("/").count("/") > 1:
        raise CheckpointError(f"the folder {path} does not exist")

    patterns = _SMALL_FILES + _WEIGHT_FILES if with_weights else _SMALL_FILES
    try:
        return _download(path.rstrip("/"), revision, patterns)
    except Exception as error:  # The hub client raises from several unrelated hierarchies.
        cause = " ".join(str(error).split())
        raise CheckpointError(f"{path} is not a folder, and fetching it from Hugging Face failed: {cause}") from error


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download  # Slow to import, and a folder does not need it.
    from huggingface_hub.errors import EntryNotFoundError

    # The commit is that of the config, as in transformers, since a mirror's metadata may be ahead of its files.
    with suppress(EntryNotFoundError):  # A tokenizer's repository has none.
        revision = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    with reporting_progress(lambda: _log_download(name)):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))


def _log_download(name: str) -> None:
    """The hub client draws its bar of bytes only on a terminal, and most servers write to a log."""
    from huggingface_hub import constants

    blobs = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")
    num_bytes = 0
    for blob in blobs.glob("*"):
        with suppress(FileNotFoundError):  # A file is renamed when it is complete.
            num_bytes += blob.stat().st_size
    logger.info("downloading %s: %s on disk so far", name, gigabytes(num_bytes))


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value
