"""The card that the kernels are compiled for. Hopper gets the tuned forms, and every other card the portable ones."""

from dataclasses import dataclass
from functools import cache

import triton

from lockstep.protocol.errors import EngineError

_HOPPER_SMS = 132  # An H100's or H200's, for which the tile tables were measured.


@dataclass(frozen=True)
class Card:
    arch: str  # As the compiler names it.
    num_sms: int
    has_e4m3fn: bool  # Without it, kernels take such codes as bytes.

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90"


@cache
def current() -> Card:
    """A process uses one card. The interpreter takes Hopper's launch settings."""
    if triton.knobs.runtime.interpret:
        return Card("sm_90", _HOPPER_SMS, has_e4m3fn=True)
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
        return Card(arch, _HOPPER_SMS, has_e4m3fn)
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Card(arch, properties["multiprocessor_count"], has_e4m3fn)
