"""A key of config.json that changes the arithmetic is honoured in every spelling, or refused by name."""

import json
import math
import shutil

import pytest
import torch
import transformers

from lockstep.layers.rope import RopeScaling
from lockstep.models import FAMILIES, find_family
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CheckpointError
from lockstep.startup.declare import declare_models
from lockstep.weights.sources import open_checkpoint
from tests.engine.driving import TOYS, golden, request, run, small, start
from tests.models.test_loading import scores
from tests.models.test_transformers import SMALL, YARN, assert_matches, save_random_model

LLAMA = SMALL | {"model_type": "llama"}
QWEN3 = SMALL | {"model_type": "qwen3"}
V3, V32, V4, DSPARK = (
    json.loads((TOYS / f"deepseek-{name}" / "config.json").read_text()) for name in ("v3", "v32", "v4", "v4-dspark")
)
FP8 = V3["quantization_config"]
SCALING = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def write(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def declare(folder, **settings):
    return declare_models(small(folder, load_format="dummy", **settings), Layout())


def read(folder, config, **overrides):
    checkpoint = open_checkpoint(write(folder, config), "dummy", overrides)
    return find_family(checkpoint).read_config(checkpoint)


def test_attn_factor_scales_the_attention(tmp_path):
    """As in R1-0528-Qwen3-8B, it cancels YaRN's magnitude. transformers knows only its own spelling of that."""
    model = save_random_model("qwen3", tmp_path, rope_parameters=YARN | {"attention_factor": 1.0})
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"] = YARN | {"attn_factor": 1 / (1 + 0.1 * math.log(YARN["factor"]))}
    core = start(write(tmp_path, config), dtype="float32")
    assert_matches(model, core, torch.randint(301, (90,)).tolist(), 12, tolerance=2e-4)


def test_the_other_yarn_keys_of_sglang_and_vllm():
    gain = 1 + 0.1 * math.log(4)
    assert RopeScaling(**SCALING).magnitude == gain
    assert RopeScaling(**SCALING, attn_factor=0.5).magnitude == gain / 2
    assert RopeScaling(**SCALING, apply_yarn_scaling=False).magnitude == 1
    assert RopeScaling(**SCALING, mscale=2).magnitude == pytest.approx(2 * gain - 1)
    assert RopeScaling(**SCALING, mscale_all_dim=1).magnitude == 1
    yarn, half, none = (RopeScaling(**SCALING, extrapolation_factor=x).frequencies(32, 1e4, 512) for x in (1, 0.5, 0))
    torch.testing.assert_close(none, RopeScaling("linear", 4.0).frequencies(32, 1e4, 512))
    torch.testing.assert_close(half, (yarn + none) / 2)


@pytest.mark.parametrize("toy", ["deepseek-v3", "deepseek-v32", "deepseek-v4", "deepseek-v4-dspark"])
def test_a_config_that_transformers_saved_gives_the_same_model(tmp_path, toy):
    folder = shutil.copytree(TOYS / toy, tmp_path / "model")
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "rope_parameters" in json.loads((folder / "config.json").read_text())
    published, saved = (start(model, speculative_algorithm="AUTO") for model in (toy, folder))
    assert scores(saved, toy) == scores(published, toy)
    assert saved.info.fingerprint == published.info.fingerprint
    assert saved.info.settings.speculative_algorithm == published.info.settings.speculative_algorithm != "NGRAM"

    mixed = json.loads((folder / "config.json").read_text()) | json.loads((TOYS / toy / "config.json").read_text())
    assert read(tmp_path, mixed).arithmetic == declare(toy).model.config.arithmetic


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if name in transformers.CONFIG_MAPPING])
def test_a_missing_key_has_the_default_of_transformers(tmp_path, model_type):
    full = transformers.AutoConfig.for_model(model_type).to_dict() | {"num_experts_per_tok": 2}
    expected = read(tmp_path, full).arithmetic
    for key in full.keys() - {"model_type", "eos_token_id", "num_experts_per_tok", "sliding_window"}:
        try:
            config = read(tmp_path, {name: value for name, value in full.items() if name != key})
        except CheckpointError:
            continue  # The key is required.
        for name, value in config.arithmetic.items():
            is_derived = value is None and name in ("head_dim", "num_key_value_heads", "mlp_only_layers")
            assert is_derived or value == expected[name], key


