"""The floor of a step: the weight bytes that it touches, or its arithmetic, over a rate measured in the same run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lockstep.bench.bandwidth import ReadProbe
from lockstep.ops.types import Candidates, Experts, HeadRotation, HyperWeights, Matrix, Paged, Rows, Window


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
    """An observer that counts what ops read. It counts experts one by one, since random weights can collapse routing.

    FLOPs are two for each multiply-add that the result needs: none for masked entries, tile padding or row-wise ops.
    """

    def __init__(self) -> None:
        self.num_bytes = 0
        self.cache_bytes = 0  # That attention and the indexer read, once for each run.
        self.num_experts = 0
        self.num_expert_layers = 0
        self.weight_flops = 0
        self.attention_flops = 0
        self._counters: dict[str, Callable[..., None]] = {
            "linear": self._linear,
            "gated_linear": self._linear,
            "experts": self._experts,
            "expert_terms": self._experts,
            "hyper_read": self._hyper_read,
            "hyper_mix": self._hyper_read,
            "attention": self._attention,
            "latent_attention": self._latent_attention,
            "sparse_attention": self._sparse_attention,
            "select": self._select,
        }

    def __call__(self, name: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name in self._counters:
            self._counters[name](*args, **kwargs)
        return op(*args, **kwargs)

    def _linear(self, x: Tensor, weight: Matrix, *_: object, **__: object) -> None:
        self._multiply(len(x), weight)

    def _experts(self, x: Tensor, experts: Experts, ids: Tensor, *_: object) -> None:
        chosen = ids[ids >= 0]
        distinct = len(chosen.unique())
        for weight in (experts.gate_up[0], experts.down[0]):
            self._multiply(len(chosen), weight, distinct)
        self.num_experts += distinct
        self.num_expert_layers += 1

    def _hyper_read(self, streams: Tensor, weights: HyperWeights, *_: object) -> None:
        self.num_bytes += weights.fn.nbytes
        self.weight_flops += 2 * len(streams) * weights.fn.numel()

    def _attention(self, q: Tensor, keys: Paged, values: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        self._attend(_visible(rows), q, out)
        self._read(keys, rows)
        self._read(values, rows)

    def _latent_attention(self, q: Tensor, cache: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        self._attend(_visible(rows), q, out)
        self._read(cache, rows)

    def _sparse_attention(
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
        if window:
            self._attend(_visible(rows, most=window.size), q, out)
            self._read(window.cache, rows, window.size)
        if cache:
            most = None if selected is None else selected.shape[1]
            self._attend(_visible(rows, cache.stride, most), q, out)
            self._read(cache, rows, most)

    def _select(
        self,
        q: Tensor,
        weights: Tensor,
        keys: Paged,
        rows: Rows,
        out: Tensor,
        among: Candidates | None = None,
        nominate: Candidates | None = None,
        rope: object = None,
    ) -> None:
        most = None if among is None else among.capacity
        self._attend(_visible(rows, keys.stride, most), q)
        self._read(keys, rows, most)

    def _read(self, cache: Paged, rows: Rows, most: int | None = None) -> None:
        first_rows = replace(rows, slots=rows.slots.masked_fill(rows.offsets > 0, -1))
        entry_bytes = sum(part[0, 0].nbytes for part in cache.parts)
        self.cache_bytes += _visible(first_rows, cache.stride, most) * entry_bytes

    def _multiply(self, num_rows: int, weight: Matrix, num_copies: int = 1) -> None:
        self.num_bytes += num_copies * weight.nbytes
        self.weight_flops += 2 * num_rows * weight.groups * weight.n * weight.k

    def _attend(self, num_pairs: int, *operands: Tensor) -> None:
        self.attention_flops += 2 * num_pairs * sum(operand[0].numel() for operand in operands)
