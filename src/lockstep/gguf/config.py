"""The config.json and generation_config.json that a GGUF file stands for.

Where the keys and the tensors disagree about what a model has, the tensors are trusted.
"""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from lockstep.gguf.file import GgufFile
from lockstep.gguf.keys import Config, ModelKeys, as_written
from lockstep.gguf.tokenizer import end_tokens

_SCORING_FUNCTIONS = {0: "softmax", 1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
_DTYPES = {"F32": "float32", "F16": "float16"}
# Files of 2025 lack the keys for groups of experts. These are the checkpoints', by hidden size and number of experts.
_PUBLISHED_GROUPS = {(7168, 256): {"n_group": 8, "topk_group": 4}, (5120, 160): {"n_group": 8, "topk_group": 3}}
_V41_NAMES = {
    "attention.indexer.source_layers": "index_source_layer_ids",
    "attention.indexer.candidate_source_layer": "candidate_source_layer_id",
    "attention.indexer.candidate_top_k_blocks": "candidate_topk_blocks",
    "attention.indexer.candidate_block_size": "candidate_block_size",
    "ple.layers": "engram_layer_ids",
    "ple.ngram_size": "engram_max_ngram_size",
    "ple.heads_per_ngram": "engram_n_heads",
    "ple.layer_multipliers": "engram_multipliers",
    "embedding_length_per_layer_input": "engram_head_dim",
    "engram.pad_token_id": "engram_pad_token_id",
}
_SAMPLING_NAMES = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_MAX_ENGRAM_HASHES = 1024


def model_config(file: GgufFile) -> Config:
    """One without `hidden_size` is a drafter's, and adds to its target's."""
    if file.architecture not in _ARCHITECTURES:
        raise file.error(
            f"the architecture {file.architecture!r:.60} is not supported; these are: {', '.join(_ARCHITECTURES)}"
        )
    return _ARCHITECTURES[file.architecture](ModelKeys(file))


def generation_config(file: GgufFile) -> Config:
    config = {}
    for name, ours in _SAMPLING_NAMES.items():
        value = file.get(f"general.sampling.{name}", int | float, None)
        if value is not None:
            config[ours] = as_written(value) if isinstance(value, float) else value
    return config


def drafter_algorithm(file: GgufFile) -> str | None:
    """The `--speculative-algorithm` of a file that holds a drafter and no model."""
    if any("markov_w1" in name for name in file.tensors):
        return "DSPARK"
    has_nextn = any(name.endswith(("nextn.eh_proj.weight", "mtp.0.e_proj.weight")) for name in file.tensors)
    return "NEXTN" if has_nextn and "blk.0.attn_norm.weight" not in file.tensors else None


def _common(keys: ModelKeys, model_type: str) -> Config:
    file = keys.file
    config = keys.take_common() | _count_layers(keys)
    config["model_type"] = model_type
    config["dtype"] = _dtype(file)
    config["eos_token_id"] = end_tokens(file) or None
    if "hidden_size" not in config:
        raise file.error(f"the key {file.architecture}.embedding_length is missing")
    table = file.tensors.get("token_embd.weight") or file.tensors.get("markov_w1.weight")
    config["vocab_size"] = table.shape[0] if table else len(file.get("tokenizer.ggml.tokens", list[str]))
    return config


def _count_layers(keys: ModelKeys) -> Config:
    """`block_count` includes NextN's layers, if the file has them. Some files claim one that they do not count."""
    file = keys.file
    num_blocks = keys.take("block_count", int)
    num_nextn = keys.take("nextn_predict_layers", int, 0)
    first_nextn = num_blocks - num_nextn
    has_nextn = f"blk.{first_nextn}.nextn.eh_proj.weight" in file.tensors
    is_ordinary = f"blk.{first_nextn}.attn_norm.weight" in file.tensors and not has_nextn
    num_layers = num_blocks if is_ordinary else first_nextn
    if not has_nextn and f"blk.{num_layers - 1}.attn_norm.weight" not in file.tensors:
        raise file.error(
            f"block_count is {num_blocks}, but the tensor blk.{num_layers - 1}.attn_norm.weight is missing"
        )
    return {"num_hidden_layers": num_layers, "num_nextn_predict_layers": num_nextn if has_nextn else 0}


def _dtype(file: GgufFile) -> str:
    """What `--dtype auto` takes: the type of most of the file if that is a float, and otherwise bfloat16."""
    bytes_of_type: Counter[str] = Counter()
    for tensor in file.tensors.values():
        bytes_of_type[tensor.type.name] += tensor.nbytes
    return _DTYPES.get(bytes_of_type.most_common(1)[0][0], "bfloat16")


def _take_num_experts(keys: ModelKeys) -> int:
    count: int = keys.take("expert_count", int, 0)
    for name, tensor in keys.file.tensors.items():
        if name.endswith("ffn_down_exps.weight") and tensor.shape[0] != count:
            raise keys.file.error(f"expert_count is {count}, but {name} has the shape {list(tensor.shape)}")
    if count and not _has(keys.file, "ffn_down_exps.weight"):
        raise keys.file.error(f"expert_count is {count}, but no layer has the tensor ffn_down_exps.weight")
    return count


def _take_scoring(keys: ModelKeys, default: int) -> str:
    number = keys.take("expert_gating_func", int, default)
    if number not in _SCORING_FUNCTIONS:
        raise keys.file.error(f"expert_gating_func {number} is not supported")
    return _SCORING_FUNCTIONS[number]


def _take_head_width(keys: ModelKeys, *default: int) -> int:
    width: int = keys.take("attention.key_length", int, *default)
    if keys.take("attention.value_length", int, width) != width:
        raise keys.file.error("attention.value_length differs from attention.key_length, which is not supported")
    return width


def _has(file: GgufFile, ending: str) -> bool:
    return any(name.endswith(ending) for name in file.tensors)


def _grouped_query(model_type: str, *, permutes: bool) -> Callable[[ModelKeys], Config]:
    def read(keys: ModelKeys) -> Config:
        file = keys.file
        config = _common(keys, model_type)
        width = _take_head_width(
            keys, keys.take("embedding_length", int) // max(keys.take("attention.head_count", int), 1)
        )
        config["head_dim"] = width
        config["partial_rotary_factor"] = keys.take("rope.dimension_count", int, width) / max(width, 1)
        config["has_permuted_heads"] = permutes
        config["tie_word_embeddings"] = "output.weight" not in file.tensors
        config["qkv_bias"] = _has(file, "attn_q.bias") or _has(file, "attn_qkv.bias")
        config["attention_bias"] = _has(file, "attn_output.bias")
        config["num_experts"] = _take_num_experts(keys)
        config.setdefault("norm_topk_prob", True)  # llama.cpp always does, and the converter does not say.
        config.setdefault("attention_multiplier", None)  # For Granite too, that is the usual scale.
        if _take_scoring(keys, 1) != "softmax":
            raise file.error(f"only softmax is supported as the expert_gating_func of {file.architecture}")
        keys.refuse_unread()
        return config

    return read


def _deepseek_v3(keys: ModelKeys) -> Config:
    """V2, V3 and V3.2 share their architectures' names, so the tensors tell them apart."""
    file = keys.file
    has_bias = _has(file, "exp_probs_b.bias")
    has_indexer = _has(file, "indexer.attn_k.weight")
    config = _common(keys, "deepseek_v32" if has_indexer else "deepseek_v3" if has_bias else "deepseek_v2")
    if not has_indexer:
        config = {name: value for name, value in config.items() if not name.startswith("index_")}

    # Since attn_kv_b was split, the plain keys give the sizes of the cache's entries, and not of the heads.
    rope_width = keys.take("rope.dimension_count", int)
    key_width = keys.take("attention.key_length_mla", int, keys.take("attention.key_length", int))
    config["qk_rope_head_dim"] = rope_width
    config["qk_nope_head_dim"] = key_width - rope_width
    config["v_head_dim"] = keys.take("attention.value_length_mla", int, keys.take("attention.value_length", int))
    config["first_k_dense_replace"] = keys.take("leading_dense_block_count", int, 0)
    config["n_routed_experts"] = _take_num_experts(keys)
    config["scoring_func"] = _take_scoring(keys, 1)
    groups = _PUBLISHED_GROUPS.get((keys.take("embedding_length", int), config["n_routed_experts"]), {})
    unset = {"q_lora_rank": None, "norm_topk_prob": False, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}
    config = unset | groups | config
    config["topk_method"] = "noaux_tc" if has_bias else "group_limited_greedy" if config["n_group"] != 1 else "greedy"
    config["tie_word_embeddings"] = "output.weight" not in file.tensors
    keys.refuse_unread()
    return config


def _hyper_model(keys: ModelKeys, model_type: str) -> Config:
    """What V4, V4.1 and their drafters share."""
    config = _common(keys, model_type)
    config["head_dim"] = _take_head_width(keys)
    config["qk_rope_head_dim"] = keys.take("rope.dimension_count", int)
    config["n_routed_experts"] = _take_num_experts(keys)
    config["scoring_func"] = _take_scoring(keys, 4)
    config.setdefault("norm_topk_prob", False)
    limits = set()
    for name in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        value = keys.take(name, float | list[float], [])
        limits.update(value if isinstance(value, list) else [value])
    if len(limits) > 1:
        raise keys.file.error("swiglu_clamp_exp and swiglu_clamp_shexp must have one value for all layers")
    config["swiglu_limit"] = as_written(limits.pop()) if limits else None
    return config


def _deepseek_v4(keys: ModelKeys) -> Config:
    config = _hyper_model(keys, "deepseek_v4")
    keys.refuse_unread()
    return config


def _deepseek_v41(keys: ModelKeys) -> Config:
    config = _hyper_model(keys, "deepseek_v41") | keys.take_renamed(_V41_NAMES)
    sizes = keys.take("ple.head_vocab_sizes", list[int])
    num_layers = len(keys.take("ple.layers", list[int]))
    num_hashes = (keys.take("ple.ngram_size", int) - 1) * keys.take("ple.heads_per_ngram", int)
    is_whole = 0 < len(sizes) == num_layers * num_hashes <= _MAX_ENGRAM_HASHES
    if not is_whole or keys.take("ple.head_offsets", list[int]) != [0, *accumulate(sizes[:-1])]:
        raise keys.file.error("ple.head_vocab_sizes and ple.head_offsets do not lay Engram's hashes end to end")
    config["engram_vocab_size"] = sizes[0]  # The sizes are the primes from there on.
    config["engram_num_embeddings"] = [
        sum(sizes[start : start + num_hashes]) for start in range(0, len(sizes), num_hashes)
    ]
    config["engram_compressed_vocab_size"] = max(keys.take("engram.token_map", list[int]), default=0) + 1
    keys.take("hyper_connection.single_pass", Any, None)
    keys.refuse_unread()
    return config


def _dflash(keys: ModelKeys) -> Config:
    file = keys.file
    if "markov_w1.weight" not in file.tensors or "dflash.hyper_connection.count" not in file.metadata:
        raise file.error("of the drafters with the architecture dflash, only DeepSeek-V4's DSpark is supported")
    if not keys.take("sample_from_anchor", bool, True):
        raise file.error("dflash.sample_from_anchor false is not supported")
    is_v41 = keys.take("hyper_connection.single_pass", bool, False)
    config = _hyper_model(keys, "deepseek_v41" if is_v41 else "deepseek_v4")
    taps = keys.take("target_layers", list[int])
    dspark = _dspark(
        num_stages=config["num_hidden_layers"],
        block_size=keys.take("block_size", int),
        noise_token=file.get("tokenizer.ggml.mask_token_id", int),
        taps=taps if is_v41 else [layer - 1 for layer in taps],  # The file names the layer that a tap comes before.
        rank=file.tensors["markov_w1.weight"].shape[-1],
    )
    keys.refuse_unread()
    if not is_v41:
        return config | dspark
    return dspark | {
        "model_type": "deepseek_v41",
        "dspark_n_routed_experts": config["n_routed_experts"],
        "dspark_num_experts_per_tok": config.get("num_experts_per_tok"),
    }


def _ds4_dspark(keys: ModelKeys) -> Config:
    file = keys.file
    num_stages = file.get("dspark.stage_count", int)
    if f"mtp.{num_stages - 1}.attn_norm.weight" not in file.tensors:
        raise file.error(f"dspark.stage_count is {num_stages}, but mtp.{num_stages - 1}.attn_norm.weight is missing")
    return {"model_type": "deepseek_v4"} | _dspark(
        num_stages=num_stages,
        block_size=file.get("dspark.block_size", int),
        noise_token=file.get("dspark.noise_token_id", int),
        taps=file.get("dspark.target_layer_ids", list[int]),
        rank=file.get("dspark.markov_rank", int),
    )


def _ds4_mtp(keys: ModelKeys) -> Config:
    return {"model_type": "deepseek_v4", "num_nextn_predict_layers": 1, "dspark_block_size": None}


def _dspark(*, num_stages: int, block_size: int, noise_token: int, taps: list[int], rank: int) -> Config:
    return {
        "n_mtp_layers": num_stages,
        "num_nextn_predict_layers": num_stages,
        "dspark_block_size": block_size,
        "dspark_noise_token_id": noise_token,
        "dspark_target_layer_ids": taps,
        "dspark_markov_rank": rank,
    }


_ARCHITECTURES: dict[str, Callable[[ModelKeys], Config]] = {
    "deepseek2": _deepseek_v3,
    "deepseek32": _deepseek_v3,
    "deepseek4": _deepseek_v4,
    "deepseek41": _deepseek_v41,
    "granitemoe": _grouped_query("granitemoe", permutes=True),
    "llama": _grouped_query("llama", permutes=True),
    "qwen2": _grouped_query("qwen2", permutes=False),
    "qwen3": _grouped_query("qwen3", permutes=False),
    "qwen3moe": _grouped_query("qwen3_moe", permutes=False),
    "dflash": _dflash,
    "deepseek4_mtp_support": _ds4_mtp,
    "deepseek4-dspark": _ds4_dspark,
}
