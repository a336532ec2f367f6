"""The tests of every op, which run on the fastest SIMD level, again on each of the others."""

from functools import partial
from inspect import signature
from itertools import product

import pytest

from lockstep.ops.cpu import CpuOps, simd_levels
from lockstep.protocol.errors import SettingsError
from tests.engine.driving import start
from tests.ops import test_attention, test_experts, test_matrices, test_rowwise, test_runs, test_tokens
from tests.ops.inputs import BACK_ENDS, Inputs


def native_cases():
    for module in (test_attention, test_experts, test_matrices, test_rowwise, test_runs, test_tokens):
        for name, test in vars(module).items():
            if name.startswith("test_") and "inputs" in signature(test).parameters:
                marks = (mark for mark in test.pytestmark if mark.name == "parametrize")
                *others, table = sorted(marks, key=lambda mark: "inputs" in mark.args[0])
                for param, values in product(table.args[1], product(*(mark.args[1] for mark in others))):
                    if param.values[0] == "native":
                        named = dict(zip((mark.args[0] for mark in others), values, strict=True))
                        label = "-".join([name.removeprefix("test_"), param.id, *map(str, values)])
                        yield pytest.param(partial(test, **named), param.values[1:], id=label)


@pytest.mark.parametrize("level", simd_levels()[1:])
@pytest.mark.parametrize(("test", "arguments"), list(native_cases()))
def test_level(level, test, arguments):
    test(Inputs(CpuOps(3, level), BACK_ENDS["native"].effort), *arguments)


def test_a_level_is_chosen_by_its_flag():
    assert "-cpu-portable-" in start("deepseek-v3", cpu_simd="portable").info.fingerprint
    with pytest.raises(SettingsError, match=r"--cpu-simd .*: this processor has .*portable"):
        start("deepseek-v3", cpu_simd="avx2" if "neon" in simd_levels() else "neon")
