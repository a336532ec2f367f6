"""The Triton back end's schedules for many rows give the bits of those for few.

The interpreter is too slow for the row counts that choose them, so the thresholds are lowered instead.
"""

from dataclasses import replace

import pytest
import torch

from lockstep.ops.types import Window
from tests.ops.checks import REAL, TILED, TOLERANCE, assert_close, assert_same_bits, cases, on
from tests.ops.inputs import F32, PADDING, Cache, Run, Stream, Weight
from tests.ops.test_attention import some_visible
from tests.ops.test_experts import DENSE, Layer

pytest.importorskip("triton")

BOTH = ("interpreter", "gpu_bf16")


@cases(dense=(BOTH, "dense"), fp8=(BOTH, "fp8"), mxfp4=(BOTH, "mxfp4"))
def test_a_split_sum_is_the_same_in_one_program(inputs, case, monkeypatch):
    weight, x = inputs.matrix(Weight(case, 40, 1184)), inputs.normal(3, 1184)
    spread, walked, expected = (inputs.output(3, 40, dtype=F32) for _ in range(3))
    inputs.reference.linear(x, weight["rows"], expected)
    inputs.ops.linear(x, weight[inputs.ops.layout], spread)
    monkeypatch.setattr("lockstep.ops.cuda.tiles.SPREAD_ROWS", 0)
    inputs.ops.linear(x, weight[inputs.ops.layout], walked)
    assert_close(spread, expected, TOLERANCE[inputs.dtype])
    assert_same_bits(walked, spread)


@on(BOTH)
def test_sorted_experts_equal_unsorted_ones(inputs):
    layer, few = Layer(inputs, DENSE), torch.arange(5, device=inputs.device)
    assert_same_bits(layer.run(inputs.ops, few.repeat(14)), layer.run(inputs.ops, few).repeat(14, 1))


@cases(latent=(BOTH, False), window_and_selected=(BOTH, True))
def test_walking_the_segments_equals_spreading_them(inputs, case, monkeypatch):
    rows = inputs.rows([Run(0, 254, 4), PADDING, Run(1, 127)])
    cache, q = Stream(inputs, Cache(48), 300).paged(rows, 16), inputs.normal(len(rows), 4, 48)
    sources = {"cache": cache}
    if case:
        selected = some_visible(rows, 1, 140, inputs.uniform(0, 1, 257, 300))
        sources |= {"window": Window(cache, 20), "selected": selected, "sinks": inputs.uniform(0, 6, 4)}
    spread, walked = (inputs.output(len(rows), 4, 32) for _ in range(2))
    inputs.ops.sparse_attention(q, rows, 0.3, spread, **sources)
    monkeypatch.setattr("lockstep.ops.cuda.attention.SPREAD_BYTES", 0)
    inputs.ops.sparse_attention(q, rows, 0.3, walked, **sources)
    assert spread[rows.slots >= 0].isfinite().all()
    assert_same_bits(walked[rows.slots >= 0], spread[rows.slots >= 0])


@cases(
    rows_share_tiles=(TILED, (12, Cache(576), 0)),
    two_tiles_of_heads=(TILED, (72, Cache(576, 512), 0)),
    window_and_selected=(TILED, (5, Cache(512, 448), 140)),
    slow_window_and_many_heads=(TILED, (33, Cache(512, 448), 140)),
)
def test_merging_a_tile_in_place_equals_spreading_it(inputs, case, monkeypatch):
    from lockstep.ops.cuda import card  # Which needs Triton.

    heads, format, num_selected = case
    # So the run's last row, which starts a span, is cut otherwise than the two before it.
    monkeypatch.setattr("lockstep.ops.cuda.hopper.attention._base_blocks", lambda *_: 1)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.attention._SPAN_POSITIONS", 64)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.attention._GROWTH", 3)
    rows = inputs.rows([Run(0, 126, 3), PADDING, Run(1, 63)])
    cache, q = Stream(inputs, format, 200).paged(rows, 16), inputs.normal(len(rows), heads, format.width)
    sources = {"cache": cache}
    if num_selected:
        selected = some_visible(rows, 1, num_selected, inputs.uniform(0, 1, 257, 200))
        sources |= {"window": Window(cache, 20), "selected": selected, "sinks": inputs.uniform(0, 6, heads)}
    spread, walked, expected = (inputs.output(len(rows), heads, 512) for _ in range(3))
    inputs.reference.sparse_attention(q, rows, 0.08, expected, **sources)
    inputs.ops.sparse_attention(q, rows, 0.08, spread, **sources)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.attention.SPREAD_BYTES", 0)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.narrow.NARROW_SPREAD_TILES", 0)
    small_card = replace(card.current(), num_sms=2)  # So a CUDA block takes several tiles.
    monkeypatch.setattr(card, "current", lambda: small_card)
    inputs.ops.sparse_attention(q, rows, 0.08, walked, **sources)
    live = rows.slots >= 0
    assert_close(spread[live], expected[live], TOLERANCE[inputs.dtype])
    assert_same_bits(walked[live], spread[live])


