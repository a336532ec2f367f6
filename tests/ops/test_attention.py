"""Attention, and the indexer's choice of entries."""

from dataclasses import dataclass

import pytest
import torch

from lockstep.ops.types import Candidates, HeadRotation, Window
from tests.ops.checks import (
    CPU,
    EVERY,
    REAL,
    SINGLE,
    SMALL,
    TILED,
    TINY,
    assert_close,
    assert_same_bits,
    cases,
    check_steps,
    on,
    standard_steps,
)
from tests.ops.inputs import (
    F16,
    F32,
    PADDING,
    Cache,
    Run,
    Stream,
    fp8_keys,
    identities,
    v41_entries,
    v41_keys,
    v41_window,
)

POOL_ROWS = 257  # Inputs repeat with this period in the position, which no tile shares.
ALL_PAGES = (16, 1, 48)


@dataclass(frozen=True)
class Attention:
    heads: int
    cache: Cache | None
    channels: int  # Of a head's output
    page_sizes: tuple[int, ...] = (16,)
    context_tokens: int | None = None
    window: int = 0
    block: int = 0
    window_fp8_channels: int = 0
    window_group: int = 64
    num_selected: int = 0
    sinks: bool = False
    rotated_pairs: int = 0
    normalizes: bool = False


def v4_attention(heads, cache, *args, window=128, fp8_channels=448, **kwargs):
    kwargs |= {"window_fp8_channels": fp8_channels, "sinks": True, "rotated_pairs": 32, "normalizes": True}
    return Attention(heads, cache, 512, *args, window=window, **kwargs)


