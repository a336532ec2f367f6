"""The collectives over peer memory, with ranks as CUDA streams of one process, or as threads in the emulator."""

import ctypes
import importlib.util
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.ops import emulator
from tests.parallel.messages import KINDS, Message

if not importlib.util.find_spec("triton"):
    pytest.skip("the kernels' launcher needs Triton", allow_module_level=True)

from lockstep.ops.cuda.hopper.peers import Channels, MailboxLayout, Peers


def join(layout, device, seconds):
    """Every rank's `Peers`, and the memory that they point into."""
    mailboxes = [torch.zeros(layout.num_bytes, dtype=torch.uint8, device=device) for _ in range(layout.num_ranks)]
    addresses = [mailbox.data_ptr() for mailbox in mailboxes]
    ranks = [Peers(layout, rank, addresses, torch.device(device)) for rank in range(layout.num_ranks)]
    for peers in ranks:
        peers.limit_waits(seconds)
    return ranks, mailboxes


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    """The emulator keeps its state in globals, so each thread gets its own copy of a kernel."""
    compiling = threading.Lock()

    def run(variant, grid, threads, shared_bytes, maps, packed):
        with compiling:
            original = emulator._library(variant)._name
        copy = tmp_path / f"{threading.get_ident()}-{hash(variant)}.so"
        if not copy.exists():
            shutil.copy(original, copy)
        library = ctypes.CDLL(str(copy))
        library.emulate.restype = ctypes.c_char_p
        if fault := library.emulate(grid, threads, shared_bytes, packed, len(packed)):
            raise RuntimeError(fault.decode())

    monkeypatch.setattr("lockstep.ops.cuda.hopper.driver.run", run)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.peers._ONE_SHOT_TRAFFIC_BYTES", 8192)
    return MailboxLayout(3, Channels(1, 4), Channels(2, 4))


@pytest.mark.parametrize(
    "kind", [kind if kind == "sum" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)
def test_each_collective_in_the_emulator(emulated, kind):
    ranks, _memory = join(emulated, "cpu", 60)
    sizes = [16, 2048, 528, 30000, 16, 2064] * 2  # Narrow and wide, one shot and two, and several rounds.
    messages = [Message(kind, size, seed, 3, "cpu") for seed, size in enumerate(sizes)]

    def run(rank):
        for message in messages:
            message.send(ranks[rank], rank)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, range(3)))
    for message in messages:
        message.check(range(3))


def test_a_wait_is_bounded_and_names_the_silent_rank(emulated):
    (peers, *_), _memory = join(emulated, "cpu", 0.01)
    x = torch.ones(8)
    with pytest.raises(RuntimeError, match="trapped"):
        peers.sum(x, counts=True)
    assert peers.silent_rank == 1
    assert x.tolist() == [1] * 8


def test_a_trial_outlives_a_silent_rank(emulated):
    (peers, *_), _memory = join(emulated, "cpu", 0)
    peers.limit_waits(0.01, is_trial=True)
    peers.sum(torch.ones(8), counts=True)
    assert peers.silent_rank == 1


@pytest.mark.gpu
@pytest.mark.parametrize("num_ranks", [4, 8, 2])
def test_streams_with_random_delays_inside_graphs(num_ranks):
    """There are few channels, because the card must hold the waiting warps of all ranks at once."""
    ranks, _memory = join(MailboxLayout(num_ranks, Channels(1, 16), Channels(4, 16)), "cuda", 30)
    ranks[0].load_kernels()
    for peers in ranks:
        peers._rounds[peers.layout.narrow].fill_(-8)  # The count wraps around on the way. Zeros need a multiple of 4.
    sizes = [16, 8192, 4 * 14336, 256 * 8192, 1008, 100 * 14336 + 16]
    messages = [Message(kind, size, seed, num_ranks, "cuda") for kind in KINDS for seed, size in enumerate(sizes)]
    chance = random.Random(0)
    chance.shuffle(messages)
    streams = [torch.cuda.Stream() for _ in ranks]
    graphs = [torch.cuda.CUDAGraph() for _ in ranks]
    for rank, peers in enumerate(ranks):
        with torch.cuda.graph(graphs[rank], stream=streams[rank]):
            for index, message in enumerate(messages):
                if index % 3 == 0:  # The others overlap the kernel before them.
                    torch.cuda._sleep(chance.choice([1, 1000, 200_000]))
                message.send(peers, rank)
    for _ in range(6):
        for message in messages:
            message.refill()
        torch.cuda.synchronize()
        for rank in chance.sample(range(num_ranks), num_ranks):
            with torch.cuda.stream(streams[rank]):
                graphs[rank].replay()
        torch.cuda.synchronize()
        for message in messages:
            message.check(range(num_ranks))
