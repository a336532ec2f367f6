"""`system_fingerprint`: a name for everything that a request's bits depend on, and for nothing else."""

import hashlib
import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

import lockstep
from lockstep.gguf.file import open_gguf
from lockstep.ops.interface import Ops
from lockstep.parallel.group import Group, as_int64
from lockstep.protocol.errors import CheckpointError, SettingsError
from lockstep.runner.caches import CacheFormat
from lockstep.startup.declare import Models
from lockstep.system.hub import find_model, is_gguf

# The code between a request's text and its logprobs. Drafters, the scheduler and the server change no bit.
_PACKAGES = ("chat", "experts", "gguf", "layers", "models", "ops", "parallel", "runner", "sampling", "weights")
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_DIGESTS_PER_MESSAGE = 4096


class FileDigests(NamedTuple):
    """Of the files that are read only at start-up. They may have changed by the time that the weights are updated."""

    code: str
    text: dict[str, str] | None  # The first rank alone vouches for the tokenizer.

    @classmethod
    def of(cls, models: Models, ops: Ops) -> Self:
        model_file = Path(inspect.getfile(type(models.model)))  # A family may come from outside the package.
        code = _digest([_digest_sources(), _digest_file(model_file), _describe_toolchain(ops)]).hex()[:8]
        return cls(code, _digest_text_files(models) if models.target.layout.world.rank == 0 else None)


def take_fingerprint(models: Models, ops: Ops, files: FileDigests | None = None) -> str:
    """Every rank calls this at once, after loading. Ranks that differ are refused."""
    world = models.target.layout.world
    files = files or FileDigests.of(models, ops)
    conditions = _describe_conditions(models, ops, files.code)
    block_types = {source.name: source.block_type for source in models.target.sources if source.block_type}
    config = models.model.config.arithmetic, models.target.fp8_block, block_types  # Dummy weights have no digests.
    if not world.is_alone:
        _check_same_conditions(world, ops, conditions, [config, models.draft.checkpoint.stored_config])
        _check_same_weights(world, ops, models)

    # Each rank of the first DP rank vouches for the weights that its rows meet, on whichever rank those lie.
    weights = _gather_digests(models.target.layout.data, ops, models.target.digests)
    own = _digest([hashlib.sha256(weights.tobytes()).hexdigest(), files.text])
    of_ranks = world.poll(ops.device, as_int64(own))[: models.settings.ranks_per_dp_rank]
    return f"{conditions}-{_digest([config, of_ranks]).hex()[:16]}"


def _describe_conditions(models: Models, ops: Ops, code: str) -> str:
    """All but the checkpoint."""
    settings = models.settings
    versions = f"{lockstep.__version__}+torch{torch.__version__.split('+')[0]}"
    hardware = re.sub(r"\W+", "_", ops.hardware.lower())
    # DP ranks change no bit, so only the layout within one counts.
    layout = f"tp{settings.ranks_per_dp_rank}ep{settings.ep_size_per_dp_rank}cp{settings.attn_cp_size}"
    if settings.disable_shared_experts_fusion:
        layout += "+unfused"
    return "-".join(["lockstep", versions, ops.name, hardware, _describe_formats(models, ops), layout, code])


def _describe_formats(models: Models, ops: Ops) -> str:
    settings = models.settings
    formats: list[str] = [settings.dtype]
    if settings.kv_cache_dtype == "fp8_e4m3":
        formats.append("kv_fp8")
    if settings.kv_cache_dtype == "fp4_e2m1":
        formats.append("kv_fp4")
    if any(map(CacheFormat.of(settings).has_hadamard, models.target.streams)):
        formats.append("index_fp8")
    if settings.quantization != "none":
        formats.append(settings.quantization)
    if settings.integer_experts:
        formats.append("integer_experts")
    if settings.disable_fp8_activations:
        formats.append("a16")
    if ops.fnuz:
        formats.append("fnuz")
    if settings.load_format == "dummy":
        formats.append("dummy")
    return "+".join(formats)


