"""Peer memory with ranks as processes that share one GPU through CUDA IPC, beside NCCL as in `test_one_card`.

Such ranks take turns on the card, so each wait costs a time slice, and their times mean nothing.
"""

import random
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from lockstep.ops import load_ops
from lockstep.parallel.layout import Layout
from lockstep.parallel.transport import Connector, join_store, serve_store
from lockstep.protocol.errors import EngineError
from lockstep.protocol.settings import Settings
from lockstep.startup import peer_memory
from lockstep.system.processes import child_environment
from lockstep.system.progress import CollectiveTally
from tests.parallel.messages import KINDS, Message

NUM_RANKS = 3  # Two would never take the two-shot sum.
RANK = "import sys; from tests.parallel.test_peer_processes import run_rank; run_rank(*map(int, sys.argv[1:]))"


def connect(layout, *, wins_up_to_bytes, **flags):
    """What rank 0 warns of. The trial runs in full, but its times are replaced."""
    time_sum = peer_memory._Trial._time_sum

    def decided(trial, group, num_bytes):
        assert time_sum(trial, group, num_bytes) > 0
        return 1000 if group.peers and num_bytes <= wins_up_to_bytes else 2000

    settings = Settings(model_path="", device="cuda", kernel_backend="cuda", dist_backend="nccl", **flags)
    with mock.patch.object(peer_memory._Trial, "_time_sum", decided), mock.patch.object(peer_memory, "logger") as log:
        peer_memory.connect_peers(layout, settings, torch.device("cuda", 0), CollectiveTally())
    return [text % tuple(values) for (text, *values), _ in log.warning.call_args_list]


def check_refusals(layout):
    from lockstep.ops.cuda.hopper.peers import Peers

    rank = layout.world.rank
    all_gather = Peers.all_gather

    def faulty_gather(peers, part, out):
        all_gather(peers, part, out)
        if rank == 1:
            out.view(-1).view(torch.uint8)[-1] ^= 1

    def lost_gather(peers, part, out):
        if rank != 1:
            all_gather(peers, part, out)

    assert connect(layout, wins_up_to_bytes=2**30, disable_custom_all_reduce=True) == []
    with mock.patch.object(Peers, "all_gather", faulty_gather):
        warnings = connect(layout, wins_up_to_bytes=2**30)
    with (
        mock.patch.object(Peers, "all_gather", lost_gather),
        mock.patch.object(peer_memory, "_TRIAL_WAIT_SECONDS", 0.1),
    ):
        warnings += connect(layout, wins_up_to_bytes=2**30)
    warnings += connect(layout, wins_up_to_bytes=0)
    assert layout.world.peers is None
    reasons = [
        "its all-gather gave other bits than NCCL's",
        "what one card wrote did not reach another",
        "64 KiB take 2.0 us, and 2.0 us over NCCL",
    ]
    assert warnings == [f"sums among 3 ranks use NCCL, not peer memory: {reason}" for reason in reasons if rank == 0]


def check_messages(peers, rank):
    sizes = [8192, 4 * 14336, 3 << 20]
    messages = [Message(kind, size, seed, NUM_RANKS, "cuda") for kind in KINDS for seed, size in enumerate(sizes)]
    chance = random.Random(rank)

    def send_all():
        for message in messages:
            torch.cuda._sleep(chance.choice([1, 100_000, 3_000_000]))
            message.send(peers, rank)

    replay = load_ops("cuda", torch.device("cuda", 0), torch.bfloat16).record(send_all)
    for _ in range(3):
        for message in messages:
            message.refill()
        replay()
        for message in messages:
            message.check([rank])


def check_silence(layout):
    """The last rank stays away from a sum. The others' steps fail, and they say why."""
    world = layout.world
    x = torch.ones(8, device="cuda")
    world.peers.limit_waits(0.5)
    world.poll(x.device, 0)
    if world.rank < NUM_RANKS - 1:
        world.peers.sum(x, counts=True)
        with pytest.raises(EngineError, match="waited longer than --dist-timeout"), layout.naming_silent_ranks():
            x.tolist()


def run_rank(rank, port):
    store = join_store("127.0.0.1", port)
    connector = Connector(store, "nccl", rank, torch.device("cuda", 0), "127.0.0.1", one_node=True)
    layout = Layout.of(Settings(model_path="", tp_size=NUM_RANKS), rank, connector)
    check_refusals(layout)
    assert connect(layout, wins_up_to_bytes=2 << 20) == []
    assert layout.world.peers.max_bytes == 2 << 20
    check_messages(layout.world.peers, rank)
    check_silence(layout)
    print("done", flush=True)
    store.set(f"done {rank}", "")
    store.wait([f"done {other}" for other in range(NUM_RANKS)])  # A mailbox lasts only as long as its process.


@pytest.mark.gpu
def test_the_trial_then_random_delays_inside_graphs_then_a_silent_rank():
    _store, port = serve_store("127.0.0.1")
    with ExitStack() as stack:
        ranks = []
        for rank in range(NUM_RANKS):
            command = [sys.executable, "-c", RANK, str(rank), str(port)]
            environment = child_environment() | {"NCCL_HOSTID": f"node-{rank}", "NCCL_IB_DISABLE": "1"}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)))
            stack.callback(ranks[-1].kill)
        for process in ranks:
            assert b"done\n" in iter(process.stdout.readline, b"")
