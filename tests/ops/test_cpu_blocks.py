"""The CPU's kernels for ggml's block types: ggml's values, and the integer reference's bits at every SIMD level."""

import ctypes
import mmap
from dataclasses import replace
from fractions import Fraction
from functools import cache
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.cpu import CpuOps, simd_levels
from lockstep.ops.reference import integer, matrices
from lockstep.ops.reference.blocks import decode_blocks
from lockstep.ops.types import Experts, Matrix
from tests.ops.block_inputs import random_blocks
from tests.ops.checks import assert_close

GGML_SAMPLES = Path(__file__).parents[1] / "toy-models/gguf/block-types.gguf"
every_type = pytest.mark.parametrize("format", BLOCK_TYPES)


@cache
def every_level() -> list[CpuOps]:
    return [CpuOps(2, level) for level in simd_levels()]


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def width_for(format):
    """Two whole segments, and for the small blocks a short one too."""
    return 512 + 96 * (BLOCK_TYPES[format].block_values == 32)


def assert_equal(actual, expected, ops):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: ops.hardware + text)


def linear(ops, x, matrix, **options):
    out = torch.empty(*x.shape[:-1], matrix.n)
    ops.linear(x, ops.pack(matrix), out, **options)
    return out


def gated(gate, up):
    return replace(gate, up=up, gated=True)


@every_type
def test_embeddings_have_ggmls_values(format, generator):
    sample = next(tensor for tensor in GGUFReader(GGML_SAMPLES).tensors if tensor.tensor_type.name == format)
    rounded_by_ggml = Matrix(format=format, n=16, k=512, data=torch.tensor(sample.data))
    for table in (rounded_by_ggml, random_blocks(format, 300, width_for(format), generator)):
        tokens = torch.randperm(table.n, generator=generator)
        for ops in every_level():
            out = torch.empty(table.n, table.k)
            ops.embed(ops.pack(table), tokens.int(), out)
            assert_equal(out, decode_blocks(table.data, format)[tokens], ops)


@every_type
def test_products_have_the_references_bits_at_any_number_of_rows(format, generator):
    matrix = random_blocks(format, 70, width_for(format), generator)
    x = torch.randn(131, matrix.k, generator=generator)
    expected = integer.product(x, matrix)
    assert_close(expected, x @ matrices.dequantize(matrix).T, 2e-2)
    for ops in every_level():
        for num_rows in (*range(1, 10), len(x)):
            assert_equal(linear(ops, x[:num_rows], matrix), expected[:num_rows], ops)


@every_type
def test_a_vocabulary_rounds_its_inputs_twice(format, generator):
    matrix = replace(random_blocks(format, 70, width_for(format), generator), is_vocabulary=True)
    x = torch.randn(131, matrix.k, generator=generator)
    x[:, ::50] *= 30  # Outliers, as a last norm's gains make them.
    codes, scales = integer.round_inputs(x)
    remainder = x - scales.repeat_interleave(integer.INPUT_BLOCK, dim=1) * codes
    expected = integer.product(x, matrix) + integer.product(remainder, matrix)
    assert_close(expected, x @ matrices.dequantize(matrix).T, 2e-4)
    for ops in every_level():
        for num_rows in (*range(1, 10), len(x)):
            assert_equal(linear(ops, x[:num_rows], matrix), expected[:num_rows], ops)


@every_type
def test_float32_products_round_nothing(format, generator):
    matrix = replace(random_blocks(format, 70, width_for(format), generator), rounds_inputs=False)
    dense = Matrix(format="dense", n=matrix.n, k=matrix.k, data=matrices.dequantize(matrix))
    x = torch.randn(9, matrix.k, generator=generator)
    for ops in every_level():
        assert_equal(linear(ops, x, matrix), linear(ops, x, dense), ops)


@pytest.mark.parametrize("format", ["Q8_0", "IQ4_NL", "Q5_1", "Q6_K", "IQ3_XXS", "MXFP4"])
def test_extreme_inputs_and_scales(format, generator):
    matrix = random_blocks(format, 32, 256, generator)
    if format == "MXFP4":
        matrix.data[:4, ::17] = torch.tensor([[0], [1], [2], [200]])
    if format == "Q8_0":
        matrix.data.view(32, 8, 34)[0, :, 2:] = 0x80
    x = torch.randn(9, 256, generator=generator)
    x[0] = 0
    x[1] *= 1e-40
    x[2] *= 1e30
    x[3] = x[3].sign()  # The largest codes, whose products could saturate.
    x[4] = -1
    x[5] = torch.arange(256) % 32 + 0.5  # Ties.
    x[5, ::32] = 127
    x[6, 40] = torch.nan
    x[7, 255] = -torch.inf
    expected = integer.product(x, matrix)
    assert expected[6:8].isnan().all()
    for ops in every_level():
        assert_equal(linear(ops, x, matrix), expected, ops)
        assert_equal(torch.cat([linear(ops, row[None], matrix) for row in x]), expected, ops)


def test_a_matrix_for_each_head_with_a_bias(generator):
    matrix = random_blocks("Q5_0", 40, 64, generator, groups=3)
    x = torch.randn(5, 3, 64, generator=generator)
    bias = torch.randn(40, generator=generator)
    heads = [replace(matrix, groups=1, data=data) for data in matrix.data.chunk(3)]
    products = torch.stack([integer.product(x[:, index], head) for index, head in enumerate(heads)], dim=1)
    for ops in every_level():
        assert_equal(linear(ops, x, matrix, bias=bias, scale=0.3), (products + bias) * 0.3, ops)