def _describe_toolchain(ops: Ops) -> list[object]:
    """What turns the source into machine code. A back end's libraries are imported only if it is the one in use."""
    toolchain: list[object] = [torch.__version__, torch.version.git_version, torch.version.cuda, torch.version.hip]
    if ops.name == "cpu":
        import lockstep.ops.cpu._native as native

        toolchain.append(_digest_file(Path(native.__file__)))
    if ops.name == "cuda":
        import triton

        from lockstep.ops.cuda import card

        toolchain += [triton.__version__, card.current().arch, card.current().num_sms]  # Some sums split by SMs.
        if ops.device.type == "cuda" and card.current().is_nvidia and ops.activation_dtype == torch.bfloat16:
            from lockstep.ops.cuda.hopper.compiler import nvrtc_version

            toolchain.append(nvrtc_version())
    return toolchain


@cache
def _digest_sources() -> dict[str, str]:
    root = Path(lockstep.__file__).parent
    paths = [path for package in _PACKAGES for path in (root / package).rglob("*") if path.suffix in _SOURCE_SUFFIXES]
    return {path.relative_to(root).as_posix(): _digest_file(path) for path in paths}


def _digest_text_files(models: Models) -> dict[str, str]:
    """The tokenizer and its template, and the config that gives stop tokens and sampling defaults."""
    settings = models.settings
    model_folder = models.target.checkpoint.folder
    digests = _digest_files(model_folder, ["generation_config.json"])
    if settings.tokenizer_path in (None, settings.model_path):
        return digests | _digest_files(model_folder, _TOKENIZER_FILES)
    with suppress(CheckpointError):  # The front end reports that, if it needs a tokenizer.
        digests |= _digest_files(find_model(str(settings.tokenizer_path), with_weights=False), _TOKENIZER_FILES)
    return digests


def _digest_files(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """A GGUF file has them all in its header, with the types of its tensors."""
    if is_gguf(folder):
        return {names[0]: _digest(open_gguf(folder).digests).hex()}
    return {name: _digest_file(folder / name) for name in names if (folder / name).is_file()}


def _check_same_conditions(world: Group, ops: Ops, conditions: str, configs: object) -> None:
    if len(set(world.poll(ops.device, as_int64(_digest(conditions))))) > 1:
        raise SettingsError(f"the ranks differ in their build or processor; rank {world.rank} is {conditions}")
    if len(set(world.poll(ops.device, as_int64(_digest(configs))))) > 1:
        raise CheckpointError("the ranks differ in their checkpoint: its config.json is not the same on every node")


def _check_same_weights(world: Group, ops: Ops, models: Models) -> None:
    """Any two ranks that read the same part of a tensor must have found the same bytes."""
    digests = models.target.digests | {f"the drafter's {part}": digest for part, digest in models.draft.digests.items()}
    keys = _gather_digests(world, ops, digests)[:, 0]
    disputed = keys[1:][keys[1:] == keys[:-1]].tolist()
    if disputed:
        part_of_key = {_key_of(part): part for part in digests}
        parts = sorted(part_of_key[key] for key in disputed if key in part_of_key)
        subject = parts[0] if parts else "a tensor that other ranks read"
        raise CheckpointError(f"the ranks differ in their checkpoint: {subject} is not the same on every node")


def _gather_digests(group: Group, ops: Ops, digests: dict[str, bytes]) -> NDArray[np.int64]:
    """The distinct pairs of a part's key and its digest, over all ranks of `group`, in order."""
    own = [(_key_of(part), as_int64(digest)) for part, digest in digests.items()]
    num_rows = max(group.poll(ops.device, len(own)))
    table = torch.tensor(own + [(0, 0)] * (num_rows - len(own)), dtype=torch.int64).view(num_rows, 2)
    if num_rows and not group.is_alone:
        pieces = table.to(ops.device).split(_DIGESTS_PER_MESSAGE)  # Since the group keeps its buffers.
        table = torch.cat([group.gather(ops, piece).flatten(0, 1).to("cpu", copy=True) for piece in pieces])
    rows = table.numpy()
    return np.unique(rows[rows.any(axis=1)], axis=0)


def _key_of(part: str) -> int:
    return as_int64(hashlib.sha256(part.encode()).digest())


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _digest_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
