"""A weight or a scale that is NaN, infinite or too large for its kernel is refused at load, by its tensor's name."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.protocol.errors import CheckpointError
from lockstep.weights import audit
from lockstep.weights.audit import _CHUNK_BYTES, Audit, Limit
from tests.engine.driving import start
from tests.models.test_loading import edited
from tests.models.test_transformers import save_random_model
from tests.server.process import Server

NAN = float("nan")
INF = float("inf")


def with_last_value(name, value):
    """An integer is the bits of a one-byte type."""

    def change(tensors):
        tensor = tensors[name].view(torch.uint8) if isinstance(value, int) else tensors[name]
        tensor.view(-1)[-1] = value

    return change


@pytest.mark.parametrize(
    ("toy", "name", "value"),
    [
        ("deepseek-v3", "model.embed_tokens.weight", NAN),
        ("deepseek-v3", "lm_head.weight", -INF),
        ("deepseek-v3", "model.norm.weight", INF),
        ("deepseek-v3", "model.layers.2.mlp.gate.e_score_correction_bias", NAN),
        ("deepseek-v3", "model.layers.1.self_attn.kv_a_proj_with_mqa.weight", 0x7F),
        ("deepseek-v3", "model.layers.3.mlp.experts.9.up_proj.weight", 0xFF),
        ("deepseek-v3", "model.layers.3.mlp.experts.9.down_proj.weight_scale_inv", INF),
        ("deepseek-v3", "model.layers.4.eh_proj.weight", NAN),
        ("deepseek-v4", "layers.1.attn.wo_a.scale", 0xFF),
        ("deepseek-v4", "layers.2.ffn.experts.7.w2.scale", 0xFF),
        ("deepseek-v4", "mtp.0.ffn.experts.3.w1.scale", 0xFF),
        ("deepseek-v4-dspark", "mtp.2.markov_head.markov_w1.weight", NAN),
    ],
)
def test_a_value_that_is_not_finite(tmp_path, toy, name, value):
    with pytest.raises(CheckpointError, match=f"{re.escape(name)} holds a value that is not finite"):
        start(edited(tmp_path, toy, with_last_value(name, value)), speculative_algorithm="AUTO")


@pytest.mark.parametrize(
    ("toy", "name", "value", "dtype", "cause"),
    [
        ("deepseek-v3", "lm_head.weight", -1e5, "float16", "overflows float16"),
        ("deepseek-v3", "model.layers.0.mlp.up_proj.weight_scale_inv", 1e37, "float32", "overflow float32"),
        ("deepseek-v4", "layers.2.ffn.experts.7.w2.scale", 127 + 34, "bfloat16", "mxfp4 kernels cannot hold"),
    ],
)
def test_a_value_that_would_overflow(tmp_path, toy, name, value, dtype, cause):
    with pytest.raises(CheckpointError, match=f"{re.escape(name)} holds a value of size .*{cause}"):
        start(edited(tmp_path, toy, with_last_value(name, value)), dtype=dtype)


@pytest.mark.gpu
def test_a_value_that_is_not_finite_on_its_way_to_a_gpu(tmp_path):
    name = "layers.2.ffn.experts.7.w2.scale"
    with pytest.raises(CheckpointError, match=f"{name} holds a value that is not finite"):
        start(edited(tmp_path, "deepseek-v4", with_last_value(name, 0xFF)), device="cuda")


def test_values_that_fit_or_are_never_read_are_let_be(tmp_path):
    def change(tensors):
        with_last_value("head.weight", -1e5)(tensors)
        with_last_value("layers.2.ffn.experts.7.w2.scale", 127 + 33)(tensors)
        with_last_value("mtp.0.enorm.weight", NAN)(tensors)

    assert start(edited(tmp_path, "deepseek-v4", change)).info.settings.speculative_algorithm == "NONE"


def test_mxfp4_scales_that_are_stored_as_bytes_are_checked_too(tmp_path):
    name = "layers.0.ffn.experts.0.w3.scale"

    def change(tensors):
        tensors[name] = tensors[name].view(torch.uint8)
        with_last_value(name, 0xFF)(tensors)

    with pytest.raises(CheckpointError, match=f"{name} holds a value that is not finite"):
        start(edited(tmp_path, "deepseek-v4", change))


@pytest.mark.slow
def test_a_value_that_only_the_last_rank_reads(tmp_path):
    name = "model.layers.2.mlp.experts.15.gate_proj.weight"
    folder = edited(tmp_path, "deepseek-v3", with_last_value(name, 0x7F))
    with Server(str(folder), "--device", "cpu", "--skip-tokenizer-init", "--tp", "2", "--ep", "2") as server:
        assert server.process.wait(120) == 1
        assert f"{name} holds a value that is not finite" in server.log


def test_quantising_at_load_blames_the_tensor_and_not_the_one_fused_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "_MIN_THREADED_BYTES", 0)
    save_random_model("llama", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    with_last_value("model.layers.1.self_attn.v_proj.weight", NAN)(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"layers\.1\.self_attn\.v_proj\.weight holds a value that is not finite"):
        start(tmp_path, quantization="int8")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float16, torch.bfloat16])
def test_exactly_the_values_out_of_range_are_refused(dtype):
    step = 1 if dtype.itemsize == 1 else 64  # Of 16-bit codes, those on both sides of every 64th.
    codes = sorted(
        {code % 256**dtype.itemsize for start in range(0, 256**dtype.itemsize, step) for code in (start - 1, start)}
    )
    values = torch.tensor(codes).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    refused = []
    with Audit() as checker:
        for value in values.split(1):
            try:
                checker.add("w", (), value, Limit(100))
                refused.append(False)
            except CheckpointError:
                refused.append(True)
    assert refused == (~(values.float().abs() <= 100)).tolist()


def test_every_part_of_a_large_tensor_is_searched():
    chunk_values = _CHUNK_BYTES // torch.bfloat16.itemsize
    for place in (0, chunk_values, -1):
        values = -torch.ones(3 * chunk_values + 5, dtype=torch.bfloat16)
        values[place] = NAN
        with pytest.raises(CheckpointError, match="w holds a value that is not finite"), Audit() as checker:
            checker.add("w", (), values, Limit())


def test_an_fp8_scale_has_a_limit_where_activations_are_bfloat16(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight_scale_inv"
    settings = {"dtype": "bfloat16", "kernel_backend": "reference"}
    assert start(edited(tmp_path, "deepseek-v3", with_last_value(name, 2.0**33)), **settings).info.weight_bytes
    with pytest.raises(CheckpointError, match=f"{re.escape(name)} holds .* fp8 kernels cannot hold such a scale"):
        start(edited(tmp_path, "deepseek-v3", with_last_value(name, 2.0**34)), **settings)
