"""Hopper's kernels for a few rows, few_rows.cu and few_experts.cu, give the bits of those for many."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.ops.checks import REAL, TILED, TOLERANCE, assert_close, assert_same_bits, cases, check_rows
from tests.ops.inputs import BF16, F32, Weight
from tests.ops.test_experts import Layer, Mixture

pytest.importorskip("triton")

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import few_experts, layout, schedules
from lockstep.ops.cuda.hopper.few_rows import Split
from lockstep.ops.cuda.hopper.schedules import Schedule
from lockstep.ops.cuda.hopper.wide import Tiling


def microscaled(n, k, groups=1, gated=False):
    return Weight("fp8", n, k, (32, 32), groups, gated=gated, microscaled=True)


class Product:
    """A matrix by layout, and rows for it. `wide` keeps the inputs of FP8 weights in bfloat16."""

    def __init__(self, inputs, weight, num_rows, *, wide=False):
        self.inputs = inputs
        self.weight = weight
        self.matrices = inputs.matrix(weight)
        if wide:
            plain = replace(self.matrices["rows"], rounds_inputs=False, needs_wide_inputs=True)
            self.matrices = {"rows": plain, inputs.ops.layout: inputs.ops.pack(plain)}
        self.packed = self.matrices[inputs.ops.layout]
        self.groups = (weight.groups,) if weight.groups > 1 and not weight.gated else ()
        # Spans of very different sizes, so that each has a scale of its own.
        sizes = torch.exp2(inputs.uniform(-6, 2, num_rows, *self.groups, -(-weight.k // 128)))
        sizes = sizes.repeat_interleave(128, dim=-1)[..., : weight.k]
        self.x = (inputs.normal(num_rows, *self.groups, weight.k) * sizes).to(BF16)

    def run(self, ops, index):
        out = self.inputs.output(len(index), *self.groups, self.weight.n, dtype=BF16 if self.weight.gated else F32)
        op = partial(ops.gated_linear, limit=0.75) if self.weight.gated else ops.linear
        op(self.inputs.take(self.x, index), self.matrices[ops.layout], out)
        return out


@cases(
    fp8=(TILED, (Weight("fp8", 40, 1000), False, Split(8, 2, 1, 2), None)),
    slow_fp8_gated=(TILED, (Weight("fp8", 32, 512, (32, 128), groups=2, gated=True), False, Split(8, 1, 1, 4), None)),
    slow_dense=(TILED, (Weight("dense", 72, 2048), False, Split(8, 2, 1, 2), Tiling(2, 1))),
    slow_w8a16=(TILED, (Weight("fp8", 32, 1024, groups=2), True, Split(16, 1, 1, 2), None)),
)
def test_a_split_product_has_the_same_bits(inputs, case, monkeypatch):
    weight, wide, split, tiling = case
    product = Product(inputs, weight, 11, wide=wide)
    index = torch.arange(11, device=inputs.device)
    assert product.packed.rounds_inputs or layout.num_parts(product.packed) == split.cluster * split.teams * split.fold

    def result(schedule):
        monkeypatch.setattr(schedules, "for_linear", lambda *args, **kwargs: schedule)
        out = product.run(inputs.ops, index)
        inputs.assert_margins_intact()
        return out

    first = result(split)
    assert_close(first, product.run(inputs.reference, index), TOLERANCE[BF16])
    for schedule in filter(None, (Schedule(16, 1), tiling)):
        assert_same_bits(result(schedule), first, str(schedule))


@cases(
    flash_down=(REAL, (Weight("fp8", 1536, 4096), False)),
    flash_wq_b=(REAL, (Weight("fp8", 8192, 1024), False)),
    flash_wo_a=(REAL, (Weight("fp8", 1024, 4096, groups=2), True)),
    flash_wo_b=(REAL, (Weight("fp8", 4096, 2048), False)),
    flash_shared=(REAL, (Weight("fp8", 512, 4096, groups=2, gated=True), False)),
    flash_router=(REAL, (Weight("dense", 256, 4096), False)),
    flash_compressor=(REAL, (Weight("dense", 2048, 4096), False)),
    pro_down=(REAL, (Weight("fp8", 2048, 7168), False)),
    pro_shared_down=(REAL, (Weight("fp8", 7168, 384), False)),
    pro_router=(REAL, (Weight("dense", 384, 7168), False)),
    v3_absorbed_keys=(REAL, (Weight("fp8", 512, 128, groups=16), True)),
    v41_down=(REAL, (microscaled(1792, 5120), False)),
    v41_shared=(REAL, (microscaled(576, 5120, groups=2, gated=True), False)),
)
def test_products_at_the_shapes_of_shards(inputs, case):
    weight, wide = case
    inputs.effort = inputs.effort._replace(batch_sizes=(1, 2, 6, 8, 9, 16, 24, 48, 100, 256, 600))
    product = Product(inputs, weight, inputs.effort.num_rows, wide=wide)
    check_rows(inputs, product.run, len(product.x), TOLERANCE[BF16])


@cases(
    slow_fp8=(TILED, Weight("fp8", 64, 384)),
    flash=(REAL, Weight("fp8", 8192, 1024)),
    pro=(REAL, Weight("fp8", 8192, 1536)),
    v41=(REAL, microscaled(8192, 1280)),
)
def test_a_fused_norm_has_the_bits_of_a_separate_one(inputs, case):
    product = Product(inputs, case, inputs.effort.num_rows)
    norm = inputs.norm(case.k)
    assert schedules.for_few_rows(product.packed, 5, normed=True)

    def run(ops, index):
        normed, out = inputs.output(len(index), case.k), inputs.output(len(index), case.n)
        ops.normed_linear(inputs.take(product.x, index), norm, normed, product.matrices[ops.layout], out)
        return out

    check_rows(inputs, run, len(product.x), 2 * TOLERANCE[BF16])  # The rounding to FP8 magnifies a last bit.


@cases(
    slow_mxfp4=(TILED, Mixture(Weight("mxfp4", 160, 128), 7, 3, add=True, limit=0.75)),
    flash=(REAL, Mixture(Weight("mxfp4", 512, 4096), 256, 6, add=True, limit=2.0)),
    pro=(REAL, Mixture(Weight("mxfp4", 384, 7168), 64, 6, add=True)),
    v41=(REAL, Mixture(Weight("mxfp4", 576, 5120), 64, 6, add=True)),
)
def test_unsorted_experts_have_the_bits_of_sorted_ones(inputs, case, monkeypatch):
    layer = Layer(inputs, case)
    on_card = inputs.device.type == "cuda"
    batches = [inputs.permutation(21)[:size] for size in ((1, 2, 3, 4, 5, 6) if on_card else (8,))]
    batches.append(inputs.tensor([3], torch.int64))  # It chose no expert.
    if not on_card:  # So that each team takes several tasks.
        small = replace(card.current(), num_sms=4)
        monkeypatch.setattr(card, "current", lambda: small)
    assert all(few_experts.suits(layer.experts[inputs.ops.layout], layer.ids[batch]) for batch in batches)
    unsorted = torch.cat([layer.run(inputs.ops, batch) for batch in batches])
    inputs.assert_margins_intact()
    monkeypatch.setattr(few_experts, "MAX_ROWS", 0)
    assert_same_bits(unsorted, layer.run(inputs.ops, torch.cat(batches)))
