"""The collectives over peer memory, with ranks as processes that share one GPU through CUDA IPC.

Such ranks take turns on the card, so each wait costs a time slice. Gloo stands in for NCCL, which refuses them.
"""

import random
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from lockstep.ops import load_ops
from lockstep.parallel.group import Group
from lockstep.parallel.layout import Layout
from lockstep.parallel.transport import Connector, join_store, serve_store
from lockstep.protocol.errors import EngineError
from lockstep.startup import peer_memory
from lockstep.system.processes import child_environment
from tests.parallel.messages import KINDS, Message

NUM_RANKS = 3
RANK = "import sys; from tests.parallel.test_peer_processes import run_rank; run_rank(*map(int, sys.argv[1:]))"


def run_rank(rank, port):
    from lockstep.ops.cuda.hopper.peers import MailboxLayout, Peers

    device = torch.device("cuda", 0)
    connect = Connector(join_store("127.0.0.1", port), "gloo", rank, device, "127.0.0.1", one_node=True)
    group = Group(rank, NUM_RANKS, connect("world", list(range(NUM_RANKS))))
    ops = load_ops("cuda", device, torch.bfloat16, 1)
    layout = MailboxLayout.of(NUM_RANKS)
    peers = Peers(layout, rank, peer_memory.share_memory(group, ops, layout.num_bytes), device)
    peers.load_kernels()
    peers.limit_waits(60)

    sizes = [8192, 4 * 14336, 3 << 20]
    messages = [Message(kind, size, seed, NUM_RANKS, "cuda") for kind in KINDS for seed, size in enumerate(sizes)]
    chance = random.Random(rank)

    def send_all():
        for message in messages:
            torch.cuda._sleep(chance.choice([1, 100_000, 3_000_000]))
            message.send(peers, rank)

    replay = ops.record(send_all)
    for _ in range(3):
        for message in messages:
            message.refill()
        replay()
        for message in messages:
            message.check([rank])

    # The last rank stays away from a sum. The others' steps fail, and they know why.
    group.poll(device, 0)
    if rank < NUM_RANKS - 1:
        peers.limit_waits(0.5)
        messages[0].send(peers, rank)
        layout = Layout(world=group.with_peers(peers))
        with pytest.raises(EngineError, match="waited longer than --dist-timeout"), layout.naming_silent_ranks():
            torch.cuda.synchronize()
    group.poll(torch.device("cpu"), 0)
    print("done", flush=True)


@pytest.mark.gpu
def test_processes_with_random_delays_inside_graphs_and_then_a_silent_rank():
    _store, port = serve_store("127.0.0.1")
    with ExitStack() as stack:
        ranks = []
        for rank in range(NUM_RANKS):
            command = [sys.executable, "-c", RANK, str(rank), str(port)]
            ranks.append(
                stack.enter_context(subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE))
            )
            stack.callback(ranks[-1].kill)
        assert [process.communicate(timeout=180)[0] for process in ranks] == [b"done\n"] * NUM_RANKS
