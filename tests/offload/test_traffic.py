"""What crosses the bus, and what the server says of it."""

import json

import numpy as np
import pytest
import torch

from lockstep.cli import bench
from lockstep.experts import staging
from lockstep.experts.copier import Copier
from lockstep.experts.usage import Usage
from tests.engine.driving import request, run, start
from tests.offload.depths import speedup
from tests.offload.traces import ZIPF, Simulation, by_token, drifting, steady
from tests.server.process import SMALL, V4, Server

EXPERT_BYTES = 13_056  # Of the toy V4, which has 4 layers of 16 and chooses 3.


@pytest.mark.parametrize("num_rows", [1, 8])
def test_uniform_routing_moves_hardly_anything(num_rows):
    traffic = Simulation().run(steady(0, num_rows), 1500)
    assert 2 * traffic.swaps < 0.005 * traffic.host_reads


def test_often_used_experts_move_to_the_device_and_follow_a_change():
    simulation = Simulation(148)  # The best placement leaves 16% of the reads on the host, the first 91%.
    for logits, most in (ZIPF, 0.21), (np.roll(ZIPF, 128), 0.25):
        trace = steady(logits)
        simulation.run(trace, 1800)
        assert simulation.run(trace, 200).host_reads < most


@pytest.mark.parametrize("num_random_steps", [150, 600])
def test_swaps_die_down_after_routing_has_changed(num_random_steps):
    """The best placement leaves a fifth of the reads on the host. Swapping at the full rate would add 0.08."""
    simulation = Simulation(151)
    simulation.run(steady(0), num_random_steps)
    trace = by_token()
    simulation.run(trace, 650)
    traffic = simulation.run(trace, 300)
    assert traffic.crossings < 0.25


def test_recently_used_experts_move_to_the_device():
    """No expert is popular for long, so any fixed placement would read 62% from the host."""
    traffic = Simulation().run(drifting(128), 800)
    assert traffic.crossings < 0.4


def test_layers_whose_routing_is_random_leave_the_swaps_to_the_others():
    simulation = Simulation()
    simulation.run(drifting(64, deviations=(0, 0, 2, 2)), 800)
    assert 50 * simulation.swaps_by_layer[:2].sum() < simulation.swaps_by_layer[2:].sum()


def test_a_shorter_layer_gives_up_no_expert_that_it_lacks():
    usage = Usage([4, 2])
    on_host = np.array([[True, True, False, False], [True, False, False, False]])
    for _ in range(100):
        usage.add(np.array([[0, 0, 0, 0], [5, 9, 0, 0]]))
    assert usage.choose_swaps(on_host, 8) == []
    assert usage.choose_swaps(np.array([[True, True, False, False], [False, True, False, False]]), 8) == [(1, 1, 0)]


def test_drafts_are_priced_by_the_host_experts_that_they_add():
    """Most steps find no match, and their rows cost next to nothing. That must not make the other steps' look cheap."""
    assert speedup(0.6, 0.4, 0.3, has_host_experts=False) < 0.95 < 0.97 < speedup(0.6, 0.4, 0.3, has_host_experts=True)
    assert speedup(0.6, 0.8, 0.9, has_host_experts=True) > 1.25


def test_a_chunk_fetches_each_expert_once_and_a_decoding_step_none(monkeypatch):
    fetched = []

    class CountingCopier(Copier):
        def copy(self, pairs):
            fetched.extend(source.nbytes for _, source in pairs)
            super().copy(pairs)

    monkeypatch.setattr(staging, "Copier", CountingCopier)
    core = start("deepseek-v4", cpu_offload_gb=32 * EXPERT_BYTES / 2**30, chunked_prefill_size=100)
    run(core, [request(0, range(300), max_new_tokens=5)])
    assert sum(fetched) == 3 * 32 * EXPERT_BYTES


def test_staged_experts_are_read_on_the_device(monkeypatch):
    core = start("deepseek-v4", cpu_offload_gb=1)
    tables = []

    def note_table(x, layer, *rest):
        tables.append(layer.addresses.clone())

    monkeypatch.setattr(core.runner.ops, "experts", note_table)
    run(core, [request(0, range(100), max_new_tokens=1)])
    buffer = core._offload._staging.buffer
    offsets = torch.stack(tables) - buffer.data_ptr()
    assert 0 <= offsets.min() < offsets.max() < len(buffer) <= 1.26 * 16 * EXPERT_BYTES


def test_the_server_reports_placement_and_reads():
    with Server(V4, *SMALL, "--cpu-offload-gb", str(32 * EXPERT_BYTES / 2**30), "--enable-metrics") as server:
        server.ready()
        params = {"max_new_tokens": 12, "ignore_eos": True}
        server.http.post("/generate", json={"input_ids": [5], "sampling_params": params}).raise_for_status()
        stats = server.http.get("/get_server_info").json()["internal_states"][0]["offload"]
        metrics = server.http.get("/metrics").text
    assert (stats["num_experts"], stats["num_host_experts"], stats["host_bytes"]) == (64, 32, 32 * EXPERT_BYTES)
    assert stats["num_reads"] == (12 - 2) * 4 * 3
    assert 0 < stats["host_read_bytes"] == stats["num_host_reads"] * EXPERT_BYTES < stats["num_reads"] * EXPERT_BYTES
    assert f'sglang:offload_num_host_experts{{model_name="{V4}"}} 32.0' in metrics
    assert f'sglang:offload_num_reads_total{{model_name="{V4}"}} 120.0' in metrics


def test_the_benchmark_shows_the_gain_from_skew(capsys):
    shape = {"num_hidden_layers": 2, "hidden_size": 128, "vocab_size": 2000, "num_attention_heads": 8}
    shape |= {"q_lora_rank": 128, "o_lora_rank": 128, "moe_intermediate_size": 64, "n_routed_experts": 64}
    flags = ["--json-model-override-args", json.dumps(shape), "--prompt-tokens", "200", "--skewed-rounds", "3"]
    assert bench.run(["offload", *flags, *SMALL, "--cpu-offload-gb", str(80 * EXPERT_BYTES / 2**30)]) == 0
    shares = [float(line.split()[-4].rstrip("%")) for line in capsys.readouterr().out.splitlines()[3:-1]]
    assert len(shares) == 6
    assert all(abs(share - 100 * 80 / 128) < 4 for share in shares[:3])
    assert shares[-1] < 45
