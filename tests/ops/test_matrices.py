"""Embeddings and matrix products."""

from dataclasses import dataclass, replace

import pytest
import torch

from lockstep.ops.reference.matrices import dequantize
from lockstep.ops.types import Matrix
from tests.ops.checks import CPU, EVERY, REAL, SINGLE, SMALL, TINY, TOLERANCE, cases, check_rows, on
from tests.ops.inputs import F16, F32, FP8, Weight


@cases(
    ragged=(EVERY, (Weight("dense", 50, 48), 1.0)),
    scaled_f16=(TINY, (Weight("dense", 37, 16, dtype=F16), 12.0)),
    f32=(CPU, (Weight("dense", 768, 320, dtype=F32), 0.5)),
    int8=(SINGLE, (Weight("int8", 50, 200), 3.0)),
    v3=(REAL, (Weight("dense", 129280, 7168), 2.0)),
)
def test_embed(inputs, case):
    weight, scale = case
    num_rows = inputs.effort.num_rows
    table, tokens = inputs.matrix(weight), inputs.integers(0, weight.n, num_rows)
    tokens[0], tokens[-1] = weight.n - 1, 0

    def run(ops, index):
        out = inputs.output(len(index), weight.k, dtype=F32)
        ops.embed(table[ops.layout], tokens[index], out, scale)
        return out

    check_rows(inputs, run, num_rows)


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: bool = False
    scale: float = 1.0
    out: torch.dtype | None = None


