"""Small random models of the other families, laid out as llama.cpp's converter does, against transformers."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.gguf.files import Contents, Stored
from tests.gguf.running import start_gguf
from tests.models.test_transformers import assert_matches, save_random_model

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "deepseek_v2": "deepseek2"}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
}


def convert(model, folder):
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    keys = {key: getattr(config, name) for key, name in KEYS.items() if getattr(config, name, None) is not None}
    tensors = convert_tensors(load_file(folder / "model.safetensors"), architecture, config.num_hidden_layers)
    if "blk.2.ffn_down_exps.weight" in tensors:
        keys["expert_count"] = len(tensors["blk.2.ffn_down_exps.weight"])
    for name, values in tensors.items():
        if architecture in ("llama", "granitemoe") and (".attn_q." in name or ".attn_k." in name):
            num_heads = config.num_attention_heads if ".attn_q." in name else config.num_key_value_heads
            tensors[name] = values.reshape(num_heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if architecture == "deepseek2":
        keys["rope.dimension_count"] = config.qk_rope_head_dim
        keys["attention.key_length"] = config.qk_nope_head_dim + config.qk_rope_head_dim
        keys["attention.value_length"] = config.v_head_dim

    rope = config.rope_parameters
    keys["rope.freq_base"] = rope["rope_theta"]
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq.numpy()
    elif rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}
    return metadata, tensors


def convert_tensors(stored, architecture, num_layers):
    """By llama.cpp's own table of names."""
    (arch,) = (arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, num_layers)
    tensors = {}
    for name, values in stored.items():
        if name.endswith("input_linear.weight"):
            layer = name.split(".")[2]
            gate, up = np.split(values, 2, axis=1)
            tensors |= {f"blk.{layer}.ffn_gate_exps.weight": gate, f"blk.{layer}.ffn_up_exps.weight": up}
        elif ".experts.0." in name:
            each = (name.replace(".experts.0.", f".experts.{expert}.") for expert in range(8))
            stack = np.stack([stored[expert] for expert in each])
            tensors[names.get_name(name.replace(".experts.0.", ".experts."), (".weight",))] = stack
        elif ".experts." not in name:
            tensors[names.get_name(name, (".weight", ".bias"))] = values
    return tensors


def fuse(tensors):
    """As the converter's options do."""
    for name in list(tensors):
        if ".attn_q." in name:
            parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
        if ".ffn_gate_exps." in name:
            parts = [tensors.pop(name), tensors.pop(name.replace("gate", "up"))]
            tensors[name.replace("gate", "gate_up")] = np.concatenate(parts, axis=1)


@pytest.mark.parametrize(
    ("name", "is_fused"),
    [
        *(
            (name, False)
            for name in ("llama", "llama-3", "llama-linear", "qwen3", "qwen3-moe", "granite-moe", "v2-lite", "v2")
        ),
        ("qwen2", False),
        ("qwen2", True),
        ("granite-moe", True),
    ],
)
def test_a_family_matches_transformers(name, is_fused, tmp_path):
    model = save_random_model(name, tmp_path, **({"mlp_only_layers": []} if name == "qwen3-moe" else {}))
    metadata, tensors = convert(model, tmp_path)
    if is_fused:
        fuse(tensors)
    path = Contents(metadata, {name: Stored.of(values) for name, values in tensors.items()}).write(tmp_path / "x.gguf")
    assert_matches(model, start_gguf(path, kernel_backend="cpu"), list(range(5, 90)), 4, tolerance=1e-3)
