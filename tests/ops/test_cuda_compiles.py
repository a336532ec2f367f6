"""The kernels compile for Hopper at published dimensions. This needs no GPU.

The interpreter is chosen at import, so the compiler runs in a process of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.op_timings.workloads import WORKLOADS, Inputs
from lockstep.ops import load_ops
from tests.ops.small_kernels import call_small_kernels

SHARED_BYTES = 227 * 1024
WARM_UP_ROWS = sorted({*range(1, 9), *(factor << shift for factor in (2, 3) for shift in range(2, 10))})
OTHER_ROWS = (9, 15, 17, 21, 22, 33, 65, 100, 127, 129, 200, 257, 500, 513, 700, 1025, 1500)


def compile_workloads():
    """Print each variant once, with the first number of rows that needs it."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    from lockstep.ops.cuda.hopper import compiler, driver

    variants, kinds = {}, set()

    def compile_only(kernel, grid):
        def run(*args, **options):
            compiled = kernel.run(*args, grid=grid, warmup=True, **options)
            ptx = compiled.asm["ptx"]
            facts = {"shared_bytes": compiled.metadata.shared, "waits": "griddepcontrol.wait" in ptx}
            early = ptx.find("griddepcontrol.launch_dependents") < ptx.find("griddepcontrol.wait")
            facts |= {"kernel": kernel.__name__, "starts_next_early": early}
            variants.setdefault(compiled.hash, {"workload": name, "rows": num_rows, "mma": "mma.sync" in ptx, **facts})

        return run

    def build_only(variant, grid, threads, shared_bytes, maps, args):
        """There are hundreds, so only one of each kind is built."""
        facts = {"shared_bytes": shared_bytes, "waits": "await_inputs()" in variant.source, "mma": None}
        variants.setdefault(variant, {"workload": name, "rows": num_rows, **facts})
        constants = dict(variant.constants)
        kind = (
            variant.name,
            *map(constants.get, ("FORMAT", "CLUSTER", "SPREAD", "CODED", "FP4", "SHIFTED")),
            constants.get("ROWS", 0) > 64,
        )
        if kind not in kinds:
            kinds.add(kind)
            variants[variant]["report"] = compiler.build(variant)[1]

    triton.JITFunction.__getitem__, driver.run = compile_only, build_only
    every = sorted(WORKLOADS.keys() - {"v2-lite/layer"})
    for dtype, names in (torch.bfloat16, every), (torch.float16, ["gemm/fp8-7168x2112", "v4/experts"]):
        ops = load_ops("cuda", torch.device("meta"), dtype)
        for name in names:
            for num_rows in (*WARM_UP_ROWS, *OTHER_ROWS):
                WORKLOADS[name](Inputs(ops, num_rows)).call(0)
    name = "small kernels"
    ops = load_ops("cuda", torch.device("meta"), torch.bfloat16)
    for num_rows in (1, *OTHER_ROWS):  # The first has to compile all that the others need.
        call_small_kernels(Inputs(ops, num_rows))
    print(json.dumps(list(variants.values())))


@pytest.fixture(scope="module")
def variants():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", __name__]
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))


def test_every_variant_fits_in_shared_memory(variants):
    assert len(variants) >= len(WORKLOADS)
    assert [variant for variant in variants if variant["shared_bytes"] > SHARED_BYTES] == []


def test_every_variant_waits_for_the_kernel_before_it(variants):
    assert [variant for variant in variants if not variant["waits"]] == []


@pytest.mark.parametrize("kernel", ["_embed", "_copy"])
def test_nothing_starts_before_the_rows_are_laid_out(variants, kernel):
    """Attention reads them before its own wait. Every pass begins with `embed`, and `copy` follows `split_rows`."""
    assert {variant["starts_next_early"] for variant in variants if variant.get("kernel") == kernel} == {False}


def test_warming_up_compiles_every_variant(variants):
    assert [variant for variant in variants if variant["rows"] not in WARM_UP_ROWS] == []


def test_quantised_products_stay_on_wgmma(variants):
    """For the older instruction Triton may regroup the inputs of a narrow operand, which would change the sums."""
    names = ("gemm/fp8", "gemm/int8", "v3/experts", "v4/experts")
    assert {variant["mma"] for variant in variants if variant["workload"].startswith(names)} == {False, None}


def test_the_compiler_lets_tensor_core_instructions_overlap(variants):
    reports = [variant["report"] for variant in variants if "report" in variant]
    assert len(reports) > 6
    assert [report for report in reports if "serialized" in report] == []


if __name__ == "__main__":
    compile_workloads()