@cases(
    dense=(EVERY, Linear(Weight("dense", 40, 48), bias=True, scale=0.5)),
    dense_k16=(TINY, Linear(Weight("dense", 21, 16, dtype=F16), out=F32)),
    dense_k320=(CPU, Linear(Weight("dense", 200, 320, dtype=F32))),
    dense_deep=(CPU, Linear(Weight("dense", 24, 4160))),
    dense_groups=(SINGLE, Linear(Weight("dense", 24, 48, groups=3), bias=True)),
    fp8=(EVERY, Linear(Weight("fp8", 144, 192))),
    fp8_k16=(CPU, Linear(Weight("fp8", 35, 16), bias=True)),
    fp8_block_32x128=(TINY, Linear(Weight("fp8", 72, 320, (32, 128)), bias=True, scale=3.0, out=F32)),
    fp8_block_64x128=(CPU, Linear(Weight("fp8", 200, 48, (64, 128)))),
    fp8_block_128x32=(SINGLE, Linear(Weight("fp8", 136, 48, (128, 32)))),
    fp8_block_16x16=(CPU, Linear(Weight("fp8", 40, 48, (16, 16)))),
    fp8_groups_within_a_block=(SINGLE, Linear(Weight("fp8", 32, 128, groups=5))),
    fp8_groups_across_blocks=(CPU, Linear(Weight("fp8", 40, 192, (32, 128), groups=3))),
    fp8_block_1x128=(SINGLE, Linear(Weight("fp8", 40, 192, (1, 128)))),
    int8=(EVERY, Linear(Weight("int8", 40, 192), bias=True, scale=0.5)),
    int8_groups_short_block=(SINGLE, Linear(Weight("int8", 21, 44, groups=3))),
    mxfp4=(SINGLE, Linear(Weight("mxfp4", 40, 192), bias=True)),
    mxfp4_groups=(CPU, Linear(Weight("mxfp4", 21, 320, groups=2), scale=0.25)),
    v3_latent=(REAL, Linear(Weight("fp8", 576, 7168))),
    v3_output=(REAL, Linear(Weight("fp8", 7168, 2048))),
    v3_absorbed_keys=(REAL, Linear(Weight("fp8", 512, 128, groups=16))),
    v3_router=(REAL, Linear(Weight("dense", 256, 7168), out=F32)),
    v3_head=(REAL, Linear(Weight("dense", 129280 // 8, 7168), out=F32)),
    v2_lite_down_int8=(REAL, Linear(Weight("int8", 2048, 10944))),
    v2_lite_down=(REAL, Linear(Weight("dense", 2048, 10944))),
    v4_grouped_output=(REAL, Linear(Weight("fp8", 1024, 4096, groups=8))),
)
def test_linear(inputs, case):
    shape, num_rows = case.weight, max(inputs.effort.num_rows, 18)
    groups = (shape.groups,) if shape.groups > 1 else ()
    weight, x = inputs.matrix(shape), inputs.normal(num_rows, *groups, shape.k)
    bias = inputs.normal(shape.n, dtype=F32) if case.bias else None

    def run(ops, index):
        out = inputs.output(len(index), *groups, shape.n, dtype=case.out)
        ops.linear(inputs.take(x, index), weight[ops.layout], out, bias, case.scale)
        return out

    # A float32 result must not have passed through a narrower type.
    narrow = inputs.dtype != F32
    check_rows(inputs, run, num_rows, 2e-4 if narrow and case.out == F32 else TOLERANCE[inputs.dtype])


@cases(
    dense=(EVERY, (Weight("dense", 40, 48), None)),
    fp8_limited=(SINGLE, (Weight("fp8", 32, 192, (32, 128)), 0.75)),
    fp8_k320=(SMALL, (Weight("fp8", 320, 320, (64, 128)), None)),
    fp8_halves_share_a_block=(CPU, (Weight("fp8", 72, 48), None)),
    int8=(SINGLE, (Weight("int8", 40, 96), None)),
    mxfp4_limited=(TINY, (Weight("mxfp4", 24, 64), 0.5)),
    v3=(REAL, (Weight("fp8", 2304, 7168), None)),
    v2_lite=(REAL, (Weight("dense", 10944, 2048), None)),
)
def test_gated_linear(inputs, case):
    shape, limit = case
    num_rows = max(inputs.effort.num_rows, 18)
    gate_up, x = inputs.matrix(replace(shape, groups=2, gated=True)), inputs.normal(num_rows, shape.k)

    def run(ops, index):
        out = inputs.output(len(index), shape.n)
        ops.gated_linear(inputs.take(x, index), gate_up[ops.layout], out, limit)
        return out

    check_rows(inputs, run, num_rows)


@cases(
    small=(SINGLE, Weight("fp8", 32, 128, groups=2)),
    v3_absorbed_keys=(REAL, Weight("fp8", 512, 128, groups=16)),
    v3_absorbed_values=(REAL, Weight("fp8", 128, 512, groups=16)),
    v4_grouped_output=(REAL, Weight("fp8", 1024, 4096, groups=2)),
)
def test_inputs_that_must_stay_wide_are_not_rounded_to_fp8(inputs, case):
    matrix = replace(inputs.matrix(case)["rows"], rounds_inputs=False, needs_wide_inputs=True)
    packed = inputs.ops.pack(matrix)
    num_rows = max(inputs.effort.num_rows, 18)
    x = inputs.normal(num_rows, case.groups, case.k)

    def run(ops, index):
        out = inputs.output(len(index), case.groups, case.n)
        ops.linear(inputs.take(x, index), matrix if ops.layout == "rows" else packed, out)
        return out

    check_rows(inputs, run, num_rows)
    out = inputs.output(num_rows, case.groups, case.n, dtype=F32)
    inputs.ops.linear(x, packed, out)
    exact = torch.einsum("rgk,gnk->rgn", x.float(), dequantize(matrix).view(case.groups, case.n, case.k))
    assert (out - exact).norm() < 0.005 * exact.norm()  # FP8 inputs would put it off by 0.03.


@cases(fp8=(SINGLE, "fp8"), int8=(SINGLE, "int8"), mxfp4=(SINGLE, "mxfp4"))
def test_every_code_has_its_value(inputs, case):
    codes = torch.arange(256, device=inputs.device).to(torch.uint8).view(16, 16)
    if case == "fp8":
        data = codes.masked_fill(codes % 128 == 127, 0).view(FP8)  # All but the two NaNs
        matrix = Matrix(format=case, n=16, k=16, data=data, scales=inputs.tensor([[0.5]], F32), block=(128, 128))
    elif case == "int8":
        scales = inputs.tensor([[2.0**exponent] for exponent in range(-8, 8)], torch.bfloat16)
        matrix = Matrix(format=case, n=16, k=16, data=codes.view(torch.int8), scales=scales, block=(1, 32))
    else:
        scales = inputs.tensor([[exponent] for exponent in range(119, 135)], torch.uint8)
        matrix = Matrix(format=case, n=16, k=32, data=codes, scales=scales)
    out = inputs.output(matrix.k, matrix.n, dtype=F32)
    inputs.ops.linear(torch.eye(matrix.k, dtype=inputs.dtype, device=inputs.device), inputs.ops.pack(matrix), out)
    torch.testing.assert_close(out, dequantize(matrix).T, rtol=1e-6, atol=0)


@on(SINGLE)
def test_a_matrix_that_was_not_packed_is_refused(inputs):
    ops, x = inputs.ops, inputs.normal(2, 32)
    plain, gate_up = (inputs.matrix(Weight("dense", 32, 32, groups=groups))["rows"] for groups in (1, 2))
    with pytest.raises(ValueError):
        ops.linear(x, plain, inputs.output(2, 32))
    with pytest.raises(ValueError):
        ops.gated_linear(x, gate_up, inputs.output(2, 32))
    with pytest.raises(ValueError):
        ops.embed(plain, inputs.tensor([0, 1]), inputs.output(2, 32, dtype=F32))
