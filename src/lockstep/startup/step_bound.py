"""How much prefill a step takes while others decode, from the arithmetic of the loaded model's rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lockstep.ops.observed import ObservedOps
from lockstep.ops.reference import ReferenceOps
from lockstep.ops.types import Experts, Matrix, Paged, Rows, Window
from lockstep.runner.caches import Caches
from lockstep.runner.runner import Runner
from lockstep.scheduler.prefill import StepBound
from lockstep.startup.declare import Models
from lockstep.startup.memory.plan import MemoryPlan

_NO_STORAGE = torch.device("meta")
_COUNTED_ROWS = 1 << 16  # So many that the few rows of logits in a step do not count.
# The rows that must share a weight before reading it is a small part of a step's time.
_EFFICIENT_ROWS = {"cpu": 48, "cuda": 1024}


class _Arithmetic:
    """An observer that runs no op, and counts multiply-adds."""

    def __init__(self, ep_size: int, num_dp_ranks: int = 1) -> None:
        self.of_rows = 0.0  # Whatever their positions.
        self.per_position = 0.0  # For each position before a row.
        self.of_skipped_experts = 0.0  # What the rows would take besides, if each went through every expert.
        self._ep_size = ep_size
        self._num_dp_ranks = num_dp_ranks  # Their rows share the reading of an expert.
        self._counters: dict[str, Callable[..., None]] = {
            "linear": self._linear,
            "gated_linear": self._linear,
            "experts": self._experts,
            "expert_terms": self._experts,
            "attention": self._attention,
            "latent_attention": self._latent_attention,
            "sparse_attention": self._sparse_attention,
            "select": self._select,
        }

    def __call__(self, name: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name == "both":
            return op(*args, **kwargs)
        if name in self._counters:
            self._counters[name](*args, **kwargs)
        return None

    def _linear(self, x: Tensor, weight: Matrix, *_: object, **__: object) -> None:
        self.of_rows += len(x) * _size(weight)

    def _experts(self, x: Tensor, experts: Experts, ids: Tensor, *_: object, **__: object) -> None:
        size = _size(experts.gate_up[0]) + _size(experts.down[0])
        num_used = ids.numel() / self._ep_size
        self.of_rows += num_used * size
        self.of_skipped_experts += max(len(x) * len(experts.down) - num_used, 0) * size / self._num_dp_ranks

    def _attention(self, q: Tensor, keys: Paged, values: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        self.per_position += q.numel() + out.numel()

    def _latent_attention(self, q: Tensor, cache: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        self.per_position += q.numel() + out.numel()

    def _sparse_attention(
        self,
        q: Tensor,
        rows: Rows,
        scale: float,
        out: Tensor,
        window: Window | None = None,
        cache: Paged | None = None,
        selected: Tensor | None = None,
        *_: object,
        **__: object,
    ) -> None:
        per_entry = q.numel() + out.numel()
        if window:
            self.of_rows += window.size * per_entry
        if selected is not None:
            self.of_rows += selected.shape[1] * per_entry
        elif cache:
            self.per_position += per_entry / cache.stride

    def _select(self, q: Tensor, weights: Tensor, keys: Paged, *_: object, **__: object) -> None:
        self.per_position += q.numel() / keys.stride


def _size(matrix: Matrix) -> int:
    return matrix.groups * matrix.n * matrix.k


def choose_step_bound(models: Models, memory: MemoryPlan) -> StepBound:
    """A step reads every expert however few its rows, so the sparser the model, the more rows it needs to pay."""
    if memory.experts.total_on_host:
        return StepBound()  # Every step of a prefill brings them all over the bus.
    arithmetic = _count_arithmetic(models, memory)
    of_rows = max(arithmetic.of_rows, 1.0)
    efficient_rows = _EFFICIENT_ROWS[models.settings.device]
    max_cost = efficient_rows * (1 + arithmetic.of_skipped_experts / of_rows)
    if memory.shape.asynchronous:
        max_cost = max(max_cost, memory.limits.chunk_tokens)  # Smaller steps are padded, which costs too.
    return StepBound(max_cost=max_cost, min_rows=efficient_rows, cost_per_position=arithmetic.per_position / of_rows)


def _count_arithmetic(models: Models, memory: MemoryPlan) -> _Arithmetic:
    """Of this rank, by running the target on tensors that have no storage. No other rank is asked."""
    layout = models.target.layout
    arithmetic = _Arithmetic(layout.ep_size * layout.data.size, layout.data.size)
    ops = ObservedOps(ReferenceOps(_NO_STORAGE, memory.cache.format.dtype), arithmetic)
    shape = replace(memory.shape, num_slots=1, chunk_tokens=_COUNTED_ROWS)
    caches = Caches(memory.cache, 1, shape.num_slots, shape.max_positions, _NO_STORAGE)
    for _ in Runner(ops, layout, models.model, None, caches, (), shape).run_largest_steps():
        pass
    for group in layout.groups:
        group.pop_buffer_sizes(_NO_STORAGE)
    return arithmetic
