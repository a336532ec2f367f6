"""Device memory that other processes of this machine can write to (CUDA IPC)."""

import ctypes
from typing import Any

from lockstep.protocol.errors import EngineError

HANDLE_BYTES = 64


def allocate(num_bytes: int) -> tuple[int, bytes]:
    """The address of zeroed memory on the current device, and its handle. It lasts as long as the process.

    PyTorch's allocator would not do: a handle covers a whole allocation, and expandable segments have none.
    """
    from cuda.bindings import driver

    address = _checked(driver.cuMemAlloc(num_bytes), "allocate a mailbox")
    _checked(driver.cuMemsetD8(address, 0, num_bytes), "clear a mailbox")
    _checked(driver.cuCtxSynchronize(), "clear a mailbox")
    handle = _checked(driver.cuIpcGetMemHandle(address), "share a mailbox")
    return int(address), ctypes.string_at(handle.getPtr(), HANDLE_BYTES)


def open_handle(handle: bytes) -> int:
    """The address, for the current device, of what another process allocated."""
    from cuda.bindings import driver

    opaque = driver.CUipcMemHandle()
    ctypes.memmove(opaque.getPtr(), handle, HANDLE_BYTES)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    return int(_checked(driver.cuIpcOpenMemHandle(opaque, flags), "reach another rank's memory"))


def _checked(results: tuple[Any, ...], action: str) -> Any:
    if results[0]:
        raise EngineError(f"the GPU's driver could not {action} ({results[0].name})")
    return results[-1]
