"""Real ranks over NCCL, with CUDA graphs, on one GPU. The same cases run over Gloo on the CPU.

NCCL refuses two ranks of one host on one card. So each rank is a node of its own with its own NCCL_HOSTID, and they
talk through loopback sockets. That proves the protocol and the bits, but nothing about NVLink.

Ranks that share a card take turns on it, so a collective costs milliseconds. The cases are sized to need few.
"""

import asyncio
import random
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import msgspec
import pytest
import torch

from lockstep.bench.shapes import write_config
from lockstep.cluster.client import WorkerClient
from lockstep.cluster.process import early_worker
from lockstep.protocol import wire
from lockstep.protocol.messages import LogprobQuery
from lockstep.system.processes import child_environment
from tests.engine.driving import Reply, golden, request, run, small, start
from tests.parallel.ports import free_port

WATCHDOG_SECONDS = 450  # Which gives the first collectives 90 s, on a card that other tests are using.
NUM_TOKENS = 12
NODE = """
import sys, msgspec
from lockstep.cluster.node import run_node
from lockstep.protocol.settings import Settings
run_node(msgspec.json.decode(sys.argv[1], type=Settings), 0)
"""

# Two ranks deal out whole experts and rows. Four also cut heads and experts' widths, and have groups within the world.
LAYOUTS = {
    2: {"tp_size": 2, "ep_size": 2, "attn_cp_size": 2, "cp_strategy": "interleave"},
    4: {"tp_size": 4, "ep_size": 2, "attn_cp_size": 2, "cp_strategy": "zigzag"},
}
DRAFTERS = {"deepseek-v3": "NEXTN", "deepseek-v32": "NEXTN", "deepseek-v4": "NEXTN", "deepseek-v4-dspark": "DSPARK"}
DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]


def serve_twice(model, requests, monkeypatch, *, num_ranks, layout=None, **settings):
    """The replies with speculation, after checking that plain decoding in other batches gives the same bits."""
    settings = small(
        model,
        **layout or LAYOUTS[num_ranks],
        nnodes=num_ranks,
        dist_init_addr=f"127.0.0.1:{free_port()}",
        dist_timeout=WATCHDOG_SECONDS,
        cpu_threads=1,
        cpu_offload_gb=0,
        **settings,
    )
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with ExitStack() as stack:
        nodes = []
        for rank in range(1, num_ranks):
            monkeypatch.setenv("NCCL_HOSTID", f"node-{rank}")
            encoded = msgspec.json.encode(replace(settings, node_rank=rank))
            node = subprocess.Popen([sys.executable, "-c", NODE, encoded], env=child_environment())
            stack.enter_context(node)
            stack.callback(node.kill)
            nodes.append(node)
        monkeypatch.setenv("NCCL_HOSTID", "node-0")
        worker = stack.enter_context(early_worker())
        speculative, plain = asyncio.run(drive(worker, settings, requests))
        assert speculative == plain
        assert sum(reply.num_drafts for reply in plain) == 0
        assert [node.wait(60) for node in nodes] == [0] * len(nodes)
    return speculative


async def drive(worker, settings, requests):
    events = asyncio.Queue()
    client = WorkerClient(lambda update, _: events.put_nowait(update), events.put_nowait, WATCHDOG_SECONDS)

    async def answer(batch):
        replies = {item.id: Reply() for item in requests}
        for item in batch:
            client.submit(item)
        while not all(reply.finish for reply in replies.values()):
            event = await events.get()
            if isinstance(event, Exception):
                raise event
            replies[event.id].add(event)
        return list(replies.values())

    try:
        await client.start(worker, settings)
        await client.wait_ready()
        assert client.info.settings.dist_backend == {"cuda": "nccl", "cpu": "gloo"}[settings.device]
        speculative = await answer(requests)
        assert await client.ask(wire.FlushCache())
        plain = await answer([msgspec.structs.replace(item, depth=0) for item in reversed(requests)])
        return speculative, plain
    finally:
        await client.close()


