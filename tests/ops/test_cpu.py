"""What only the native back end has: SIMD levels, threads, narrowing by hand, and checks of its arguments."""

import ctypes
import gc
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from lockstep.ops.cpu import CpuOps, _native, simd_levels
from lockstep.ops.cpu.memory import Arena
from lockstep.ops.reference import matrices, paged
from lockstep.ops.types import Experts, Matrix
from tests.ops.checks import TOLERANCE, assert_close, assert_same_bits, check_rows
from tests.ops.inputs import BACK_ENDS, BF16, F16, F32, FP8, Cache, Inputs, Run, Stream, Weight

levels = pytest.mark.parametrize("level", simd_levels())
IN_INTEGERS = [Weight(format, 70, 96, rounds_inputs=True) for format in ("int8", "mxfp4")]


def inputs_for(num_threads: int = 2, level: str | None = None) -> Inputs:
    return Inputs(CpuOps(num_threads, level), BACK_ENDS["native"].effort)


@pytest.mark.skipif(not _native.has_fast_bfloat16(), reason="needs an AMD processor with AVX-512")
@pytest.mark.parametrize("k", [33, 576])
def test_a_bfloat16_models_wide_matrices_round_their_inputs(k):
    ops = CpuOps(2, dtype=BF16)
    assert ops.hardware == "avx512_bf16"  # Which is part of the fingerprint.
    x = torch.randn(37, k)
    for n, seen in (520, x.bfloat16().float()), (64, x):
        data = torch.randn(n, k).bfloat16()
        weight = ops.pack(Matrix(format="dense", n=n, k=k, data=data))
        out = torch.empty(len(x), n)
        ops.linear(x, weight, out)
        assert_close(out, seen @ data.float().T, TOLERANCE[F32])
        for num_rows in 1, 4, 9:
            part = torch.empty(num_rows, n)
            ops.linear(x[-num_rows:], weight, part)
            assert_same_bits(part, out[-num_rows:])


def shared_work(inputs: Inputs) -> list[torch.Tensor]:
    """The results of the ops that divide a row's work among threads, at sizes that they do divide."""
    ops, results = inputs.ops, []

    def output(*shape, dtype=None):
        results.append(inputs.output(*shape, dtype=dtype))
        return results[-1]

    gate_up = [inputs.matrix(Weight("fp8", 200, 192, groups=2))[ops.layout] for _ in range(4)]
    down = [inputs.matrix(Weight("dense", 192, 200))[ops.layout] for _ in range(4)]
    experts, stream = Experts.of(gate_up, down), Stream(inputs, Cache(128), 1200)
    for run in (Run(0, 1100), Run(0, 1022, 4), Run(0, 600, 600)):
        rows, count = inputs.rows([run]), run.num_rows
        x, q, cache = inputs.normal(count, 192), inputs.normal(count, 6, 128), stream.paged(rows, 16)
        ops.linear(x, gate_up[0], output(count, 400))
        ops.gated_linear(x, gate_up[0], output(count, 200))
        ops.experts(x, experts, inputs.distinct(4, count, 3), inputs.normal(count, 3), output(count, 192))
        ops.attention(q[:, :, :64], cache, cache, rows, 0.2, output(count, 6, 64))
        ops.latent_attention(q, cache, rows, 0.2, output(count, 6, 96))
        ops.select(q, inputs.normal(count, 6), cache, rows, output(count, 40, dtype=torch.int32))
    return results


@levels
def test_any_number_of_threads_gives_the_same_bits(level):
    alone = shared_work(inputs_for(1, level))
    assert all(result.isfinite().all() for result in alone)
    for num_threads in (2, 3, 16):
        for actual, expected in zip(shared_work(inputs_for(num_threads, level)), alone, strict=True):
            assert_same_bits(actual, expected, f"{num_threads} threads")


@levels
@pytest.mark.parametrize(
    "weight",
    [Weight("dense", 70, 45), Weight("fp8", 70, 200), Weight("int8", 70, 44), Weight("mxfp4", 70, 96), *IN_INTEGERS],
)
def test_every_height_of_tile_and_block_gives_the_same_bits(level, weight):
    inputs = inputs_for(level=level)
    matrix, x = inputs.matrix(weight)[inputs.ops.layout], inputs.normal(300, weight.k)
    inputs.ops.linear(x, matrix, whole := torch.empty(300, 70))
    for count in (*range(1, 42), 80, 81, 96, 97, 128, 129):
        inputs.ops.linear(x[:count], matrix, out := torch.empty(count, 70))
        assert_same_bits(out, whole[:count], f"{count} rows")


