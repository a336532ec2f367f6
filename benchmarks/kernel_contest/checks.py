"""Judging one entrant's output for one case."""

import torch
from torch import Tensor

from benchmarks.kernel_contest.problems import Bind, Case
from benchmarks.kernel_contest.results import Result

# Of the worst row. BF16 rounding leaves up to 0.007, and rounding a MoE layer's inputs to FP8 twice about 0.06.
_TOLERANCE = 0.02
_FP8_TOLERANCE = 0.1


def check(mode: str, bind: Bind, case: Case) -> Result:
    call = bind(*case.inputs[0])
    out = call().clone() if case.in_parts else call().reshape(case.expected.shape).clone()

    is_repeatable = all(_same_bits(out, call()) for _ in range(3))
    is_same_alone = all(_same_bits(out[row], bind(*inputs)()) for row, inputs in case.alone.items())
    answer = out.sum(dim=1) if case.in_parts else out.float()
    errors = (answer - case.expected).norm(dim=1) / case.expected.norm(dim=1)
    error = float(errors.nan_to_num(1e9, 1e9).max())
    return Result(
        mode=mode,
        shape=case.shape,
        num_rows=case.num_rows,
        num_bytes=case.num_bytes,
        flops=case.flops,
        fp8=case.fp8,
        error=error,
        correct=error < (_FP8_TOLERANCE if case.fp8 else _TOLERANCE),
        invariant=is_repeatable and is_same_alone,
    )


def _same_bits(rows: Tensor, other: Tensor) -> bool:
    return torch.equal(rows.flatten().view(torch.int16), other.flatten().view(torch.int16))
