"""Choosing among GGUF files by their names, as llama.cpp does. A name is a path within a folder or a repository."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from lockstep.protocol.errors import CheckpointError

SUFFIX = ".gguf"
DEFAULT_TAG = "latest"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_PREFERRED_TAGS = ("Q4_K_M", "Q8_0")
_TAG = re.compile(r"[-.]((?:I?Q|TQ|B?F|MXFP)(\d+)\w*)", re.IGNORECASE)
_NOT_MODELS = re.compile(r"mmproj|imatrix|mtp-|dspark-|dflash-|eagle3-|MTP-(?:Q4K|support)|DSpark-support")
# By `--speculative-algorithm`: llama.cpp's prefix, or the words of ds4's files.
_DRAFTERS = {"DSPARK": re.compile(r"dspark-|DSpark-support"), "NEXTN": re.compile(r"mtp-|MTP-")}


def part_names(name: str) -> list[str]:
    """All parts of the file that `name` is a part of. A file that is not split has one."""
    match = _PART.fullmatch(name)
    if not match:
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]


def model_names(names: Iterable[str]) -> list[str]:
    return [name for name in _first_parts(names) if not _NOT_MODELS.search(posixpath.basename(name))]


def choose_model(names: Sequence[str], tag: str, place: str) -> str:
    """The first part of the model whose path holds `tag`. A tag that ends in .gguf is the path itself."""
    if tag.lower().endswith(SUFFIX):
        if tag not in names:
            raise CheckpointError(f"{place} has no file {tag}; it has {list_some(_first_parts(names))}")
        return tag
    models = model_names(names)
    if tag == DEFAULT_TAG:
        preferred = [name for wanted in _PREFERRED_TAGS for name in models if _has_tag(name, wanted)]
        matches = preferred or models
    else:
        matches = [name for name in models if _has_tag(name, tag)]
    if not matches:
        subject = "GGUF model" if tag == DEFAULT_TAG else f"GGUF model with {tag} in its name"
        raise CheckpointError(f"{place} has no {subject}; it has {list_some(models or _first_parts(names))}")
    return matches[0]


def rank_drafters(names: Iterable[str], model: str, algorithm: str) -> list[str]:
    """The drafters for `algorithm`: from the nearest folder first, then of the model's tag, then by nearest bits."""
    model_tag, model_bits = _tag_of(model)

    def distance(name: str) -> tuple[int, bool, int]:
        folders = posixpath.relpath(posixpath.dirname(f"/{name}"), posixpath.dirname(f"/{model}"))
        num_steps = 0 if folders == "." else len(folders.split("/"))
        tag, bits = _tag_of(name)
        return num_steps, tag != model_tag, abs(bits - model_bits)

    drafters = [name for name in _first_parts(names) if _DRAFTERS[algorithm].search(posixpath.basename(name))]
    return sorted((name for name in drafters if name != model), key=distance)


def is_folder_of_tag(folder: str, name: str) -> bool:
    """Whether `folder` is named after the quantisation of the file `name`, as UD-Q4_K_XL is."""
    tag, _ = _tag_of(name)
    return bool(tag) and folder.upper().removeprefix("UD-") == tag


def list_some(names: Sequence[str], limit: int = 30) -> str:
    shown = ", ".join(names[:limit]) or "no GGUF file"
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def _first_parts(names: Iterable[str]) -> list[str]:
    """A file whose first part is missing is listed too, so that opening it can name that part."""
    return sorted({_PART.sub(r"\1-00001-of-\3\4", name) for name in names if name.lower().endswith(SUFFIX)})


def _has_tag(name: str, tag: str) -> bool:
    return bool(re.search(rf"(^|[-./]){re.escape(tag)}[-./]", name, re.IGNORECASE))


def _tag_of(name: str) -> tuple[str, int]:
    """The quantisation in a file's name, and its bits."""
    tags = _TAG.findall(posixpath.basename(name))
    if not tags:
        return "", 0
    tag, bits = tags[-1]
    return tag.upper(), int(bits)
