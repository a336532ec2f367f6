"""Each of DeepSeek-V4.1's cache formats against its stated rule, worked out here in exact fractions."""

from fractions import Fraction
from functools import partial

import torch

from lockstep.ops.reference import paged
from tests.ops.checks import SINGLE, cases, on
from tests.ops.inputs import F32, FP8, Cache, Run, v41_entries, v41_keys, v41_window
from tests.ops.test_rowwise import written

WIDTH = 64
E2M1 = [Fraction(size) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
E4M3 = [Fraction(size) for size in torch.arange(127).to(torch.uint8).view(FP8).tolist()]


def nearest(value, sizes):
    """Ties go to the even code."""
    code = min(range(len(sizes)), key=lambda code: (abs(sizes[code] - abs(value)), code % 2))
    return sizes[code] if value >= 0 else -sizes[code]


def power_of_two_from(least):
    power = Fraction(1, 2**126)
    while power < least:
        power *= 2
    return power


def window_rule(group):
    """FP8 for each 32 channels, with a maximum of at least 1e-4."""
    scale = power_of_two_from(max(*map(abs, group), Fraction(1, 10**4)) / 448)
    return [nearest(value / scale, E4M3) * scale for value in group]


def entry_rule(group):
    """FP4 for each 16 channels. The scale is max(max|x| / 6, 2^-9), rounded to E4M3."""
    scale = nearest(max(max(map(abs, group)) / 6, Fraction(1, 2**9)), E4M3)
    return [nearest(value / scale, E2M1) * scale for value in group]


def key_rule(group):
    """FP4 for each 32 channels, under a power of two."""
    scale = power_of_two_from(max(map(abs, group)) / 6)
    return [nearest(value / scale, E2M1) * scale for value in group]


def by_rule(rule, group_size, x):
    groups = [[Fraction(value) for value in group] for group in x.view(-1, group_size).tolist()]
    return torch.tensor([[float(value) for value in rule(group)] for group in groups]).view(x.shape)


def hard_values(inputs, sizes):
    """Ties between codes, values beside them, maxima at a change of scale, tiny and huge groups, and random ones."""
    codes = inputs.tensor([float(size) for size in sizes], F32)
    halfway = (codes[:-1] + codes[1:]) / 2
    ties = halfway[inputs.integers(0, len(halfway), WIDTH).long()] * (inputs.integers(0, 2, WIDTH) * 2 - 1)
    ties[::16] = codes[-1]
    nudged = [torch.where(ties == codes[-1], ties, ties * factor) for factor in (1 + 2**-23, 1 - 2**-23)]
    factors = 1, 1 + 2**-23, 1 - 2**-23, 1.125, 1.0625, 1.1875, 3 * 2**-9, 2**-12, 1e-9, 0, 1000
    random = inputs.normal(3, WIDTH, dtype=F32) * inputs.uniform(0, 3, 3, WIDTH // 16).repeat_interleave(16, dim=1)
    return torch.stack([*(ties * factor for factor in factors), *nudged, *random])


def stored(inputs, ops, cache, x):
    rows = inputs.rows([Run(0, 0, len(x))])
    return written(inputs, cache, len(x), rows, 16, partial(ops.store, x[:, None], rows=rows)).cpu()


@cases(
    window=(SINGLE, (v41_window(WIDTH), window_rule, E4M3)),
    entries=(SINGLE, (v41_entries(WIDTH), entry_rule, E2M1)),
    keys=(SINGLE, (v41_keys(WIDTH), key_rule, E2M1)),
)
def test_a_format_follows_its_rule(inputs, case):
    cache, rule, sizes = case
    x = hard_values(inputs, sizes)
    expected = by_rule(rule, cache.group, x)
    assert torch.equal(stored(inputs, inputs.ops, cache, x), expected)
    assert torch.equal(stored(inputs, inputs.reference, cache, x), expected)


@cases(entries=(SINGLE, v41_entries(WIDTH)), keys=(SINGLE, v41_keys(WIDTH)))
def test_fp4_does_not_hide_a_value_that_is_not_finite(inputs, case):
    x = inputs.normal(2, WIDTH, dtype=F32)
    x[0, 3] = torch.nan
    x[1, 5] = -torch.inf
    for ops in (inputs.ops, inputs.reference):
        is_finite = stored(inputs, ops, case, x).isfinite()
        assert not is_finite[:, : case.group].any()
        assert is_finite[:, case.group :].all()


@on(SINGLE)
def test_the_indexers_queries_are_rounded_like_its_keys(inputs):
    """With the rows of the identity as keys, the best entries are the query's largest channels."""
    rows = inputs.rows([Run(0, WIDTH - 1)])
    q = inputs.normal(1, 1, WIDTH)
    rounded = by_rule(key_rule, 32, q.float().cpu()).flatten()

    def chosen(cache):
        keys = inputs.blank(cache, WIDTH, 16)
        paged.write(keys, 0, torch.arange(WIDTH, device=inputs.device), torch.eye(WIDTH, device=inputs.device))
        out = inputs.output(1, 12, dtype=torch.int32)
        inputs.ops.select(q.clone(), inputs.tensor([[1.0]], F32), keys, rows, out)
        return out[0].tolist()

    expected = sorted(rounded.argsort(descending=True, stable=True)[:12].tolist())
    assert chosen(v41_keys(WIDTH)) == expected
    assert chosen(Cache(WIDTH)) != expected
