"""A few layers of each published shape on a GPU, with random weights: agreement with the reference, and the promise."""

import gc
import random
from dataclasses import replace

import pytest
import torch

from lockstep.bench.shapes import write_config
from lockstep.engine.core import Core
from lockstep.ops.reference import ReferenceOps
from lockstep.protocol.messages import LogprobQuery
from lockstep.self_check.decoding import check_decoding
from tests.engine.driving import request, run, run_alone, small, start
from tests.startup.published import FEW_V41_LAYERS

pytestmark = pytest.mark.gpu

V3 = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
V4 = {"num_hidden_layers": 4}  # Two window layers, then one at each ratio; the last is routed by score.
V41 = {"n_routed_experts": 32, "dspark_n_routed_experts": 16, "candidate_topk_blocks": 128}
CUTS = {  # With fewer experts, so that all fit on one card at once. The ops are tested with all of them.
    "v2-lite": ({"num_hidden_layers": 3}, "NGRAM"),
    "v3": (V3 | {"n_routed_experts": 64}, "NEXTN"),
    "v3.2": (V3 | {"n_routed_experts": 32}, "NEXTN"),
    "v4-flash": (V4 | {"n_routed_experts": 128}, "NEXTN"),
    "v4-flash-dspark": (V4 | {"n_routed_experts": 32, "dspark_target_layer_ids": [1, 2, 3]}, "DSPARK"),
    "v4.1-flash": (FEW_V41_LAYERS | V41, "DSPARK"),
}
LONG = 2600  # Past the 2048 positions up to which both indexers keep everything.


def shapes(*names):
    """The tests of one shape run one after another, so that all shapes together fit on a card."""
    return pytest.mark.parametrize("shape", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names])


def served(folder, serve, requests, **settings):
    gc.collect()
    torch.cuda.empty_cache()
    return serve(start(folder, device="cuda", load_format="dummy", max_total_tokens=16384, **settings), requests)


def prompt(length):
    return random.Random(length).choices(range(100_000), k=length)


@shapes("v2-lite", "v3", "v3.2", "v4-flash")
def test_the_tuned_path_agrees_with_the_reference(shape, tmp_path, monkeypatch):
    folder = write_config(shape, tmp_path, **CUTS[shape][0])
    requests = [request(0, prompt(LONG), logprobs=LogprobQuery(prompt_start=LONG - 257), max_new_tokens=0)]

    def logprobs(**settings):
        return torch.tensor([scored.logprob for scored in served(folder, run, requests, **settings)[0].prompt])

    plain = {"kernel_backend": "reference", "chunked_prefill_size": LONG}
    unrounded = {"kv_cache_dtype": "bfloat16"} if shape == "v3.2" else {}  # Or its indexer would compute in FP8.
    tuned = logprobs(disable_cuda_graph=True, disable_fp8_activations=True, **unrounded)
    reference = logprobs(**plain, **unrounded)
    errors = (tuned - reference).abs()
    print(f"{shape}: median error {errors.median():.4f}, mean {errors.mean():.4f}, spread {reference.std():.2f}")
    # Rounding tips a few rows' choice of experts, so the typical error is bounded, against logprobs that spread by 1.
    assert reference.std() > 0.8
    assert errors.median() < 0.03
    assert errors.mean() < 0.06
    if shape == "v2-lite":
        return

    # FP8 activations cost the kernels what they cost plain PyTorch.
    monkeypatch.setattr(ReferenceOps, "pack", lambda ops, matrix: replace(matrix, rounds_inputs=matrix.format == "fp8"))
    ours, inherent = (
        (rounded - reference).abs().median() for rounded in (logprobs(disable_cuda_graph=True), logprobs(**plain))
    )
    print(f"{shape}: with FP8 activations {ours:.4f}, and {inherent:.4f} in the reference")
    assert ours < 1.4 * inherent


