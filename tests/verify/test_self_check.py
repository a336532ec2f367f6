"""The start-up self-check passes sound engines without a trace, and stops planted faults by name."""

import json
import math
import re
from dataclasses import replace

import pytest

from lockstep.bench.shapes import write_config
from lockstep.engine.core import Core
from lockstep.ops.reference import ReferenceOps
from lockstep.protocol.errors import SelfCheckError
from lockstep.self_check.decoding import check_decoding
from lockstep.self_check.drafter import DrafterCheck
from tests.engine.driving import TOYS, golden, request, run, small, start
from tests.models.test_transformers import save_random_model
from tests.parallel.threads import ranks
from tests.verify import faults

V3 = {"model": "deepseek-v3", "speculative_algorithm": "NEXTN", "speculative_num_steps": 3}
DSPARK = {"model": "deepseek-v4-dspark", "speculative_algorithm": "DSPARK"}
IN_ATTENTION = r"the drafter's logits .* and model.layers.\d.post_attention_layernorm"
slow = pytest.mark.slow


def launch(**settings):
    with ranks(**{"skip_self_check": False} | settings) as core:
        check_decoding(core)
        return core.stats()


@pytest.mark.parametrize(
    "settings",
    [
        V3 | {"tp_size": 2, "ep_size": 2, "attn_cp_size": 2, "fp8_format": "e4m3fnuz"},
        DSPARK | {"load_format": "dummy"},
        {"model": "deepseek-v3", "speculative_algorithm": "NGRAM", "context_length": 6, "max_running_requests": 1},
        pytest.param(V3 | {"model": "deepseek-v32", "tp_size": 3, "ep_size": 3, "attn_cp_size": 3}, marks=slow),
        pytest.param(V3 | {"model": "deepseek-v4", "tp_size": 4, "ep_size": 2, "attn_cp_size": 2}, marks=slow),
        pytest.param(V3 | {"tp_size": 8, "load_format": "dummy", "speculative_num_steps": 1}, marks=slow),
        pytest.param(DSPARK | {"tp_size": 2, "attn_cp_size": 2, "speculative_num_steps": 2}, marks=slow),
        pytest.param(V3 | {"kernel_backend": "reference", "dtype": "bfloat16", "tp_size": 2}, marks=slow),
        pytest.param(
            V3 | {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(TOYS / "deepseek-v4")},
            marks=slow,
        ),
        *(pytest.param(each | {"device": "cuda"}, marks=pytest.mark.gpu) for each in (V3, DSPARK)),
        pytest.param(V3 | {"model": "deepseek-v4", "device": "cuda", "load_format": "dummy"}, marks=pytest.mark.gpu),
    ],
    ids=lambda settings: "-".join(str(value).rpartition("/")[2] for value in settings.values()),
)
def test_a_sound_engine_starts(settings):
    stats = launch(**settings)
    assert stats.num_steps == stats.used_tokens == stats.evictable_tokens == 0


@pytest.mark.parametrize("quantization", ["mxfp4", *(pytest.param(name, marks=slow) for name in ("int8", "fp8"))])
def test_weights_that_are_quantised_at_load_pass_and_are_still_checked(tmp_path, monkeypatch, quantization):
    save_random_model("v2-lite", tmp_path, moe_intermediate_size=96)
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tmp_path)}
    launch(model=tmp_path, quantization=quantization, tp_size=2, **drafting)
    faults.packing_skipped(monkeypatch)
    with pytest.raises(SelfCheckError, match=r"kernel on the (int8|fp8|mxfp4) weight"):
        launch(model=tmp_path, quantization=quantization)


def test_a_noise_token_at_the_end_of_a_large_vocabulary(tmp_path):
    config = json.loads((TOYS / DSPARK["model"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 5000, "dspark_noise_token_id": 4999}))
    assert launch(**DSPARK | {"model": tmp_path, "load_format": "dummy"}).num_steps == 0


def test_it_leaves_no_trace():
    checked, unchecked = Core(small(**V3, random_seed=1, skip_self_check=False)), start(**V3, random_seed=1)
    check_decoding(checked)
    assert checked.stats() == unchecked.stats()
    prompt = golden("deepseek-v3")[0]["input_ids"]
    unseeded = [request(index, prompt, temperature=2, max_new_tokens=12) for index in range(2)]
    assert run(checked, unseeded) == run(unchecked, unseeded)


