"""The card that the kernels are compiled for. Hopper gets the tuned forms, and every other card the portable ones."""

import os
from dataclasses import dataclass
from functools import cache

import triton

from lockstep.protocol.errors import EngineError

PORTABLE_SHARED_BYTES = 99 * 1024  # The most that a block may have on sm_86, sm_89 and sm_120.
_HOPPER_SMS = 132  # An H100's or H200's, for which the tile tables were measured.
# Triton's own switch for Hopper's matrix instruction, wgmma. Its cache of compiled kernels is keyed by it too.
_WITHOUT_WGMMA = "DISABLE_MMA_V3"


@dataclass(frozen=True)
class Card:
    arch: str  # As the compiler names it.
    num_sms: int
    has_e4m3fn: bool  # Without it, kernels take such codes as bytes.
    is_made_portable: bool = False  # A Hopper that takes the forms of other cards.

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90" and not self.is_made_portable

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")


def use_portable_forms() -> None:
    """For the rest of the process, which must not have packed a matrix yet."""
    os.environ[_WITHOUT_WGMMA] = "1"
    current.cache_clear()


@triton.constexpr_function
def portable_forms_are_forced():
    """Kernels ask this too, and Triton lets them call no method such as `get`."""
    return _WITHOUT_WGMMA in os.environ and os.environ[_WITHOUT_WGMMA] in ("1", "true", "on")


@cache
def current() -> Card:
    """A process uses one card. The interpreter takes Hopper's launch settings."""
    if triton.knobs.runtime.interpret:
        return Card("sm_90", _HOPPER_SMS, has_e4m3fn=True, is_made_portable=portable_forms_are_forced())
    driver = triton.runtime.driver.active
    target = driver.get_current_target()
    if target.backend == "cuda":
        arch = f"sm_{target.arch}"
        supported = target.arch >= 80
        has_e4m3fn = target.arch >= 89
    else:
        arch = target.arch
        supported = target.arch in ("gfx942", "gfx950")
        has_e4m3fn = target.arch == "gfx950"
    if not supported:
        raise EngineError(f"the GPU kernels need compute capability 8.0 or above, gfx942 or gfx950, not {arch}")
    if arch == "sm_90":
        return Card(arch, _HOPPER_SMS, has_e4m3fn, is_made_portable=portable_forms_are_forced())
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Card(arch, properties["multiprocessor_count"], has_e4m3fn)
