"""The native CPU back end. The ops themselves are inherited from the extension that is built from csrc/."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import lockstep.ops.cpu._native as _native  # With `from`, a missing extension would be reported as a circular import.
from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.cores import available_cores
from lockstep.ops.cpu.memory import Arena
from lockstep.ops.interface import Work, in_turn, norm_then_linear
from lockstep.ops.reference import tokens as reference_tokens
from lockstep.ops.rotation import rotating
from lockstep.ops.types import (
    Candidates,
    Draws,
    HeadRotation,
    HyperWeights,
    Matrix,
    Norm,
    Paged,
    Rope,
    Rows,
    Surveyed,
    Window,
)
from lockstep.ops.update import Update, summed

# Routers are narrower and vocabularies wider. Both take little of a prefill, and their errors count most.
_ROUNDING_OUTPUTS = range(512, 32_000)


def simd_levels() -> list[str]:
    """The SIMD levels that this processor can run, fastest first."""
    return _native.levels()


class CpuOps(_native.Backend):
    """Activations are float32 whatever the weights. While one thread records, no other may call an op."""

    name = "cpu"
    layout = _native.LAYOUT
    device = torch.device("cpu")
    activation_dtype = torch.float32
    both = staticmethod(in_turn)
    normed_linear = norm_then_linear

    def __init__(
        self,
        num_threads: int | None = None,
        level: str | None = None,
        *,
        fnuz: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`dtype` is the model's. In bfloat16, dense products may round their inputs to that."""
        self.fnuz = fnuz
        self.num_threads = available_cores() if num_threads is None else num_threads
        self.hardware = simd_levels()[0] if level is None else level
        super().__init__(self.hardware, self.num_threads)
        self._rounds_to_bfloat16 = dtype == torch.bfloat16 and self.hardware == "avx512" and _native.has_fast_bfloat16()
        if self._rounds_to_bfloat16:
            self.hardware += "_bf16"
        self.arena = Arena()
        self._recording: list[Work] | None = None

    def pack(self, matrix: Matrix) -> Matrix:
        if matrix.layout != "rows":
            raise ValueError(f"only a matrix in the 'rows' layout can be packed, not one in '{matrix.layout}'")
        if matrix.up is not None:
            matrix = replace(matrix, up=self.pack(matrix.up))
        if matrix.format in BLOCK_TYPES:  # The kernels read blocks where they lie.
            return replace(matrix, data=matrix.data.contiguous(), layout=self.layout)
        if self._rounds_to_bfloat16 and matrix.data.dtype == torch.bfloat16:
            matrix = replace(matrix, rounds_inputs=matrix.n in _ROUNDING_OUTPUTS)
        scales = matrix.scales
        if scales is not None and matrix.format == "fp8":  # A scale for each row, since groups may begin inside blocks.
            scales = scales.repeat_interleave(matrix.block[0], dim=0)[: matrix.groups * matrix.n]
            scales = scales / 2 if self.fnuz else scales  # The kernels decode a code to twice its e4m3fnuz value.
        # See `unit_of` in csrc/types.h: bfloat16, int8 and MXFP4 values are taken out of 32-bit words by shifting.
        in_words = matrix.format in ("int8", "mxfp4") or matrix.data.dtype == torch.bfloat16
        return replace(
            matrix,
            data=self._panels(matrix, matrix.data, 4 if in_words else matrix.data.itemsize),
            scales=None if scales is None else self._panels(matrix, scales, scales.itemsize),
            layout=self.layout,
        )

    def add_up(self, parts: Tensor, out: Tensor) -> None:
        total = out.view(1, -1)
        self.copy(parts[0].view(1, -1), total)
        for part in parts[1:]:
            self.add(part.view(1, -1), total)

    def rms_norm(self, x: Tensor, norm: Norm, out: Tensor, add: Update | None = None, scale: float = 1.0) -> None:
        super().rms_norm(x, norm, out, summed(add), scale)

    def hyper_step(
        self, streams: Tensor, update: Update | None, mix: Tensor, pre: HyperWeights | Tensor, norm: Norm, out: Tensor
    ) -> None:
        if update is not None:
            self.hyper_write(streams, summed(update), mix)
        if isinstance(pre, HyperWeights):
            self.hyper_read(streams, pre, out)
        else:
            self.hyper_mean(streams, out, pre)
        self.rms_norm(out, norm, out)

    def sparse_attention(
        self,
        q: Tensor,
        rows: Rows,
        scale: float,
        out: Tensor,
        window: Window | None = None,
        cache: Paged | None = None,
        selected: Tensor | None = None,
        sinks: Tensor | None = None,
        rotation: HeadRotation | None = None,
    ) -> None:
        with rotating(self.rotate, rotation, q, rows, out):
            super().sparse_attention(q, rows, scale, out, window, cache, selected, sinks)

    def select(
        self,
        q: Tensor,
        weights: Tensor,
        keys: Paged,
        rows: Rows,
        out: Tensor,
        among: Candidates | None = None,
        nominate: Candidates | None = None,
        rope: Rope | None = None,
    ) -> None:
        if rope is not None:
            self.rotate(q, rope, rows, q)
        super().select(q, weights, keys, rows, out, among, nominate)

    def survey(self, logits: Tensor, surveyed: Surveyed, out: Tensor) -> None:
        self.run_torch(partial(reference_tokens.survey, logits, surveyed, out, self.score))

    def conclude(self, surveys: Tensor, out: Draws) -> None:
        self.run_torch(partial(reference_tokens.conclude, surveys, out, self.score))

    def empty(self, num_bytes: int) -> Tensor:
        return self.arena.empty(num_bytes)

    def _panels(self, matrix: Matrix, rows: Tensor, unit_bytes: int) -> Tensor:
        source = rows.contiguous().view(torch.uint8).view(matrix.groups, matrix.n, -1)
        row_bytes = source.shape[2] + -source.shape[2] % unit_bytes
        panels = self.arena.empty(matrix.groups * (matrix.n + -matrix.n % _native.STRIP) * row_bytes)
        self._pack(source, unit_bytes, panels)
        return panels.view(rows.dtype).view(matrix.groups, -1)

    def record(self, work: Work) -> Work:
        if self._recording is not None:
            raise RuntimeError("a recording cannot begin inside another")
        steps: list[Work] = []
        self._recording = steps
        self._begin_capture()
        try:
            work()
        finally:
            self._recording = None
            self._append_captured(steps)

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def reserve_workspaces(self, lane_bytes: Sequence[int]) -> None:
        """Each op finds its own."""

    def compile(self, work: Work) -> None:
        """Nothing is compiled at run time."""

    def run_torch(self, work: Work) -> None:
        if self._recording is None:
            work()
            return
        self._append_captured(self._recording)
        self._recording.append(partial(self.run_torch, work))
        self._begin_capture()

    def _append_captured(self, steps: list[Work]) -> None:
        program = self._end_capture()
        if program:
            steps.append(partial(self._submit, program))
