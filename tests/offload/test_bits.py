"""Where the experts are, and whether they are moving, changes no bit."""

import random
from functools import cache

import numpy as np
import pytest
import torch

from lockstep.bench.shapes import write_config
from lockstep.experts import staging, swaps
from lockstep.experts.copier import Copier
from lockstep.experts.usage import Swap, Usage
from lockstep.protocol.messages import LogprobQuery
from tests.engine.driving import request, run, start
from tests.engine.test_promise import DRAFTERS, speculating, workload
from tests.parallel.threads import ranks

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def offloading(toy, device, num_bytes, **settings):
    settings |= {"chunked_prefill_size": 100, "speculative_num_steps": 3, "cpu_threads": 1}
    return speculating(toy, device, cpu_offload_gb=num_bytes / 2**30, **settings)


@cache
def expert_bytes(toy, device):
    """Each back end packs them to its own size."""
    return offloading(toy, device, 2**30, disable_cuda_graph=True).stats().offload.host_bytes


def serve(core, toy):
    """Prompts arrive while others decode. A drafter's experts could be wrong without changing a token."""
    replies = run(core, workload(toy)[:5], arrivals=range(0, 15, 3))
    return [(reply, reply.first_draft, reply.accepted) for reply in replies]


@cache
def resident(toy, device):
    core = offloading(toy, device, 0)
    assert core.stats().offload is None
    return serve(core, toy)


@pytest.fixture
def restless(monkeypatch):
    """Experts are swapped at random, as fast as they can be."""
    rng = random.Random(0)

    def choose(usage, on_host, limit):
        pairs = []
        for layer, row in enumerate(on_host):
            host_experts = np.flatnonzero(row).tolist()
            device_experts = np.flatnonzero(~row & usage._exists[layer]).tolist()
            hot_experts = rng.sample(host_experts, len(host_experts))
            cold_experts = rng.sample(device_experts, len(device_experts))
            pairs += [Swap(layer, hot, cold) for hot, cold in zip(hot_experts, cold_experts, strict=False)]
        return rng.sample(pairs, min(limit, len(pairs)))

    monkeypatch.setattr(Usage, "choose_swaps", choose)


class SlowCopier(Copier):
    """The worst that a stream may do: a copy spoils its target at once, and reads and ends only when it is joined."""

    def __init__(self, device):
        super().__init__(device)
        self.pending = []

    def copy(self, pairs):
        for target, source in pairs:
            self.pending.append((target.fill_(0xFF), source))

    def join(self):
        while self.pending:
            target, source = self.pending.pop(0)
            target.copy_(source)


@devices
@pytest.mark.parametrize("toy", ["deepseek-v3", "deepseek-v4", "deepseek-v4-dspark"])
@pytest.mark.parametrize("share", [0.5, 1], ids=["half", "all"])
def test_a_share_of_the_experts_on_the_host(toy, device, share):
    core = offloading(toy, device, share * expert_bytes(toy, device), skip_self_check=False)
    assert serve(core, toy) == resident(toy, device)
    stats = core.stats().offload
    assert stats.num_host_experts == share * stats.num_experts
    assert (stats.num_host_reads == stats.num_reads) == (share == 1)
    assert stats.host_read_bytes * stats.num_host_experts == stats.num_host_reads * stats.host_bytes > 0


@devices
@pytest.mark.parametrize("toy", ["deepseek-v3", "deepseek-v4"])
def test_while_experts_move(toy, device, restless, monkeypatch):
    if device == "cpu":
        for module in staging, swaps:
            monkeypatch.setattr(module, "Copier", SlowCopier)
    core = offloading(toy, device, 0.45 * expert_bytes(toy, device))
    assert serve(core, toy) == resident(toy, device)
    assert core.stats().offload.num_swaps > 20


@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"tp_size": 2, "ep_size": 2}], ids=["tp", "ep"])
def test_each_rank_keeps_its_own(layout, restless):
    toy = "deepseek-v4"
    replies = []
    for size in 0, 2e5:
        with ranks(toy, speculative_algorithm=DRAFTERS[toy], cpu_offload_gb=size / 2**30, **layout) as core:
            replies.append(run(core, workload(toy)[:2]))
    assert replies[0] == replies[1]
    assert core.stats().offload.num_swaps > 0


@pytest.mark.gpu
def test_real_dimensions(tmp_path, restless):
    """Copies of this size outlast the kernels around them."""
    folder = write_config("v4-flash", tmp_path, num_hidden_layers=4, n_routed_experts=32)
    requests = [
        request(size, range(size), logprobs=LogprobQuery(prompt_start=0), max_new_tokens=40) for size in (1, 100, 1500)
    ]
    replies = []
    for size in 0, 1:
        settings = {"chunked_prefill_size": 1024, "cuda_graph_max_bs": 128, "cpu_offload_gb": size}
        core = start(folder, device="cuda", load_format="dummy", **settings)
        replies.append(run(core, requests, arrivals=(0, 10, 20)))
    assert replies[0] == replies[1]
    assert core.stats().offload.num_swaps > 100
    assert all(torch.tensor([scored.logprob for scored in reply.output]).isfinite().all() for reply in replies[1])
