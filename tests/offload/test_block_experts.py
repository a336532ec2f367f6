"""Experts in ggml's block types go to the host as others do, by the memory plan or by llama.cpp's flags."""

import pytest
import torch

from lockstep.bench.shapes import write_config
from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.reference.blocks import decode_blocks
from lockstep.protocol.errors import CapacityError, CheckpointError
from lockstep.protocol.messages import LogprobQuery
from lockstep.protocol.settings import Settings
from lockstep.startup.memory.budget import MemoryBudget, parse_gpu_bytes
from lockstep.startup.memory.forecast import forecast
from lockstep.weights.random_blocks import random_blocks
from tests.engine.driving import request, run, start
from tests.gguf import files
from tests.offload.test_bits import devices, restless  # noqa: F401

GB = 10**9
Q2_EXPERT_BYTES = 2048 * 4096 // 256 * (66 + 66 + 84)
SMALL = {
    "num_hidden_layers": 3, "hidden_size": 256, "vocab_size": 500, "num_attention_heads": 8, "q_lora_rank": 128,
    "o_lora_rank": 32, "moe_intermediate_size": 256, "n_routed_experts": 16, "index_n_heads": 4,
}  # fmt: skip


def plan(tmp_path, gpu, shape="v4-flash-q2", **settings):
    path = str(write_config(shape, tmp_path))
    return forecast(Settings(model_path=path, load_format="dummy", **settings), parse_gpu_bytes(gpu))


@pytest.mark.parametrize("block_type", BLOCK_TYPES)
def test_dummy_weights_have_the_size_that_was_asked_for(block_type):
    values = decode_blocks(random_blocks(block_type, (16, 1024), 0.02, torch.Generator().manual_seed(1)), block_type)
    assert 0.014 < values.std() < 0.029  # MXFP4's scale is a power of two.
    assert values.mean().abs() < 0.003


def test_a_dummy_type_must_fit_its_rows(tmp_path):
    folder = write_config("v4-flash-q2", tmp_path, **SMALL | {"moe_intermediate_size": 64})
    with pytest.raises(CheckpointError, match=r"w2\.weight, with rows of 64, cannot be Q2_K"):
        start(folder, load_format="dummy")


@devices
def test_placement_changes_no_bit(tmp_path, device, restless):  # noqa: F811
    """The long prompt is staged, and the short one read in place."""
    folder = write_config("v4-flash-q2", tmp_path, **SMALL)
    requests = [
        request(size, range(size), logprobs=LogprobQuery(prompt_start=0), max_new_tokens=12) for size in (2, 40)
    ]
    replies = []
    for size in 0, 0.001:
        core = start(folder, device=device, load_format="dummy", cpu_offload_gb=size, cpu_threads=1)
        replies.append(run(core, requests, arrivals=(0, 4)))
    assert replies[0] == replies[1]
    stats = core.stats().offload
    assert stats.host_bytes == stats.num_host_experts * 256 * (66 + 66 + 84)
    assert stats.num_swaps > 0 and stats.num_host_reads > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("path", "algorithm"), [(files.V3, "NGRAM"), (files.V32, "NEXTN"), (files.V4, "DSPARK")], ids=["v3", "v3.2", "v4"]
)
def test_gguf_files_keep_their_bits_with_drafts_and_with_experts_on_the_host(path, algorithm, restless):  # noqa: F811
    requests = [request(size, range(3, 3 + size), max_new_tokens=24) for size in (1, 9, 90)]
    plain = run(start(path, device="cuda", skip_self_check=False), requests)
    for placement in {}, {"cpu_offload_gb": 1e-4}, {"cpu_moe_layers": -1}:
        core = start(path, device="cuda", speculative_algorithm=algorithm, **placement)
        assert run(core, requests, arrivals=(0, 2, 4)) == plain, placement


@pytest.mark.gpu
def test_real_dimensions_with_drafts_on_and_off(tmp_path, restless):  # noqa: F811
    folder = write_config("v4-flash-q2", tmp_path, num_hidden_layers=4, n_routed_experts=32, num_nextn_predict_layers=1)
    requests = [request(size, range(size), max_new_tokens=24) for size in (1, 100, 1500)]
    settings = {"device": "cuda", "load_format": "dummy", "chunked_prefill_size": 1024, "cuda_graph_max_bs": 16}
    plain = run(start(folder, **settings), requests)
    core = start(folder, speculative_algorithm="NEXTN", speculative_adaptive=False, cpu_offload_gb=0.5, **settings)
    assert run(core, requests, arrivals=(0, 5, 10)) == plain
    assert core.stats().offload.num_swaps > 0


@pytest.mark.slow
def test_a_file_nearly_as_large_as_the_host_and_the_card_fits(tmp_path, monkeypatch):
    """ds4's 2-bit file has 87 GB. The host has 76 GB to spare, and the card 25."""
    card = MemoryBudget.of_gpu(parse_gpu_bytes("rtx-4090"))
    budget = MemoryBudget(**vars(card) | {"host_bytes": 76 * GB})
    monkeypatch.setattr(MemoryBudget, "of_gpu", lambda total_bytes: budget)
    result = plan(tmp_path, "rtx-4090")
    assert result.plan.experts.expert_bytes == 43 * 256 * Q2_EXPERT_BYTES
    assert result.plan.other_weight_bytes + result.plan.experts.expert_bytes == pytest.approx(87 * GB, rel=0.01)
    assert result.plan.experts.host_bytes <= budget.host_bytes


@pytest.fixture
def roomy_card(monkeypatch):
    """Starts the toy V3, whose first of four layers is dense, on the CPU as if on a GPU."""

    def on(host_bytes=GB, **settings):
        budget = MemoryBudget(total_bytes=GB, free_bytes=GB, host_bytes=host_bytes, is_dedicated=True)
        monkeypatch.setattr(MemoryBudget, "measure", lambda *_: budget)
        return start("deepseek-v3", **settings)

    return on


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        pytest.param({"cpu_moe_layers": -1}, [True, True, True], marks=pytest.mark.slow),
        pytest.param({"cpu_moe_layers": 99}, [True, True, True], marks=pytest.mark.slow),
        ({"cpu_moe_layers": 2}, [True, False, False]),
        pytest.param({"cpu_moe_layers": 1}, None, marks=pytest.mark.slow),
        pytest.param({"gpu_layers": 1}, [True, True, False], marks=pytest.mark.slow),
        pytest.param({"gpu_layers": 99}, None, marks=pytest.mark.slow),
        ({"gpu_layers": 2, "cpu_moe_layers": 3}, [True, True, False]),
    ],
    ids=str,
)
def test_llama_cpps_flags_keep_whole_layers_on_the_host(roomy_card, settings, expected):
    core = roomy_card(**settings)
    if expected is None:
        assert core.stats().offload is None
        return
    layers = core._offload._layers
    assert [len(layer.host) for layer in layers] == [len(layers[0].down) * is_on_host for is_on_host in expected]
    requests = [request(0, range(70), max_new_tokens=4)]
    assert run(core, requests) == run(roomy_card(), requests)


def test_the_flags_mean_nothing_without_a_gpu():
    assert start("deepseek-v3", cpu_moe_layers=-1).stats().offload is None


def test_layers_that_the_host_cannot_hold_are_refused(roomy_card):
    with pytest.raises(CapacityError, match=r"--cpu-moe.* of experts in host memory, but the host has"):
        roomy_card(host_bytes=1000, cpu_moe_layers=-1)
