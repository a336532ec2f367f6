"""Each family's tensors, by their names in a GGUF file and in the checkpoint that it was made from.

A name is given without its `.weight` or `.bias`, which it keeps. One that ends in `!` is whole as it stands, and `{}`
is the number of an expert.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Names:
    outer: dict[str, str]
    layer_prefix: str  # In place of `blk.`
    layer: dict[str, str]


def _mlp(
    prefix: str, suffix: str = "", names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, str]:
    return {f"ffn_{part}{suffix}": f"{prefix}.{name}" for part, name in zip(("gate", "up", "down"), names, strict=True)}


def _hyper_connection(theirs: str, ours: str) -> dict[str, str]:
    return {f"{theirs}_{part}": f"{ours}_{part}!" for part in ("fn", "base", "scale")}


def _compressor(theirs: str, ours: str) -> dict[str, str]:
    parts = {"kv": "wkv", "gate": "wgate", "ape": "ape!", "norm": "norm"}
    return {f"{theirs}_{part}": f"{ours}.{name}" for part, name in parts.items()}


_DECODER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "rope_freqs": "model.rope_divisors!",
}
_DECODER_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    **_mlp("mlp"),
    **_mlp("mlp.experts.{}", "_exps"),
}
_GROUPED_QUERY_LAYER = _DECODER_LAYER | {
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_GRANITE_LAYER = _GROUPED_QUERY_LAYER | {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    **_mlp("block_sparse_moe.experts.{}", "_exps"),
}
_V3_LAYER = _DECODER_LAYER | {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "exp_probs_b": "mlp.gate.e_score_correction_bias!",
    **_mlp("mlp.shared_experts", "_shexp"),
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}

_V4_MLP = "w1", "w3", "w2"
_V4 = {
    "token_embd": "embed",
    "output_norm": "norm",
    "output": "head",
    **_hyper_connection("output_hc", "hc_head"),
    **_hyper_connection("hc_head", "hc_head"),  # Early forks, and ds4's drafters.
}
_V4_LAYER = {
    **_hyper_connection("hc_attn", "hc_attn"),
    **_hyper_connection("hc_ffn", "hc_ffn"),
    "attn_q_a": "attn.wq_a",
    "attn_q_a_norm": "attn.q_norm",
    "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    "attn_sinks": "attn.attn_sink!",
    **_compressor("attn_compressor", "attn.compressor"),
    **_compressor("indexer_compressor", "attn.indexer.compressor"),
    "indexer.attn_q_b": "attn.indexer.wq_b",
    "indexer.proj": "attn.indexer.weights_proj",
    "ffn_gate_inp": "ffn.gate",
    "exp_probs_b": "ffn.gate.bias!",
    "ffn_gate_tid2eid": "ffn.gate.tid2eid!",
    **_mlp("ffn.experts.{}", "_exps", _V4_MLP),
    **_mlp("ffn.shared_experts", "_shexp", _V4_MLP),
    # Early forks.
    "attn_kv_latent": "attn.wkv",
    **_compressor("attn_compress", "attn.compressor"),
    **_compressor("indexer.compress", "attn.indexer.compressor"),
    # Drafters.
    **_hyper_connection("hc_head", "hc_head"),
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "norm",
    "nextn.embed_tokens": "emb.tok_emb",
    "nextn.shared_head_head": "head",
}
_V41_LAYER = _V4_LAYER | {
    "indexer.attn_k": "attn.indexer.wk",
    "indexer.k_norm": "attn.indexer.k_norm",
    "exp_probs_b_vl": "ffn.gate.bias_vl!",
    "engram_kv": "engram.wkv",
    "engram_gate": "engram.q_weight!",  # Times k_weight.
}

_GROUPED_QUERY = Names(_DECODER, "model.layers.", _GROUPED_QUERY_LAYER)
_DEEPSEEK_V3 = Names(_DECODER, "model.layers.", _V3_LAYER)

NAMES = {  # By config.json's `model_type`.
    "deepseek_v2": _DEEPSEEK_V3,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": Names(_V4, "layers.", _V4_LAYER),
    "deepseek_v41": Names(_V4, "layers.", _V41_LAYER),
    "granitemoe": Names(_DECODER, "model.layers.", _GRANITE_LAYER),
    "llama": _GROUPED_QUERY,
    "qwen2": _GROUPED_QUERY,
    "qwen3": _GROUPED_QUERY,
    "qwen3_moe": _GROUPED_QUERY,
}


def dspark_names(model_type: str, last_stage: int) -> Names:
    """llama.cpp keeps the parts that only the first or the last stage has outside the blocks."""
    last = f"mtp.{last_stage}"
    markov_w1, markov_w2 = ("embed", "head") if model_type == "deepseek_v41" else ("markov_w1", "markov_w2")
    outer = {
        "fc": "mtp.0.main_proj",
        "enc.output_norm": "mtp.0.main_norm",
        "output_norm": f"{last}.norm",
        "markov_w1": f"{last}.markov_head.{markov_w1}",
        "markov_w2": f"{last}.markov_head.{markov_w2}",
        "conf_proj": f"{last}.confidence_head.proj",
        **_hyper_connection("output_hc", f"{last}.hc_head"),
    }
    return Names(outer, "mtp.", NAMES[model_type].layer)
