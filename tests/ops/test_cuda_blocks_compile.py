"""The block types' kernels compile at published dimensions, into float instructions that round as the CPU's do.

The interpreter cannot show what the compiler fuses, approximates or flushes to zero, so this reads Triton's PTX. It
needs no GPU. The interpreter is chosen at import, so the compiler runs in a process of its own.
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

from benchmarks.op_timings.blocks import BLOCK_WORKLOADS
from benchmarks.op_timings.workloads import Inputs
from lockstep.ops import load_ops
from tests.ops.test_cuda_compiles import OTHER_ROWS, WARM_UP_ROWS

triton = pytest.importorskip("triton")

TARGETS = {
    "sm_86": ("cuda", 86, 32),
    "sm_89": ("cuda", 89, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_120": ("cuda", 120, 32),
    "gfx942": ("hip", "gfx942", 64),
}
SHARED_BYTES = 64 * 1024  # The least that any of them has.
# The assembler may fuse a product or a sum only if it has no rounding mode.
EXACT = {"add.rn", "sub.rn", "mul.rn", "div.rn", "fma.rn", "neg", "abs"}
ARITHMETIC = re.compile(r"\b((?:add|sub|mul|div|fma|mad|neg|abs|min|max|rcp|ex2)(?:\.\w+)*?)\.f32(?:x2)?\b")


def compile_workloads(arch, dtype, names, row_counts, portable):
    """Print each variant once, with the first number of rows that needs it."""
    from triton.backends.compiler import GPUTarget

    from lockstep.ops.cuda.hopper import compiler, driver

    variants = {}
    built = set()

    def compile_only(kernel, grid):
        def run(*args, **options):
            compiled = kernel.run(*args, grid=grid, warmup=True, **options)
            ptx = compiled.asm.get("ptx", "")
            facts = {
                "kernel": kernel.__name__,
                "workload": name,
                "rows": num_rows,
                "shared_bytes": compiled.metadata.shared,
                "arithmetic": sorted(set(ARITHMETIC.findall(ptx))),
                "flushes": ".ftz" in ptx,
                "waits": "griddepcontrol.wait" in ptx,
            }
            variants.setdefault(compiled.hash, facts)

        return run

    def build_only(variant, grid, threads, shared_bytes, maps, args):
        """NVRTC's options allow no fusing, flushing or approximation, so there is no PTX to read."""
        facts = {"kernel": variant.name, "workload": name, "rows": num_rows, "shared_bytes": shared_bytes}
        variants.setdefault(variant, facts | {"arch": variant.arch})
        if (variant.name, name) not in built:  # There are many, so only the first of each workload is built.
            built.add((variant.name, name))
            compiler.build(variant)

    triton.JITFunction.__getitem__ = compile_only
    driver.run = build_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*TARGETS[arch]),
            utils=SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 82}),
        )
    )
    ops = load_ops("cuda", torch.device("meta"), getattr(torch, dtype), portable=portable)
    for name in names:
        for num_rows in row_counts:
            BLOCK_WORKLOADS[name](Inputs(ops, num_rows)).call(0)
    print(json.dumps(list(variants.values())))


def compile_and_check(arch, names, row_counts, dtype="bfloat16", portable=False):
    command = [sys.executable, "-m", __name__, json.dumps([arch, dtype, names, row_counts, portable])]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    variants = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))
    assert {variant["workload"] for variant in variants} == set(names)
    for variant in variants:
        is_hopper = arch == "sm_90" and not portable
        if "arch" in variant:
            assert variant["arch"] == ("sm_90a" if is_hopper else arch), variant
            assert variant["shared_bytes"] <= (227 if is_hopper else 99) * 1024, variant
            continue
        assert variant["shared_bytes"] <= SHARED_BYTES, variant
        assert set(variant["arithmetic"]) <= EXACT and not variant["flushes"], variant
        assert variant["waits"] == is_hopper, variant
    return variants


def test_experts_compile_to_exact_arithmetic():
    variants = compile_and_check("sm_86", ["gguf/experts-q2"], [1])
    assert {variant["kernel"] for variant in variants} == {"block_round", "block_product", "_combine"}
    assert "fma.rn" in {name for variant in variants for name in variant.get("arithmetic", ())}


@pytest.mark.slow
def test_every_type_compiles():
    compile_and_check("sm_89", list(BLOCK_WORKLOADS), [1, 1024])


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "sm_120", "gfx942"])
def test_each_method_compiles_for_other_cards(arch):
    compile_and_check(arch, ["gguf/experts-q2", "gguf/MXFP4-4096x8192", "gguf/embed"], [1, 1024])


@pytest.mark.slow
def test_products_without_rounding_compile():
    compile_and_check("sm_86", ["gguf/experts-q2", "gguf/Q8_0-4096x8192"], [1], "float32")


@pytest.mark.slow
def test_warming_up_compiles_every_variant():
    variants = compile_and_check("sm_90", ["gguf/experts-q2", "gguf/Q8_0-4096x8192"], [*WARM_UP_ROWS, *OTHER_ROWS])
    assert [variant for variant in variants if variant["rows"] not in WARM_UP_ROWS] == []


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
def test_a_hopper_that_is_made_portable_uses_nothing_of_its_own(portable):
    variants = compile_and_check("sm_90", ["gguf/Q8_0-4096x8192"], [1024], portable=portable)
    assert {variant["arch"] for variant in variants} == {"sm_90" if portable else "sm_90a"}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    compile_workloads(*json.loads(sys.argv[1]))
