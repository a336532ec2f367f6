"""Hopper's CUDA C++ indexer, over more entries than a block has threads."""

from dataclasses import replace

import pytest
import torch

from lockstep.ops.reference import paged
from tests.ops.checks import REAL, TILED, cases
from tests.ops.inputs import F32, PADDING, Cache, Run, Stream, fp8_keys, v41_keys

card = pytest.importorskip("lockstep.ops.cuda.card")  # It needs Triton.


def assert_same_choice(inputs, q, weights, keys, rows, count):
    out, expected = (inputs.output(len(rows), count, dtype=torch.int32) for _ in range(2))
    inputs.reference.select(q, weights, keys, rows, expected)
    inputs.ops.select(q, weights, keys, rows, out)
    assert out[rows.slots >= 0].tolist() == expected[rows.slots >= 0].tolist()


@cases(
    mostly_tied=(TILED, (1, 4500, 300)),
    spread=(TILED, (40, 4500, 300)),
    long_mostly_tied=(REAL, (0.3, 150000, 2048)),
    long_spread=(REAL, (40, 150000, 2048)),
)
def test_select(inputs, case, monkeypatch):
    """Small integers sum exactly in any order, so the reference must agree on every place."""
    spread, context_tokens, count = case
    if inputs.device.type == "cpu":
        monkeypatch.setattr("lockstep.ops.cuda.hopper.indexer._SHORTLIST", 4096)
    rows = inputs.rows([Run(0, context_tokens, 2), PADDING, Run(1, count - 1, 2), Run(3, 20)])
    stream = Stream(inputs, Cache(16), context_tokens + 100)
    stream.entries = (stream.entries * spread).round().clamp(-200, 200)
    q, weights = (inputs.normal(len(rows), 2, 16) * 3).round(), (inputs.normal(len(rows), 2, dtype=F32) * 2).round()
    assert_same_choice(inputs, q, weights, stream.paged(rows, 64), rows, count)


@cases(too_few=(TILED, 1), slow_too_many=(TILED, -1))
def test_a_misleading_sample_changes_nothing(inputs, case, monkeypatch):
    """The sample takes every other four entries, which here are all better, or all worse, than the rest."""
    monkeypatch.setattr("lockstep.ops.cuda.hopper.indexer._SHORTLIST", 4096)
    rows = inputs.rows([Run(0, 8191)])
    stream = Stream(inputs, Cache(16), 8192)
    is_sampled = torch.arange(8192, device=inputs.device) % 8 < 4
    stream.entries = stream.entries.round().abs() + 50 + 40 * case * is_sampled[:, None]
    q = inputs.normal(1, 1, 16).round().abs()
    assert_same_choice(inputs, q, inputs.tensor([[1.0]], F32), stream.paged(rows, 64), rows, 2000)


@cases(slow_heads_64=(TILED, (64, 1, 48)), slow_heads_32=(TILED, (32, 4, 16)))
def test_scores_in_fp8(inputs, case, monkeypatch):
    """Runs of every kind of tile. The Hadamard matrix is its own inverse, so the codes are small integers."""
    heads, stride, page_entries = case
    few_sms = replace(card.current(), num_sms=2)  # So that each takes more blocks than its ring has stages.
    monkeypatch.setattr(card, "current", lambda: few_sms)
    runs = [Run(0, 190 * stride, 9), PADDING, Run(1, 1350 * stride), Run(3, 38 * stride, 4), Run(5, 7)]
    rows = inputs.rows(runs)
    stream = Stream(inputs, fp8_keys(128, stride), 1400 * stride)
    sizes = 2.0 ** inputs.integers(-1, 2, 2 * 1400, 1)
    stream.entries = paged.hadamard(inputs.integers(-2, 3, 2 * 1400, 128) * sizes).view(2, 1400, 128)
    q = torch.zeros(len(rows) * heads, 128, dtype=inputs.dtype, device=inputs.device)
    q.scatter_(1, inputs.distinct(128, len(q), 1).long(), 11.3125 * 2.0 ** inputs.integers(0, 3, len(q), 1).to(q.dtype))
    weights = inputs.normal(len(rows), heads, dtype=F32).round()
    assert_same_choice(inputs, q.view(-1, heads, 128), weights, stream.paged(rows, page_entries), rows, 40)


@cases(slow_v41=(TILED, 32))
def test_scores_from_fp4_keys(inputs, case):
    """Every code, under scales that differ between a key's groups. One channel of each head is not 0."""
    rows = inputs.rows([Run(0, 400, 3), PADDING, Run(1, 250)])
    stream = Stream(inputs, v41_keys(128), 420)
    stream.entries = inputs.normal(2, 420, 128, dtype=F32) * 2.0 ** inputs.integers(-3, 3, 2, 420, 4).repeat_interleave(
        32, 2
    )
    q = torch.zeros(len(rows) * case, 128, dtype=inputs.dtype, device=inputs.device)
    q.scatter_(1, inputs.distinct(128, len(q), 1).long(), inputs.integers(-4, 5, len(q), 1).to(q.dtype))
    weights = inputs.normal(len(rows), case, dtype=F32).round()
    assert_same_choice(inputs, q.view(-1, case, 128), weights, stream.paged(rows, 48), rows, 100)
