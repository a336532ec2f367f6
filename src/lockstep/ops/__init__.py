"""The ops, and the choice among their three back ends."""

from importlib.util import find_spec

import torch

from lockstep.ops.interface import Ops
from lockstep.ops.releasable import ReleasableMemory
from lockstep.protocol.errors import EngineError, SettingsError


def load_ops(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    num_threads: int | None = None,
    *,
    fnuz: bool = False,
    fp8_inputs: bool = True,
    simd: str = "auto",
    portable: bool = False,
    weight_memory: ReleasableMemory | None = None,
) -> Ops:
    """The back end `name` for a model in `dtype`. Each is imported only when asked for."""
    if name == "cuda":
        if not find_spec("triton"):
            raise EngineError("the GPU kernels need Triton 3.6 or newer, which is not installed: pip install triton")
        from lockstep.ops.cuda import CudaOps

        return CudaOps(device, dtype, fnuz=fnuz, fp8_inputs=fp8_inputs, portable=portable, weight_memory=weight_memory)
    if name == "cpu":
        level = choose_simd_level(simd)
        from lockstep.ops.cpu import CpuOps

        return CpuOps(num_threads, level, fnuz=fnuz, dtype=dtype)
    from lockstep.ops.reference import ReferenceOps

    return ReferenceOps(device, dtype, fnuz=fnuz)


def choose_simd_level(simd: str) -> str:
    """The level of the CPU's kernels that `--cpu-simd` asks for."""
    try:
        from lockstep.ops.cpu import simd_levels
    except ImportError as error:
        raise EngineError(
            f"the compiled CPU kernels cannot be loaded ({error}). Install Lockstep with pip, which builds them "
            "for this Python, or pass --kernel-backend reference for plain PyTorch, which is much slower"
        ) from error
    if simd not in ("auto", *simd_levels()):
        raise SettingsError(f"--cpu-simd {simd}: this processor has {', '.join(simd_levels())}")
    return simd_levels()[0] if simd == "auto" else simd
