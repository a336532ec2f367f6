"""The GPU kernels for ggml's block types give the bits of the integer reference, and so those of the CPU."""

from dataclasses import replace

import pytest
import torch

from lockstep.experts.cells import cell_bytes, house
from lockstep.experts.pinned import pinned
from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops import load_ops
from lockstep.ops.reference import integer
from lockstep.ops.reference.matrices import dequantize
from lockstep.ops.types import Experts, Matrix
from lockstep.ops.workspace import WorkspaceBounds
from lockstep.parallel.layout import Layout
from lockstep.self_check.weights import check_weights
from lockstep.startup.declare import declare_models
from lockstep.startup.load import load_weights
from lockstep.weights.random_blocks import random_blocks
from tests.engine.driving import small
from tests.gguf import files
from tests.ops.checks import REAL, TOLERANCE, assert_close, assert_same_bits, cases, on
from tests.ops.inputs import BF16, F32

pytest.importorskip("triton")

from lockstep.ops.cuda import card
from lockstep.ops.cuda.blocks import tiles

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, in the interpreter, on NaN and overflow
BOTH = ("interpreter", "gpu_bf16")
MIXED = ("emulator", "gpu_bf16")
# One of each kind: plain, looked up, with short spans and offsets.
QUICK_TYPES = ("Q8_0", "MXFP4", "Q2_K")
every_type = cases(**{name: (BOTH, name) for name in BLOCK_TYPES})
at_published_sizes = cases(**{name: (REAL, name) for name in BLOCK_TYPES})
some_types = cases(**{name if name in QUICK_TYPES else f"slow_{name}": (BOTH, name) for name in BLOCK_TYPES})


def block_matrix(block_type, n, k, groups=1, seed=0, *, rounds_inputs=True):
    """On the CPU. Each block has a scale of its own."""
    generator = torch.Generator().manual_seed(seed)
    if block_type == "dense":
        return Matrix(format="dense", n=n, k=k, data=(torch.randn(n, k, generator=generator) * k**-0.5).bfloat16())
    width = BLOCK_TYPES[block_type].block_bytes
    choices = [random_blocks(block_type, (groups * n, k), size * k**-0.5, generator) for size in (0.3, 0.9, 1.4)]
    choices = torch.stack(choices).view(3, -1, width)
    picks = torch.randint(3, choices.shape[1:2], generator=generator)
    data = choices[picks, torch.arange(len(picks))].view(groups * n, -1)
    return Matrix(format=block_type, n=n, k=k, groups=groups, data=data, rounds_inputs=rounds_inputs)


def gated_matrix(gate_type, up_type, n, k, seed=0):
    gate = block_matrix(gate_type, n, k, seed=seed)
    up = block_matrix(up_type, n, k, seed=seed + 1)
    if gate_type == up_type == "dense":
        return replace(gate, data=torch.cat([gate.data, up.data]), groups=2, gated=True)
    return replace(gate, up=up, gated=True)


def expert_matrices(types, hidden, inner, count):
    gate_type, up_type, down_type = types
    gate_ups = [gated_matrix(gate_type, up_type, inner, hidden, 3 * expert) for expert in range(count)]
    return gate_ups, [block_matrix(down_type, hidden, inner, seed=3 * expert + 2) for expert in range(count)]


def packed(ops, matrix):
    def moved(matrix):
        return matrix and replace(matrix, data=matrix.data.to(ops.device), up=moved(matrix.up))

    return ops.pack(moved(matrix))


def packed_experts(ops, gate_ups, downs):
    return Experts.of([packed(ops, matrix) for matrix in gate_ups], [packed(ops, matrix) for matrix in downs])


def linear(inputs, x, weight, **options):
    out = inputs.output(*x.shape[:-1], weight.n, dtype=F32)
    op = inputs.ops.gated_linear if weight.gated else inputs.ops.linear
    op(x, packed(inputs.ops, weight), out, **options)
    inputs.assert_margins_intact()
    return out.cpu()


def assert_same_values(actual, expected):
    """Any NaN may stand for another."""
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(actual.masked_fill(actual.isnan(), 0), expected.masked_fill(expected.isnan(), 0))


@pytest.fixture
def in_triton(monkeypatch):
    """Any card takes the kernels that are meant for AMD's."""
    monkeypatch.setattr(card.Card, "is_nvidia", False)


@pytest.fixture
def tensor_cores(monkeypatch, in_triton):
    """Few rows take Triton's method for many."""
    monkeypatch.setattr(tiles, "linear_rows", lambda num_rows: 16)
    monkeypatch.setattr(tiles, "expert_rows", lambda num_rows, share: 16)


