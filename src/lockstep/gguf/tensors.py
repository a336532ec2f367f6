"""A GGUF file's tensors under the names, and in the shapes, that the models ask for. Each is still a run of bytes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from lockstep.gguf.config import drafter_algorithm
from lockstep.gguf.file import GgufFile
from lockstep.gguf.header import TensorInfo
from lockstep.gguf.keys import Config
from lockstep.gguf.tensor_names import NAMES, Names, dspark_names

_NAME = re.compile(r"(?:(blk|mtp)\.(\d{1,6})\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)
_MAX_EXPERTS = 1 << 12
_ENGRAM_TABLES = "per_layer_token_embd.weight"


def checkpoint_tensors(file: GgufFile, config: Config) -> dict[str, TensorInfo]:
    """A tensor that no table names keeps its name, so the weight plan reports it unless a model does know it."""
    names = _names_of(file, config)
    tensors: dict[str, TensorInfo] = {}
    for file_name, whole in file.tensors.items():
        try:
            parts = list(_parts_of(file_name, whole, names, config))
        except ValueError:
            raise file.error(f"{file_name} has the shape {list(whole.shape)}, which its keys do not explain") from None
        for name, tensor in parts:
            if name in tensors:
                raise file.error(f"{file_name} and another tensor both stand for {name}")
            tensors[name] = tensor
    return tensors


def _names_of(file: GgufFile, config: Config) -> Names:
    if file.architecture == "dflash":
        return dspark_names(config["model_type"], config["n_mtp_layers"] - 1)
    names = NAMES[config["model_type"]]
    if config["model_type"] == "deepseek_v4" and drafter_algorithm(file) == "NEXTN":
        # The last hyper-connection in an MTP file is the drafter's own.
        outer = {theirs: f"mtp.0.{ours}" if "hc_head" in ours else ours for theirs, ours in names.outer.items()}
        return replace(names, outer=outer)
    return names


def _rename(name: str, names: Names, config: Config) -> str:
    match = _NAME.fullmatch(name)
    assert match
    group, number, stem, ending = match.groups()
    ours = (names.layer if group else names.outer).get(stem, stem)
    ours = ours.removesuffix("!") if ours.endswith("!") else ours + ending
    if not group:
        return ours
    if group == "mtp":
        return f"mtp.{number}.{ours}"
    num_past_model = int(number) - config.get("num_hidden_layers", 0)
    if names.layer_prefix == "layers." and num_past_model >= 0:  # V4 numbers its drafter's layers anew.
        return f"mtp.{num_past_model}.{ours}"
    return f"{names.layer_prefix}{number}.{ours}"


def _parts_of(name: str, tensor: TensorInfo, names: Names, config: Config) -> Iterator[tuple[str, TensorInfo]]:
    """The checkpoint's tensors that the converter made this one from. Raises `ValueError` if they do not fit in it."""
    if "_exps." in name:
        kinds = [name.replace("gate_up", kind) for kind in ("gate", "up")] if "gate_up" in name else [name]
        yield from _experts([_rename(kind, names, config) for kind in kinds], tensor)
    elif ".attn_qkv." in name and "has_permuted_heads" in config:
        num_heads = config["num_attention_heads"]
        num_kv_heads = config.get("num_key_value_heads", num_heads)
        if not isinstance(num_kv_heads, int):
            raise ValueError
        sizes = [count * config["head_dim"] for count in (num_heads, num_kv_heads, num_kv_heads)]
        part_names = [_rename(name.replace("qkv", part), names, config) for part in "qkv"]
        yield from zip(part_names, _cut_rows(tensor, sizes), strict=True)
    elif name == _ENGRAM_TABLES and "engram_layer_ids" in config:
        part_names = [f"layers.{layer}.engram.embed.weight" for layer in config["engram_layer_ids"]]
        yield from zip(part_names, _cut_rows(tensor, config["engram_num_embeddings"]), strict=True)
    else:
        ours = _rename(name, names, config)
        # The heads' matrices are stacked, and ggml's tools drop the axis of a matrix with one output.
        is_matrix = len(tensor.shape) > 2 or ours.endswith("confidence_head.proj.weight")
        yield ours, tensor.as_matrix() if is_matrix else tensor


def _experts(patterns: list[str], stack: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    """Each expert of `stack` has one matrix for each of the `patterns`, above one another."""
    num_experts, num_rows, _ = stack.shape
    if num_experts > _MAX_EXPERTS:
        raise ValueError
    sizes = [num_rows // len(patterns)] * (num_experts * len(patterns))
    names = [pattern.replace("{}", str(expert)) for expert in range(num_experts) for pattern in patterns]
    return zip(names, _cut_rows(stack.as_matrix(), sizes), strict=True)


def _cut_rows(tensor: TensorInfo, sizes: list[int]) -> list[TensorInfo]:
    cuts_blocks = len(tensor.shape) == 1 and tensor.type.block_values > 1
    if sum(sizes) != tensor.shape[0] or min(sizes) <= 0 or cuts_blocks:
        raise ValueError
    return [tensor.rows(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
