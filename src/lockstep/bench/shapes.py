"""The dimensions of DeepSeek's published models, for runs on dummy weights."""

import json
from pathlib import Path
from typing import Any

_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_LATENT = {
    "max_position_embeddings": 163840,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_V3 = _LATENT | {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "quantization_config": _FP8,
}
_V4_FLASH = {
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "max_position_embeddings": 1048576,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "compress_rope_theta": 160000,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "num_nextn_predict_layers": 1,
    "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    "quantization_config": _FP8,
}
_Q8_0_BESIDE_EXPERTS = dict.fromkeys(("*.attn.w*", "*.shared_experts.*", "head.*"), "Q8_0")
_V4_FLASH_GGUF = _V4_FLASH | {"quantization_config": None, "num_nextn_predict_layers": 0}
_V41_FLASH = _V4_FLASH | {
    "model_type": "deepseek_v41",
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "q_lora_rank": 1280,
    "compress_ratios": [0, 0, *[2] * 18, *[1] * 20],
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "index_n_heads": 32,
    "candidate_source_layer_id": 20,
    "moe_intermediate_size": 2304,
    "n_routed_experts": 384,
    "num_hash_layers": 0,
    "engram_layer_ids": [1, 14],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16_000_000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 99092,
    "num_nextn_predict_layers": 3,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
    "quantization_config": _FP8 | {"weight_block_size": [32, 32]},
}

SHAPES: dict[str, dict[str, Any]] = {
    "v2-lite": _LATENT
    | {
        "model_type": "deepseek_v2",
        "vocab_size": 102400,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "v3": _V3,
    "v3.2": _V3 | {"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048},
    "v4-flash": _V4_FLASH,
    "v4-flash-q2": _V4_FLASH_GGUF  # The types of ds4's 2-bit file.
    | {"dummy_block_types": {"*.experts.*.w2.*": "Q2_K", "*.experts.*": "IQ2_XXS"} | _Q8_0_BESIDE_EXPERTS},
    "v4-flash-gguf": _V4_FLASH_GGUF | {"dummy_block_types": {"*.experts.*": "MXFP4"} | _Q8_0_BESIDE_EXPERTS},
    "v4-pro": _V4_FLASH
    | {
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "o_groups": 16,
        "compress_ratios": [128, 128, *[4, 128] * 29, 4],
        "index_topk": 1024,
        "moe_intermediate_size": 3072,
        "n_routed_experts": 384,
        "routed_scaling_factor": 2.5,
    },
    "v4-flash-dspark": _V4_FLASH
    | {"dspark_block_size": 5, "dspark_noise_token_id": 128799, "dspark_target_layer_ids": [40, 41, 42]},
    "v4.1-flash": _V41_FLASH,
    "qwen3-8b": {  # The base of DeepSeek-R1-0528-Qwen3-8B.
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1_000_000,
    },
}


def write_config(name: str, folder: Path, **changes: Any) -> Path:
    """Make `folder` a checkpoint for `--load-format dummy`."""
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | changes))
    return folder