@shapes("v4.1-flash")
@pytest.mark.parametrize("selects", [False, True], ids=["all-entries", "selected-entries"])
def test_v41s_tuned_path_agrees_with_the_reference(shape, selects, tmp_path):
    length = LONG if selects else 500
    few_experts = {} if selects else {"n_routed_experts": 8}  # Ties among more, in six layers, would hide an error.
    folder = write_config(shape, tmp_path, **CUTS[shape][0] | few_experts)
    requests = [request(0, prompt(length), logprobs=LogprobQuery(prompt_start=length - 257), max_new_tokens=0)]

    def logprobs(**settings):
        (reply,) = served(folder, run, requests, disable_cuda_graph=True, chunked_prefill_size=length, **settings)
        return torch.tensor([scored.logprob for scored in reply.prompt])

    exact = logprobs(kernel_backend="reference", dtype="float32")
    assert exact.std() > 0.8
    if not selects:
        errors = (logprobs(kv_cache_dtype="bfloat16") - exact).abs()
        print(f"{shape}: median error {errors.median():.4f}, mean {errors.mean():.4f}, spread {exact.std():.2f}")
        assert errors.median() < 0.03
        assert errors.mean() < 0.06
        return

    # Random weights score all entries alike, so any rounding tips the selection. The kernels may lose what plain
    # PyTorch loses in the same formats.
    for cache_dtype in ("bfloat16", "fp4_e2m1"):
        ours = (logprobs(kv_cache_dtype=cache_dtype) - exact).abs().median()
        inherent = (logprobs(kernel_backend="reference", kv_cache_dtype=cache_dtype) - exact).abs().median()
        print(f"{shape}: with {cache_dtype} caches {ours:.4f}, and {inherent:.4f} in the reference")
        assert ours < 1.4 * inherent


@shapes("v4.1-flash")
def test_skipping_changes_no_bit(shape, tmp_path):
    folder = write_config(shape, tmp_path, **CUTS[shape][0])
    requests = [request(index, prompt(length), max_new_tokens=20) for index, length in enumerate([700, LONG, 5001])]
    skipping = served(folder, run, requests, speculative_algorithm="DSPARK", chunked_prefill_size=2048)
    assert skipping == served(folder, run_alone, requests, disable_prefill_skipping=True, disable_cuda_graph=True)
    assert {reply.finish.reason for reply in skipping} == {"length"}


@shapes("v3", "v4-flash", "v4-flash-dspark", "v4.1-flash")
def test_the_self_check_raises_no_false_alarm(shape, tmp_path):
    changes, algorithm = CUTS[shape]
    gc.collect()
    torch.cuda.empty_cache()
    settings = {"device": "cuda", "load_format": "dummy", "speculative_algorithm": "AUTO", "skip_self_check": False}
    core = Core(
        small(write_config(shape, tmp_path, **changes), max_running_requests=2, chunked_prefill_size=32, **settings)
    )
    check_decoding(core)
    assert core.info.settings.speculative_algorithm == algorithm


@shapes(*CUTS)
def test_the_promise(shape, tmp_path):
    changes, algorithm = CUTS[shape]
    folder = write_config(shape, tmp_path, **changes)
    # At this temperature the shared noise outweighs the logits, so that even a random drafter is often right.
    requests = [
        request(
            index,
            prompt(length),
            logprobs=LogprobQuery(prompt_start=0),
            max_new_tokens=40,
            temperature=4.0 * (index % 2),
            seed=index,
        )
        for index, length in enumerate([1, 7, 100, 120, 250, 700, 2030, LONG])
    ]
    plain = served(folder, run_alone, requests, disable_cuda_graph=True, chunked_prefill_size=300)
    drafted = served(
        folder, run, requests, speculative_algorithm=algorithm, speculative_ngram_min_match=1, chunked_prefill_size=2048
    )
    assert drafted == plain
    assert {reply.finish.reason for reply in plain} == {"length"}
    assert sum(reply.num_drafts for reply in drafted) > sum(sum(reply.accepted) for reply in drafted)
    assert algorithm == "NGRAM" or sum(sum(reply.accepted) for reply in drafted) > 0
