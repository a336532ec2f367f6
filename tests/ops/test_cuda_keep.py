"""Hopper's CUDA C++ choice of the best entries, over more of them than a block has threads."""

import torch

from tests.ops.checks import TILED, cases
from tests.ops.inputs import F32, PADDING, Cache, Run, Stream


@cases(mostly_tied=(TILED, 1), spread=(TILED, 40))
def test_select(inputs, case):
    """Small integers sum exactly in any order, so the reference must agree on every place."""
    rows = inputs.rows([Run(0, 4500, 2), PADDING, Run(1, 299, 2), Run(3, 20)])
    stream = Stream(inputs, Cache(16), 4600)
    stream.entries = (stream.entries * case).round().clamp(-200, 200)
    keys = stream.paged(rows, 64)
    q, weights = (inputs.normal(len(rows), 2, 16) * 3).round(), (inputs.normal(len(rows), 2, dtype=F32) * 2).round()
    out, expected = (inputs.output(len(rows), 300, dtype=torch.int32) for _ in range(2))
    inputs.ops.select(q, weights, keys, rows, out)
    inputs.reference.select(q, weights, keys, rows, expected)
    assert out[rows.slots >= 0].tolist() == expected[rows.slots >= 0].tolist()
