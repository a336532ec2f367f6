"""A family and a drafter from outside the package each take one file and one table entry."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from lockstep.models import FAMILIES
from lockstep.parallel.layout import Layout
from lockstep.protocol.messages import LogprobQuery
from lockstep.speculation.algorithms import DRAFTERS
from lockstep.speculation.drafters import plan_drafter
from lockstep.startup.declare import declare_models
from lockstep.weights.plan import WeightPlan
from tests.engine.driving import request, run, small, start
from tests.models.outside_family import TINY

CONFIG = {
    "model_type": "tiny",
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "mlp_size": 48,
}
LAYER_SHAPES = {
    "input_layernorm": (32,),
    "attention.q": (32, 32),
    "attention.k": (16, 32),
    "attention.v": (16, 32),
    "attention.out": (32, 32),
    "post_attention_layernorm": (32,),
    "mlp.gate_proj": (48, 32),
    "mlp.up_proj": (48, 32),
    "mlp.down_proj": (32, 48),
}
SHAPES = {"model.embed_tokens": (64, 32), "model.norm": (32,), "lm_head": (64, 32)}


@pytest.fixture(autouse=True)
def table_entries(monkeypatch):
    monkeypatch.setitem(FAMILIES, "tiny", TINY)
    monkeypatch.setitem(DRAFTERS, "BIGRAM", "tests.models.outside_drafter:BigramDrafter")


def save(folder, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file({f"{name}.weight": tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def reference_logits(outer, layer, tokens):
    x = outer["model.embed_tokens"][tokens]
    normed = F.rms_norm(x, (32,), layer["input_layernorm"], 1e-6)
    q, k, v = ((normed @ layer[f"attention.{name}"].T).unflatten(1, (-1, 16)).transpose(0, 1) for name in "qkv")
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + heads.transpose(0, 1).flatten(1) @ layer["attention.out"].T
    normed = F.rms_norm(x, (32,), layer["post_attention_layernorm"], 1e-6)
    x = x + (F.silu(normed @ layer["mlp.gate_proj"].T) * (normed @ layer["mlp.up_proj"].T)) @ layer["mlp.down_proj"].T
    return F.rms_norm(x, (32,), outer["model.norm"], 1e-6) @ outer["lm_head"].T


def test_a_new_family_serves_with_a_new_drafter(tmp_path):
    torch.manual_seed(0)
    outer = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    layer = {name: torch.randn(shape) * 0.2 for name, shape in LAYER_SHAPES.items()}
    model = save(tmp_path / "model", outer | {f"model.layers.0.{name}": tensor for name, tensor in layer.items()})
    bigrams = torch.cat([reference_logits(outer, layer, [token]) for token in range(64)])
    drafter = save(tmp_path / "drafter", {"bigrams": bigrams})

    prompt = list(range(5, 25))
    requests = [request(0, prompt, logprobs=LogprobQuery(prompt_start=0), max_new_tokens=40, temperature=1.0, seed=1)]
    settings = {"dtype": "float32", "skip_self_check": False}
    core = start(model, speculative_algorithm="BIGRAM", speculative_draft_model_path=drafter, **settings)
    (drafted,) = run(core, requests)
    assert [drafted] == run(start(model, **settings), requests)
    assert drafted.num_drafts > sum(drafted.accepted) > 10

    tokens = prompt + drafted.tokens
    expected = reference_logits(outer, layer, tokens[:-1]).log_softmax(dim=1)[range(len(tokens) - 1), tokens[1:]]
    assert [scored.logprob for scored in drafted.prompt + drafted.output] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_drafter_declares_its_taps_and_leaves_the_target_as_it_was():
    models = declare_models(small("deepseek-v4-dspark"), Layout())
    checkpoint = models.target.checkpoint
    before = dict(vars(models.model))
    settings = small("deepseek-v4-dspark", speculative_algorithm="DSPARK")
    drafter = plan_drafter(settings, WeightPlan(checkpoint), models.model, checkpoint)
    assert [tap.layers for tap in drafter.taps] == [(1, 2, 3)]
    assert vars(models.model) == before
