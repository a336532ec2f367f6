"""The two checks that every op gets: closeness to the reference, and equality of bits however rows are batched."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from itertools import cycle

import pytest
import torch
from torch import Tensor

from lockstep.ops import Ops
from lockstep.ops.observed import ObservedOps
from lockstep.ops.types import Rows
from tests.ops.inputs import BF16, F16, F32, FP8, PADDING, Inputs, Run, identities

# Where a case runs.
REAL = ("gpu_bf16",)
SMALL = ("native", "gpu_bf16")
CPU = ("native",)
TINY = ("native", "interpreter")
SINGLE = ("native", "interpreter", "gpu_bf16")
TILED = ("emulator", "gpu_bf16")
EVERY = (*SINGLE, "gpu_f16", "gpu_f32")

TOLERANCE = {F32: 2e-5, F16: 2e-3, BF16: 1e-2, FP8: 4e-2}
NUM_SAMPLED_ROWS = 24

Outputs = Tensor | tuple[Tensor, ...]
Compare = Callable[[Tensor, Tensor], None]


def _param(back_end: str, *values: object, name: str = ""):
    marks = [pytest.mark.gpu] if back_end.startswith("gpu") else []
    if name.startswith("slow_"):
        marks.append(pytest.mark.slow)
    return pytest.param(back_end, *values, id=f"{back_end}-{name}" if name else back_end, marks=marks)


def on(back_ends: Sequence[str]):
    """Run a test with the `inputs` of each back end."""
    return pytest.mark.parametrize("inputs", [_param(back_end) for back_end in back_ends], indirect=True)


def cases(**table: tuple[Sequence[str], object]):
    """Run a test with each `case` and the `inputs` of each back end named beside it. `slow_` names are `slow`."""
    params = [_param(back_end, case, name=name) for name, (where, case) in table.items() for back_end in where]
    return pytest.mark.parametrize(("inputs", "case"), params, indirect=["inputs"])


def assert_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Integers are equal; each float vector along the last axis is within a relative error."""
    if not actual.is_floating_point():
        assert actual.tolist() == expected.tolist()
        return
    assert expected.isfinite().all()
    errors = (actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1).clamp(min=1e-30)
    wrong = (~(errors <= tolerance)).nonzero()
    assert not len(wrong), f"relative error {errors.max():.2e} > {tolerance:.0e}, first at {wrong[:4].tolist()}"


