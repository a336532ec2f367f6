"""Host experts give the same bits whether the CPU computes them, they cross the bus, or they lie on the device."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep.bench.shapes import write_config
from lockstep.experts import sharing, staging
from lockstep.experts.cells import cell_bytes, house
from lockstep.experts.offload import Offload
from lockstep.experts.pinned import pinned
from lockstep.experts.rates import CpuCosts, Rates
from lockstep.experts.sharing import Cores
from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.cpu import simd_levels
from lockstep.ops.reference.matrices import dequantize
from lockstep.ops.types import Matrix
from lockstep.protocol.errors import EngineError, SettingsError
from lockstep.protocol.messages import LogprobQuery
from lockstep.weights.random_blocks import random_blocks
from lockstep.weights.reshape import join_gated, to_mxfp4_blocks
from tests.engine.driving import request, run, start
from tests.engine.test_promise import workload
from tests.offload.test_bits import SlowCopier, devices, restless  # noqa: F401
from tests.ops.checks import CPU, REAL, TINY, assert_same_bits, cases, on
from tests.ops.conftest import inputs  # noqa: F401

ALL_ON_CPU, HALF_ON_CPU, NONE_ON_CPU = (0, 0), (1, 0), (1e6, 0)
NUM_EXPERTS, NUM_ON_HOST = 12, 8


class Layer:
    """One layer of experts, of which the first are on the host, and the same layer all on the device."""

    def __init__(self, ops, types, hidden, width):
        generator = torch.Generator(ops.device).manual_seed(0)

        def matrix(block_type, n, k):
            data = random_blocks(block_type, (n, k), k**-0.5, generator)
            return Matrix(format=block_type, n=n, k=k, data=data, rounds_inputs=True)

        def expert():
            gate_up = join_gated(matrix(types[0], width, hidden), matrix(types[1], width, hidden))
            return ops.pack(gate_up), ops.pack(matrix(types[2], hidden, width))

        experts = [expert() for _ in range(NUM_EXPERTS)]
        host = pinned(NUM_ON_HOST * cell_bytes(experts[0]), ops.device).view(NUM_ON_HOST, -1)
        self.ops = ops
        self.hidden = hidden
        self.resident = house(experts, NUM_EXPERTS, ops)
        self.housed = house(experts, NUM_EXPERTS, ops, host)

    def offload(self, simd="auto"):
        return Offload(self.ops, [self.housed], [], 10 * self.housed.host.shape[1], Cores(2, simd))

    def check(self, offload, cpu_costs, ids, seed=0, *, forgets=True):
        """Returns how many experts the CPU computed."""
        ops = self.ops
        generator = torch.Generator().manual_seed(seed)
        x, add = torch.randn((2, len(ids), self.hidden), generator=generator).to(ops.device, ops.activation_dtype)
        weights = torch.rand(ids.shape, generator=generator).to(ops.device)
        ids = ids.to(ops.device, torch.int32)
        out, expected = torch.empty((2, *x.shape), device=ops.device)
        offload._sharing.cpu_costs[:] = torch.tensor(cpu_costs)
        offload._reads.zero_()
        if forgets:
            offload._sharing.forget_copies()
        offload.compute(ops, x, self.housed, ids, weights, out, add, 1.5)
        ops.experts(x, self.resident, ids, weights, expected, add, 1.5)
        assert expected.isfinite().all()
        assert_same_bits(out, expected, f"at the CPU's costs {cpu_costs}")
        offload.check()
        reads, cpu_reads, _ = offload._reads[:, 0, :-1].tolist()
        assert reads == [int(expert in ids) for expert in range(NUM_EXPERTS)]
        return sum(cpu_reads)


@pytest.fixture
def unmeasured(monkeypatch):
    """For tests that set the costs themselves."""
    monkeypatch.setattr(sharing.Sharing, "_measure", lambda *_: Rates(1, 1, 0))


@on(CPU)
def test_misses_are_split_by_their_costs(inputs, unmeasured):  # noqa: F811
    layer = Layer(inputs.ops, ("Q8_0", "Q8_0", "Q8_0"), 32, 32)
    offload = layer.offload()
    ids = torch.tensor([[5, 0, 9], [0, -1, 7]])  # Three are misses, and two rows chose the first.
    assert layer.check(offload, HALF_ON_CPU, ids) == 2
    num_experts, num_further_rows, seconds = offload._sharing._worker.take_work()
    assert (num_experts, num_further_rows) == (2, 1) and seconds > 0
    assert layer.check(offload, (1, 1), ids[1:], seed=1) == 1
    assert [layer.check(offload, costs, ids) for costs in (ALL_ON_CPU, (1, 1), NONE_ON_CPU)] == [3, 1, 0]


def test_the_split_follows_the_cores_load():
    """They were so busy at start-up that they get nothing. Then they are free, and later half taken."""
    costs = CpuCosts([Rates(1, 50, 10), Rates(2, 100, 20)])
    for first_row_seconds in 0.5, 1.0:
        for _ in range(25):
            num_experts = 10 * (costs.values[:, 0] <= 6)  # A layer has at most six misses.
            seconds = num_experts * first_row_seconds * np.array([1, 2]) * (1 + 3 * 0.2)
            costs.learn(np.stack([num_experts, 3 * num_experts, seconds], axis=1))
        assert costs.values == pytest.approx(first_row_seconds * np.array([[1, 0.2]] * 2), rel=0.01)
    for _ in range(25):  # No step has a miss.
        costs.learn(np.zeros((2, 3)))
    assert 0.8 <= costs.values[0, 0] <= 1


@on(CPU)
def test_experts_that_crossed_the_bus_serve_again_until_their_copies_are_overwritten(inputs, unmeasured):  # noqa: F811
    layer = Layer(inputs.ops, ("Q8_0", "Q8_0", "Q8_0"), 32, 32)
    offload = layer.offload()

    def num_misses(*experts):
        return layer.check(offload, ALL_ON_CPU, torch.tensor([experts]), forgets=False)

    def fetch(*experts, num_rows=1):
        layer.check(offload, NONE_ON_CPU, torch.tensor([experts] * num_rows), forgets=False)

    fetch(1, 2)
    fetch(3)
    assert num_misses(1, 2, 3, 4) == 1
    fetch(0, 4, num_rows=48)  # It is staged, in the same buffer.
    assert num_misses(1, 2, 3, 4) == 4
    fetch(1)
    offload.finish_swaps()  # As before an update of the weights.
    assert num_misses(1) == 1
    rng = random.Random(0)
    for _ in range(40):  # Several turns of the ring.
        fetch(*rng.sample(range(NUM_EXPERTS), rng.randint(1, 8)))


@on(CPU)
def test_a_layer_with_fewer_choices_is_staged_once_its_copies_have_begun(inputs, unmeasured, monkeypatch):  # noqa: F811
    """Otherwise they would land on the experts that it fetches for itself."""
    monkeypatch.setattr(staging, "Copier", SlowCopier)
    ops = inputs.ops
    first = Layer(ops, ("Q8_0", "Q8_0", "Q8_0"), 32, 32).housed
    layer = Layer(ops, ("Q4_0", "Q4_0", "Q4_0"), 32, 32)
    second = replace(layer.housed, index=1)
    offload = Offload(ops, [first, second], [], 2 * first.host.nbytes, Cores())
    x = torch.randn(40, 32)
    ids = torch.randint(NUM_EXPERTS, (40, 3), dtype=torch.int32)
    out, expected = torch.empty((2, *x.shape))
    offload.compute(ops, x, first, ids, torch.ones(40, 3), out, None, None)
    ids = ids[:, :2].contiguous()
    offload.compute(ops, x, second, ids, torch.ones(40, 2), out, None, None)
    assert not offload._staging._copier.pending
    ops.experts(x, layer.resident, ids, torch.ones(40, 2), expected)
    assert_same_bits(out, expected)


@cases(
    mixed=(CPU, (("IQ2_XXS", "Q4_K", "Q2_K"), 256, 256)),
    q2=(REAL, (("IQ2_XXS", "IQ2_XXS", "Q2_K"), 4096, 2048)),
    v3=(REAL, (("Q4_K", "Q4_K", "Q6_K"), 7168, 2048)),
    **{name: (REAL, ((name, name, name), 4096, 2048)) for name in BLOCK_TYPES},
)
def test_every_split_at_every_simd_level(inputs, case, unmeasured):  # noqa: F811
    layer = Layer(inputs.ops, *case)
    rng = random.Random(0)
    for simd in simd_levels():
        offload = layer.offload(simd)
        for seed, num_rows in enumerate((1, 5)):
            ids = torch.tensor([rng.sample(range(-1, NUM_EXPERTS), 6) for _ in range(num_rows)])
            num_misses = len(set(ids.flatten().tolist()) & set(range(NUM_ON_HOST)))
            assert layer.check(offload, ALL_ON_CPU, ids, seed) == num_misses
            assert layer.check(offload, NONE_ON_CPU, ids, seed) == 0
            assert layer.check(offload, (rng.uniform(0.3, 1), rng.uniform(0, 0.2)), ids, seed + 10) > 0
            layer.check(offload, HALF_ON_CPU, ids, seed + 20, forgets=False)


@on((*TINY, *REAL))
def test_a_cpu_that_does_not_reply_fails_the_step(inputs, unmeasured, monkeypatch):  # noqa: F811
    ops = inputs.ops
    layer = Layer(ops, ("Q8_0", "Q8_0", "Q8_0"), 32, 32)
    offload = layer.offload()
    offload._sharing._worker = None
    monkeypatch.setattr(sharing, "_MOST_POLLS", 20)
    x = torch.ones((1, 32), dtype=ops.activation_dtype, device=ops.device)
    ids = torch.zeros((1, 1), dtype=torch.int32, device=ops.device)
    offload.compute(ops, x, layer.housed, ids, torch.ones((1, 1), device=ops.device), x, None, None)
    assert x.isnan().all()
    with pytest.raises(EngineError, match="stopped waiting for the experts that the CPU computes"):
        offload.check()


@on(CPU)
def test_a_request_that_the_cpu_cannot_serve_fails_the_step(inputs, unmeasured):  # noqa: F811
    layer = Layer(inputs.ops, ("Q8_0", "Q8_0", "Q8_0"), 32, 32)
    offload = layer.offload()
    offload._sharing._shared[0] = replace(offload._sharing._shared[0], index=7)
    x = torch.ones(1, 32)
    offload.compute(inputs.ops, x, layer.housed, torch.zeros(1, 1).int(), torch.ones(1, 1), x, None, None)
    assert x.isnan().all()
    with pytest.raises(EngineError, match="could not compute its experts: layer 7 is out of range"):
        offload.between_steps()


def test_mxfp4_keeps_its_values_as_a_block_type():
    codes = torch.randint(256, (5, 48), dtype=torch.uint8)
    scales = torch.randint(100, 150, (5, 3), dtype=torch.uint8)
    matrix = Matrix(format="mxfp4", n=5, k=96, data=codes, scales=scales, block=(1, 32))
    assert torch.equal(dequantize(to_mxfp4_blocks(matrix)), dequantize(matrix))


@pytest.fixture
def fickle(monkeypatch):
    """Each step splits each layer's misses at random."""
    between_steps = Offload.between_steps
    generator = torch.Generator().manual_seed(0)

    def with_new_costs(offload):
        costs = offload._sharing.cpu_costs
        costs.copy_(torch.rand(costs.shape, generator=generator) ** 2 * torch.tensor([3, 0.3]))
        between_steps(offload)

    monkeypatch.setattr(Offload, "between_steps", with_new_costs)


