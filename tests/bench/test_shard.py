"""One rank by itself, as the benchmarks run it."""

import torch

from lockstep.bench.shard import Echo
from lockstep.ops import load_ops
from lockstep.parallel.group import Group


def test_a_large_sum_keeps_its_rows_apart():
    """Rows that no result depends on may be NaN, as the first ones of V4.1's late layers are."""
    ops = load_ops("reference", torch.device("cpu"), torch.float32)
    echo = Echo()
    group = Group(rank=0, size=4, transport=echo)
    x = torch.ones(512, 256)
    x[0] = torch.nan
    assert group.sum(ops, x)[1:].isfinite().all()
    assert echo.num_messages == 2
    assert group.sum(ops, torch.ones(2, 256)).unique().tolist() == [4]
