"""One rank by itself, as the benchmarks run it."""

import torch

from lockstep.bench import steps
from lockstep.bench.shard import Echo
from lockstep.ops import load_ops
from lockstep.parallel.group import Group
from tests.engine.driving import poison, small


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


def test_a_lone_rank_of_v41_is_timed_with_its_skipping():
    def arithmetic(**settings):
        core, _ = steps.start(small("deepseek-v41", tp_size=2, **settings))
        poison(core)
        return steps.count_prefill(core, 700).weight_flops

    assert 0 < arithmetic() < arithmetic(disable_prefill_skipping=True)
