"""Norms, ropes, cache writes and hyper-connections."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch

from lockstep.ops.reference import paged
from lockstep.ops.types import HyperWeights
from tests.ops.checks import (
    CPU,
    EVERY,
    REAL,
    SINGLE,
    SMALL,
    TINY,
    TOLERANCE,
    assert_close,
    assert_same_bits,
    cases,
    check_rows,
    check_steps,
    differing_rows,
    on,
    standard_steps,
)
from tests.ops.inputs import F16, F32, FP8, Cache, Run, Stream, fp8_keys, v41_entries, v41_keys, v41_window


@cases(
    plain=(EVERY, (48, None, None)),
    from_f32=(SINGLE, (320, F32, None)),
    residual=((*EVERY, "emulator"), (192, F32, 0.25)),
    odd=(CPU, (21, F32, 1.0)),
    v3_query=(REAL, (1536, None, None)),
    v3_residual=(SMALL, (7168, F32, 1.0)),
    lite_residual=(REAL, (2560, F32, 0.25)),
)
def test_rms_norm(inputs, case):
    width, dtype, add_scale = case
    num_rows, norm = inputs.effort.num_rows, inputs.norm(width)
    x, add = inputs.normal(num_rows, width, dtype=dtype), inputs.normal(num_rows, width)

    def run(ops, index):
        residual, out = inputs.take(x, index), inputs.output(len(index), width)
        if add_scale is None:
            ops.rms_norm(residual, norm, out)
        else:
            ops.rms_norm(residual, norm, out, inputs.take(add, index), add_scale)
        return out, residual

    check_rows(inputs, run, num_rows)


@dataclass(frozen=True)
class Heads:
    """A row's shape, and the arguments of `Inputs.rope` and `Inputs.norm`."""

    count: int
    channels: int
    rope: dict = field(default_factory=dict)
    norm: dict = field(default_factory=dict)

    def treatment(self, inputs):
        return {
            "rope": inputs.rope(**self.rope) if self.rope else None,
            "norm": inputs.norm(**self.norm) if self.norm else None,
        }


HALVES = {"start": 0, "interleaved": False}
TOY_LATENT = Heads(1, 144, {"start": 128, "pairs": 8}, {"width": 128})
TOY_INDEXER = Heads(1, 32, {**HALVES, "pairs": 8}, {"width": 32, "bias": True})
LATENT = Heads(1, 576, {"start": 512, "pairs": 32, "magnitude": 1.2}, {"width": 512})


@cases(
    interleaved=(EVERY, (Heads(3, 48, {"start": 32, "pairs": 8, "magnitude": 1.2}), False)),
    halves_in_place=(SINGLE, (Heads(2, 64, {**HALVES, "pairs": 32}, {"width": 64}), True)),
    layer_norm=(TINY, (TOY_INDEXER, False)),
    middle_turned_back=(TINY, (Heads(5, 40, {"start": 10, "pairs": 6, "sign": -1}, {"width": 20}), True)),
    v3=(REAL, (Heads(128, 192, {"start": 128, "pairs": 32}), False)),
    v4=(SMALL, (Heads(64, 512, {"start": 448, "pairs": 32}, {"width": 512, "weight": False}), True)),
)
def test_rotate(inputs, case):
    heads, in_place = case
    num_rows, treatment = inputs.effort.num_rows, heads.treatment(inputs)
    x, positions = inputs.normal(num_rows, heads.count, heads.channels) + 0.5, inputs.integers(0, 2**20, num_rows)
    positions[::2] %= 100

    def run(ops, index):
        source = inputs.take(x, index)
        out = source if in_place else inputs.output(*source.shape)
        ops.rotate(source, treatment["rope"], inputs.lone_rows(index, positions), out, treatment["norm"])
        return out

    check_rows(inputs, run, num_rows)


