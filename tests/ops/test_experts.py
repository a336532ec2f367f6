"""Routing and the routed experts."""

from dataclasses import dataclass, replace

import pytest
import torch

from lockstep.ops.reference.matrices import gated_linear
from lockstep.ops.types import Experts, Placement, Routing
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
    on,
)
from tests.ops.inputs import F16, F32, Weight

VOCAB_SIZE = 50
SOFTMAX = Routing(scoring="softmax", normalize=False)
SIGMOID = Routing(scoring="sigmoid", normalize=True, scale=2.5)
SOFTPLUS = Routing(scoring="sqrtsoftplus", normalize=True, scale=1.5)


@dataclass(frozen=True)
class Router:
    routing: Routing
    num_experts: int
    num_chosen: int
    bias: bool = False
    table: bool = False


TOY_V3 = Router(replace(SIGMOID, num_groups=4, top_groups=2), 16, 4, bias=True)
V3 = Router(replace(SIGMOID, num_groups=8, top_groups=4), 256, 8, bias=True)
V2_LITE = Router(SOFTMAX, 64, 6)


def route(inputs, ops, router, routing, logits, rows):
    ids, weights = (
        inputs.output(len(rows), router.num_chosen + routing.placement.num_shared, dtype=dtype)
        for dtype in (torch.int32, F32)
    )
    ops.route(logits, routing, rows, ids, weights)
    assert (ids[rows.slots < 0] == -1).all()
    return ids, weights


@cases(
    toy_v3=(EVERY, TOY_V3),
    v3=(SMALL, V3),
    v2_lite=(SINGLE, V2_LITE),
    v2=(SINGLE, Router(replace(SOFTMAX, scale=16.0, num_groups=8, top_groups=3, group_terms=1), 160, 6)),
    v4_pro=(SINGLE, Router(SOFTPLUS, 384, 6, bias=True)),
    v4_hashed=(SINGLE, Router(SOFTPLUS, 16, 3, table=True)),
    fused=(SMALL, Router(replace(SOFTMAX, placement=Placement(0, 64, 2)), 64, 6)),
    dealt=(EVERY, Router(replace(SIGMOID, placement=Placement(4, 8, 1, 2, 1)), 16, 4)),
    all_chosen=(CPU, Router(replace(SOFTMAX, normalize=True), 5, 5)),
)
def test_route(inputs, case):
    num_rows = inputs.effort.num_rows
    logits, tokens = (
        inputs.normal(num_rows, case.num_experts, std=2, dtype=F32),
        inputs.integers(0, VOCAB_SIZE, num_rows),
    )
    routing = replace(
        case.routing,
        # Ranks below zero show whether the experts of a losing group are out, or merely count as 0.
        bias=inputs.uniform(-1.3, -0.9, case.num_experts) if case.bias else None,
        table=inputs.integers(0, case.num_experts, VOCAB_SIZE, case.num_chosen) if case.table else None,
    )

    def run(ops, index):
        return route(inputs, ops, case, routing, inputs.take(logits, index), inputs.lone_rows(index, tokens=tokens))

    check_rows(inputs, run, num_rows)


@cases(toy_v3=(TINY, TOY_V3), v3=(SMALL, V3), ungrouped=(CPU, Router(SIGMOID, 64, 6)))
def test_route_breaks_ties_by_index(inputs, case):
    num_rows = inputs.effort.num_rows
    scoring_exactly = inputs.tensor([-200, -200, 0, 0, 40], F32)  # Their sigmoids are 0, 1/2 and 1.
    logits = scoring_exactly[inputs.integers(0, 5, num_rows, case.num_experts)]
    logits[0] = 0
    routing = replace(case.routing, bias=logits.new_zeros(case.num_experts))

    def run(ops, index):
        return route(inputs, ops, case, routing, inputs.take(logits, index), inputs.lone_rows(index))

    check_rows(inputs, run, num_rows)
    assert run(inputs.ops, inputs.tensor([0]))[0].tolist() == [list(range(case.num_chosen))]


@cases(toy_v3=(SINGLE, TOY_V3), v2_lite=(SINGLE, V2_LITE))
def test_route_keeps_nan_rows_in_range(inputs, case):
    logits = inputs.normal(4, case.num_experts, dtype=F32)
    logits[0], logits[1, ::3], logits[2] = torch.nan, torch.nan, -torch.inf
    rows = inputs.lone_rows(inputs.tensor([0, 1, 2, 3]))
    ids, _ = route(inputs, inputs.ops, case, case.routing, logits, rows)
    assert ((ids >= -1) & (ids < case.num_experts)).all()
    assert_close(ids[3], route(inputs, inputs.reference, case, case.routing, logits, rows)[0][3], 0)


@dataclass(frozen=True)
class Mixture:
    gate: Weight
    num_experts: int
    num_chosen: int
    down_block: tuple[int, int] = (128, 128)
    add: bool = False
    limit: float | None = None