@levels
@pytest.mark.parametrize("weight", IN_INTEGERS)
def test_a_rounded_input_is_within_a_step_of_its_block(level, weight):
    inputs = inputs_for(level=level)
    matrix = inputs.matrix(replace(weight, groups=2))
    x = inputs.normal(40, 2, 3, 32) * 2 ** inputs.uniform(-40, 40, 40, 2, 3, 1)
    x[0], x[1], x[2] = 0, 1 - 2**-24, 2**-24 - 1  # The last two round up to the next power of two.
    x[3, :, 1, 5], x[4, :, 2, 31] = math.nan, -math.inf
    inputs.ops.linear(x.flatten(2), matrix[inputs.ops.layout], out := torch.empty(40, 2, 70))
    values = matrices.dequantize(matrix["rows"]).view(2, 70, 3, 32).double()
    errors = (out - torch.einsum("rgbk,gnbk->rgn", x.double(), values)).abs()
    bounds = torch.einsum("rgb,gnbk->rgn", x.abs().amax(dim=3).double() * 2**-15, values.abs())
    assert (errors <= bounds).flatten(1).all(dim=1).tolist() == [row not in (3, 4) for row in range(40)]
    assert not out[3:5].isfinite().any()


@levels
@pytest.mark.parametrize("format", ["int8", "mxfp4"])
def test_experts_in_integers(level, format):
    inputs = inputs_for(3, level)
    gate_up = [inputs.matrix(Weight(format, 64, 160, groups=2, rounds_inputs=True)) for _ in range(4)]
    down = [inputs.matrix(Weight(format, 160, 64, rounds_inputs=True)) for _ in range(4)]
    x, ids, weights = inputs.normal(70, 160), inputs.distinct(4, 70, 3), inputs.normal(70, 3)

    def run(ops, index):
        experts = Experts.of(*([matrix[ops.layout] for matrix in part] for part in (gate_up, down)))
        ops.experts(inputs.take(x, index), experts, ids[index], weights[index], out := inputs.output(len(index), 160))
        return out

    check_rows(inputs, run, 70, 2**-12)  # Three products, each of inputs that keep 14 or 15 bits of their block's peak.


@levels
def test_every_stored_weight_is_read_exactly(level):
    ops = CpuOps(1, level)
    halves, codes = torch.arange(-(2**15), 2**15).short().view(-1, 32), torch.arange(256).byte().view(-1, 32)
    scales = torch.tensor([0, 1, 100, 127, 128, 200, 251, 252], dtype=torch.uint8).repeat(2)[:, None]
    for matrix in (
        Matrix(format="dense", n=2048, k=32, data=halves.view(BF16).nan_to_num()),
        Matrix(format="dense", n=2048, k=32, data=halves.view(F16).nan_to_num()),
        Matrix(
            format="fp8",
            n=8,
            k=32,
            data=codes.masked_fill(codes & 127 == 127, 0).view(FP8),
            scales=torch.tensor([[0.3, 7e-5]]),
            block=(16, 16),
        ),
        Matrix(format="mxfp4", n=16, k=32, data=codes.view(16, 16), scales=scales),
    ):
        ops.linear(torch.eye(32), ops.pack(matrix), out := torch.empty(32, matrix.n))
        assert torch.equal(out.T, matrices.dequantize(matrix))


