"""The kernels on the weights as they were loaded, against plain PyTorch on the checkpoint's own bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.interface import Ops
from lockstep.ops.reference import ReferenceOps
from lockstep.ops.types import Experts, HostTable, Matrix
from lockstep.protocol.errors import SelfCheckError
from lockstep.self_check.reference import DecodingLoader, relative_errors
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.loader import ReadExpert
from lockstep.weights.plan import WeightPlan
from lockstep.weights.stored import StoredMatrix
from lockstep.weights.weight import Weight

_NUM_ROWS = (1, 48)  # Kernels tile a decoding step and a prefill differently.
_MAX_OUTPUTS = 1024  # Of a matrix's rows, so that a vocabulary is never decoded whole.
# 16-bit products are within 0.01 of the reference, and a wrong format, scale or layout is off by about 1.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.1}
_BLOCK_TOLERANCE = 0.1  # Rounding a block type's inputs to 8 bits costs about as much.


@dataclass(frozen=True)
class _SamplingLoader(DecodingLoader):
    """Reads the first rows of a matrix that is `shape` and is loaded as stored, and the first and last expert."""

    shape: tuple[int, int] | None

    def matrix(self, stored: StoredMatrix) -> Matrix:
        if (stored.n, stored.k) == self.shape:
            stored = stored.cut(rows=range(min(stored.n, _MAX_OUTPUTS)))
        return super().matrix(stored)

    def experts(self, read: ReadExpert, count: int, read_stacked: object) -> Experts:
        gate_ups, downs = zip(read(self, 0), read(self, count - 1), strict=True)
        return Experts.of(gate_ups, downs)


def check_weights(plan: WeightPlan, ops: Ops, dtype: torch.dtype) -> None:
    """Of this rank's weights: one matrix of each format and shape, two experts of each kind of layer, and tables."""
    one_of_each: dict[object, Weight[Matrix] | Weight[Experts]] = {}
    for weight in plan.weights:
        if isinstance(weight.value, Matrix | Experts):
            first = _first(weight.value)
            kind = _formats(weight.value), first.n, first.k, first.groups, first.block, first.tiled
            one_of_each.setdefault(kind, weight)
    for weight in one_of_each.values():
        _check_weight(weight, plan.checkpoint, ops, dtype)
    for weight in plan.weights:
        if isinstance(weight.value, HostTable):
            _check_table(weight, ops)


def _check_table(weight: Weight[HostTable], ops: Ops) -> None:
    """The kernel reads host memory in place, at offsets of many gigabytes. PyTorch reads the same rows on the host."""
    table = weight.value
    num_rows, width = table.codes.shape
    indices = torch.tensor([[0, num_rows // 2, num_rows - 1]], dtype=torch.int32, device=ops.device)
    got, expected = torch.empty((2, *indices.shape, width), dtype=ops.activation_dtype, device=ops.device)
    ops.fetch_rows(table, indices, got)
    ReferenceOps.fetch_rows(table, indices, expected)
    if float(relative_errors(got, expected).max()) > _TOLERANCES[ops.activation_dtype]:
        raise SelfCheckError(f"self-check: the {ops.name} kernel misreads {weight.sources[0].name} in host memory")


def _check_weight(
    weight: Weight[Matrix] | Weight[Experts], checkpoint: Checkpoint, ops: Ops, dtype: torch.dtype
) -> None:
    reference = ReferenceOps(ops.device, ops.activation_dtype)
    loaded = weight.value
    name = weight.sources[0].name
    if isinstance(loaded, Matrix):
        shape = loaded.n, loaded.k
        subject = f"linear kernel on the {loaded.format} weight {name}"
    else:
        shape = None
        subject = f"experts kernel on the {_first(loaded).format} weight {name} and the experts loaded with it"
    decoded = weight.build(_SamplingLoader(checkpoint, reference, dtype, shape))

    tolerance = _TOLERANCES[torch.bfloat16 if takes_bfloat16_inputs(loaded) else ops.activation_dtype]
    if dtype != torch.float32 and any(format in BLOCK_TYPES for format in _formats(loaded)):
        tolerance = _BLOCK_TOLERANCE

    for num_rows in _NUM_ROWS:
        expected = _apply(reference, decoded, num_rows)
        if not expected.isfinite().all():
            raise SelfCheckError(
                f"self-check: the {ops.name} {subject} cannot be checked, since the checkpoint's values there give "
                "results that are not finite"
            )
        got = _apply(ops, loaded, num_rows)[..., : expected.shape[-1]]
        error = float(relative_errors(got, expected).max())
        if error > tolerance:
            raise SelfCheckError(
                f"self-check: the {ops.name} {subject} is off by {error:.2g} of the result that the checkpoint's "
                "bytes give"
            )


def takes_bfloat16_inputs(value: object) -> bool:
    """Whether the CPU's kernels multiply a weight's `value` in 16 bits, although their activations are float32."""
    matrices = (value.gate_up[0], value.down[0]) if isinstance(value, Experts) else (value,)
    return any(isinstance(matrix, Matrix) and matrix.format == "dense" and matrix.rounds_inputs for matrix in matrices)


def _first(value: Matrix | Experts) -> Matrix:
    return value if isinstance(value, Matrix) else value.gate_up[0]


def _formats(value: Matrix | Experts) -> tuple[str, ...]:
    matrices = (
        (value, value.up) if isinstance(value, Matrix) else (value.gate_up[0], value.gate_up[0].up, value.down[0])
    )
    return tuple(matrix.format if matrix else "" for matrix in matrices)


def _apply(ops: Ops, value: Matrix | Experts, num_rows: int) -> Tensor:
    """The result on inputs that depend on the shape alone."""
    first = _first(value)
    generator = torch.Generator().manual_seed(0)
    groups = (first.groups,) if first.groups > 1 and not first.gated else ()
    x = torch.randn((num_rows, *groups, first.k), generator=generator)
    x = x.to(torch.float8_e4m3fn).to(ops.device, ops.activation_dtype)  # So that rounding them to FP8 changes nothing.
    if isinstance(value, Matrix):
        out = x.new_empty((num_rows, *groups, value.n))
        if value.gated:
            ops.gated_linear(x, value, out)
        else:
            ops.linear(x, value, out)
        return out
    last = len(value.down) - 1
    ids = torch.tensor([[last * (row % 2), -1] for row in range(num_rows)], dtype=torch.int32, device=ops.device)
    out = torch.empty_like(x)
    ops.experts(x, value, ids, torch.ones(ids.shape, device=ops.device), out)
    return out
