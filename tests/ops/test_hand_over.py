"""The GPU's side of the exchange with the CPU, against the reference. The tests play the CPU."""

from dataclasses import astuple, replace

import torch

from lockstep.experts.pinned import pinned
from lockstep.ops.mailbox import DeviceShare, Mailbox, SharedLayer
from lockstep.ops.reference import hand_over as reference
from tests.ops.checks import REAL, cases

CELL_BYTES = 512


def exchange(hand_over, device, host, x, ids, cpu_costs):
    """All that some calls leave behind."""
    num_experts = 2 * len(host)
    cells = host.data_ptr() + CELL_BYTES * torch.randperm(num_experts, generator=torch.Generator().manual_seed(0))
    layer = SharedLayer(
        index=3,
        addresses=(cells[:, None] + torch.tensor([0, 128, 256, 0])).to(device),
        host=host,
        cpu_costs=torch.tensor(cpu_costs, device=device),
        fetched_at=torch.full((num_experts,), -1, device=device),
        reads=torch.zeros((3, num_experts), dtype=torch.int32, device=device),
    )
    share = DeviceShare(
        counters=torch.zeros(4, dtype=torch.int32, device=device),
        ids=torch.zeros(ids.numel(), dtype=torch.int32, device=device),
        sources=torch.zeros(num_experts, dtype=torch.int64, device=device),
        positions=torch.full((2,), 5 * host.nbytes // 2, device=device),
        ring=torch.zeros(5 * host.nbytes // 2, dtype=torch.uint8, device=device),
        addresses=torch.zeros_like(layer.addresses),
    )
    mailbox = Mailbox.allocate(lambda size: pinned(size, device), num_experts, ids.numel(), x.shape[1])
    mailbox.terms.copy_(torch.arange(len(mailbox.terms)))
    terms = torch.zeros((*ids.shape, x.shape[1]), device=device)
    for shift in 0, 0, 1, 2, 3, 4, 5:
        ids = ids.where(ids < 0, (ids + shift) % num_experts)
        hand_over.send(x.to(device), ids.to(device), 1.5, layer, share, mailbox)
        hand_over.fetch(share, CELL_BYTES)
        mailbox.reply.copy_(share.counters[0])
        hand_over.receive(ids.to(device), share, mailbox, terms, 1)
        terms.cpu()  # Waits for the device.

    is_fetched = share.addresses != layer.addresses
    share = replace(share, addresses=share.addresses - is_fetched * share.ring.data_ptr())
    mailbox = replace(mailbox, addresses=mailbox.addresses[mailbox.ids[mailbox.ids >= 0].long()])
    return [tensor.cpu() for tensor in (terms, layer.reads, *astuple(share), *astuple(mailbox))]


@cases(tiny=(("interpreter",), (3, 3, 5, 40)), v4=(REAL, (2, 6, 128, 4096)), v4_pro=(REAL, (341, 7, 192, 7168)))
def test_the_kernels_do_what_the_reference_does(inputs, case):
    from lockstep.ops.cuda import hand_over

    num_rows, num_chosen, num_on_host, width = case
    generator = torch.Generator().manual_seed(1)
    host = pinned(num_on_host * CELL_BYTES, inputs.device).view(num_on_host, -1).random_(generator=generator)
    x = torch.randn((num_rows, width), generator=generator).to(inputs.dtype)
    ids = torch.randint(-1, 2 * num_on_host, (num_rows, num_chosen), generator=generator, dtype=torch.int32)
    expected = exchange(reference, torch.device("cpu"), host, x, ids, [0.75, 0.25])
    actual = exchange(hand_over, inputs.device, host, x, ids, [0.75, 0.25])
    _, reads, *_ = expected
    assert reads.any(dim=1).all(), "the CPU must compute some experts, and the ring must serve some"
    assert [torch.equal(ours, theirs) for ours, theirs in zip(actual, expected, strict=True)] == [True] * len(expected)