@pytest.mark.parametrize(
    ("config", "overrides", "theta", "rope_type"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, {"rope_scaling": SCALING}, 5e5, "yarn"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": SCALING}, {}, 5e5, "yarn"),
        ({"rope_parameters": YARN}, {"rope_theta": 7e5}, 7e5, "yarn"),
        ({"rope_parameters": YARN}, {"rope_scaling": None}, YARN["rope_theta"], "default"),
        ({"rope_scaling": {"type": "dynamic"}, "rope_theta": 5e5}, {"rope_parameters": SCALING}, 5e5, "yarn"),
        (
            {"rope_scaling": SCALING | {"rope_type": "deepseek_yarn", "type": "yarn", "beta_fast": None}},
            {},
            1e4,
            "yarn",
        ),
    ],
)
def test_the_rope_in_either_spelling(tmp_path, config, overrides, theta, rope_type):
    parsed = read(tmp_path, QWEN3 | config, **overrides)
    assert (parsed.rope_theta, parsed.rope_scaling.rope_type) == (theta, rope_type)


def test_other_spellings_of_an_override_win(tmp_path):
    assert read(tmp_path, V3 | {"dtype": "bfloat16"}, torch_dtype="float16").dtype == "float16"
    assert read(tmp_path, V3, num_local_experts=32).n_routed_experts == 32
    assert read(tmp_path, V4, mlp_layer_types=["hash_moe"] * 2 + ["moe"] * 2).num_hash_layers == 2
    scaling = {"rope_type": "yarn", "factor": 4.0}
    config = read(tmp_path, QWEN3 | {"original_max_position_embeddings": 64}, rope_scaling=scaling)
    assert config.rope_scaling.original_max_position_embeddings == 64