@pytest.mark.parametrize(
    ("gate", "up", "down", "limit"), [("IQ2_XXS", "Q4_K", "Q2_K", None), ("MXFP4", "Q8_0", "IQ3_XXS", 0.5)]
)
def test_experts_have_the_references_bits(gate, up, down, limit, generator):
    gate_ups = [gated(*(random_blocks(format, 256, 256, generator) for format in (gate, up))) for _ in range(4)]
    downs = [random_blocks(down, 72, 256, generator) for _ in range(4)]
    x = torch.randn(11, 256, generator=generator) * torch.logspace(-1, 3, 11)[:, None]
    ids = torch.stack([torch.randperm(5, generator=generator)[:3] - 1 for _ in x]).int()
    weights = torch.rand(ids.shape, generator=generator)
    add = torch.randn(len(x), 72, generator=generator)
    expected = integer.experts(x, Experts.of(gate_ups, downs), ids, weights, add, limit)
    for ops in every_level():
        experts = Experts.of([ops.pack(matrix) for matrix in gate_ups], [ops.pack(matrix) for matrix in downs])
        for rows in (slice(None), slice(3, 4)):
            out = torch.empty_like(add[rows])
            ops.experts(x[rows], experts, ids[rows], weights[rows], out, add[rows], limit)
            assert_equal(out, expected[rows], ops)


@pytest.mark.parametrize("dense_part", ["gate", "up"])
def test_one_half_of_a_gated_matrix_may_be_dense(dense_part, generator):
    blocks = random_blocks("Q4_0", 40, 64, generator)
    dense = Matrix(format="dense", n=40, k=64, data=torch.randn(40, 64, generator=generator).bfloat16())
    gate, up = (dense, blocks) if dense_part == "gate" else (blocks, dense)
    down = Matrix(format="dense", n=40, k=40, data=torch.eye(40))
    x = torch.randn(3, 64, generator=generator)
    for ops in every_level():
        expected = integer.swiglu(linear(ops, x, gate), linear(ops, x, up))
        gate_up = ops.pack(gated(gate, up))
        out = torch.empty(3, 40)
        ops.gated_linear(x, gate_up, out)
        assert_equal(out, expected, ops)
        experts = Experts.of([gate_up], [ops.pack(down)])
        ops.experts(x, experts, torch.zeros(3, 1, dtype=torch.int32), torch.ones(3, 1), out.zero_())
        assert_equal(out, expected, ops)


@every_type
def test_blocks_are_read_in_place_and_nothing_around_them(format, generator):
    """The matrix touches a page that may not be read, first at its start and then at its end."""
    size = 8 * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for guard in (0, size + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + guard), mmap.PAGESIZE, 0) == 0
    readable = memory[mmap.PAGESIZE : -mmap.PAGESIZE]
    x = torch.randn(2, 256, generator=generator)
    for n in (32, 33):
        matrix = random_blocks(format, n, 256, generator)
        expected = integer.product(x, matrix)
        for place in (readable[: matrix.nbytes], readable[-matrix.nbytes :]):
            mapped = replace(matrix, data=place.view(n, -1).copy_(matrix.data))
            for ops in every_level():
                assert ops.pack(mapped).data.data_ptr() == place.data_ptr()
                assert_equal(linear(ops, x, mapped), expected, ops)
                assert_equal(linear(ops, x[:1], mapped), expected[:1], ops)


def test_blocks_that_do_not_fit_their_shape_are_refused(generator):
    ops = every_level()[0]
    matrix = random_blocks("Q4_K", 8, 256, generator)
    with pytest.raises(ValueError, match="whole blocks"):
        linear(ops, torch.zeros(1, 128), replace(matrix, k=128))
    with pytest.raises(ValueError, match="of the size that its matrix's shape implies"):
        linear(ops, torch.zeros(1, 256), replace(matrix, format="Q5_K"))
    with pytest.raises(ValueError, match="a gate and its up projection do not match"):
        ops.gated_linear(
            torch.zeros(1, 256), gated(matrix, random_blocks("Q4_K", 9, 256, generator)), torch.zeros(1, 8)
        )


def test_a_multiply_add_rounds_once():
    """Float64 would round this sum to a tie between two float32 values, and then to the wrong one."""
    a = 1 + 2.0**-23
    b = 2.0**-24 - 2.0**-47
    c = 1 + 2.0**-23
    assert Fraction(a) * Fraction(b) < Fraction(2.0**-24)
    assert torch.tensor(a * b + c).item() != c
    assert integer.fma(torch.tensor([a]), b, c).item() == c
    # The CPU adds an expert's weighted output to those before it in the same way.
    gate_up = Matrix(format="dense", n=1, k=1, groups=2, data=torch.tensor([[128.0], [2.0**-7]]))
    down = Matrix(format="dense", n=1, k=1, data=torch.tensor([[a]]))
    for ops in every_level():
        experts = Experts.of([ops.pack(gate_up)] * 2, [ops.pack(down)] * 2)
        out = torch.empty(1, 1)
        ops.experts(torch.ones(1, 1), experts, torch.tensor([[0, 1]]).int(), torch.tensor([[1, b]]), out)
        assert out.item() == c, ops.hardware


def test_the_references_exponential_is_within_two_ulps():
    x = torch.linspace(-87, 88, 100_001)
    torch.testing.assert_close(integer.exp(x).double(), x.double().exp(), rtol=2.0**-22, atol=0)
