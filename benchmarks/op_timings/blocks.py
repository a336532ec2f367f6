"""The products with ggml's block types, at V4-Flash's dimensions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from benchmarks.op_timings.workloads import NUM_CALLS, Inputs, Workload, routed
from lockstep.gguf.types import BLOCK_TYPES, BlockType
from lockstep.ops.types import Experts, Matrix
from lockstep.weights.random_blocks import random_blocks

_HIDDEN = 4096
_INNER = 2048


def _copies(inputs: Inputs, count: int, block_type: BlockType, n: int, k: int) -> list[Matrix]:
    data = random_blocks(block_type, (n, k), k**-0.5, torch.Generator().manual_seed(0)).to(inputs.ops.device)
    rounds_inputs = inputs.ops.activation_dtype != torch.float32
    first = inputs.ops.pack(Matrix(format=block_type, n=n, k=k, data=data, rounds_inputs=rounds_inputs))
    return [replace(first, data=first.data.clone()) for _ in range(count)]


def _linear(block_type: BlockType, inputs: Inputs) -> Workload:
    n = 2 * _HIDDEN
    weights = _copies(inputs, NUM_CALLS, block_type, n, _HIDDEN)
    x = inputs.per_row(_HIDDEN)
    out = inputs.per_row(n)
    return Workload(lambda i: inputs.ops.linear(x, weights[i], out), weights[0].nbytes, 2 * x.numel() * n)


def _embed(block_type: BlockType, inputs: Inputs) -> Workload:
    (table,) = _copies(inputs, 1, block_type, 1024, _HIDDEN)
    tokens = inputs.full(0, inputs.num_rows)
    out = inputs.per_row(_HIDDEN, dtype=torch.float32)
    return Workload(lambda i: inputs.ops.embed(table, tokens, out))


def _experts(gate_up_type: BlockType, down_type: BlockType, inputs: Inputs) -> Workload:
    gates, ups = (_copies(inputs, 256, gate_up_type, _INNER, _HIDDEN) for _ in range(2))
    gate_ups = [replace(gate, up=up, gated=True) for gate, up in zip(gates, ups, strict=True)]
    return routed(inputs, Experts.of(gate_ups, _copies(inputs, 256, down_type, _HIDDEN, _INNER)), chosen=6)


BLOCK_WORKLOADS: dict[str, Callable[[Inputs], Workload]] = {
    **{f"gguf/{name}-4096x8192": partial(_linear, cast(BlockType, name)) for name in BLOCK_TYPES},
    "gguf/embed": partial(_embed, "Q4_K"),
    "gguf/experts-q2": partial(_experts, "IQ2_XXS", "Q2_K"),
    "gguf/experts-mxfp4": partial(_experts, "MXFP4", "MXFP4"),
}