@pytest.mark.parametrize(
    ("config", "change", "key"),
    [
        (QWEN3, {"rope_scaling": SCALING | {"mrope_section": [8, 8]}}, "mrope_section"),
        (QWEN3, {"rope_scaling": SCALING | {"attn_factor": 0.5, "attention_factor": 1.0}}, "attn_factor"),
        (QWEN3, {"rope_scaling": SCALING | {"type": "linear"}}, "rope_type"),
        (QWEN3, {"rope_scaling": SCALING | {"factor": float("nan")}}, "factor"),
        (QWEN3, {"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        (QWEN3, {"rope_scaling": {"factor": 4.0}}, "factor"),
        (QWEN3, {"rope_scaling": {"rope_type": "linear", "factor": 2, "attn_factor": 0.5}}, "attn_factor"),
        (QWEN3, {"rope_scaling": SCALING, "rope_parameters": YARN}, "rope_parameters"),
        (QWEN3, {"rope_theta": 1e6, "rope_parameters": YARN}, "rope_parameters.rope_theta"),
        (QWEN3, {"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        (QWEN3, {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (QWEN3, {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        (QWEN3, {"use_sliding_window": True}, "use_sliding_window"),
        (QWEN3, {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        (QWEN3, {"is_causal": False}, "is_causal"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA, {"sliding_window": 64}, "sliding_window"),
        (LLAMA, {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA, {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (LLAMA, {"rope_is_neox_style": False}, "rope_is_neox_style"),
        (LLAMA, {"logit_scale": 0.5}, "logit_scale"),
        (LLAMA, {"mlp_bias": True}, "mlp_bias"),
        (LLAMA, {"logits_scaling": 0}, "logits_scaling"),
        (V3, {"attention_bias": True}, "attention_bias"),
        (V3, {"index_topk": 64}, "index_topk"),
        (V3, {"swiglu_limit": 10.0}, "swiglu_limit"),
        (V3, {"sliding_window": 64}, "sliding_window"),
        (V3, {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        (V3, {"quantization_config": FP8 | {"activation_scheme": "static"}}, "activation_scheme"),
        (V3, {"quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt"),
        (V3, {"quantization_config": FP8 | {"kv_cache_scheme": {"num_bits": 8}}}, "kv_cache_scheme"),
        (V3, {"quantization_config": FP8 | {"weight_block_size": None}}, "weight_block_size"),
        (V32, {"index_topk_freq": 4}, "index_topk_freq"),
        (V32, {"index_topk_pattern": "FSFS"}, "index_topk_pattern"),
        (V32, {"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        (V32, {"mlp_layer_types": ["dense", "dense", "sparse", "sparse"]}, "mlp_layer_types"),
        (V32, {"layer_types": ["full_attention"] * 4}, "layer_types"),
        (V4, {"tie_word_embeddings": True}, "tie_word_embeddings"),
        (V4, {"num_key_value_heads": 2}, "num_key_value_heads"),
        (V4, {"topk_method": "greedy"}, "topk_method"),
        (V4, {"n_group": 4, "topk_group": 2}, "n_group"),
        (V4, {"rope_scaling": V4["rope_scaling"] | {"attention_factor": 1.2}}, "attention_factor"),
        (V4, {"rope_parameters": {"main": SCALING, "compress": V4["rope_scaling"]}}, "main.rope_type"),
        (V4, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (V4, {"compress_rates": {"compressed_sparse_attention": 8}}, "compress_rates"),
        (V4, {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        (V4, {"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]}, "mlp_layer_types"),
        (DSPARK, {"dspark_n_routed_experts": 8}, "dspark_n_routed_experts"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(tmp_path, config, change, key):
    with pytest.raises(CheckpointError) as refusal:
        declare(write(tmp_path, config | change))
    assert key in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("config", "change"),
    [
        (LLAMA, {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"dtype": "q4"}}),
        (LLAMA, {"pretraining_tp": 2, "attention_dropout": 0.1, "partial_rotary_factor": 1.0, "hidden_act": "swish"}),
        (QWEN3, {"use_mrope": False, "max_window_layers": 2, "unsloth_fixed": True, "_attn_implementation": "eager"}),
        (QWEN3, {"rope_is_neox_style": True, "layer_types": ["full_attention"] * 3}),
        (QWEN3, {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),  # Qwen3-Coder's.
        (V3, {"aux_loss_alpha": 0.001, "seq_aux": True, "head_dim": 16, "index_topk": None, "mlp_bias": False}),
        (V3, {"quantization_config": FP8 | {"modules_to_not_convert": ["lm_head"], "scale_fmt": "float"}}),
        (V4, {"n_group": 8, "topk_group": 8, "output_router_logits": True, "router_aux_loss_coef": 0.01}),
    ],
)
def test_harmless_keys_change_nothing(tmp_path, config, change):
    assert declare(write(tmp_path, config | change)).model.config == read(tmp_path, config)


def test_qwen_may_name_a_window_that_it_does_not_use(tmp_path):
    assert read(tmp_path, QWEN3 | {"sliding_window": 64}).context_length == 512


def test_a_separate_drafter_runs_by_its_own_config(tmp_path):
    folder = shutil.copytree(TOYS / "deepseek-v3-nextn", tmp_path / "drafter")
    config = json.loads((folder / "config.json").read_text())
    settings = {"speculative_algorithm": "NEXTN", "speculative_draft_model_path": str(folder)}

    def first_draft(**change):
        write(folder, config | change)
        prompt = golden("deepseek-v3")[0]["input_ids"]
        (reply,) = run(start("deepseek-v3", **settings), [request(0, prompt, first_draft=True, max_new_tokens=4)])
        return reply.first_draft

    assert first_draft(routed_scaling_factor=1.0) != first_draft() != first_draft(rope_theta=500)
    for key, value in (("attention_bias", True), ("hidden_size", 256)):
        with pytest.raises(CheckpointError, match=f"drafter.* {key} "):
            first_draft(**{key: value})