class Layer:
    """Experts by layout, and rows routed to them: some to none, some with gaps, some to one expert several times."""

    def __init__(self, inputs, case):
        self.inputs, self.case, self.num_rows = inputs, case, inputs.effort.num_rows
        down = replace(case.gate, n=case.gate.k, k=case.gate.n, block=case.down_block)
        shapes = replace(case.gate, groups=2, gated=True), down
        matrices = [[inputs.matrix(shape) for _ in range(case.num_experts)] for shape in shapes]
        self.experts = {
            layout: Experts.of(*([matrix[layout] for matrix in part] for part in matrices)) for layout in matrices[0][0]
        }
        self.x, self.add = (inputs.normal(self.num_rows, case.gate.k) for _ in range(2))
        self.weights = inputs.uniform(0.1, 1, self.num_rows, case.num_chosen)
        self.ids = inputs.distinct(case.num_experts, self.num_rows, case.num_chosen)
        self.ids[::2, -1] = case.num_experts - 1  # A crowded expert
        self.ids[1::7, 0] = -1
        self.ids[2::7] = self.ids[2::7, :1].clone()
        self.ids[3::7] = -1
        self.weights[self.ids < 0] = torch.nan

    def run(self, ops, index):
        x, weights, add = (self.inputs.take(part, index) for part in (self.x, self.weights, self.add))
        out = self.inputs.output(*x.shape)
        experts, add = self.experts[ops.layout], add if self.case.add else None
        with pytest.MonkeyPatch.context() as patch:
            if ops is self.inputs.reference and experts.down[0].rounds_inputs:
                patch.setattr("lockstep.ops.reference.matrices.gated_linear", self.first_product)
            ops.experts(x, experts, self.ids[index], weights, out, add, self.case.limit)
        return out

    def first_product(self, x, gate_up, out, limit):
        """Rounding to FP8 turns a difference in a last bit into 8%, so the reference rounds the kernel's own result."""
        gated_linear(x, gate_up, expected := torch.empty_like(out), limit)
        self.inputs.ops.gated_linear(x, self.inputs.ops.pack(gate_up), out, limit)
        assert_close(out[x[:, 0].isfinite()], expected[x[:, 0].isfinite()], TOLERANCE[out.dtype])


DENSE = Mixture(Weight("dense", 48, 48), 3, 2, add=True)
TOY_FP8 = Mixture(Weight("fp8", 32, 128, (32, 128)), 4, 3, down_block=(128, 32))


@cases(
    dense=(EVERY, DENSE),
    dense_f16=(CPU, Mixture(Weight("dense", 16, 320, dtype=F16), 9, 1)),
    fp8=(SINGLE, TOY_FP8),
    fp8_ragged=(CPU, Mixture(Weight("fp8", 192, 320, (64, 128)), 17, 5, add=True, limit=0.75)),
    int8=(SINGLE, Mixture(Weight("int8", 48, 64), 3, 2, add=True)),
    mxfp4=(SINGLE, Mixture(Weight("mxfp4", 32, 64), 3, 2, add=True, limit=0.75)),
    v3=(REAL, Mixture(Weight("fp8", 256, 7168), 257, 9)),  # With the shared expert
    uncut_fp8=(REAL, Mixture(Weight("fp8", 2048, 2048), 16, 2)),
    v2_lite=(REAL, Mixture(Weight("dense", 1408, 2048), 64, 6, add=True)),
    v4=(REAL, Mixture(Weight("mxfp4", 2048, 4096), 16, 6, add=True, limit=2.0)),
)
def test_experts(inputs, case):
    layer = Layer(inputs, case)
    check_rows(inputs, layer.run, layer.num_rows, 2 * TOLERANCE[inputs.dtype])  # Two products, each rounded


@cases(
    dense=(SINGLE, DENSE),
    fp8_ragged=(CPU, Mixture(Weight("fp8", 192, 320, (64, 128)), 17, 5, add=True, limit=0.75)),
    v4=(REAL, Mixture(Weight("mxfp4", 2048, 4096), 16, 6, add=True, limit=2.0)),
)
def test_terms_that_are_computed_apart_add_up_to_the_same_bits(inputs, case):
    layer = Layer(inputs, case)
    ops, ids = inputs.ops, layer.ids
    terms = layer.x.new_full((*ids.shape, case.gate.k), torch.nan)
    for parity in 0, 1:
        ops.expert_terms(layer.x, layer.experts[ops.layout], ids.where(ids % 2 == parity, -1), terms, case.limit)
    ops.add_terms(terms, ids, layer.weights, out := inputs.output(*layer.x.shape), layer.add)
    assert_same_bits(out, layer.run(ops, torch.arange(layer.num_rows, device=inputs.device)))


@cases(dense=(SMALL, DENSE), fp8=(SINGLE, TOY_FP8))
def test_experts_are_found_through_the_address_table(inputs, case):
    layer = Layer(inputs, case)
    index, experts = torch.arange(layer.num_rows, device=inputs.device), layer.experts[inputs.ops.layout]
    before = layer.run(inputs.ops, index)
    copies = []
    for expert, (gate_up, down) in enumerate(zip(experts.gate_up, experts.down, strict=True)):
        for column, part in enumerate((gate_up.data, gate_up.scales, down.data, down.scales)):
            if part is not None:
                raw = part.view(torch.uint8)
                copies.append(raw.cpu().pin_memory() if raw.is_cuda and expert % 2 else raw.clone())
                experts.addresses[expert, column] = copies[-1].data_ptr()
                raw.fill_(255)
    assert_same_bits(layer.run(inputs.ops, index), before)


@on(SINGLE)
def test_experts_that_were_not_packed_are_refused(inputs):
    layer = Layer(inputs, DENSE)
    with pytest.raises(ValueError):
        inputs.ops.experts(layer.x, layer.experts["rows"], layer.ids, layer.weights, inputs.output(*layer.x.shape))