def differing_rows(first: Tensor, second: Tensor) -> Tensor:
    """Whether any bit differs, for each row."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[first.element_size()]
    return (first.view(bits) != second.view(bits))[..., None].flatten(1).any(dim=1)


def assert_same_bits(actual: Tensor, expected: Tensor, what: str = "") -> None:
    wrong = differing_rows(actual, expected).nonzero().flatten().tolist()
    assert not wrong, f"the bits of {len(wrong)} of {len(actual)} rows differ, first {wrong[:8]}: {what}"


class Replayed(ObservedOps):
    """A back end whose every op is recorded while its tensor arguments are zero, then replayed on their contents."""

    def __init__(self, ops: Ops) -> None:
        super().__init__(ops, self._record_and_replay)

    def _record_and_replay(self, name: str, op: Callable[..., None], *args, **kwargs) -> None:
        work = partial(op, *args, **kwargs)
        saved = [(x, x.clone()) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        work()
        for x, _ in saved:
            x.zero_()
        replay = self.record(work)
        for x, contents in saved:
            x.copy_(contents)
        replay()


def _outputs(inputs: Inputs, run: Callable[..., Outputs], *args: object) -> tuple[Tensor, ...]:
    outputs = run(*args)
    inputs.assert_margins_intact()
    return outputs if isinstance(outputs, tuple) else (outputs,)


def check_rows(
    inputs: Inputs, run: Callable[[Ops, Tensor], Outputs], num_rows: int, tolerance: float | None = None
) -> None:
    """Check an op whose rows come in any order. `run(ops, index)` computes the given rows; -1 asks for a row of NaN."""
    index = torch.arange(num_rows, device=inputs.device)
    whole = _outputs(inputs, run, inputs.ops, index)
    sample = index if inputs.device.type == "cpu" else inputs.permutation(num_rows)[:NUM_SAMPLED_ROWS]
    for actual, expected in zip(whole, _outputs(inputs, run, inputs.reference, sample), strict=True):
        assert_close(actual[sample], expected, tolerance or TOLERANCE.get(actual.dtype, 0))

    sizes = inputs.effort.batch_sizes
    batches = [(f"in a batch of {size}", inputs.ops, inputs.permutation(num_rows)[:size]) for size in sizes]
    gapped = inputs.permutation(num_rows)[: max(3, min(sizes[-1], 17))]
    gapped[::2] = -1
    for what, ops, batch in [*batches, ("replayed, between rows of NaN", Replayed(inputs.ops), gapped)]:
        live = batch >= 0
        for actual, expected in zip(_outputs(inputs, run, ops, batch), whole, strict=True):
            assert_same_bits(actual[live], expected[batch[live]], what)


def standard_steps(inputs: Inputs, context_tokens: int) -> list[list[Run]]:
    """Steps that reach the same positions by prefill, verify and decode, alone and in company."""
    longest = inputs.effort.num_rows
    start, edge = context_tokens - longest, (context_tokens - 1) // 64 * 64
    steps = [[Run(0, start, longest)], [Run(1, 0, 2), PADDING, Run(0, edge - 1, 2), PADDING], [Run(0, edge)]]
    if len(inputs.effort.batch_sizes) == 1:
        return steps
    crowd = [Run(slot, slot // 2 if slot % 2 else context_tokens - 1 - slot // 2) for slot in range(min(longest, 200))]
    return [
        *steps,
        [Run(0, edge - 1)],
        [Run(1, 0)],
        [Run(0, edge - 3, 6)],
        [Run(1, 0, longest - 3), Run(0, context_tokens - 1), PADDING, PADDING],
        [Run(3, 7, 3), Run(0, start + 5, longest // 4), Run(1, 31, 5)],
        [*crowd[:20], PADDING],
        crowd,
    ]


def check_steps(
    inputs: Inputs,
    run: Callable[[Ops, Rows, int], Tensor],
    steps: Sequence[Sequence[Run]],
    page_sizes: Sequence[int] = (16,),
    compare: Compare | None = None,
) -> None:
    """Check an op that works on runs. `run(ops, rows, page_entries)` computes a step; steps take page sizes in turn."""
    firsts: dict[int, Tensor] = {}
    for number, (step, page_entries) in enumerate(zip(steps, cycle(page_sizes))):
        rows = inputs.rows(step)
        (out,) = _outputs(inputs, run, Replayed(inputs.ops) if number == 1 else inputs.ops, rows, page_entries)
        live = (rows.slots >= 0).nonzero().flatten().tolist()
        keys = identities(rows).tolist()
        new = [row for row in live if keys[row] not in firsts]
        what = f"step {number}, {step[:5]}, in pages of {page_entries}"
        if seen := [row for row in live if keys[row] in firsts]:
            assert_same_bits(out[seen], torch.stack([firsts[keys[row]] for row in seen]), what)
        if new:
            firsts.update((keys[row], out[row]) for row in new)
            # Rows at the ends of the run and of a group of 128 positions, and an odd spread of the others.
            spread = new if len(new) <= 70 else [*new[:: len(new) // NUM_SAMPLED_ROWS | 1], new[-1]]
            sample = sorted({*spread, *(row for row in new if keys[row] // 2 % 128 == 127)})
            sampled = Rows(*(field[sample] for field in astuple(rows)))
            (expected,) = _outputs(inputs, run, inputs.reference, sampled, page_entries)
            if compare is None:
                assert_close(out[sample], expected, TOLERANCE[out.dtype])
            else:
                compare(out[sample], expected)