@pytest.mark.parametrize("toy", DRAFTERS)
@pytest.mark.parametrize("num_ranks", LAYOUTS)
@pytest.mark.parametrize("device", DEVICES)
def test_each_deepseek_family_with_its_drafter(toy, num_ranks, device, monkeypatch):
    cases = golden(toy)
    requests = [
        request(index, case["input_ids"], logprobs=LogprobQuery(prompt_start=0), max_new_tokens=NUM_TOKENS)
        for index, case in enumerate(cases)
    ]
    requests.append(request("sampled", cases[3]["input_ids"], max_new_tokens=NUM_TOKENS, temperature=1.0, seed=1))
    nucleus = {"max_new_tokens": NUM_TOKENS // 2, "temperature": 1.0, "top_p": 0.8, "seed": 2}
    requests.append(request("truncated", cases[3]["input_ids"], logprobs=LogprobQuery(num_top=2), **nucleus))
    # Steps of more than 1,024 rows take the two-stage sum. One model records such steps, with their all-to-alls.
    is_wide = toy == "deepseek-v3"
    if is_wide:
        requests.insert(0, request("wide", cases[9]["input_ids"] * 3, max_new_tokens=1))
    replies = serve_twice(
        toy,
        requests,
        monkeypatch,
        num_ranks=num_ranks,
        device=device,
        dtype="bfloat16",
        speculative_algorithm=DRAFTERS[toy],
        chunked_prefill_size=1200 if is_wide else 320,
        cuda_graph_max_bs=320 if is_wide else 16,
        skip_self_check=(toy, num_ranks) != ("deepseek-v4", 2),
    )
    replies = replies[1:] if is_wide else replies

    errors = []
    for case, reply in zip(cases, replies, strict=False):
        errors += [abs(a.logprob - b) for a, b in zip(reply.prompt, case["input_logprobs"], strict=True)]
        for index, scored in enumerate(reply.output):
            if scored.token != case["output_ids"][index]:
                assert case["margins"][index] < 0.3
                break
            errors.append(abs(scored.logprob - case["logprobs"][index]))
    assert sum(errors) / len(errors) < 0.01
    assert sum(sum(reply.accepted) for reply in replies) > 0.5 * NUM_TOKENS * len(cases)


@pytest.mark.gpu
def test_a_large_recorded_chunk_equals_small_ones_at_published_widths(tmp_path, monkeypatch):
    """In a large step each rank takes a share of the rows for the streams, the projections and the indexer."""
    folder = write_config("v4-flash", tmp_path, num_hidden_layers=3, n_routed_experts=8, vocab_size=4096)
    prompt = random.Random(0).choices(range(4096), k=4500)
    scored = request("whole", prompt, logprobs=LogprobQuery(prompt_start=0), max_new_tokens=2)
    requests = [scored, msgspec.structs.replace(scored, id="in parts", chunk_tokens=445)]  # The last has 50 rows.
    whole, in_parts = serve_twice(
        folder,
        requests,
        monkeypatch,
        num_ranks=2,
        layout={"tp_size": 2},
        device="cuda",
        load_format="dummy",
        max_running_requests=2,
        max_total_tokens=16384,
        chunked_prefill_size=6144,
    )
    assert whole.finish.reason == "length"
    assert whole == in_parts


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("toy", "num_ranks", "over_nccl"),
    [
        ("deepseek-v3", 2, True),
        ("deepseek-v41", 2, False),
        ("deepseek-v4", 4, False),
        ("deepseek-v32", 4, True),
        ("deepseek-v4-dspark", 8, True),
    ],
)
def test_dp_ranks_give_one_cards_bits(toy, num_ranks, over_nccl, monkeypatch):
    """Most ranks are idle at the end, and experts move all along. The longest prompt's steps are outside graphs."""
    longest = max((case["input_ids"] for case in golden(toy)), key=len)
    requests = [
        request(index, longest[:length], max_new_tokens=num_tokens, temperature=index % 2, seed=index)
        for index, (length, num_tokens) in enumerate([(3, 9), (70, 4), (6, 5)])
    ]
    settings = {"device": "cuda", "dtype": "bfloat16", "context_length": 256, "max_total_tokens": 1024}
    replies = serve_twice(
        toy,
        requests,
        monkeypatch,
        num_ranks=num_ranks,
        layout={"tp_size": num_ranks, "attn_dp_size": num_ranks, "disable_custom_all_reduce": over_nccl},
        speculative_algorithm=DRAFTERS.get(toy, "DSPARK"),
        speculative_num_steps=2,
        max_running_requests=2 * num_ranks,
        chunked_prefill_size=48 * num_ranks,
        cuda_graph_max_bs=2,
        enable_eplb=True,
        ep_num_redundant_experts=num_ranks,
        eplb_rebalance_num_iterations=4,
        **settings,
    )
    assert sum(reply.num_drafts for reply in replies) > 0
    assert replies == run(
        start(toy, cpu_offload_gb=0, cuda_graph_max_bs=2, chunked_prefill_size=48, **settings), requests
    )


@pytest.mark.parametrize("num_ranks", LAYOUTS)
@pytest.mark.parametrize("device", DEVICES)
def test_a_grouped_query_model_with_a_standalone_drafter(num_ranks, device, monkeypatch, tmp_path):
    from tests.models.test_transformers import save_random_model  # Importing transformers takes seconds.

    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
    model = save_random_model("qwen3-moe", tmp_path, num_attention_heads=8, head_dim=32, num_hidden_layers=2, **sizes)
    prompt = torch.randint(512, (45,)).tolist()
    (reply,) = serve_twice(
        tmp_path,
        [request(0, prompt, logprobs=LogprobQuery(prompt_start=0), max_new_tokens=NUM_TOKENS)],
        monkeypatch,
        num_ranks=num_ranks,
        device=device,
        dtype="float32",
        speculative_algorithm="STANDALONE",
        speculative_draft_model_path=str(tmp_path),
        speculative_num_steps=2,
        max_running_requests=2,
        chunked_prefill_size=32,
        cuda_graph_max_bs=2,
    )
    tokens = torch.tensor(prompt + reply.tokens)
    with torch.inference_mode():
        expected = model(tokens[None]).logits[0, :-1].log_softmax(dim=1)
    assert reply.tokens == expected[len(prompt) - 1 :].argmax(dim=1).tolist()
    logprobs = [scored.logprob for scored in reply.prompt + reply.output]
    assert logprobs == pytest.approx(expected.gather(1, tokens[1:, None])[:, 0].tolist(), abs=2e-4)
    assert sum(reply.accepted) >= NUM_TOKENS // 2  # The model drafts for itself.
