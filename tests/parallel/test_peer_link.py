"""Rows and terms that ranks write into one another's memory."""

import importlib.util
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from lockstep.layers.scratch import Scratch
from lockstep.ops import load_ops
from lockstep.parallel.dealing import destinations
from lockstep.parallel.exchange import CollectiveLink, RowShape
from lockstep.parallel.group import Group
from lockstep.parallel.transport import Connector, join_store, serve_store
from lockstep.startup.peer_exchange import open_link, round_trip
from lockstep.startup.peer_memory import share_memory
from lockstep.system.processes import child_environment

if not importlib.util.find_spec("triton"):
    pytest.skip("the kernels need Triton", allow_module_level=True)

from lockstep.ops.cuda.hopper.peers import MailboxLayout, Peers
from lockstep.parallel.peer_link import InboxLayout, PeerLink

RANK = "import sys; from tests.parallel.test_peer_link import run_rank; run_rank(*map(int, sys.argv[1:]))"
NUM_PROCESSES = 2
NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter stands in for a GPU")


@pytest.mark.parametrize(
    ("device", "dtype", "num_ranks", "num_rows", "hidden"),
    [
        pytest.param("cpu", torch.float32, 3, 3, 24, marks=NO_GPU),
        pytest.param("cuda", torch.bfloat16, 8, 130, 7168, marks=pytest.mark.gpu),
    ],
)
def test_only_the_rows_that_an_expert_needs_reach_its_rank(device, dtype, num_ranks, num_rows, hidden):
    """The ranks take turns here, so they need not meet. Expert 0 has a copy on every rank, and the last is shared."""
    ops = load_ops("cuda", torch.device(device), dtype, 1)
    deal = np.array([[0, 1 + 2 * rank, 2 + 2 * rank] for rank in range(num_ranks)])
    shared = deal.max() + 1
    layout = InboxLayout.of(num_ranks, num_rows, 3, hidden * dtype.itemsize, hidden * dtype.itemsize)
    inboxes = torch.full((num_ranks, layout.num_bytes), 0xFF, dtype=torch.uint8, device=device)
    addresses = [inbox.data_ptr() for inbox in inboxes]
    links = [PeerLink(layout, inboxes[rank], addresses, [rank] * num_ranks, lambda: None) for rank in range(num_ranks)]

    def buffers(name, *shape, dtype):
        return torch.empty((num_rows, *shape), dtype=dtype, device=device)

    torch.manual_seed(0)
    x = torch.randn((num_ranks, num_rows, hidden), device=device).to(dtype)
    ids = torch.randint(shared, (num_ranks, num_rows, 3), dtype=torch.int32, device=device)
    ids[:, :, 2] = shared
    ids[:, -1] = -1  # Padding.
    tables = [torch.from_numpy(destinations(deal, rank, num_shared=1)).to(device) for rank in range(num_ranks)]
    deliveries = [link.dispatch(ops, buffers, *own, dtype) for link, *own in zip(links, x, ids, tables, strict=True)]
    for hand, delivery in zip(deal.tolist(), deliveries, strict=True):
        assert torch.equal(delivery.rows.isfinite().all(dim=1), (delivery.ids >= 0).any(dim=1))
        experts = torch.tensor([*hand, shared], device=device)[delivery.ids]
        delivery.terms.copy_(delivery.rows[:, None] * (1 + experts[:, :, None]))
    terms = torch.stack([*(link.collect(ops, buffers, each) for link, each in zip(links, deliveries, strict=True))])
    assert torch.equal(terms[:, :-1], (x[:, :, None] * (1 + ids[..., None]))[:, :-1])
    assert terms[:, -1].isnan().all()


def run_rank(rank, port):
    device = torch.device("cuda", 0)
    connect = Connector(join_store("127.0.0.1", port), "gloo", rank, device, "127.0.0.1", one_node=True)
    group = Group(rank, NUM_PROCESSES, connect("world", list(range(NUM_PROCESSES))))
    ops = load_ops("cuda", device, torch.bfloat16, 1)
    mailboxes = MailboxLayout.of(NUM_PROCESSES)
    peers = Peers(mailboxes, rank, share_memory(group, ops, mailboxes.num_bytes), device)
    peers.limit_waits(60)
    trusted = CollectiveLink(group)
    link = open_link(group.with_peers(peers), ops, RowShape(7168, 9, False), 256, trusted)
    assert torch.equal(*(round_trip(each, group, ops, RowShape(4096, 6, False), 256) for each in (link, trusted)))

    # In a graph, each layer's rows are the first terms of the layer before, and one rank or the other is late.
    table = torch.from_numpy(destinations(np.array([[0], [1]]), rank, num_shared=0)).to(device)
    ids = torch.tensor([[0, 1], [1, 0]] * 32, dtype=torch.int32, device=device)
    x = torch.empty((len(ids), 7168), dtype=torch.bfloat16, device=device)
    scratch = Scratch(len(x), device)

    def buffers(name, *shape, dtype):
        return scratch.take(name, len(x), shape, dtype)

    def run_layers():
        for layer in range(4):
            torch.cuda._sleep(3_000_000 if layer % NUM_PROCESSES == rank else 1)
            delivery = link.dispatch(ops, buffers, x, ids, table, x.dtype)
            torch.mul(delivery.rows[:, None].expand_as(delivery.terms), 2 + 2 * rank, out=delivery.terms)
            x.copy_(link.collect(ops, buffers, delivery)[:, 0])

    run_layers()
    replay = ops.record(run_layers)
    for _ in range(3):
        first = x.normal_().clone()
        replay()
        assert torch.equal(x, first * (2 + 2 * ids[:, :1]) ** 4)
    group.poll(device, 0)
    print("done", flush=True)


@pytest.mark.gpu
def test_processes_on_one_card_pass_the_trial_and_keep_in_step_inside_graphs():
    _store, port = serve_store("127.0.0.1")
    with ExitStack() as stack:
        ranks = []
        for rank in range(NUM_PROCESSES):
            command = [sys.executable, "-c", RANK, str(rank), str(port)]
            process = subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.communicate(timeout=180)[0] for process in ranks] == [b"done\n"] * NUM_PROCESSES