@every_type
def test_embedding_decodes_to_ggmls_bits(inputs, case):
    table = block_matrix(case, 5, 768)
    out = inputs.output(3, 768, dtype=F32)
    inputs.ops.embed(packed(inputs.ops, table), inputs.tensor([4, 0, 1]), out)
    inputs.assert_margins_intact()
    assert_same_bits(out.cpu() + 0.0, dequantize(table)[[4, 0, 1]] + 0.0)


@on(BOTH)
def test_a_part_of_an_embedding_gives_zeros_for_other_tokens(inputs):
    table = block_matrix("Q5_0", 4, 96)
    out = inputs.output(3, 96, dtype=F32)
    inputs.ops.embed(packed(inputs.ops, table), inputs.tensor([7, 11, 12]), out, 2.0, first_token=8)
    assert out[[0, 2]].count_nonzero() == 0
    assert torch.equal(out[1].cpu(), 2 * dequantize(table)[3])


@some_types
def test_products_have_the_references_bits(inputs, case):
    """Rows start at every alignment, and the last stage is short. In the types with small blocks so is a segment."""
    k = 2048 + 256 + BLOCK_TYPES[case].block_values % 256
    weight = block_matrix(case, 19, k)
    x = inputs.normal(7, k)
    assert_same_bits(linear(inputs, x, weight), integer.product(x.cpu(), weight))


@cases(
    slow_one_row=(BOTH, ("IQ2_XXS", 1)),
    slow_three_rows=(BOTH, ("Q6_K", 3)),
    slow_a_few_tiles=(BOTH, ("MXFP4", 21)),
    many_rows=(BOTH, ("Q4_K", 73)),
)
def test_each_schedule_has_the_references_bits(inputs, case):
    block_type, num_rows = case
    gate_up = gated_matrix(block_type, block_type, 37, 1024)
    x = inputs.normal(num_rows, 1024)
    assert_same_bits(linear(inputs, x, gate_up, limit=1.5), integer.gated_product(x.cpu(), gate_up, 1.5))


@some_types
def test_few_rows_have_the_references_bits_in_triton(inputs, case, in_triton):
    """The last step along the row is short, and in the types with small blocks so is the last segment."""
    k = 1024 + 256 + BLOCK_TYPES[case].block_values % 256
    weight = block_matrix(case, 3, k)
    x = inputs.normal(2, k)
    assert_same_bits(linear(inputs, x, weight), integer.product(x.cpu(), weight))


@some_types
def test_many_rows_have_the_references_bits_in_triton(inputs, case, tensor_cores):
    k = 512 if BLOCK_TYPES[case].block_values == 256 else 320
    weight = block_matrix(case, 5, k)
    x = inputs.normal(3, k)
    assert_same_bits(linear(inputs, x, weight), integer.product(x.cpu(), weight))


@on(BOTH)
def test_heads_have_their_own_rows_of_the_matrix(inputs):
    weight = block_matrix("Q4_1", 5, 64, groups=2)
    x = inputs.take(inputs.normal(9, 2, 64), torch.arange(9))
    bias = inputs.normal(5, dtype=F32)
    actual = linear(inputs, x, weight, bias=bias, scale=0.3)
    for head in range(2):
        own = replace(weight, groups=1, data=weight.data[5 * head : 5 * head + 5])
        assert_same_bits(actual[:, head], (integer.product(x[:, head].cpu(), own) + bias.cpu()) * 0.3)


@on(BOTH)
def test_extreme_inputs_and_scales_have_the_references_bits(inputs):
    x = inputs.normal(8, 64, dtype=F32)
    x[0] = 0
    x[1] *= 1e-39  # Subnormal
    x[2] *= 1e37
    x[3, 5] = torch.nan
    x[4, 40] = -torch.inf
    x[5] = torch.arange(64) - 31.5  # Ties, since the peak makes the scale 1.
    x[5, ::32] = 127
    x = x.to(inputs.dtype)
    weight = block_matrix("MXFP4", 5, 64)
    weight.data[:4, ::17] = torch.tensor([[0], [1], [2], [235]], dtype=torch.uint8)
    assert_same_values(linear(inputs, x, weight), integer.product(x.cpu(), weight))


@cases(plain=(BOTH, None), limited=(BOTH, 0.75))
def test_gated_products_have_the_references_bits(inputs, case):
    gate_up = gated_matrix("Q8_0", "Q4_0", 16, 32)
    sizes = inputs.tensor([0.01, 1, 3, 10, 60, 200, 1e30, torch.nan], F32)  # Gates reach both ends of the exponential.
    x = (inputs.normal(8, 32) * sizes[:, None]).to(inputs.dtype)
    assert_same_values(linear(inputs, x, gate_up, limit=case), integer.gated_product(x.cpu(), gate_up, case))


