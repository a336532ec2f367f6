"""Branches of a recording that the GPU may run side by side."""

from collections.abc import Callable
from functools import cached_property

import torch

from lockstep.ops.cuda.launch import Workspace
from lockstep.ops.interface import A, B


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self.workspace = Workspace(device)
        self._device = device

    @cached_property
    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)


class Lanes:
    """CUDA streams for `Ops.both`. A step of few rows is a chain of kernels that leave most of the card idle.

    Each depth of nesting has one more stream with its own workspace. Branches that meet on a stream take turns.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._depth = 0
        self.all = [_Lane(device)]
        self.current = self.all[0]

    def at(self, depth: int) -> _Lane:
        while depth >= len(self.all):
            self.all.append(_Lane(self._device))
        return self.all[depth]

    def both(self, first: Callable[[], A], second: Callable[[], B], *, second_can_wait: bool = False) -> tuple[A, B]:
        """The kernel after the join can overlap the end of only one branch: the one that was recorded earlier."""
        self._depth += 1
        side = self.at(self._depth)
        # Unrecorded steps are long or rare, and would only pay for the events.
        forks = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        stream = side.stream if forks else None
        try:
            if stream:
                stream.wait_stream(torch.cuda.current_stream())
            if stream and second_can_wait:
                return first(), self._run_beside(second, side, stream)
            second_result = self._run_beside(second, side, stream)
            return first(), second_result
        finally:
            self._depth -= 1
            if stream:
                torch.cuda.current_stream().wait_stream(stream)

    def _run_beside(self, branch: Callable[[], B], side: _Lane, stream: torch.cuda.Stream | None) -> B:
        own = self.current
        self.current = side
        try:
            with torch.cuda.stream(stream):
                return branch()
        finally:
            self.current = own
