"""The floor of a step: the weight bytes that it touches, or its arithmetic, over a rate measured in the same run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lockstep.bench.bandwidth import ReadProbe
from lockstep.ops.interface import Ops
from lockstep.ops.types import Experts, HyperWeights, Matrix, Paged, Rows, Window


def read_bandwidth(device: torch.device) -> float:
    """Bytes per second: the best of several passes over a buffer far larger than any cache."""
    if device.type == "cuda":
        from lockstep.bench import ceilings  # Needs Triton.

        with torch.cuda.device(device):
            bandwidth = ceilings.read_bandwidth()
        torch.cuda.empty_cache()
        return bandwidth
    probe = ReadProbe()
    return max(probe.bytes_per_second() for _ in range(6))


def _visible(rows: Rows, stride: int = 1, most: int | None = None) -> int:
    """The number of (row, cache entry) pairs."""
    return int(((rows.positions + 1) // stride * (rows.slots >= 0)).clamp(0, most).sum())


class Tally:
    """Passes ops on and counts what they read, experts one by one, since random weights can collapse routing.

    FLOPs are two for each multiply-add that the result needs: none for masked entries, tile padding or row-wise ops.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.num_bytes = 0
        self.num_experts = 0
        self.num_expert_layers = 0
        self.weight_flops = 0
        self.attention_flops = 0

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._ops, name)
        return self._counting(found) if callable(found) and name != "embed" else found

    def _counting(self, op: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            for value in (*args, *kwargs.values()):
                if isinstance(value, Matrix):
                    self._multiply(len(args[0]), value)
                elif isinstance(value, HyperWeights):
                    self.num_bytes += value.fn.nbytes
                    self.weight_flops += 2 * len(args[0]) * value.fn.numel()
            return op(*args, **kwargs)

        return counted

    def _multiply(self, num_rows: int, weight: Matrix, num_copies: int = 1) -> None:
        self.num_bytes += num_copies * weight.nbytes
        self.weight_flops += 2 * num_rows * weight.groups * weight.n * weight.k

    def experts(self, x: Tensor, experts: Experts, ids: Tensor, *args: Any, **kwargs: Any) -> None:
        chosen = ids[ids >= 0]
        distinct = len(chosen.unique())
        for weight in (experts.gate_up[0], experts.down[0]):
            self._multiply(len(chosen), weight, distinct)
        self.num_experts += distinct
        self.num_expert_layers += 1
        self._ops.experts(x, experts, ids, *args, **kwargs)

    def attention(self, q: Tensor, keys: Paged, values: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        self._attend(_visible(rows), q, out)
        self._ops.attention(q, keys, values, rows, scale, out)

    def latent_attention(self, q: Tensor, cache: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        self._attend(_visible(rows), q, out)
        self._ops.latent_attention(q, cache, rows, scale, out)

    def sparse_attention(
        self,
        q: Tensor,
        rows: Rows,
        scale: float,
        out: Tensor,
        window: Window | None = None,
        cache: Paged | None = None,
        selected: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if window:
            self._attend(_visible(rows, most=window.size), q, out)
        if cache:
            self._attend(_visible(rows, cache.stride, None if selected is None else selected.shape[1]), q, out)
        self._ops.sparse_attention(q, rows, scale, out, window, cache, selected, *args, **kwargs)

    def select(self, q: Tensor, weights: Tensor, keys: Paged, rows: Rows, out: Tensor) -> None:
        self._attend(_visible(rows, keys.stride), q)
        self._ops.select(q, weights, keys, rows, out)

    def _attend(self, num_pairs: int, *operands: Tensor) -> None:
        self.attention_flops += 2 * num_pairs * sum(operand[0].numel() for operand in operands)
