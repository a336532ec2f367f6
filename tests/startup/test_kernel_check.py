"""The start-up check of equal bits in each of the portable GPU kernels. In most tests, those of the CPU stand in."""

import pytest
import torch

from lockstep.ops import load_ops
from lockstep.ops.cpu import CpuOps
from lockstep.protocol.errors import SelfCheckError
from lockstep.self_check import decoding, kernels
from tests.engine.driving import request, run, start
from tests.parallel.threads import ranks

COMMON = {"embed", "linear", "route", "experts", "rms_norm", "store", "sample", "score"}
HYPER = {"hyper_step", "hyper_mix", "hyper_write", "sparse_attention", "select"}


@pytest.fixture(autouse=True)
def short_prompt(monkeypatch):
    monkeypatch.setattr(kernels, "_PROMPT_TOKENS", 150)


def spoil(monkeypatch, name, *, rows, argument):
    """In steps of so many `rows`, the op's result is one bit off."""
    op = getattr(CpuOps, name)

    def spoilt(self, *args, **kwargs):
        op(self, *args, **kwargs)
        if len(args[0]) == rows:
            args[argument].view(torch.int32)[-1] ^= 1

    monkeypatch.setattr(CpuOps, name, spoilt)


@pytest.mark.parametrize(
    ("toy", "algorithm", "expected"),
    [
        ("deepseek-v4", "NEXTN", HYPER | {"compress", "gated_linear"}),
        pytest.param("deepseek-v3", "NEXTN", {"latent_attention", "rotate", "gated_linear"}, marks=pytest.mark.slow),
        pytest.param("deepseek-v4-dspark", "DSPARK", HYPER | {"hyper_mean"}, marks=pytest.mark.slow),
        pytest.param("deepseek-v41", "NONE", HYPER | {"pool_pairs", "engram_write"}, marks=pytest.mark.slow),
    ],
)
def test_sound_kernels_pass_and_are_all_seen(toy, algorithm, expected):
    core = start(toy, speculative_algorithm=algorithm, cpu_threads=1)
    assert kernels.check_kernels(core) >= COMMON | expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dp_size", "of_layout"), [(1, {"experts", "survey"}), (2, {"expert_terms", "add_terms", "score"})]
)
def test_other_ranks_need_not_know_of_it(dp_size, of_layout):
    with ranks("deepseek-v3", tp_size=2, attn_dp_size=dp_size) as core:
        assert kernels.check_kernels(core) >= COMMON - {"experts", "score"} | of_layout


@pytest.mark.parametrize(
    ("name", "rows", "argument", "message"),
    [
        ("linear", 17, 2, r"the linear kernel on \d+ x \d+ fp8 weights gives a row other bits in a batch of 17 than"),
        pytest.param("latent_attention", 1, 4, "the latent_attention kernel .* batch of 1 ", marks=pytest.mark.slow),
    ],
)
def test_a_kernel_whose_bits_follow_the_batch_stops_the_launch(monkeypatch, name, rows, argument, message):
    monkeypatch.setattr(decoding, "needs_kernel_check", lambda ops: True)
    spoil(monkeypatch, name, rows=rows, argument=argument)
    core = start("deepseek-v3", skip_self_check=False, cpu_threads=1)
    with pytest.raises(SelfCheckError, match=message):
        decoding.check_decoding(core)


@pytest.mark.slow
def test_it_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(decoding, "needs_kernel_check", lambda ops: True)
    checked = start("deepseek-v4", skip_self_check=False, cpu_threads=1)
    decoding.check_decoding(checked)
    requests = [request(0, range(20), max_new_tokens=5)]
    assert run(checked, requests) == run(start("deepseek-v4", cpu_threads=1), requests)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, in the interpreter, on poisoned memory
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter in place of a GPU")
def test_the_portable_kernels_pass_in_the_interpreter(monkeypatch):
    card = pytest.importorskip("lockstep.ops.cuda.card")
    monkeypatch.setattr(card, "current", lambda: card.Card("sm_86", 82, has_e4m3fn=False))
    ops = load_ops("cuda", torch.device("cpu"), torch.float16)
    ops.reserve_workspaces = lambda lane_bytes: None  # The plan is the CPU's, which has none.
    monkeypatch.setattr("lockstep.startup.start.load_ops", lambda *args, **options: ops)
    for name, value in {"_PROMPT_TOKENS": 9, "_NUM_SHORT_REQUESTS": 1, "_NUM_NEW_TOKENS": 1}.items():
        monkeypatch.setattr(kernels, name, value)
    layers = {"num_hidden_layers": 2, "compress_ratios": [0, 4], "num_hash_layers": 1, "n_routed_experts": 4}
    sizes = {"max_total_tokens": 512, "max_running_requests": 2, "chunked_prefill_size": 16}
    core = start("deepseek-v4", dtype="float16", load_format="dummy", json_model_override_args=layers, **sizes)
    assert kernels.needs_kernel_check(ops)
    assert kernels.check_kernels(core) >= COMMON | HYPER
