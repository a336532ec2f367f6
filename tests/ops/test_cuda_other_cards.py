"""The portable forms of the kernels compile for other cards, at published dimensions. This needs no GPU.

The interpreter is chosen at import, so the compiler runs in a process of its own.
"""

import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.op_timings.workloads import WORKLOADS, Inputs
from lockstep.ops import load_ops
from lockstep.weights.reshape import to_fnuz
from tests.ops.small_kernels import call_small_kernels

triton = pytest.importorskip("triton")

# Triton's target, and the shared memory that a program may have.
CARDS = {
    "gfx942": (("hip", "gfx942", 64), 64 * 1024),
    "gfx950": (("hip", "gfx950", 64), 160 * 1024),
    "sm_80": (("cuda", 80, 32), 163 * 1024),
    "sm_120": (("cuda", 120, 32), 99 * 1024),
}
QUICK = {
    "gfx942": ["v3/experts-tp8", "mla/16-heads-4k-fp8"],
    "gfx950": ["v4/hyper", "v4/compress"],
    "sm_80": ["gemm/fp8-7168x2112", "v4/compress", "v4/attention-fp8"],
    "sm_120": ["v4/experts"],
}
DTYPES = ("bfloat16", "float32")


def compile_workloads(jobs):
    """Print what each launch needs. A job is a card, a dtype, a workload and a number of rows."""
    from triton.backends.compiler import GPUTarget

    from lockstep.ops.cuda import card
    from lockstep.ops.cuda.hopper import compiler, driver

    def compile_only(kernel, grid):
        def run(*args, **options):
            compiled = kernel.run(*args, grid=grid, warmup=True, **options)
            binary = compiled.asm["cubin" if arch.startswith("sm") else "hsaco"]
            facts = {"kernel": f"{kernel.__module__}.{kernel.__name__}", "shared_bytes": compiled.metadata.shared}
            launches.append({"card": arch, "workload": name, "is_elf": binary[:4] == b"\x7fELF", **facts})

        return run

    def build_only(variant, grid, threads, shared_bytes, maps, args):
        assert variant.arch == arch
        facts = {"kernel": variant.name, "shared_bytes": shared_bytes}
        launches.append({"card": arch, "workload": name, "is_elf": compiler.cubin(variant)[:4] == b"\x7fELF", **facts})

    launches = []
    driver.run = build_only
    triton.JITFunction.__getitem__ = compile_only
    for arch, dtype, name, num_rows in jobs:
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda arch=arch: arch,  # Triton keeps a compiler for each device.
                get_current_stream=lambda device: 0,
                get_current_target=lambda arch=arch: GPUTarget(*CARDS[arch][0]),
                utils=SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 108}),
            )
        )
        card.current.cache_clear()
        ops = load_ops("cuda", torch.device("meta"), getattr(torch, dtype), fnuz=arch == "gfx942")
        if ops.fnuz:
            ops.pack = lambda matrix, pack=ops.pack: pack(to_fnuz(matrix) if matrix.format == "fp8" else matrix)
        if name == "other":
            call_small_kernels(Inputs(ops, num_rows))
        else:
            WORKLOADS[name](Inputs(ops, num_rows)).call(0)
    print(json.dumps(launches))


def compile_and_check(jobs):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", __name__, json.dumps(jobs)]
    launches = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))
    assert {(launch["card"], launch["workload"]) for launch in launches} == {(job[0], job[2]) for job in jobs}
    assert all(launch["is_elf"] for launch in launches)
    assert [launch for launch in launches if launch["shared_bytes"] > CARDS[launch["card"]][1]] == []
    return launches


def test_some_kernels_compile_and_fit_on_each_card():
    compile_and_check([(arch, "bfloat16", name, 1) for arch, names in QUICK.items() for name in names])


@pytest.mark.slow
@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_compiles_and_fits(arch, dtype):
    """Triton's tiles do not follow the rows here, so one row and many reach both schedules of every op."""
    names = [*sorted(WORKLOADS.keys() - {"v2-lite/layer"}), "other"]
    launches = compile_and_check([(arch, dtype, name, num_rows) for name in names for num_rows in (1, 1024)])
    in_triton = {launch["kernel"] for launch in launches} - {"float_product", "narrow_portable", "narrow_merge"}
    replaced = {"lockstep.ops.cuda.moe._project"} if arch.startswith("sm") and dtype == "bfloat16" else set()
    only_on_hopper = {"lockstep.ops.cuda.moe._unsort"}  # It undoes the sort of the CUDA C++ products.
    assert in_triton == launched_kernels() - replaced - only_on_hopper


def launched_kernels():
    from lockstep.ops import cuda

    return {
        f"{cuda.__name__}.{file.stem}.{name}"
        for file in Path(cuda.__file__).parent.glob("*.py")
        for name in re.findall(r"\blaunch\(\s*(_\w+)", file.read_text())
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    compile_workloads(json.loads(sys.argv[1]))
