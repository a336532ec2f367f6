"""GPU memory that can go back to the driver while its addresses stay reserved, so that recordings stay valid."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep.ops.footprint import round_up
from lockstep.ops.transfer import DeviceBytes
from lockstep.protocol.errors import CapacityError, EngineError, SettingsError

_ALIGNMENT_BYTES = 512  # As PyTorch's allocator gives.


class ReleasableMemory:
    """Lays tensors end to end in one range of addresses, and maps memory into that range as it fills."""

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise SettingsError("--enable-memory-saver needs an NVIDIA GPU")
        self._device = device
        self._range = _AddressRange(device)
        self._used_bytes = 0
        weakref.finalize(self, self._range.close).atexit = False

    def empty(self, num_bytes: int) -> Tensor:
        """Uint8 [num_bytes]. Its memory is kept until every tensor of this object has been freed."""
        if not num_bytes:
            return torch.empty(0, dtype=torch.uint8, device=self._device)
        start = self._used_bytes
        end = round_up(start + num_bytes, _ALIGNMENT_BYTES)
        self._range.map_up_to(end)
        self._used_bytes = end
        return torch.as_tensor(DeviceBytes(self._range.address + start, num_bytes, owner=self), device=self._device)

    def release(self) -> None:
        """The tensors lose their values. Nothing may touch them until `resume`."""
        self._range.unmap()

    def resume(self) -> None:
        """Raises `CapacityError`, and may be called again, if another process still holds the memory."""
        self._range.map_up_to(self._used_bytes)


class _AddressRange:
    """As many addresses as the card has memory. The first of them are backed by allocations, laid end to end."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._device = device
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = device.index or 0
        self._access = driver.CUmemAccessDesc()
        self._access.location = self._properties.location
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE

        _, total_bytes = torch.cuda.mem_get_info(device)
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        (self._granule_bytes,) = _checked(driver.cuMemGetAllocationGranularity(self._properties, recommended))
        self._size = round_up(total_bytes, self._granule_bytes)
        (address,) = _checked(driver.cuMemAddressReserve(self._size, 0, 0, 0))
        self.address = int(address)
        self._allocation_sizes: list[int] = []

    def map_up_to(self, num_bytes: int) -> None:
        driver = self._driver
        mapped_bytes = sum(self._allocation_sizes)
        size = round_up(num_bytes, self._granule_bytes) - mapped_bytes
        if size <= 0:
            return
        if size > torch.cuda.mem_get_info(self._device)[0]:
            torch.cuda.empty_cache()
        status, allocation = driver.cuMemCreate(size, self._properties, 0)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            free_bytes, _ = torch.cuda.mem_get_info(self._device)
            raise CapacityError(f"the GPU has {free_bytes / 1e9:.2f} GB free, and {size / 1e9:.2f} GB are needed")
        _checked([status])
        start = self.address + mapped_bytes
        try:
            _checked(driver.cuMemMap(start, size, 0, allocation, 0))
        finally:
            _checked(driver.cuMemRelease(allocation))  # The mapping now holds the only reference.
        self._allocation_sizes.append(size)
        _checked(driver.cuMemSetAccess(start, size, [self._access], 1))

    def unmap(self) -> None:
        torch.cuda.synchronize(self._device)
        while self._allocation_sizes:
            size = self._allocation_sizes.pop()
            _checked(self._driver.cuMemUnmap(self.address + sum(self._allocation_sizes), size))

    def close(self) -> None:
        self.unmap()
        _checked(self._driver.cuMemAddressFree(self.address, self._size))


def _checked(results: Sequence[Any]) -> Sequence[Any]:
    """A driver call's results, without the status that comes first."""
    status, *values = results
    if status:
        raise EngineError(f"the CUDA driver cannot manage the memory of --enable-memory-saver: {status.name}")
    return values