def v41_attention(heads, cache, channels, *args, **kwargs):
    kwargs |= {"window_fp8_channels": channels, "window_group": 32, "sinks": True, "rotated_pairs": channels // 16}
    return Attention(heads, cache, channels, *args, **kwargs)


def sharp(width):
    """A scale that gives the logits a spread of 2, so that single entries matter even in a long context."""
    return 2 * width**-0.5


@cases(
    grouped=(EVERY, Attention(4, Cache(2 * 16), 16, ALL_PAGES)),
    ungrouped=(CPU, Attention(3, Cache(3 * 48, dtype=F16), 48, (48,))),
    one_kv_head=(CPU, Attention(5, Cache(32, dtype=F32), 32, (1,))),
    wide_heads=(CPU, Attention(4, Cache(4 * 256), 256)),  # A thread takes some of an entry's heads.
    heads_9_3=(SMALL, Attention(9, Cache(3 * 64), 64)),
    heads_32_8=(REAL, Attention(32, Cache(8 * 128), 128)),
    heads_28_4=(REAL, Attention(28, Cache(4 * 128), 128, ALL_PAGES)),
    heads_8_1_long=(REAL, Attention(8, Cache(128), 128, context_tokens=41000)),
    slow_on_hopper=(("emulator",), Attention(14, Cache(2 * 128), 128, (48,), context_tokens=131)),
)
def test_attention(inputs, case):
    context_tokens = case.context_tokens or inputs.effort.context_tokens
    streams = [Stream(inputs, case.cache, context_tokens) for _ in range(2)]
    pool = inputs.normal(POOL_ROWS, case.heads, case.channels)

    def run(ops, rows, page_entries):
        keys, values = (stream.paged(rows, page_entries) for stream in streams)
        out = inputs.output(len(rows), case.heads, case.channels)
        ops.attention(inputs.per_position(pool, rows), keys, values, rows, sharp(case.channels), out)
        return out

    check_steps(inputs, run, standard_steps(inputs, context_tokens), case.page_sizes)


@cases(
    toy=(EVERY, Attention(8, Cache(144), 128, ALL_PAGES)),
    toy_fp8=(SINGLE, Attention(2, Cache(144, 128), 128, (48,))),
    segments=(TINY, Attention(1, Cache(48, dtype=F16), 32, context_tokens=515)),
    odd_heads=(CPU, Attention(19, Cache(80, dtype=F32), 64, ALL_PAGES, context_tokens=4130)),
    wide=(("emulator",), Attention(12, Cache(576), 512, (48,), context_tokens=195)),
    v3=(REAL, Attention(128, Cache(576), 512, (48,))),
    v3_tp8=(SMALL, Attention(16, Cache(576), 512, ALL_PAGES)),
    v3_tp8_fp8_long=(REAL, Attention(16, Cache(576, 512), 512, context_tokens=41000)),
)
def test_latent_attention(inputs, case):
    context_tokens = case.context_tokens or inputs.effort.context_tokens
    stream, pool = Stream(inputs, case.cache, context_tokens), inputs.normal(POOL_ROWS, case.heads, case.cache.width)

    def run(ops, rows, page_entries):
        q, out = inputs.per_position(pool, rows), inputs.output(len(rows), case.heads, case.channels)
        ops.latent_attention(q, stream.paged(rows, page_entries), rows, sharp(case.cache.width), out)
        return out

    check_steps(inputs, run, standard_steps(inputs, context_tokens), case.page_sizes)


@cases(
    grouped=(SINGLE, Attention(4, Cache(2 * 16), 16)),
    latent=(SINGLE, Attention(2, Cache(48), 32)),
    wide=(TILED, Attention(12, Cache(576), 512)),
    slow_grouped_on_hopper=(TILED, Attention(4, Cache(128), 128)),
)
@pytest.mark.filterwarnings("ignore:invalid value")  # From the interpreter's NumPy.
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_faulty_entry_spoils_only_the_rows_that_see_it(inputs, case, fault):
    rows, grouped = inputs.rows([Run(0, 63, 4)]), case.channels in (16, 128)
    keys, values = (Stream(inputs, case.cache, 70) for _ in range(2))
    q = inputs.normal(4, case.heads, case.channels if grouped else case.cache.width)

    def run():
        out = inputs.output(4, case.heads, case.channels)
        if grouped:
            inputs.ops.attention(q, keys.paged(rows, 16), values.paged(rows, 16), rows, 0.1, out)
        else:
            inputs.ops.latent_attention(q, values.paged(rows, 16), rows, 0.1, out)
        return out

    sound = run()
    values.entries[0, 65, 5] = fault
    spoiled = run()
    assert_same_bits(spoiled[:2], sound[:2])
    assert not spoiled[2].isfinite().all()
    assert not spoiled[3].isfinite().all()


def some_visible(rows, stride, count, priorities):
    """Up to `count` of each row's visible entries, as `select` writes them. `priorities` is [POOL_ROWS, entries]."""
    num_visible, num_entries = (rows.positions[:, None] + 1) // stride, priorities.shape[1]
    hidden = torch.arange(num_entries, device=priorities.device) >= num_visible
    chosen = priorities[identities(rows) % POOL_ROWS].masked_fill(hidden, -1).topk(count).indices.sort().values
    return chosen.masked_fill((chosen >= num_visible) | (rows.slots[:, None] < 0), -1).int()


def block_steps(context_tokens, block):
    """A run's rows depend on where it starts, so runs recur whole."""
    first, last = Run(1, 2, block), Run(0, context_tokens - block, block)
    others = [Run(slot, (slot + 1) * block, block) for slot in range(2, min(context_tokens // block - 12, 60))]
    return [[last], [first, PADDING, last], [*others, first], [Run(0, 0, block)]]


@cases(
    window=(SINGLE, Attention(8, None, 64, ALL_PAGES, window=24, sinks=True)),
    window_and_selected=(EVERY, Attention(8, Cache(64, stride=4), 64, window=24, num_selected=8, sinks=True)),
    window_and_all_fp8=(SINGLE, Attention(3, Cache(64, 48, 8), 64, ALL_PAGES, window=64, window_fp8_channels=48)),
    mixed_formats=(CPU, Attention(5, Cache(64, 48, 128), 64, window=1, sinks=True)),
    selected=(SINGLE, Attention(8, Cache(144, 128), 128, (48, 1), num_selected=20)),
    all_with_sinks=(CPU, Attention(2, Cache(48, stride=4, dtype=F32), 32, sinks=True)),
    block=(SINGLE, Attention(8, None, 64, ALL_PAGES, window=24, block=5, sinks=True)),
    rotated=(SINGLE, Attention(3, None, 64, window=24, rotated_pairs=8, normalizes=True)),
    wide_selected_fp8=(("emulator",), v4_attention(5, Cache(512, 448, 4), (48,), 400, window=70, num_selected=80)),
    slow_wide_block=(("emulator",), v4_attention(16, None, window=62, block=3)),
    v32=(REAL, Attention(128, Cache(576, 512), 512, num_selected=2048)),
    v32_tp8=(REAL, Attention(16, Cache(576), 512, num_selected=2048)),
    v4_ratio_4=(REAL, v4_attention(64, Cache(512, 448, 4), (16, 32), num_selected=512)),
    v4_rank_ratio_4=(REAL, v4_attention(16, Cache(512, 448, 4), (16, 32), num_selected=1024)),
    v4_rank_ratio_128=(REAL, v4_attention(16, Cache(512, 448, 128), (16,), 70_000)),
    v4_unrounded=(REAL, v4_attention(32, Cache(512, stride=4), fp8_channels=0, num_selected=512)),
    v4_rank_block=(REAL, v4_attention(8, None, (16, 32), block=5)),
    v4_ratio_128=(REAL, Attention(64, Cache(512, stride=128), 512, context_tokens=41000, window=128, sinks=True)),
    v4_block=(REAL, Attention(64, None, 512, (16, 32), window=128, block=5, sinks=True)),
    fp4=(EVERY, v41_attention(8, v41_entries(64, 2), 64, (16, 1), window=24, num_selected=12)),
    slow_fp4_wide=(("emulator",), v41_attention(5, v41_entries(512, 2), 512, (48,), 200, window=70, num_selected=80)),
    slow_fp8_in_32s_wide=(("emulator",), v41_attention(5, v41_window(512), 512, window=24, num_selected=30)),
    v41_ratio_1=(REAL, v41_attention(16, v41_entries(512), 512, (16, 128), window=128, num_selected=512)),
    v41_ratio_2=(REAL, v41_attention(64, v41_entries(512, 2), 512, (16, 64), window=128, num_selected=512)),
    v41_fp8=(REAL, v41_attention(16, v41_window(512), 512, window=128, num_selected=512)),
    v41_block=(REAL, v41_attention(16, None, 512, (16, 4), window=128, block=5)),
)
def test_sparse_attention(inputs, case):
    context_tokens = case.context_tokens or inputs.effort.context_tokens
    width = case.cache.width if case.cache else case.channels
    window_cache = Cache(width, case.window_fp8_channels, group=case.window_group)
    recent = Stream(inputs, window_cache, context_tokens) if case.window else None
    distant = Stream(inputs, case.cache, context_tokens) if case.cache else None
    pool = inputs.normal(POOL_ROWS, case.heads, width)
    priorities = inputs.permutation(POOL_ROWS * context_tokens).view(POOL_ROWS, -1) if case.num_selected else None
    sinks = inputs.uniform(0, 6, case.heads) if case.sinks else None
    rotation = None
    if case.rotated_pairs:
        start = width - 2 * case.rotated_pairs
        ropes = (inputs.rope(start, case.rotated_pairs, magnitude=1.1, sign=sign) for sign in (1, -1))
        rotation = HeadRotation(*ropes, inputs.norm(width, weight=False) if case.normalizes else None)

    def run(ops, rows, page_entries):
        window = cache = selected = None
        if recent:
            first = rows.positions - rows.offsets if case.block else rows.positions + 1
            storage = recent.paged(rows, page_entries, first - case.window, first + case.block)
            window = Window(storage, case.window, case.block)
        if distant:
            cache = distant.paged(rows, page_entries)
        if case.num_selected:
            selected = some_visible(rows, cache.stride, case.num_selected, priorities)
        q, out = inputs.per_position(pool, rows), inputs.output(len(rows), case.heads, case.channels)
        ops.sparse_attention(q, rows, sharp(width), out, window, cache, selected, sinks, rotation)
        return out

    steps = block_steps(context_tokens, case.block) if case.block else standard_steps(inputs, context_tokens)
    check_steps(inputs, run, steps, case.page_sizes)


@dataclass(frozen=True)
class Indexer:
    heads: int
    keys: Cache
    count: int
    tied: bool = False
    page_sizes: tuple[int, ...] = (16,)
    rotates: bool = False


@cases(
    toy=(EVERY, Indexer(8, Cache(32), 16, page_sizes=ALL_PAGES)),
    toy_tied=(SINGLE, Indexer(8, Cache(32, 32, stride=2), 12, tied=True, page_sizes=(48,))),
    one_head_tied=(SMALL, Indexer(1, Cache(16, dtype=F16), 100, tied=True)),
    fewer_than_asked=(CPU, Indexer(3, Cache(48, stride=4, dtype=F32), 300)),
    v32=(REAL, Indexer(64, Cache(128, 128), 2048)),
    v32_tied=(REAL, Indexer(64, Cache(128, 128), 2048, tied=True)),
    v4=(REAL, Indexer(64, Cache(128, stride=4), 512)),
    fp4=(EVERY, Indexer(8, v41_keys(32, 2), 16, page_sizes=ALL_PAGES)),
    v41=(REAL, Indexer(32, v41_keys(128, 2), 512)),
    fp8=(EVERY, Indexer(8, fp8_keys(32, 2), 16, page_sizes=ALL_PAGES, rotates=True)),
    v32_fp8=(REAL, Indexer(64, fp8_keys(128), 2048, page_sizes=ALL_PAGES)),
    v4_fp8=(REAL, Indexer(64, fp8_keys(128, 4), 512, page_sizes=(32,), rotates=True)),
)
def test_select(inputs, case):
    context_tokens = inputs.effort.context_tokens
    keys = Stream(inputs, case.keys, context_tokens)
    q, weights = inputs.normal(POOL_ROWS, case.heads, case.keys.width), inputs.normal(POOL_ROWS, case.heads, dtype=F32)
    if (
        case.tied
    ):  # Small integers sum exactly in any order. Zero keys, and weights of 0 and -0, make zeros of both signs.
        q, weights, keys.entries = q.round(), weights.round(), keys.entries.round()
        keys.entries[:, ::3] = 0
        weights[::3] = -weights[::3].abs()
        weights[1::5] *= 0

    def run(ops, rows, page_entries):
        out = inputs.output(len(rows), case.count, dtype=torch.int32)
        queries, shares = (inputs.per_position(x, rows) for x in (q, weights))
        rope = inputs.rope(case.keys.width // 2, case.keys.width // 4) if case.rotates else None
        ops.select(queries, shares, keys.paged(rows, page_entries), rows, out, rope=rope)
        return out

    def compare(actual, expected):
        """Among hundreds of scores, the last one chosen may be within rounding of the first one left."""
        if case.tied or case.count < 512:
            assert_close(actual, expected, 0)
        for row, wanted in zip(actual.tolist(), expected.tolist(), strict=True):
            chosen = sorted(set(row) - {-1})
            assert row == chosen + [-1] * wanted.count(-1)
            assert len(set(row) - set(wanted)) <= 1

    check_steps(inputs, run, standard_steps(inputs, context_tokens), case.page_sizes, compare)


@on(SINGLE)
def test_select_keeps_nan_rows_in_range(inputs):
    rows = inputs.rows([Run(0, 40, 3), Run(1, 50)])
    stream = Stream(inputs, Cache(32), 64)
    stream.entries[1, ::2] = torch.nan
    keys, q, weights = stream.paged(rows, 16), inputs.normal(4, 8, 32), inputs.normal(4, 8, dtype=F32)
    q[0], weights[2] = torch.nan, torch.nan
    out, expected = (inputs.output(4, 16, dtype=torch.int32) for _ in range(2))
    inputs.ops.select(q, weights, keys, rows, out)
    inputs.reference.select(q, weights, keys, rows, expected)
    assert ((out >= -1) & (out <= rows.positions[:, None])).all()
    assert_close(out[1], expected[1], 0)


@cases(
    toy=(EVERY, (Indexer(8, v41_keys(32), 9), 3)),
    slow_on_hopper=(("emulator",), (Indexer(8, v41_keys(32), 9), 3)),
    more_chosen_than_listed=(TINY, (Indexer(2, Cache(16, stride=2), 40), 2)),
    v41=(REAL, (Indexer(32, v41_keys(128), 512), 1024)),
)
def test_candidates(inputs, case):
    """Small integers sum exactly in any order, so the choices are exactly the reference's, ties included."""
    indexer, num_blocks = case
    context_tokens = inputs.effort.context_tokens
    keys = Stream(inputs, indexer.keys, context_tokens)
    keys.entries = keys.entries.round()
    q = inputs.normal(2, POOL_ROWS, indexer.heads, indexer.keys.width).round()
    weights = inputs.normal(POOL_ROWS, indexer.heads, dtype=F32).round()
    num_confined = min(indexer.count, 8 * num_blocks - 7)

    def run(ops, rows, page_entries):
        storage = keys.paged(rows, page_entries)
        shares = inputs.per_position(weights, rows)
        free, blocks, confined = (
            inputs.output(len(rows), count, dtype=torch.int32) for count in (indexer.count, num_blocks, num_confined)
        )
        ops.select(inputs.per_position(q[0], rows), shares, storage, rows, free, None, Candidates(blocks, 8))
        ops.select(inputs.per_position(q[1], rows), shares, storage, rows, confined, Candidates(blocks, 8))

        live = rows.slots >= 0
        num_visible = (rows.positions + 1) // indexer.keys.stride
        assert torch.equal(blocks.amax(dim=1)[live], (num_visible[live] - 1) // 8)
        assert ((confined[:, :, None] // 8 == blocks[:, None]).any(dim=2) | (confined < 0)).all()
        return torch.cat([free, blocks, confined], dim=1)

    check_steps(inputs, run, standard_steps(inputs, context_tokens), compare=assert_same_bits)