@cases(slow_two_tiles=(TILED, 72))
def test_phases_equal_whole_segments(inputs, case, monkeypatch):
    monkeypatch.setattr("lockstep.ops.cuda.hopper.attention._LONG_BLOCKS", 2)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.attention._PHASED_ROWS", 16)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.attention._SPAN_POSITIONS", 64)
    rows = inputs.rows([Run(0, 130), PADDING, Run(1, 5)])
    cache, q = Stream(inputs, Cache(576), 200).paged(rows, 48), inputs.normal(len(rows), case, 576)
    phased, whole, expected = (inputs.output(len(rows), case, 512) for _ in range(3))
    inputs.reference.latent_attention(q, cache, rows, 0.08, expected)
    inputs.ops.latent_attention(q, cache, rows, 0.08, phased)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.attention.PHASED_BYTES", 1 << 15)  # Only the kernels see the excess.
    inputs.ops.latent_attention(q, cache, rows, 0.08, whole)
    live = rows.slots >= 0
    assert_close(phased[live], expected[live], TOLERANCE[inputs.dtype])
    assert_same_bits(whole[live], phased[live])


@on(BOTH)
def test_select_takes_rows_in_batches(inputs, monkeypatch):
    rows = inputs.rows([Run(0, 40, 3), PADDING, Run(1, 50)])
    keys = Stream(inputs, Cache(32), 64).paged(rows, 16)
    q, weights = inputs.normal(len(rows), 8, 32), inputs.normal(len(rows), 8, dtype=F32)
    together, in_twos = (inputs.output(len(rows), 16, dtype=torch.int32) for _ in range(2))
    inputs.ops.select(q, weights, keys, rows, together)
    monkeypatch.setattr("lockstep.ops.cuda.indexer.SCORE_BYTES", 2 * 80 * 4)
    inputs.ops.select(q, weights, keys, rows, in_twos)
    assert in_twos.tolist() == together.tolist()


@on(REAL)
def test_select_at_a_million_tokens_has_bounded_scratch(inputs):
    num_rows, context_tokens = 8192, 2**20
    rows, last = (
        inputs.rows([Run(0, context_tokens - num_rows, num_rows)]),
        inputs.rows([Run(0, context_tokens - 2, 2)]),
    )
    stream = Stream(inputs, Cache(128, stride=4), context_tokens)
    stream.entries = stream.entries.round()  # Small integers sum exactly in any order.
    keys = stream.paged(rows, 64)
    q, weights = inputs.normal(num_rows, 64, 128).round(), inputs.normal(num_rows, 64, dtype=F32).round()
    out, expected = inputs.output(num_rows, 512, dtype=torch.int32), inputs.output(2, 512, dtype=torch.int32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    inputs.ops.select(q, weights, keys, rows, out)
    assert torch.cuda.max_memory_allocated() - before <= 2**30
    inputs.reference.select(q[-2:], weights[-2:], keys, last, expected)
    assert out[-2:].tolist() == expected.tolist()


@cases(on_hopper=(TILED, 3))
def test_grouped_attention_walks_as_it_spreads(inputs, case, monkeypatch):
    """Two KV heads, a tile that needs both warpgroups and crosses the end of a segment, and more jobs than blocks."""
    from lockstep.ops.cuda.card import Card

    monkeypatch.setattr("lockstep.ops.cuda.card.current", lambda: Card("sm_90", 2, has_e4m3fn=True))
    rows = inputs.rows([Run(0, 120, 23), PADDING, Run(1, 5)])
    keys, values = (Stream(inputs, Cache(2 * 128), 150).paged(rows, 16) for _ in range(2))
    q = inputs.normal(len(rows), 2 * case, 128)
    spread, walked, expected = (inputs.output(*q.shape) for _ in range(3))
    inputs.reference.attention(q, keys, values, rows, 0.2, expected)
    inputs.ops.attention(q, keys, values, rows, 0.2, spread)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.grouped.SPREAD_BYTES", 0)
    inputs.ops.attention(q, keys, values, rows, 0.2, walked)
    live = rows.slots >= 0
    assert_close(spread[live], expected[live], TOLERANCE[inputs.dtype])
    assert_same_bits(walked[live], spread[live])