@pytest.mark.parametrize(
    "kernels",
    [{}, {"kernel_backend": "reference", "dtype": "bfloat16"}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)],
)
def test_a_drafter_without_its_shared_expert(monkeypatch, kernels):
    faults.drafter_without_its_shared_expert(monkeypatch)
    where = r"between model.layers.\d.post_attention_layernorm and model.layers.\d.shared_head.norm"
    draft = "[12]" if kernels.get("device") == "cuda" else "1"  # Beside FP8's rounding it may take two to stand out.
    with pytest.raises(SelfCheckError, match=f"the drafter's logits for draft {draft} .* {where}"):
        launch(**V3, **kernels)
    assert launch(**V3, skip_self_check=True).num_steps == 0


def test_fp8_activations_neither_raise_an_alarm_nor_hide_a_fault(monkeypatch):
    monkeypatch.setattr(ReferenceOps, "pack", lambda ops, matrix: replace(matrix, rounds_inputs=matrix.format == "fp8"))
    kernels = {"kernel_backend": "reference", "dtype": "bfloat16", "skip_self_check": False}
    for settings in V3, DSPARK | {"load_format": "dummy"}:
        assert Core(small(**settings | kernels)).stats().num_steps == 0
    faults.drafter_without_its_shared_expert(monkeypatch)
    with pytest.raises(SelfCheckError, match=r"post_attention_layernorm and model.layers.\d.shared_head.norm"):
        Core(small(**V3 | kernels))


@pytest.mark.parametrize(
    ("plant", "named"),
    [(faults.packing_skipped, r"\w+ weight model\."), (faults.fnuz_conversion_skipped, r"fp8 weight model\.layers\.0")],
)
def test_a_skipped_preparation_stage(monkeypatch, plant, named):
    plant(monkeypatch)
    with pytest.raises(SelfCheckError, match=f"the cpu linear kernel on the {named}"):
        launch(**V3, fp8_format="e4m3fnuz")


def test_experts_with_the_wrong_scales(monkeypatch):
    def damage(planned):
        for weight in planned.target.weights:
            for matrix in getattr(weight.value, "down", ()):
                matrix.scales.add_(1)

    faults.after_loading(monkeypatch, damage)
    with pytest.raises(SelfCheckError, match=r"experts kernel on the mxfp4 weight layers\.0\.ffn\.experts\.0"):
        launch(model="deepseek-v4")


def test_a_drafter_fed_the_wrong_positions(monkeypatch):
    faults.drafter_fed_early_positions(monkeypatch)
    with pytest.raises(SelfCheckError, match=IN_ATTENTION):
        launch(**V3)


def test_a_drafter_whose_positions_are_not_split_with_its_rows(monkeypatch):
    faults.drafter_fed_unsplit_positions(monkeypatch)
    check, errors = DrafterCheck.run, []

    def note_failure(*arguments):  # The other rank is a thread, which rank 0's exit would leave waiting.
        try:
            check(*arguments)
        except SelfCheckError as error:
            errors.append(str(error))

    monkeypatch.setattr(DrafterCheck, "run", note_failure)
    launch(**V3, tp_size=2, attn_cp_size=2)
    (error,) = errors
    assert re.search(IN_ATTENTION, error)


@pytest.mark.parametrize(
    ("settings", "name", "named"),
    [
        (V3, "eh_proj", r"linear kernel on the dense weight model\.layers\.\d\.eh_proj"),
        (DSPARK, "wo_b", r"the drafter's logits .* and mtp\.\d\.ffn_norm"),  # The weight check takes the first block's.
    ],
)
def test_scrambled_drafter_weights(monkeypatch, settings, name, named):
    faults.drafter_scrambled_in_memory(monkeypatch, name)
    with pytest.raises(SelfCheckError, match=named):
        launch(**settings)


@pytest.mark.parametrize("algorithm", ["NEXTN", "NGRAM"])
def test_scratch_overwritten_at_one_depth(monkeypatch, algorithm):
    core = start(**V3 | {"speculative_algorithm": algorithm, "speculative_num_steps": 5}, skip_self_check=False)
    faults.scratch_overwritten(monkeypatch, faults.at_depth(4))
    with pytest.raises(SelfCheckError, match="speculation at depth 4 is wrong: output token 5 is"):
        check_decoding(core)


def test_a_nan(monkeypatch):
    faults.scratch_overwritten(monkeypatch, faults.at_depth(3), math.nan)
    with pytest.raises(SelfCheckError, match=r"depth 3 is wrong: at output token 4, .* not finite"):
        launch(**V3)


def test_products_that_take_bfloat16_inputs_on_the_cpu_raise_no_false_alarm(tmp_path):
    """Some processors round the inputs of matrices with 512 outputs or more."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "n_routed_experts": 4, "num_experts_per_tok": 2}
    folder = write_config("v2-lite", tmp_path, num_hidden_layers=2, intermediate_size=512, vocab_size=1024, **sizes)
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(folder)}
    assert launch(model=folder, load_format="dummy", speculative_num_steps=2, **drafting).num_steps == 0
