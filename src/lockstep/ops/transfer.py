"""Copies between host and device that never make the host wait."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def upload_array(values: NDArray[Any], device: torch.device) -> Tensor:
    """On the CPU the result shares the array's memory."""
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(tensor: Tensor) -> Tensor:
    """A host copy of `tensor` as it will be at this point of the device's queue. Read it after a `Fence`."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor, non_blocking=True)


@dataclass(frozen=True)
class DeviceBytes:
    """GPU memory that PyTorch did not allocate, for `torch.as_tensor`. The tensor keeps the `owner` alive."""

    address: int
    size: int
    owner: object = None

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 2}


class Fence:
    """Marks all the work queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.Event(device, enable_timing=True) if device.type == "cuda" else None
        self._made_at = time.perf_counter()
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Fence") -> float:
        """On the device's clock, once both have been passed."""
        if self._event is None or earlier._event is None:
            return self._made_at - earlier._made_at
        return earlier._event.elapsed_time(self._event) / 1e3
