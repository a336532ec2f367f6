"""The toy checkpoints against reference output from independent code: the target's logprobs, and the drafters'."""

import pytest
import torch

from lockstep.protocol.messages import LogprobQuery
from tests.engine.driving import TOYS, golden, request, run, start

SETUPS = {
    "v3": ("deepseek-v3", "nextn", {}),
    "v3-standalone": ("deepseek-v3", "nextn", {"speculative_draft_model_path": str(TOYS / "deepseek-v3-nextn")}),
    "v32": ("deepseek-v32", "nextn", {}),
    "v4": ("deepseek-v4", "nextn", {}),
    "v4-dspark": ("deepseek-v4-dspark", "dspark", {}),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def requests_for(cases):
    return [
        request(
            index,
            case["input_ids"],
            first_draft=True,
            logprobs=LogprobQuery(prompt_start=0 if "input_logprobs" in case else None),
            max_new_tokens=len(case["output_ids"]),
        )
        for index, case in enumerate(cases)
    ]


def answer(setup, **settings):
    """Each golden case with its reply and its reference drafts."""
    toy, drafter, extra = SETUPS[setup]
    core, cases = start(toy, speculative_algorithm=drafter.upper(), **extra, **settings), golden(toy)
    replies = run(core, requests_for(cases))
    return [(case, reply, case["drafts"][drafter]) for case, reply in zip(cases, replies, strict=True)]


def assert_float32(case, reply, drafts):
    assert reply.tokens == case["output_ids"]
    assert [scored.logprob for scored in reply.output] == pytest.approx(case["logprobs"], abs=1e-3)
    assert [scored.logprob for scored in reply.prompt] == pytest.approx(case.get("input_logprobs", []), abs=1e-3)
    if drafts:
        assert reply.first_draft.ids == drafts["first_draft_ids"]
        assert reply.first_draft.logprobs == pytest.approx(drafts["first_draft_logprobs"], abs=1e-3)
        assert len(reply.accepted) == golden_passes(drafts)
    if drafts and "first_confidences" in drafts:
        assert reply.first_draft.confidences == pytest.approx(drafts["first_confidences"], abs=1e-3)


def golden_passes(drafts):
    return drafts.get("verify_steps_at_depth_3") or drafts["verify_steps_at_depth_5"]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("backend", ["reference", *DEVICES])
def test_float32(setup, backend):
    device = "cuda" if backend == "cuda" else "cpu"
    for case, reply, drafts in answer(setup, dtype="float32", device=device, kernel_backend=backend):
        assert_float32(case, reply, drafts)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("kv_cache_dtype", ["bfloat16", "fp8_e4m3"])
@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16(setup, kv_cache_dtype, device):
    errors, passes, expected_passes = [], 0, 0
    for case, reply, drafts in answer(setup, dtype="bfloat16", kv_cache_dtype=kv_cache_dtype, device=device):
        errors += [abs(a.logprob - b) for a, b in zip(reply.prompt, case.get("input_logprobs", []), strict=True)]
        for index, scored in enumerate(reply.output):
            if scored.token != case["output_ids"][index]:
                assert case["margins"][index] < 0.3
                break
            errors.append(abs(scored.logprob - case["logprobs"][index]))
        else:
            passes, expected_passes = passes + len(reply.accepted), expected_passes + golden_passes(drafts)
    assert torch.tensor(errors).mean() < 0.01
    assert torch.tensor(errors).quantile(0.99) < 0.15
    assert 0 < passes <= 1.1 * expected_passes
