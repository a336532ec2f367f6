"""A kernel that sums its update over the ranks itself gives the bits of `add_up` and then that kernel."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lockstep.ops.types import HyperWeights, Norm
from lockstep.ops.update import Unsummed
from tests.ops.checks import assert_same_bits
from tests.parallel.test_peers import Channels, MailboxLayout, emulated, join  # noqa: F401

KINDS = "residual", "streams", "shifted"


class Connection:
    """What follows a sublayer. Every rank has a term, of which the last does not count, and a residual of its own."""

    def __init__(self, kind, num_rows, hidden, num_ranks, device):
        def normal(*shape):
            return torch.randn(shape, device=device)

        self.kind = kind
        self.terms = normal(num_ranks, num_rows, hidden).bfloat16()
        self.norm = Norm(hidden, 1e-6, normal(hidden))
        self.mix = normal(num_rows, 20)
        self.pre = normal(num_rows, 4).sigmoid()
        if kind == "streams":
            fn = normal(24, 4 * hidden) / hidden**0.5
            self.pre = HyperWeights(fn=fn, base=normal(24), scale=normal(3), norm_eps=1e-6, eps=1e-6, iterations=1)
        residual = normal(num_rows, hidden) if kind == "residual" else normal(num_rows, 4, hidden)
        self.residuals = torch.stack([residual] * (num_ranks + 1))  # The last is for the expected result.
        self.outs = torch.zeros(num_ranks + 1, num_rows, hidden, dtype=torch.bfloat16, device=device)
        self.run(-1, sum(self.terms[:-1].float()).bfloat16())

    def run_rank(self, rank, peers):
        self.run(rank, Unsummed(term=self.terms[rank], counts=rank < len(self.terms) - 1, peers=peers))

    def run(self, index, update):
        from lockstep.ops.cuda.hopper import hyper
        from lockstep.ops.cuda.hopper.update import residual_norm

        if self.kind == "residual":
            residual_norm(self.residuals[index], self.norm, self.outs[index], update, 0.7)
        else:
            hyper.hyper_step(self.residuals[index], update, self.mix, self.pre, self.norm, self.outs[index])

    def check(self):
        assert self.outs[-1].isfinite().all()
        for residual, out in zip(self.residuals, self.outs, strict=True):
            assert_same_bits(residual, self.residuals[-1], self.kind)
            assert_same_bits(out, self.outs[-1], self.kind)


@pytest.mark.slow
@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("kind", KINDS[:2])
def test_in_the_emulator(kind):
    ranks, _memory = join(MailboxLayout(3, Channels(1, 16), Channels(2, 4)), "cpu", 60)
    connections = [Connection(kind, num_rows, 136, 3, "cpu") for num_rows in (2, 3, 1)]  # Three lack the channels.

    def run(rank):
        for connection in connections:
            connection.run_rank(rank, ranks[rank])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, range(3)))
    for connection in connections:
        connection.check()


@pytest.mark.gpu
@pytest.mark.parametrize(("num_ranks", "hidden", "most_fused_rows"), [(4, 4096, 2), (4, 5120, 1), (3, 7168, 2)])
def test_streams_with_random_delays_inside_graphs(num_ranks, hidden, most_fused_rows):
    """There are few rows, because the card must hold the waiting clusters of all ranks at once."""
    num_channels = most_fused_rows * 8 * -(-hidden // 2048)
    ranks, _memory = join(MailboxLayout(num_ranks, Channels(1, num_channels), Channels(4, 16)), "cuda", 20)
    ranks[0].load_kernels()
    connections = [Connection(kind, num_rows, hidden, num_ranks, "cuda") for num_rows in (1, 3, 2) for kind in KINDS]
    chance = random.Random(0)
    streams = [torch.cuda.Stream() for _ in ranks]
    graphs = [torch.cuda.CUDAGraph() for _ in ranks]
    for rank, peers in enumerate(ranks):
        with torch.cuda.graph(graphs[rank], stream=streams[rank]):
            for index, connection in enumerate(connections):
                if index % 2 == 0:  # The others overlap the kernel before them.
                    torch.cuda._sleep(chance.choice([1, 1000, 200_000]))
                connection.run_rank(rank, peers)
    torch.cuda.synchronize()
    for rank in chance.sample(range(num_ranks), num_ranks):
        with torch.cuda.stream(streams[rank]):
            graphs[rank].replay()
    torch.cuda.synchronize()
    for connection in connections:
        connection.check()
