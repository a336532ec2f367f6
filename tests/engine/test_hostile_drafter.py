"""A drafter that scribbles on what it is handed costs speed, and changes no token or logprob."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace

import pytest
import torch

from lockstep.speculation.algorithms import DRAFTERS
from lockstep.startup import resolve
from tests.engine.driving import run, start
from tests.engine.test_promise import device, plain, workload  # noqa: F401

ALGORITHMS = {"deepseek-v3": "NEXTN", "deepseek-v4": "NEXTN", "deepseek-v4-dspark": "DSPARK"}


def tensors_in(value):
    """Those that public attributes lead to."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    else:
        parts = [part for name, part in getattr(value, "__dict__", {}).items() if not name.startswith("_")]
    return [tensor for part in parts for tensor in tensors_in(part)]


class HostileDrafter:
    """A real drafter, which afterwards ruins all that it can reach, and draws from that more often than it may."""

    def __init__(self, honest, is_armed):
        """`is_armed` lies on the device, so that it can change after the steps have been recorded."""
        self._honest = honest
        self._is_armed = is_armed
        self.depth = honest.depth
        self.num_rows = honest.num_rows
        self.carry_width = honest.carry_width
        self.observes = honest.observes
        self.taps = honest.taps
        self.lookup = honest.lookup

    def observe(self, step, drafts, seen):
        self._honest.observe(step, drafts, seen)
        self._scribble(step, drafts, seen)

    def stages(self):
        return [self._propose]

    def _propose(self, step, drafts):
        self._honest.stages()[0](step, drafts)
        drafts.begin(step)  # Drops the honest drafts.
        for _ in range(self.depth + 1):
            self._scribble(step, drafts)
            drafts.draw(step, drafts.logits[: len(step.rows)])
        self._scribble(step, drafts)

    def _scribble(self, step, *handed):
        """Cache pages belong to all streams, so the drafter's are left to its ops."""
        tensors = tensors_in([step.rows, step.scratch, step.taps, *handed])
        assert len(tensors) > 10

        def overwrite():
            for tensor in tensors:
                tensor.masked_fill_(self._is_armed, torch.nan if tensor.is_floating_point() else 1 << 30)

        step.ops.run_torch(overwrite)


@pytest.mark.parametrize(
    ("toy", "ahead"), [("deepseek-v3", True), ("deepseek-v4", False), ("deepseek-v4-dspark", True)]
)
def test_a_hostile_drafter_cannot_change_the_output(monkeypatch, toy, ahead, device):  # noqa: F811
    expected = plain(toy, device)
    algorithm = ALGORITHMS[toy]
    build = pkgutil.resolve_name(DRAFTERS[algorithm])
    is_armed = torch.tensor(False, device=device)
    monkeypatch.setattr(DRAFTERS[algorithm].replace(":", "."), lambda request: HostileDrafter(build(request), is_armed))
    monkeypatch.setitem(resolve.DEVICE_DEFAULTS, "cpu", replace(resolve.DEVICE_DEFAULTS["cpu"], asynchronous=ahead))
    core = start(toy, device=device, speculative_algorithm=algorithm)
    is_armed.fill_(True)
    replies = run(core, workload(toy), range(16))
    assert replies == expected
    num_accepted = sum(sum(reply.accepted) for reply in replies)
    assert num_accepted < sum(reply.num_drafts for reply in replies) / 2  # The scribbling did reach the drafts.
