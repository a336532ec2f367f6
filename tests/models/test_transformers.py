"""Every architecture against transformers in float32: small random models, and two with real weights."""

import pytest
import torch
import transformers

from lockstep.protocol.messages import LogprobQuery
from tests.engine.driving import request, run, start

SMALL = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "head_dim": 32}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3-moe": (
        "qwen3_moe",
        {
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 48,
            "norm_topk_prob": True,
            "mlp_only_layers": [1],
        },
    ),
    "granite-moe": (
        "granitemoe",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "attention_multiplier": 0.1,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
    ),
    "v2-lite": (
        "deepseek_v2",
        LATENT
        | {
            "q_lora_rank": None,
            "n_shared_experts": 2,
            "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "v2": (
        "deepseek_v2",
        LATENT
        | {
            "q_lora_rank": 48,
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 2.0,
        },
    ),
    "v3": ("deepseek_v3", LATENT | {"q_lora_rank": 48, "n_group": 2, "topk_group": 1, "rope_interleave": False}),
}


def save_random_model(name, folder, **overrides):
    torch.manual_seed(0)
    model_type, fields = MODELS[name]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SMALL | fields | overrides)
    )
    for key, tensor in model.state_dict().items():  # Default weights are too tame to show a mistake.
        tensor.normal_(1.0 if "norm" in key else 0.0, 0.12)
    model.save_pretrained(folder)
    return model.eval()


def assert_matches(model, core, prompt, num_new, tolerance):
    """Prefill and speculative decoding here, against one pass of `model` over the same text."""
    (reply,) = run(core, [request(0, prompt, logprobs=LogprobQuery(prompt_start=0), max_new_tokens=num_new)])
    tokens = torch.tensor(prompt + reply.tokens)
    with torch.inference_mode():
        expected = model(tokens[None]).logits[0, :-1].log_softmax(dim=1)
    assert reply.tokens == expected[len(prompt) - 1 :].argmax(dim=1).tolist()
    ours = [scored.logprob for scored in reply.prompt + reply.output]
    assert ours == pytest.approx(expected.gather(1, tokens[1:, None])[:, 0].tolist(), abs=tolerance)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_small_random_models(name, backend, tmp_path):
    model = save_random_model(name, tmp_path)
    device = "cuda" if backend == "cuda" else "cpu"
    core = start(tmp_path, dtype="float32", device=device, kernel_backend=backend, speculative_algorithm="NGRAM")
    assert_matches(model, core, torch.randint(301, (90,)).tolist(), 12, tolerance=2e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
def test_real_weights(name):
    messages = [{"role": "user", "content": "Repeat this twice: the quick brown fox jumps over the lazy dog."}]
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    core = start(name, dtype="float32", speculative_algorithm="NGRAM", max_total_tokens=512)
    assert_matches(model, core, prompt["input_ids"], 24, tolerance=1e-3)


@pytest.mark.hub
@pytest.mark.slow
def test_a_small_real_model_drafts_for_a_larger_one():
    small, large = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
    prompt = transformers.AutoTokenizer.from_pretrained(small).encode("def fibonacci(n):\n")
    requests = [request(i, prompt, max_new_tokens=24, temperature=0.7 * i, seed=1) for i in range(2)]
    drafted = run(
        start(large, speculative_algorithm="STANDALONE", speculative_draft_model_path=small, max_total_tokens=512),
        requests,
    )
    assert drafted == run(start(large, max_total_tokens=512), requests)
    assert all(sum(reply.accepted) > len(reply.accepted) for reply in drafted)
