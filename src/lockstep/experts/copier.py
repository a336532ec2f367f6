"""Copying between host and device while the steps run."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Copier:
    """Copies on a CUDA stream of its own. On the CPU it copies at once.

    A CUDA graph that is being recorded includes the copies, and needs a `join` before the recording ends.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @property
    def is_recording(self) -> bool:
        return self._stream is not None and torch.cuda.is_current_stream_capturing()

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Queue a copy for each (target, source). They start once all the work that was queued before has ended."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def join(self) -> None:
        """Make the device's later work wait for the copies. The host does not wait."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
