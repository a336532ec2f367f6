"""Copies that run beside the steps."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Copier:
    """A stream of its own, which a recording takes in if it is joined before the end. The CPU copies at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @property
    def is_recording(self) -> bool:
        return self._stream is not None and torch.cuda.is_current_stream_capturing()

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Each (target, source), starting once all the work that has been queued so far has ended."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def join(self) -> None:
        """Work that is queued from now on waits for the copies. The host does not."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
