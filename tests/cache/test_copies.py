"""Pages on their way between the device and the host."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lockstep.experts.pinned import pinned
from lockstep.tiers.copies import PageCopier


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("widths", [[640], [64, 8, 24], [6, 3, 1]])
def test_pages_come_back_to_other_places_and_touch_nothing_else(device, widths):
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    parts = [torch.zeros((200, width), dtype=torch.uint8, device=device) for width in widths]
    host = pinned(100 * sum(widths), device).view(100, -1)
    copier = PageCopier(parts, host, staging_bytes=23 * sum(widths))
    rng = random.Random(0)
    sources = rng.sample(range(100), 70)
    host_pages = rng.sample(range(100), 70)
    targets = rng.sample(range(100, 200), 70)
    if device.type == "cuda":
        torch.cuda._sleep(10**8)  # The store must wait for the work that was queued before it.
    for part in parts:
        part.random_()
    expected = torch.cat(parts, dim=1)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(copier.store, sources, host_pages, copier.mark_steps()).result()
        thread.submit(copier.load, targets, host_pages, copier.mark_steps()).result()
    expected[targets] = expected[sources]
    assert torch.equal(torch.cat(parts, dim=1), expected)
