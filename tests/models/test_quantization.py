"""--quantization: how weights are rounded, which are, and that the promise holds on them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.ops import load_ops
from lockstep.ops.reference.matrices import dequantize
from lockstep.ops.types import Experts, Matrix
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.messages import LogprobQuery
from lockstep.startup.declare import declare_models
from lockstep.startup.load import load_weights
from lockstep.startup.memory.planner import weights_of
from lockstep.weights import quantize as stage
from lockstep.weights.quantize import SCHEMES, quantize
from tests.engine.driving import request, run, run_alone, small, start
from tests.models.test_transformers import save_random_model
from tests.parallel.threads import ranks

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
GRIDS = {
    "int8": torch.arange(128.0),
    "fp8": torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
    "mxfp4": E2M1,
}

methods = pytest.mark.parametrize("method", SCHEMES)


def dense(values):
    return Matrix(format="dense", n=len(values), k=values.shape[1], data=values)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Latent attention, a dense layer, and routed and shared experts whose width is 3 MXFP4 blocks."""
    folder = tmp_path_factory.mktemp("model")
    save_random_model("v2-lite", folder, moe_intermediate_size=96)
    return folder


def workload(count):
    prompts = torch.randint(2, 30, (count, 60), generator=torch.Generator().manual_seed(0)).tolist()
    scored = LogprobQuery(prompt_start=0, num_top=2)
    return [
        request(
            i, prompt[: 60 - 11 * i], logprobs=scored, max_new_tokens=12, temperature=i % 2, seed=i, logit_bias={5: 6}
        )
        for i, prompt in enumerate(prompts)
    ]


def prompt_logprobs(core):
    (reply,) = run(core, [request(0, range(2, 42), logprobs=LogprobQuery(prompt_start=0), max_new_tokens=1)])
    return torch.tensor([scored.logprob for scored in reply.prompt[1:]])


@pytest.mark.parametrize(("method", "error"), [("int8", 0.006), ("fp8", 0.028), ("mxfp4", 0.115)])
def test_each_weight_becomes_the_nearest_value_that_its_block_has(method, error, monkeypatch):
    monkeypatch.setitem(stage._CHUNK_VALUES, "cpu", 1000)
    k = 160 if method == "mxfp4" else 172  # With a short last block where there can be one.
    values = torch.randn(64, k, generator=torch.Generator().manual_seed(0))
    sizes = 2.0 ** torch.linspace(-30, 20, 64)[:, None]
    values[3, :128] = 0
    matrix = quantize(dense(values * sizes), method, "w", torch.bfloat16)
    rounded = dequantize(matrix)
    scales = torch.exp2(matrix.scales.float() - 127) if method == "mxfp4" else matrix.scales.float()
    scales = scales.repeat_interleave(matrix.block[1], dim=1)[:, :k]
    least = ((values * sizes / scales).abs()[..., None] - GRIDS[method]).abs().amin(dim=2)
    torch.testing.assert_close((rounded - values * sizes).abs() / scales, least, rtol=0, atol=1e-4)
    assert (rounded / sizes - values).norm() < error * values.norm()


def test_what_cannot_be_rounded_is_refused_by_name():
    with pytest.raises(SettingsError, match="w has 48 inputs, and mxfp4 needs a multiple of 32"):
        quantize(dense(torch.ones(2, 48)), "mxfp4", "w", torch.bfloat16)
    for value in (torch.nan, -torch.inf):
        with pytest.raises(SettingsError, match="w holds a value that is not finite"):
            quantize(dense(torch.tensor([[1, 2, value, 3]])), "int8", "w", torch.bfloat16)


@pytest.mark.parametrize(("method", "rest"), [("int8", "int8"), ("fp8", "fp8"), ("mxfp4", "int8")])
def test_each_matrix_gets_the_format_of_its_role(model, method, rest):
    planned = declare_models(small(model, quantization=method, dtype="float32", kernel_backend="reference"), Layout())
    ops = load_ops("reference", torch.device("cpu"), torch.float32)
    other_bytes, experts = weights_of(planned)
    load_weights(planned, ops, experts.num_on_host)
    formats, num_bytes = {}, 0
    for weight in planned.target.weights:
        value = weight.value
        for matrix in value.gate_up + value.down if isinstance(value, Experts) else [value]:
            if isinstance(matrix, Matrix):
                formats.setdefault(weight.sources[0].name.removesuffix(".weight"), set()).add(matrix.format)
                num_bytes += matrix.nbytes
    for name, found in formats.items():
        role = "dense" if name.endswith(".gate") else "int8" if name in ("lm_head", "model.embed_tokens") else rest
        assert found == {method if ".experts." in name else role}, name
    assert any("shared_experts" in name for name in formats) == (method == "mxfp4")
    assert other_bytes + experts.expert_bytes == pytest.approx(num_bytes, rel=0.03)


@methods
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_promise(model, method, device):
    settings = {"quantization": method, "device": device, "dtype": "bfloat16"}
    plain = start(model, disable_radix_cache=True, disable_cuda_graph=True, cpu_threads=1, **settings)
    busy = start(
        model, speculative_algorithm="NGRAM", speculative_ngram_min_match=1, chunked_prefill_size=37, **settings
    )
    replies = run(busy, workload(5))
    assert replies == run_alone(plain, workload(5))
    assert sum(reply.num_drafts for reply in replies) > sum(sum(reply.accepted) for reply in replies) > 0
    assert f"bfloat16+{method}" in busy.info.fingerprint


@pytest.mark.parametrize("method", ["int8", "mxfp4"])
def test_float32_rounds_no_inputs(method):
    matrices = [quantize(dense(torch.ones(2, 32)), method, "w", dtype) for dtype in (torch.float32, torch.bfloat16)]
    assert [matrix.rounds_inputs for matrix in matrices] == [False, True]


@methods
def test_weights_that_need_no_rounding_give_the_unquantised_result_however_they_are_cut(model, method, tmp_path):
    """Values of one size are exact in any block. A rank's blocks begin at its cut, so others would differ by layout."""
    tensors = load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            tensors[name] = tensor.sign() * (1 / 8 if method == "mxfp4" and ".experts." in name else 127 / 1024)
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(model / "config.json", tmp_path)
    expected, settings = prompt_logprobs(start(tmp_path, dtype="float32")), {"quantization": method, "dtype": "float32"}
    with ranks(tmp_path, tp_size=2, **settings) as cut:
        for core in (cut, start(tmp_path, **settings), start(tmp_path, kernel_backend="reference", **settings)):
            torch.testing.assert_close(prompt_logprobs(core), expected, rtol=0, atol=2e-4)


def test_a_quantised_checkpoint_accepts_only_its_own_method():
    assert start("deepseek-v3", quantization="fp8").info.fingerprint == start("deepseek-v3").info.fingerprint
    with pytest.raises(SettingsError, match="--quantization int8: the checkpoint is in FP8 already"):
        start("deepseek-v3", quantization="int8")