@levels
@pytest.mark.parametrize("cache", [Cache(64, dtype=BF16), Cache(64, dtype=F16), Cache(65, 64)])
def test_the_cache_rounds_as_pytorch_does(level, cache):
    inputs = inputs_for(level=level)
    # Every tie of every narrow format, with its two neighbours.
    ties = (torch.arange(2**20) << 12).int()
    values = torch.cat([ties - 1, ties, ties + 1]).view(F32)
    values = values[values.abs() <= 448] if cache.fp8_channels else values[~values.isnan()]
    x = values[: len(values) // cache.width * cache.width].view(-1, 1, cache.width).clone()
    if cache.fp8_channels:
        x[::2, 0, 0] = 448  # Under a scale of 1, small values become subnormal.
    actual = inputs.blank(cache, len(x), 4096, fill=0)
    expected = replace(
        actual,
        **{name: part.clone() for name in ("data", "codes", "scales") if (part := getattr(actual, name)) is not None},
    )
    rows = inputs.rows([Run(0, 0, len(x))])
    inputs.ops.store(x, actual, rows)
    paged.write(expected, rows.slots, rows.positions, x[:, 0])
    assert_same_bits(paged.read(actual, 0, rows.positions), paged.read(expected, 0, rows.positions))


@levels
def test_the_exponential_is_accurate_over_its_whole_range(level):
    ops, x = CpuOps(1, level), torch.linspace(-87, 100, 100_001)[:, None]
    gate_up = ops.pack(Matrix(format="dense", n=1, k=2, groups=2, data=torch.eye(2)))
    ops.gated_linear(torch.cat([x, torch.ones_like(x)], dim=1), gate_up, out := torch.empty_like(x))
    torch.testing.assert_close(out.double(), torch.nn.functional.silu(x.double()), rtol=4 * 2**-23, atol=0)


def test_the_callers_handling_of_subnormals_changes_nothing():
    ops, out = CpuOps(2), torch.empty(4, 4096)
    matrix, x = ops.pack(Matrix(format="dense", n=4096, k=16, data=torch.ones(4096, 16))), torch.full((4, 16), 2**-140)
    torch.set_flush_denormal(True)
    try:
        ops.linear(x, matrix, out)
    finally:
        torch.set_flush_denormal(False)
    assert (out == 2**-136).all()


def test_threads_may_call_ops_at_once():
    inputs = inputs_for(4)
    matrix, xs = inputs.matrix(Weight("dense", 512, 128))[inputs.ops.layout], inputs.normal(2000, 1, 128)
    inputs.ops.linear(xs[:, 0], matrix, expected := torch.empty(2000, 512))
    outs = torch.full((2000, 1, 512), math.nan)
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda x, out: inputs.ops.linear(x, matrix, out), xs, outs))
    assert_same_bits(outs[:, 0], expected)


def test_a_recording_keeps_its_tensors_alive():
    ops, out = CpuOps(2), torch.zeros(1, 4096)

    def work():
        weight = Matrix(format="dense", n=4096, k=4096, data=torch.ones(4096, 4096))
        ops.linear(torch.ones(1, 4096), ops.pack(weight), out)

    replay = ops.record(work)
    gc.collect()
    replay()
    assert (out == 4096).all()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is sure to zero the pages that it takes back")
def test_the_arena_gives_back_a_tensors_pages_after_its_last_view_and_no_others():
    arena = Arena()
    before, freed, after = (arena.empty(5000).fill_(7) for _ in range(3))
    memory, view = (ctypes.c_uint8 * 5000).from_address(freed.data_ptr()), freed[10:20]
    del freed
    assert set(memory) == {7}
    del view
    assert set(memory) == {0}
    assert set(before.tolist() + after.tolist()) == {7}


def test_a_replay_can_be_recorded_and_a_failed_recording_ends():
    ops, x, y = CpuOps(1), torch.ones(1, 1), torch.zeros(1, 1)
    triple = ops.pack(Matrix(format="dense", n=1, k=1, data=torch.tensor([[3.0]])))

    def work():
        ops.linear(x, triple, y)
        ops.run_torch(lambda: x.add_(y))

    with pytest.raises(RuntimeError, match="inside another"):
        ops.record(lambda: ops.record(work))
    work()
    once = ops.record(work)
    twice = ops.record(lambda: (once(), once()))
    assert x.item() == 4
    twice()
    assert x.item() == 64


def test_bad_arguments_are_named():
    inputs = inputs_for()
    ops, matrix = inputs.ops, inputs.matrix(Weight("dense", 48, 32))
    x, packed, out = torch.zeros(2, 32), matrix[ops.layout], torch.zeros(2, 48)
    for message, call in {
        "'rows' layout: pack it first": lambda: ops.linear(x, matrix["rows"], out),
        "not one in 'panels'": lambda: ops.pack(packed),
        "x must be a torch.float32": lambda: ops.linear(x.bfloat16(), packed, out),
        r"out must .* shape \[2, 48\]": lambda: ops.linear(x, packed, out[:1]),
        "contiguous last axis": lambda: ops.linear(torch.zeros(32, 2).T, packed, out),
        "size that its matrix's shape implies": lambda: ops.linear(x, replace(packed, data=packed.data[:, :-1]), out),
        "SIMD level 'mmx'": lambda: CpuOps(1, "mmx"),
        "at least one thread": lambda: CpuOps(0),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_an_index_out_of_range_raises_from_any_thread_and_leaves_the_pool_working():
    inputs = inputs_for(4)
    table, out = inputs.matrix(Weight("dense", 48, 512)), torch.empty(48, 512)
    tokens = torch.arange(48, dtype=torch.int32)
    with pytest.raises(IndexError, match="token 48"):
        inputs.ops.embed(table[inputs.ops.layout], tokens + 1, out)
    inputs.ops.embed(table[inputs.ops.layout], tokens, out)
    assert torch.equal(out, table["rows"].data.float())
