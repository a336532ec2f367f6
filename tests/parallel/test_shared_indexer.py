"""In a large step each rank's indexer chooses for its own share of the rows, which changes no bit."""

import pytest

from lockstep.layers import indexer
from lockstep.ops.observed import ObservedOps
from lockstep.protocol.messages import LogprobQuery
from tests.engine.driving import golden, request, run
from tests.parallel.threads import ranks

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("toy", "algorithm", "layout"),
    [
        ("deepseek-v32", "NONE", {"tp_size": 2}),
        pytest.param("deepseek-v32", "NEXTN", {"tp_size": 3}, marks=slow),
        pytest.param("deepseek-v4", "NEXTN", {"tp_size": 4, "attn_cp_size": 2, "dtype": "bfloat16"}, marks=slow),
        pytest.param("deepseek-v41", "DSPARK", {"tp_size": 2}, marks=slow),
    ],
)
def test_sharing_the_rows_changes_neither_tokens_nor_drafts(toy, algorithm, layout, monkeypatch):
    prompt = max((case["input_ids"] for case in golden(toy)), key=len)
    logprobs = LogprobQuery(num_top=2)
    requests = [request(length, prompt[:length], logprobs=logprobs, max_new_tokens=4) for length in (17, 231)]

    def replies_and_rows_scored(max_unshared_rows):
        sizes = []

        def note_selections(name, op, *args, **kwargs):
            if name == "select":
                sizes.append(len(args[0]))
            return op(*args, **kwargs)

        monkeypatch.setattr(indexer, "MAX_UNSHARED_ROWS", max_unshared_rows)
        with (
            ranks(toy, speculative_algorithm=algorithm, **layout) as core,
            core.runner.through(ObservedOps(core.runner.ops, note_selections)),
        ):
            return [(reply, reply.accepted) for reply in run(core, requests)], max(sizes)

    shared, num_shared_rows = replies_and_rows_scored(3)
    whole, num_whole_rows = replies_and_rows_scored(10**9)
    assert shared == whole
    assert num_shared_rows <= num_whole_rows // 2 + 2
