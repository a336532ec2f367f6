"""Hopper's CUDA C++ product. The emulator is too slow for many rows, so the schedules for them are forced."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from lockstep.ops.reference.matrices import dequantize
from lockstep.ops.types import Matrix
from tests.ops import test_experts as of_experts
from tests.ops import test_matrices
from tests.ops.checks import REAL, TILED, TOLERANCE, assert_close, assert_same_bits, cases, on
from tests.ops.inputs import BF16, F32, FP8, Weight
from tests.ops.test_experts import Layer, Mixture
from tests.ops.test_matrices import Linear

pytest.importorskip("triton")

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper.schedules import Schedule
from lockstep.ops.cuda.hopper.wide import Tiling

SCHEDULES = [  # With few stages, so that the ring wraps.
    Schedule(8, 3, kilobytes=100, loaders=1),
    Schedule(48, 2, 2, kilobytes=100, widths=3, narrowing=16, ordered=True),
]


def microscaled(n, k, groups=1):
    return Weight("fp8", n, k, (32, 32), groups, microscaled=True)


def force(monkeypatch, schedule):
    for name in ("for_linear", "for_experts"):
        monkeypatch.setattr(f"lockstep.ops.cuda.hopper.schedules.{name}", lambda *args, **kwargs: schedule)


@cases(
    dense=(TILED, Linear(Weight("dense", 72, 200), bias=True, scale=0.5)),
    dense_odd=(TILED, Linear(Weight("dense", 21, 64, groups=3), out=F32)),
    fp8=(TILED, Linear(Weight("fp8", 144, 320, (32, 128)), bias=True)),
    fp8_groups=(TILED, Linear(Weight("fp8", 32, 128, groups=5))),
    mxfp4=(TILED, Linear(Weight("mxfp4", 40, 192), bias=True)),
    mxfp8=(TILED, Linear(microscaled(144, 288), bias=True)),
    mxfp8_groups=(TILED, Linear(microscaled(32, 128, groups=2))),
    v41_down=(REAL, Linear(microscaled(1792, 5120))),
    v41_wo_a_tp4=(REAL, Linear(microscaled(1024, 4096, groups=2))),
    v41_shared_tp8=(REAL, Linear(microscaled(5120, 288))),
    v41_engram_tp4=(REAL, Linear(microscaled(25600, 1536))),
)
def test_linear(inputs, case):
    assert inputs.matrix(case.weight)[inputs.ops.layout].tiled
    test_matrices.test_linear(inputs, case)


@cases(
    fp8=(TILED, (Weight("fp8", 48, 192, (16, 128)), 0.75)),
    mxfp8=(TILED, (microscaled(96, 64), 0.75)),
    mxfp4=(TILED, (Weight("mxfp4", 24, 64), None)),
)
def test_gated_linear(inputs, case):
    test_matrices.test_gated_linear(inputs, case)


@cases(fp8=(TILED, "fp8"), mxfp4=(TILED, "mxfp4"))
def test_every_code_has_its_value(inputs, case):
    test_matrices.test_every_code_has_its_value(inputs, case)


@on(TILED)
def test_a_tiled_matrix_is_also_an_embedding(inputs):
    test_matrices.test_embed(inputs, (Weight("dense", 150, 200), 2.0))


@on(TILED)
def test_mxfp4_scales_keep_their_range(inputs):
    exponents = inputs.tensor([[40], [100], [127], [160], [161], [255]], torch.uint8)
    matrix = Matrix(format="mxfp4", n=6, k=32, data=inputs.tensor([[0x71] * 16] * 6, torch.uint8), scales=exponents)
    out = inputs.output(2, 6, dtype=F32)
    inputs.ops.linear(torch.eye(2, 32, dtype=BF16, device=inputs.device), inputs.ops.pack(matrix), out)
    assert out[:, :4].tolist() == dequantize(matrix).T[:2, :4].tolist()
    assert not out[:, 4:].isfinite().any()


@on(TILED)
def test_every_microscaled_fp8_code_has_its_value(inputs):
    codes = torch.arange(512, device=inputs.device).to(torch.uint8).view(8, 64)
    data = codes.masked_fill(codes % 128 == 127, 0).view(FP8)  # All but the two NaNs
    scales = torch.exp2(inputs.tensor([[-60, 33], [0, -7]], F32))
    matrix = Matrix(format="fp8", n=8, k=64, data=data, scales=scales, block=(4, 32), microscaled=True)
    packed = inputs.ops.pack(matrix)
    out = inputs.output(64, 8, dtype=F32)
    inputs.ops.linear(torch.eye(64, dtype=BF16, device=inputs.device), packed, out)
    assert packed.tiled
    assert out.tolist() == dequantize(matrix).T.tolist()


@on(TILED)
def test_rows_may_be_misaligned(inputs):
    weight, x = inputs.matrix(Weight("dense", 72, 200))[inputs.ops.layout], inputs.normal(3, 203)[:, 1:201]
    out, expected = inputs.output(3, 72), inputs.output(3, 72)
    inputs.ops.linear(x, weight, out)
    inputs.ops.linear(x.contiguous(), weight, expected)
    assert_same_bits(out, expected)


@cases(
    dense=(TILED, Mixture(Weight("dense", 48, 48), 3, 2, add=True)),
    fp8=(TILED, Mixture(Weight("fp8", 128, 128), 4, 3)),
    first_product_only=(TILED, of_experts.TOY_FP8),
    second_product_only=(TILED, Mixture(Weight("dense", 32, 44), 3, 2)),
    mxfp4=(TILED, Mixture(Weight("mxfp4", 32, 64), 35, 2, limit=0.75)),
)
def test_experts(inputs, case):
    of_experts.test_experts(inputs, case)


@cases(dense=(TILED, "dense"), fp8=(TILED, "fp8"), mxfp4=(TILED, "mxfp4"), mxfp8=(TILED, "mxfp8"))
def test_schedules_do_not_change_the_bits(inputs, case, monkeypatch):
    if case == "mxfp8":
        matrix, mixture = microscaled(336, 1024), Mixture(microscaled(160, 256), 3, 2, down_block=(32, 32))
    else:
        matrix, mixture = Weight(case, 336, 1024), Mixture(Weight(case, 160, 256, (32, 128)), 3, 2)
    weight, x = inputs.matrix(matrix), inputs.normal(51, 1024)
    layer = Layer(inputs, mixture)
    rows = torch.arange(60, device=inputs.device) % layer.num_rows

    def results(ops):
        out = inputs.output(51, 336)
        ops.linear(x, weight[ops.layout], out)
        return out, layer.run(ops, rows)

    first = results(inputs.ops)
    for actual, expected in zip(first, results(inputs.reference), strict=True):
        assert_close(actual, expected, 2 * TOLERANCE[BF16])
    one_sm = replace(card.current(), num_sms=1)  # So that a block takes many jobs.
    monkeypatch.setattr(card, "current", lambda: one_sm)
    for schedule in SCHEDULES:
        force(monkeypatch, schedule)
        for actual, expected in zip(results(inputs.ops), first, strict=True):
            assert_same_bits(actual, expected, str(schedule))


@cases(
    dense_ragged=(TILED, (Weight("dense", 200, 328), BF16, Tiling(3, 2))),
    dense_groups=(TILED, (Weight("dense", 72, 128, groups=2), F32, Tiling(2, 1))),
    fp8=(TILED, (Weight("fp8", 328, 640), BF16, Tiling(4, 2))),
    fp8_groups=(TILED, (Weight("fp8", 80, 256, (16, 128), groups=2), BF16, Tiling(3, 1))),
    fp8_gated=(TILED, (Weight("fp8", 96, 256, (32, 128), groups=2, gated=True), BF16, Tiling(2, 2))),
    slow_mxfp8=(TILED, (microscaled(96, 160, groups=2), BF16, Tiling(2, 1))),
)
def test_the_wide_kernel_gives_the_same_bits(inputs, case, monkeypatch):
    weight, dtype, tiling = case
    matrix, groups = (
        inputs.matrix(weight)[inputs.ops.layout],
        (weight.groups,) * (weight.groups > 1 and not weight.gated),
    )
    x, one_sm = inputs.normal(139, *groups, weight.k), replace(card.current(), num_sms=1)
    monkeypatch.setattr(card, "current", lambda: one_sm)

    def result(schedule):
        force(monkeypatch, schedule)
        out = inputs.output(139, *groups, weight.n, dtype=dtype)
        (partial(inputs.ops.gated_linear, limit=0.75) if weight.gated else inputs.ops.linear)(x, matrix, out)
        inputs.assert_margins_intact()
        return out

    assert_same_bits(result(tiling), result(Schedule(48, 2, 2)))


@cases(slow_dense=(TILED, Mixture(Weight("dense", 16, 64), 3, 2)))
def test_a_cluster_sorts_as_one_block_does(inputs, case, monkeypatch):
    layer = Layer(inputs, case)
    rows = torch.arange(60, device=inputs.device) % layer.num_rows
    alone = layer.run(inputs.ops, rows)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.product.SORTED_ALONE_ROWS", 0)
    assert_same_bits(layer.run(inputs.ops, rows), alone)
