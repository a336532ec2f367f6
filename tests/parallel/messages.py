"""One collective's inputs for every rank, and the bits that each rank must end up with."""

import torch

KINDS = ("sum", "reduce_scatter", "all_gather", "all_to_all")


class Message:
    def __init__(self, kind, part_bytes, seed, num_ranks, device):
        self._kind = kind
        self._generator = torch.Generator(device).manual_seed(seed)
        self._idle_rank = 1 if seed % 3 == 2 else None  # It does not count in a sum.
        dtype = torch.float32 if seed % 2 else torch.bfloat16
        size = part_bytes // dtype.itemsize
        parts_in = num_ranks if kind in ("reduce_scatter", "all_to_all") else 1
        parts_out = num_ranks if kind in ("all_gather", "all_to_all") else 1
        self._inputs = torch.empty((num_ranks, parts_in, size), dtype=dtype, device=device)
        self._outputs = torch.empty((num_ranks, parts_out, size), dtype=dtype, device=device)
        self.refill()

    def refill(self):
        """With values of many sizes, whose sum depends on its order, and zeros of both signs."""
        values = torch.randn(self._inputs.shape, generator=self._generator, device=self._inputs.device)
        self._inputs.copy_(values**7)
        self._inputs[..., 0] = -0.0
        self._inputs[..., 1] = 0.0
        self._outputs.fill_(torch.nan)
        if self._kind == "sum":
            self._outputs.copy_(self._inputs)

    def send(self, peers, rank):
        x = self._inputs[rank]
        out = self._outputs[rank]
        counts = rank != self._idle_rank
        if self._kind == "sum":
            peers.sum(out, counts=counts)
        elif self._kind == "reduce_scatter":
            peers.reduce_scatter(x, out, counts=counts)
        else:
            getattr(peers, self._kind)(x, out)

    def check(self, ranks):
        for rank in ranks:
            received = self._inputs[:, rank if self._inputs.shape[1] > 1 else 0]
            expected = received if self._kind.startswith("all_") else self._sum(received)
            actual = self._outputs[rank].view(torch.uint8).flatten()
            assert torch.equal(actual, expected.contiguous().view(torch.uint8).flatten()), (self._kind, len(actual))

    def _sum(self, terms):
        widened = terms.to(torch.float32, copy=True)
        if self._idle_rank is not None:
            widened[self._idle_rank] = 0
        return sum(widened[1:], widened[0]).to(terms.dtype)