@cases(Q5_1=(("interpreter", "gpu_f32"), "Q5_1"), slow_IQ2_S=(("interpreter", "gpu_f32"), "IQ2_S"))
def test_under_float32_nothing_is_rounded(inputs, case):
    weight = block_matrix(case, 5, 256, rounds_inputs=False)
    x = inputs.normal(3, 256)
    actual = linear(inputs, x, weight)
    assert_close(actual, x.cpu() @ dequantize(weight).T, TOLERANCE[F32])
    assert_same_bits(linear(inputs, x[2:], weight), actual[2:])


class Step:
    """Rows with a crowded expert, a repeated one, and choices that are another rank's."""

    def __init__(self, inputs, num_rows, hidden, num_experts, num_chosen):
        self.x = inputs.normal(num_rows, hidden)
        self.add = inputs.normal(num_rows, hidden)
        self.weights = inputs.uniform(0.1, 1, num_rows, num_chosen)
        self.ids = inputs.distinct(num_experts, num_rows, num_chosen)
        self.ids[:, -1] = num_experts - 1
        self.ids[1::7, 0] = -1
        self.weights[self.ids < 0] = torch.nan

    def run(self, ops, experts, rows=slice(None)):
        x, ids, weights, add = (part[rows].to(ops.device) for part in (self.x, self.ids, self.weights, self.add))
        out = torch.full(x.shape, torch.nan, device=ops.device)
        ops.experts(x.to(ops.activation_dtype), experts, ids, weights, out, add.to(ops.activation_dtype), 2.0)
        return out.cpu()

    def terms(self, ops, experts):
        """Each choice's result, apart and unweighted."""
        x = self.x.repeat_interleave(self.ids.shape[1], dim=0).to(ops.device, ops.activation_dtype)
        out = torch.empty(x.shape, device=ops.device)
        ops.experts(x, experts, self.ids.view(-1, 1).to(ops.device), torch.ones_like(out[:, :1]), out, None, 2.0)
        return out.view(*self.ids.shape, -1).cpu()

    def expected(self, gate_ups, downs):
        x, ids, weights, add = (part.cpu() for part in (self.x, self.ids, self.weights, self.add))
        return integer.experts(x, Experts.of(gate_ups, downs), ids, weights, add, 2.0)


@cases(
    few=(BOTH, (9, None)),
    slow_sorted=(BOTH, (66, None)),
    slow_lanes=(BOTH, (9, "in_triton")),
    tensor_cores=(BOTH, (3, "tensor_cores")),
)
def test_experts_have_the_references_bits(inputs, case, request):
    num_rows, method = case
    if method:
        request.getfixturevalue(method)
    matrices = expert_matrices(("Q4_0", "Q8_0", "Q5_1"), 32, 32, 2)
    step = Step(inputs, num_rows, 32, 2, 2)
    assert_same_bits(step.run(inputs.ops, packed_experts(inputs.ops, *matrices)), step.expected(*matrices))


@cases(
    dense_gate=(MIXED, ("dense", "Q8_0", "Q8_0")),
    slow_dense_up=(MIXED, ("Q8_0", "dense", "Q8_0")),
    slow_dense_gate_and_up=(MIXED, ("dense", "dense", "Q8_0")),
    slow_dense_down=(MIXED, ("Q8_0", "Q4_0", "dense")),
)
def test_an_experts_matrices_may_be_dense_or_have_blocks(inputs, case):
    gate_ups, downs = expert_matrices(case, 32, 32, 2)
    step = Step(inputs, 2, 32, 2, 2)
    experts = packed_experts(inputs.ops, gate_ups, downs)
    actual = step.run(inputs.ops, experts)
    reference = load_ops("reference", CPU, F32)
    assert_close(actual, step.run(reference, Experts.of(gate_ups, downs)), 3e-2)  # Inputs are rounded to 8 bits, twice.
    assert_same_bits(step.run(inputs.ops, experts, slice(1, 2)), actual[1:])


