"""Bringing config.json's keys to one spelling, and refusing those that would otherwise be dropped in silence.

Each function raises `ValueError` with the name of the key.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import msgspec

from lockstep.layers.rope import RopeScaling

Keys = dict[str, Any]

# Keys with which transformers, SGLang or vLLM change some model's arithmetic, and the values that change nothing.
# So does null. A family that does not read such a key refuses any other value.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # Attention.
    "attention_bias": (False,),
    "qkv_bias": (False,),
    "bias": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "window_size": (),
    "clip_qkv": (),
    "query_pre_attn_scalar": (),
    "use_qk_norm": (False,),
    "qk_layernorm": (False,),
    "mla_scale_q_lora": (False,),
    "mla_scale_kv_lora": (False,),
    "mla_use_nope": (False,),
    "use_index_cache": (False,),
    "index_topk_freq": (1,),
    "kv_source_layer_ids": ([],),
    # Positions.
    "partial_rotary_factor": (1,),
    "rotary_pct": (1,),
    "use_rope": (True,),
    "rope_is_neox_style": (),
    "position_embedding_type": ("rope",),
    "llama_4_scaling": (),
    # Feed-forward layers.
    "hidden_activation": ("silu",),
    "mlp_bias": (False,),
    "swiglu_limit": (0,),
    "scoring_func": (),
    "topk_method": (),
    "n_group": (1,),
    "topk_group": (1,),
    "routed_scaling_factor": (1,),
    "first_k_dense_replace": (0,),
    "moe_layer_freq": (1,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "mlp_layer_types": (),
    "num_hash_layers": (0,),
    "n_routed_experts": (0,),
    "n_shared_experts": (0,),
    "shared_expert_intermediate_size": (0,),
    "shared_intermediate_size": (0,),
    "zero_expert_num": (0,),
    "moe_router_dtype": ("float32",),
    # Factors on the embedding, the residual and the logits.
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "scale_emb": (1,),
    "scale_depth": (),
    # Whole configs inside this one, and MLX's quantisation.
    "text_config": (),
    "per_layer_config": ({},),
    "quantization": (),
}
# Any other key with one of these words must be null or false.
_ARITHMETIC_WORDS = re.compile(
    r"(^|_)(m?rope|rotary|alibi|sliding|softcap|softcapping|multiplier)(_|$)|^(index_|indexer_|hc_|compress|engram_|dspark_)"
)


def refuse_unread_keys(keys: Keys, read_keys: Collection[str]) -> None:
    """The keys that pass are metadata, or settings for training."""
    for name, value in keys.items():
        if name in read_keys or value is None:
            continue
        if name in _NEUTRAL_VALUES:
            is_harmless = value in _NEUTRAL_VALUES[name]
        else:
            is_harmless = value is False or not _ARITHMETIC_WORDS.search(name)
        if not is_harmless:
            raise ValueError(f"{name} {json.dumps(value)} is not supported for {keys.get('model_type')}")


def take(keys: Keys, name: str, kind: Any) -> Any:
    """Remove a key, and return its value, which must be of the type `kind`. None if it is missing or null."""
    try:
        return msgspec.convert(keys.pop(name, None), kind | None)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}") from error


def settle(keys: Keys, name: str, value: Any, spelling: str) -> None:
    """Set `name` to the `value` that another `spelling` gave it, unless that is None. The two may not disagree."""
    if value is None:
        return
    if keys.get(name) not in (None, value):
        raise ValueError(f"{name} is {json.dumps(keys[name])}, but {spelling} makes it {json.dumps(value)}")
    keys[name] = value


def rename(keys: Keys, spelling: str, name: str) -> None:
    settle(keys, name, keys.pop(spelling, None), spelling)


def take_layer_types(keys: Keys, *allowed: str) -> None:
    """For a family whose layers all attend alike."""
    for layer_type in take(keys, "layer_types", list[str]) or ():
        if layer_type not in allowed:
            raise ValueError(f"layer_types has {layer_type}, where only {allowed[0]} is supported")


def take_num_leading(keys: Keys, name: str, leading_type: str, other_type: str) -> None:
    """`mlp_layer_types` lists each layer, where `name` counts the first layers, which are of the `leading_type`."""
    types = take(keys, "mlp_layer_types", list[str])
    if types is None:
        return
    count = types.count(leading_type)
    if types != [leading_type] * count + [other_type] * (len(types) - count):
        raise ValueError(f"mlp_layer_types must be some {leading_type} layers, then only {other_type} layers")
    given = keys.get(name)
    if isinstance(given, int) and given > len(types) and count == len(types):
        return
    settle(keys, name, count, "mlp_layer_types")


def respell_rope(keys: Keys) -> None:
    """Split transformers 5's `rope_parameters` into `rope_theta`, `partial_rotary_factor` and `rope_scaling`."""
    spellings = [name for name in ("rope_scaling", "rope_parameters") if name in keys]
    scalings = [_take_scaling(keys, name) for name in spellings]
    scalings = [scaling for scaling in scalings if scaling]
    if len(scalings) == 2 and msgspec.convert(scalings[0], RopeScaling) != msgspec.convert(scalings[1], RopeScaling):
        raise ValueError("rope_scaling and rope_parameters disagree; keep one of them")
    if spellings:
        keys["rope_scaling"] = scalings[0] if scalings else {}


def _take_scaling(keys: Keys, name: str) -> Keys:
    """Empty for the plain rope."""
    given = take(keys, name, dict[str, Any]) or {}
    scaling = {key: value for key, value in given.items() if value is not None}
    for key in ("rope_theta", "partial_rotary_factor"):
        settle(keys, key, scaling.pop(key, None), f"{name}.{key}")
    scaling.pop("finetuned", None)  # Early YaRN checkpoints note it, and static YaRN does not depend on it.
    if scaling.get("rope_type") == "deepseek_yarn":  # SGLang and vLLM write that into DeepSeek's configs.
        scaling["rope_type"] = "yarn"
    rename(scaling, "type", "rope_type")
    if scaling.get("rope_type") == "default":
        del scaling["rope_type"]
    if scaling.get("rope_type") in ("linear", "yarn", "llama3") and "factor" not in scaling:
        raise ValueError(f"{name} has no factor")
    return scaling
