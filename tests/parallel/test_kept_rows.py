"""Each rank does the work between sublayers for its own slice of a large step's rows, which changes no bit."""

import pytest
import torch

from lockstep.layers import step, sublayer
from lockstep.ops.observed import ObservedOps
from lockstep.protocol.messages import LogprobQuery
from tests.engine.driving import golden, request, run
from tests.parallel.threads import ranks

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("toy", "algorithm", "layout"),
    [
        ("deepseek-v4", "NEXTN", {"tp_size": 3}),
        pytest.param("deepseek-v32", "NEXTN", {"tp_size": 4, "attn_cp_size": 2}, marks=slow),
        pytest.param("deepseek-v4-dspark", "DSPARK", {"tp_size": 4, "ep_size": 2}, marks=slow),
        pytest.param("deepseek-v41", "DSPARK", {"tp_size": 3}, marks=slow),
    ],
)
def test_slices_change_neither_tokens_nor_drafts(toy, algorithm, layout, monkeypatch):
    """Even the smallest steps are sliced here, so the drafters' are too, and some ranks keep only unused rows."""
    prompt = max((case["input_ids"] for case in golden(toy)), key=len)
    requests = [
        request(length, prompt[:length], logprobs=LogprobQuery(num_top=2), max_new_tokens=6) for length in (2, 17, 131)
    ]

    def replies(min_sliced_rows):
        monkeypatch.setattr(step, "_MIN_SLICED_ROWS", min_sliced_rows)
        monkeypatch.setattr(sublayer, "MIN_PROJECTED_ROWS", 8)
        with ranks(toy, speculative_algorithm=algorithm, **layout) as core:
            return [(reply, reply.accepted) for reply in run(core, requests)]

    assert replies(1) == replies(10**9)


def test_a_rank_normalises_only_its_slice_of_the_residual():
    sizes = set()

    def note_residuals(name, op, *args, **kwargs):
        if name == "rms_norm" and len(args) > 3 and args[3] is not None:
            sizes.add(len(args[0]))
        return op(*args, **kwargs)

    with (
        ranks("deepseek-v3", tp_size=2, speculative_algorithm="NONE", chunked_prefill_size=128) as core,
        core.runner.through(ObservedOps(core.runner.ops, note_residuals)),
    ):
        run(core, [request(0, torch.arange(2, 67).tolist(), max_new_tokens=1)])
    assert sizes == {33}
