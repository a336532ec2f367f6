"""Recording a sequence of ops and PyTorch calls. `checks.Replayed` covers each op by itself."""

import torch

from tests.ops.checks import SINGLE, assert_same_bits, on
from tests.ops.inputs import PADDING, Cache, Run, Stream, Weight


@on(SINGLE)
def test_a_recording_runs_only_when_replayed_and_reads_new_contents(inputs):
    ops, rows = inputs.ops, inputs.rows([Run(0, 0), PADDING, PADDING])
    weight = inputs.matrix(Weight("dense", 48, 48))[ops.layout]
    cache = Stream(inputs, Cache(48), 64).paged(inputs.rows([Run(0, 63), Run(1, 63)]), 16)
    x, hidden, out = inputs.normal(3, 48), inputs.output(3, 1, 48), inputs.output(3, 1, 32)
    num_runs = inputs.tensor([0])

    def between():
        hidden.neg_()
        num_runs.add_(1)

    def work():
        ops.linear(x, weight, hidden[:, 0])
        ops.run_torch(between)
        ops.store(hidden, cache, rows)
        ops.latent_attention(hidden, cache, rows, 0.1, out)

    work()
    out.fill_(torch.nan)
    replay = ops.record(work)
    assert out.isnan().all()
    assert num_runs.item() == 1

    for runs in ([Run(1, 40, 3)], [Run(0, 63), Run(1, 15, 2)]):
        x.copy_(inputs.normal(3, 48))
        for name, values in vars(inputs.rows(runs)).items():
            getattr(rows, name).copy_(values)
        replay()
        replayed = out.clone()
        work()
        assert replayed.isfinite().all()
        assert_same_bits(replayed, out)
    assert num_runs.item() == 5
