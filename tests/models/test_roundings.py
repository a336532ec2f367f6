"""Which products of the published models may have their inputs rounded to FP8."""

import pytest
import torch

from lockstep.bench.shapes import write_config
from lockstep.ops.cuda.hopper import layout
from lockstep.ops.reference import ReferenceOps
from lockstep.ops.types import Matrix
from lockstep.parallel.layout import Layout
from lockstep.startup.declare import declare_models
from lockstep.startup.load import load_weights
from tests.engine.driving import small

# The heads keep their published widths, so that the Hopper kernel would take every FP8 matrix.
NARROW = {
    "vocab_size": 128,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "q_lora_rank": 128,
    "moe_intermediate_size": 128,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
}
V3 = {"n_group": 1, "topk_group": 1, "intermediate_size": 128}
V4 = {"o_groups": 2, "o_lora_rank": 128}


@pytest.mark.parametrize(
    ("shape", "changes", "expected"),
    [
        ("v3.2", V3, {f"model.layers.{index}.self_attn.kv_b_proj.weight" for index in range(3)}),
        ("v4-flash", V4, {f"{block}.attn.wo_a.weight" for block in ("layers.0", "layers.1", "mtp.0")}),
    ],
)
def test_hopper_rounds_inputs_only_where_deepseek_does(tmp_path, shape, changes, expected):
    folder = write_config(shape, tmp_path, **NARROW | changes)
    models = declare_models(small(folder, load_format="dummy", speculative_algorithm="NEXTN"), Layout())
    num_layers = sum(len(plan.expert_layers) for plan in models.weight_plans)
    load_weights(models, ReferenceOps(torch.device("cpu"), torch.bfloat16), [0] * num_layers)
    wide = set()
    for weight in models.target.weights + models.draft.weights:
        is_fp8 = isinstance(weight.value, Matrix) and weight.value.format == "fp8"
        if is_fp8 and not layout.pack(weight.value, fp8_inputs=True).rounds_inputs:
            wide.add(weight.sources[0].name)
    assert wide == expected
