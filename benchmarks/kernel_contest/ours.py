"""Lockstep's entries, through the ops that its models call."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from benchmarks.kernel_contest.problems import BF16, BLOCK, Bind, Call, Fp8Pages, Gemm, Mla, Moe, SparseAttention
from lockstep.ops import load_ops
from lockstep.ops.interface import Ops
from lockstep.ops.types import Experts, Format, Matrix, Paged, Rows, Window


@cache
def ops_on(device: str) -> Ops:
    """Without a GPU the reference ops stand in, which lets the problems and the checks be tested."""
    return load_ops("cuda" if device == "cuda" else "reference", torch.device(device), BF16)


def _matrix(ops: Ops, format: Format, k: int, data: Tensor, scales: Tensor | None, groups: int = 1) -> Matrix:
    block = (BLOCK, BLOCK) if format == "fp8" else (1, 1)
    n = len(data) // groups
    return ops.pack(
        Matrix(format=format, n=n, k=k, data=data, scales=scales, block=block, groups=groups, gated=groups == 2)
    )


def _filling(out: Tensor, op: Callable[[Tensor], None]) -> Call:
    def call() -> Tensor:
        op(out)
        return out

    return call


def moe(problem: Moe) -> dict[str, Bind]:
    ops = ops_on(problem.device)
    gate_up = []
    down = []
    for parts in map(problem.expert, range(problem.num_experts)):
        gate_up.append(_matrix(ops, problem.format, problem.hidden, *parts[:2], groups=2))
        down.append(_matrix(ops, problem.format, problem.inner, *parts[2:]))
    experts = Experts.of(gate_up, down)

    def bind(x: Tensor, ids: Tensor, weights: Tensor) -> Call:
        return _filling(
            torch.empty_like(x), lambda out: ops.experts(x, experts, ids, weights, out, None, problem.limit)
        )

    return {"": bind}


def gemm(problem: Gemm) -> dict[str, Bind]:
    ops = ops_on(problem.device)

    @cache
    def packed(data: Tensor, scales: Tensor | None) -> Matrix:
        return _matrix(ops, "fp8" if problem.fp8 else "dense", data.shape[1], data, scales)

    def bind(x: Tensor, data: Tensor, scales: Tensor | None) -> Call:
        weight = packed(data, scales)
        return _filling(x.new_empty(len(x), len(data)), lambda out: ops.linear(x, weight, out))

    return {"": bind}


def _last_rows(q: Tensor, length: int) -> Rows:
    """Of sequences of `length` positions, for `q` [sequences, rows, ...]."""
    batch, size = q.shape[:2]
    index = torch.arange(batch * size, dtype=torch.int32, device=q.device)
    return Rows(index // size, length - size + index % size, index * 0, index % size)


def mla(problem: Mla) -> dict[str, Bind]:
    ops = ops_on(problem.device)

    def bind(q: Tensor, pages: Tensor, table: Tensor, length: int) -> Call:
        rows = _last_rows(q, length)
        q = q.flatten(0, 1)
        paged = Paged(data=pages, table=table)
        out = q.new_empty(*q.shape[:2], problem.latent)
        return _filling(out, lambda out: ops.latent_attention(q, paged, rows, problem.scale, out))

    return {"": bind}


def sparse_attention(problem: SparseAttention) -> dict[str, Bind]:
    ops = ops_on(problem.device)

    def bind(q: Tensor, pages: Fp8Pages, recent: Tensor, pooled: Tensor, selected: Tensor, length: int) -> Call:
        rows = _last_rows(q, length)
        q = q.flatten(0, 1)
        window = Window(Paged(data=pages.rope, codes=pages.codes, scales=pages.scales, table=recent), problem.window)
        entries = replace(window.cache, table=pooled, stride=problem.ratio)
        sources = window, entries, selected.flatten(0, 1)
        return _filling(torch.empty_like(q), lambda out: ops.sparse_attention(q, rows, problem.scale, out, *sources))

    return {"": bind}