@pytest.mark.parametrize("types", [("IQ2_XXS", "IQ2_XXS", "Q2_K"), ("Q8_0", "dense", "dense")], ids="-".join)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_workspaces_stay_within_their_bounds(types, dtype, monkeypatch):
    """With so many rows, the allowance for small parts hides nothing."""
    for module in "blocks.exact", "blocks.matrices", "matrices", "moe":
        monkeypatch.setattr(f"lockstep.ops.cuda.{module}.launch", lambda *args, **options: None)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.driver.launch_variant", lambda *args, **options: None)
    monkeypatch.setattr("lockstep.ops.cuda.card.current", lambda: card.Card("sm_90", 132, has_e4m3fn=True))
    ops = load_ops("cuda", torch.device("meta"), dtype)
    experts = packed_experts(ops, *expert_matrices(types, 512, 256, 1))
    x = torch.empty(100_000, 512, dtype=dtype, device="meta")
    ids = torch.empty(len(x), 6, dtype=torch.int32, device="meta")
    calls = {
        "experts": (x, experts, ids, ids.float(), x),
        "gated_linear": (x, experts.gate_up[0], x[:, :256]),
        "linear": (x[:, :256], experts.down[0], x),
    }
    for name, args in calls.items():
        bounds = WorkspaceBounds(256, has_blocks=True)
        bounds(name, None, *args)
        ops.reserve_workspaces(bounds.lane_bytes)
        getattr(ops, name)(*args)
        assert len(ops._workspace.buffer) == bounds.lane_bytes[0], name


@pytest.mark.slow
@on(("emulator",))
def test_a_files_weights_pass_the_start_up_check(inputs, monkeypatch):
    """Through the loader, with every type and every role that the toy has."""
    monkeypatch.setattr("lockstep.self_check.weights._NUM_ROWS", (2,))
    models = declare_models(small(files.V3, kernel_backend="cuda", dtype="bfloat16"), Layout())
    load_weights(models, inputs.ops, [0, 3, 0])
    assert all(layer.weight.value.down[0].has_blocks for layer in models.target.expert_layers)
    check_weights(models.target, inputs.ops, BF16)


# At V4-Flash's dimensions, against the CPU's kernels.

HIDDEN = 4096
INNER = 2048
BATCH_SIZES = (1, 4, 9, 21, 33, 64)  # Plain decoding, a step with drafts, and each change of tile or of sorting.


def cpu_back_ends():
    from lockstep.ops.cpu import simd_levels

    return [load_ops("cpu", CPU, F32, simd=level) for level in simd_levels()]


@at_published_sizes
def test_a_product_has_the_cpus_bits_in_any_batch(inputs, case):
    weight = block_matrix(case, INNER + 5, HIDDEN)
    x = inputs.normal(200, HIDDEN)
    whole = linear(inputs, x, weight)
    for size in BATCH_SIZES:
        assert_same_bits(linear(inputs, x[-size:], weight), whole[-size:], f"in a batch of {size}")
    assert_same_bits(whole[:4], integer.product(x[:4].cpu(), weight))
    for ops in cpu_back_ends():
        out = torch.empty_like(whole)
        ops.linear(x.float().cpu(), ops.pack(weight), out)
        assert_same_bits(out, whole, ops.hardware)


@at_published_sizes
def test_experts_have_the_same_bits_wherever_they_lie_and_are_computed(inputs, case):
    count = 8
    ops = inputs.ops
    matrices = expert_matrices((case,) * 3, HIDDEN, INNER, count)
    resident = packed_experts(ops, *matrices)
    pairs = list(zip(resident.gate_up, resident.down, strict=True))
    host_cells = pinned(count // 2 * cell_bytes(pairs[0]), ops.device).view(count // 2, -1)
    half_on_host = house(pairs, count, ops, host_cells)
    step = Step(inputs, 100, HIDDEN, count, 6)

    whole = step.run(ops, resident)
    assert whole.isfinite().all()
    for size in BATCH_SIZES:
        for experts in resident, half_on_host:
            assert_same_bits(step.run(ops, experts, slice(size)), whole[:size], f"in a batch of {size}")

    gpu_terms = step.terms(ops, resident)
    ids, weights = step.ids.cpu(), step.weights.cpu()
    for cpu_ops in cpu_back_ends():
        experts = packed_experts(cpu_ops, *matrices)
        assert_same_bits(step.run(cpu_ops, experts), whole, cpu_ops.hardware)
        is_on_cpu = inputs.uniform(0, 1, *ids.shape, 1).cpu() < 0.5
        terms = torch.where(is_on_cpu, step.terms(cpu_ops, experts), gpu_terms)
        total = torch.zeros_like(whole)
        for j in range(ids.shape[1]):
            total = torch.where(ids[:, j, None] < 0, total, integer.fma(terms[:, j], weights[:, j, None], total))
        assert_same_bits(total + step.add.cpu(), whole, f"split at random with {cpu_ops.hardware}")