@devices
def test_integer_experts_keep_their_bits_with_drafts_and_with_any_split(device, restless, fickle):  # noqa: F811
    toy = "deepseek-v4"
    requests = workload(toy)[:3]
    resident = start(toy, device=device, integer_experts=True)
    settings = {"speculative_algorithm": "NEXTN", "cpu_offload_gb": 6e-4, "skip_self_check": False}
    core = start(toy, device=device, integer_experts=True, **settings)
    assert run(core, requests, arrivals=(0, 2, 4)) == run(resident, requests)
    stats = core.stats().offload
    assert 0 < stats.num_cpu_reads < stats.num_host_reads
    assert stats.host_bytes == core.rank.memory.experts.host_bytes
    assert "+integer_experts" in resident.info.fingerprint
    assert core.info.fingerprint == resident.info.fingerprint


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["v4-flash", "v4-flash-q2"])
def test_real_dimensions_with_any_split(tmp_path, shape, restless, fickle):  # noqa: F811
    folder = write_config(shape, tmp_path, num_hidden_layers=2, n_routed_experts=32, num_nextn_predict_layers=1)
    requests = [
        request(size, range(size), logprobs=LogprobQuery(prompt_start=0), max_new_tokens=24) for size in (1, 30, 200)
    ]
    settings = {"device": "cuda", "load_format": "dummy", "integer_experts": shape == "v4-flash"}
    settings |= {"chunked_prefill_size": 256, "max_running_requests": 4, "cuda_graph_max_bs": 4}
    plain = run(start(folder, **settings), requests)
    for algorithm in "NONE", "NEXTN":
        core = start(folder, speculative_algorithm=algorithm, cpu_offload_gb=0.35, **settings)
        assert run(core, requests, arrivals=(0, 5, 10)) == plain
        stats = core.stats().offload
        assert 0 < stats.num_cpu_reads < stats.num_host_reads and stats.num_swaps > 0


@pytest.mark.parametrize(
    ("toy", "settings", "message"),
    [("deepseek-v3", {}, "this model has none"), ("deepseek-v4", {"dtype": "float32"}, "rounds no inputs")],
)
def test_the_integer_mode_is_refused_where_it_means_nothing(toy, settings, message):
    with pytest.raises(SettingsError, match=message):
        start(toy, integer_experts=True, **settings)