def written(inputs, cache, context_tokens, rows, page_entries, write):
    """The entry that `write(storage)` leaves for each row, or zeros if none is due. No other cell may change."""
    storage = inputs.blank(cache, context_tokens, page_entries, fill=7)  # Not NaN, which is what padding would write
    parts = [part for part in storage.parts if part.numel()]
    before = [part.clone() for part in parts]
    write(storage)
    due = (rows.slots >= 0) & ((rows.positions + 1) % cache.stride == 0)
    slots, entries = rows.slots[due], rows.positions[due] // cache.stride
    cells = storage.table[slots, entries // page_entries] * page_entries + entries % page_entries
    for part, old in zip(parts, before, strict=True):
        assert set(differing_rows(part.flatten(0, 1), old.flatten(0, 1)).nonzero().flatten().tolist()) <= set(
            cells.tolist()
        )
    out = torch.zeros(len(rows), cache.width, device=inputs.device)
    out[due] = paged.read(storage, slots, entries)
    return out


def close_as_stored(inputs, cache):
    dtype = FP8 if cache.fp8_channels else F32 if cache.dtype == F32 else inputs.stored(cache.dtype)
    return partial(assert_close, tolerance=TOLERANCE[dtype])


@cases(
    values=(EVERY, (Heads(3, 16), Cache(48), None)),
    keys=(SINGLE, (Heads(3, 64, {**HALVES, "pairs": 32}, {"width": 64}), Cache(192, dtype=F16), None)),
    raw=(SINGLE, (Heads(1, 320), Cache(320, dtype=F32), F32)),
    latent=(CPU, (TOY_LATENT, Cache(144, dtype=F32), None)),
    latent_fp8=(EVERY, (TOY_LATENT, Cache(144, 128), None)),
    all_fp8=(SINGLE, (TOY_INDEXER, Cache(32, 32), F32)),
    index_keys=(EVERY, (TOY_INDEXER, fp8_keys(32), F32)),
    short_fp8_group=(TINY, (Heads(1, 128), Cache(128, 112), F32)),
    v3=(REAL, (LATENT, Cache(576), None)),
    v3_fp8=(SMALL, (LATENT, Cache(576, 512), None)),
    fp8_in_32s=(SINGLE, (Heads(1, 64), v41_window(64), F32)),
    pairs=(EVERY, (TOY_LATENT, Cache(144, stride=2), F32)),
    fp4_entries=(EVERY, (Heads(1, 96), v41_entries(96, 2), F32)),
    fp4_keys=(EVERY, (Heads(1, 32), v41_keys(32), F32)),
    v41_entries=(SMALL, (Heads(1, 512), v41_entries(512, 2), F32)),
    gqa=(REAL, (Heads(8, 128, {**HALVES, "pairs": 64}), Cache(1024), None)),
)
def test_store(inputs, case):
    heads, cache, dtype = case
    context_tokens, treatment = inputs.effort.context_tokens, heads.treatment(inputs)
    pool = inputs.normal(257, heads.count, heads.channels, dtype=dtype) + 0.5

    def run(ops, rows, page_entries):
        write = partial(ops.store, inputs.per_position(pool, rows), rows=rows, **treatment)
        return written(inputs, cache, context_tokens, rows, page_entries, write)

    compare = close_as_stored(inputs, cache) if heads.rope or heads.norm else assert_same_bits
    check_steps(inputs, run, standard_steps(inputs, context_tokens), (16, 1, 48), compare)


@on(SINGLE)
def test_store_rounds_to_fp8_exactly(inputs):
    """Maxima at and beside the change of scale, under its floor, and values halfway between codes."""
    codes = torch.arange(127, device=inputs.device).to(torch.uint8).view(FP8).float()
    halfway = (codes[:-1] + codes[1:]) / 2
    x = torch.cat([halfway[:63], codes[-1:], -halfway[63:], codes[-1:]]).repeat(6, 1)
    x *= inputs.tensor([1, 1 + 2**-23, 1 - 2**-23, 2**-12, 1e-9, 0], F32)[:, None]
    rows = inputs.rows([Run(0, 0, len(x))])
    actual, expected = (
        written(inputs, Cache(128, 128), 16, rows, 16, partial(ops.store, x[:, None], rows=rows))
        for ops in (inputs.ops, inputs.reference)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@cases(
    overlapping=(EVERY, (Cache(64, stride=4), True, 8)),
    separate_fp8=(SINGLE, (Cache(64, 48, stride=2), False, 8)),
    overlapping_f32=(CPU, (Cache(48, stride=4, dtype=F32), True, 4)),
    ratio_128=(CPU, (Cache(64, stride=128, dtype=F32), False, 8)),
    long_pool=(SINGLE, (Cache(160, stride=16), False, 8)),
    v4_ratio_4=(REAL, (Cache(512, 448, stride=4), True, 32)),
    v4_ratio_128=(REAL, (Cache(512, stride=128), False, 32)),
    index_keys=(SINGLE, (fp8_keys(32, stride=4), True, 8)),
    v4_indexer=(SMALL, (fp8_keys(128, stride=4), True, 32)),
)
def test_compress(inputs, case):
    cache, overlap, pairs = case
    context_tokens, groups = inputs.effort.context_tokens, 2 if overlap else 1
    raw = Stream(inputs, Cache(2 * groups * cache.width, dtype=F32), context_tokens)
    ape = inputs.normal(cache.stride, groups * cache.width, dtype=F32)
    norm, rope = inputs.norm(cache.width), inputs.rope(cache.width - 2 * pairs, pairs)

    def run(ops, rows, page_entries):
        if ops is inputs.reference:  # It is given single rows out of the runs, and so reads all others from the cache.
            rows = replace(rows, offsets=torch.zeros_like(rows.offsets))
        run_starts = rows.positions - rows.offsets
        recent = raw.paged(rows, page_entries, starts=rows.positions + 1 - groups * cache.stride, stops=run_starts)
        x = raw.entries[rows.slots % 2, rows.positions]
        write = partial(ops.compress, x, recent, ape, norm, rope, rows=rows)
        entries = written(inputs, cache, context_tokens, rows, page_entries, write)
        live = rows.slots >= 0
        assert torch.equal(paged.read(recent, rows.slots[live], rows.positions[live]), x[live])
        return entries

    steps = [
        *standard_steps(inputs, context_tokens),
        [Run(1, cache.stride - 1)],
    ]  # The first group has no previous one.
    check_steps(inputs, run, steps, (16, 1, 48), close_as_stored(inputs, cache))


@cases(overlapping=(EVERY, Cache(64, stride=4)), v4=(SMALL, Cache(512, 448, stride=4)))
def test_compress_keeps_only_the_rows_that_have_a_page(inputs, case):
    raw = Stream(inputs, Cache(4 * case.width, dtype=F32), 16)
    ape, norm, rope = inputs.normal(4, 2 * case.width, dtype=F32), inputs.norm(case.width), inputs.rope(0, 8)
    rows, x = inputs.rows([Run(0, 0, 16)]), raw.entries[0]

    def compress(recent):
        return written(inputs, case, 16, rows, 4, partial(inputs.ops.compress, x, recent, ape, norm, rope, rows=rows))

    every_row, last_page = (inputs.blank(raw.cache, 16, 4, fill=7) for _ in range(2))
    last_page.table[0, :3] = -1
    assert torch.equal(compress(last_page), compress(every_row))
    assert torch.equal(paged.read(last_page, 0, rows.positions[12:]), x[12:])
    assert (last_page.data != 7).any(dim=2).sum() == 4


@cases(ragged=(EVERY, 48), v41=(SMALL, 512))
def test_pool_pairs(inputs, case):
    context_tokens = inputs.effort.context_tokens
    raw = Stream(inputs, Cache(2 * case, dtype=F32), context_tokens)

    def run(ops, rows, page_entries):
        if ops is inputs.reference:  # It is given single rows out of the runs.
            rows = replace(rows, offsets=torch.zeros_like(rows.offsets))
        recent = raw.paged(rows, page_entries, starts=rows.positions - 1, stops=rows.positions - rows.offsets)
        x = raw.entries[rows.slots % 2, rows.positions]
        out = inputs.output(len(rows), case, dtype=F32)
        ops.pool_pairs(x, recent, rows, out)
        live = rows.slots >= 0
        assert torch.equal(paged.read(recent, rows.slots[live], rows.positions[live]), x[live])
        return out

    check_steps(inputs, run, [*standard_steps(inputs, context_tokens), [Run(1, 1)]], (16, 1, 48))


def hyper_weights(inputs, hidden, num_outputs, iterations):
    return HyperWeights(
        fn=inputs.normal(num_outputs, 4 * hidden, std=(4 * hidden) ** -0.5, dtype=F32),
        base=inputs.normal(num_outputs, dtype=F32),
        scale=inputs.uniform(0.5, 1.5, 1 if num_outputs == 4 else 3),
        norm_eps=0.1,
        eps=0.01,
        iterations=iterations,
    )


@cases(layer=(EVERY, (48, 24)), head=(SINGLE, (48, 4)), v4=(SMALL, (4096, 24)), v4_head=(REAL, (4096, 4)))
def test_hyper_read(inputs, case):
    hidden, num_outputs = case
    num_rows = inputs.effort.num_rows
    streams = inputs.normal(num_rows, 4, hidden, std=2, dtype=F32)
    weights = hyper_weights(inputs, hidden, num_outputs, 3)

    def run(ops, index):
        out = inputs.output(len(index), hidden, dtype=F32)
        ops.hyper_read(inputs.take(streams, index), weights, out)
        return out

    check_rows(inputs, run, num_rows)


@cases(
    ragged=((*EVERY, "emulator"), (48, 3, True)),
    one_iteration=(CPU, (320, 1, False)),
    two_slices=(("emulator",), (528, 3, False)),
    v4=(SMALL, (4096, 20, False)),
    v4_pro=(REAL, (7168, 20, False)),
    v41=(REAL, (5120, 20, True)),
)
def test_hyper_mix(inputs, case):
    hidden, iterations, gives_pre = case
    num_rows = inputs.effort.num_rows
    streams = inputs.normal(num_rows, 4, hidden, std=2, dtype=F32)
    weights = hyper_weights(inputs, hidden, 24, iterations)

    def run(ops, index):
        mix = inputs.output(len(index), 20, dtype=F32)
        pre = [mix.new_empty(len(index), 4)] if gives_pre else []
        ops.hyper_mix(inputs.take(streams, index), weights, mix, *pre)
        return mix, *pre

    check_rows(inputs, run, num_rows)


@cases(
    ragged=((*EVERY, "emulator"), (48, True, 24)),
    head=((*TINY, "emulator"), (48, False, 4)),
    shifted=((*EVERY, "emulator"), (48, True, None)),
    v4=(SMALL, (4096, True, 24)),
    v4_pro=(REAL, (7168, True, 24)),
    v41=(SMALL, (5120, True, None)),
)
def test_hyper_step(inputs, case):
    hidden, updates, num_outputs = case
    num_rows = inputs.effort.num_rows
    weights = num_outputs and hyper_weights(inputs, hidden, num_outputs, 3)
    given_pre = inputs.uniform(0, 1, num_rows, 4)
    norm = inputs.norm(hidden)
    parts = (
        inputs.normal(num_rows, 4, hidden, dtype=F32),
        inputs.normal(num_rows, hidden),
        inputs.uniform(0, 1, num_rows, 20),
    )

    def run(ops, index, *, writes_apart=False):
        streams, update, mix = (inputs.take(part, index) for part in parts)
        out = inputs.output(len(index), hidden)
        if writes_apart:
            ops.hyper_write(streams, update, mix)
        if writes_apart or not updates:
            update = None
        ops.hyper_step(streams, update, mix, weights or given_pre[index], norm, out)
        return streams, out

    check_rows(inputs, run, num_rows)
    if updates:  # A drafter's tap has the write done apart, which must not show.
        every = torch.arange(num_rows, device=inputs.device)
        for apart, together in zip(run(inputs.ops, every, writes_apart=True), run(inputs.ops, every), strict=True):
            assert_same_bits(apart, together)


@cases(ragged=(EVERY, 48), v4=(SMALL, 4096))
def test_hyper_write(inputs, case):
    num_rows = inputs.effort.num_rows
    parts = (
        inputs.normal(num_rows, 4, case, dtype=F32),
        inputs.normal(num_rows, case),
        inputs.uniform(0, 1, num_rows, 20),
    )

    def run(ops, index):
        streams, update, mix = (inputs.take(part, index) for part in parts)
        ops.hyper_write(streams, update, mix)
        return streams

    check_rows(inputs, run, num_rows)
