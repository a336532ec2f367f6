"""Sharing a small step's host experts between the CPU's cores and the bus. Either gives the same bits."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np
import torch
from torch import Tensor, float32, int32, int64

from lockstep.experts.cells import HousedExperts
from lockstep.experts.numa import NumaPlace
from lockstep.experts.pinned import pinned
from lockstep.experts.rates import CpuCosts, Rates
from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops import choose_simd_level
from lockstep.ops.interface import Ops, Work
from lockstep.ops.mailbox import DeviceShare, HandOver, Mailbox, SharedLayer
from lockstep.ops.reference import hand_over as reference_hand_over
from lockstep.ops.transfer import Fence, upload
from lockstep.ops.types import Experts, Matrix
from lockstep.protocol.errors import EngineError

_MOST_POLLS = 2**24  # Each takes a microsecond or two.
_STEPS_PER_SPLIT = 16  # The CPU's costs are learnt anew after so many steps.
_TIMED_EXPERTS = 24  # Together they outgrow the CPU's caches.
_TIMED_ROWS = 4  # For each expert, beside a timing with one.
_TIMINGS = 3
_ALL_ON_CPU = (0.0, 0.0)
_NONE_ON_CPU = (2.0**20, 0.0)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cores:
    """Those that compute experts."""

    num_threads: int = 1
    simd: str = "auto"
    place: NumaPlace = field(default_factory=NumaPlace)


def is_shareable(layer: HousedExperts) -> bool:
    """Whether it has host experts, and all their products are in integers."""
    return not layer.resident and all(
        matrix and matrix.format in BLOCK_TYPES and matrix.rounds_inputs for matrix in _matrices(layer)
    )


def _matrices(layer: Experts) -> tuple[Matrix, Matrix | None, Matrix]:
    return layer.gate_up[0], layer.gate_up[0].up, layer.down[0]


def _kind(layer: Experts) -> tuple[object, ...]:
    return tuple(matrix and (matrix.format, matrix.n, matrix.k) for matrix in _matrices(layer))


class Sharing:
    """The CPU computes its share while the GPU fetches the rest, and then computes those with its own experts."""

    def __init__(
        self, ops: Ops, layers: Sequence[HousedExperts], reads: Tensor, buffer: Tensor, most_pairs: int, cores: Cores
    ) -> None:
        """`reads` is int32 [3, all layers, experts]. `buffer` is the staging buffer, which small steps leave idle."""
        device = ops.device
        most_experts = max(len(layer.down) for layer in layers)
        most_width = max(layer.down[0].n for layer in layers)
        self._ops = ops
        self._hand_over = _hand_over_of(ops)
        self._mailbox = Mailbox.allocate(lambda size: pinned(size, device), most_experts, most_pairs, most_width)
        self._timed_out = self._mailbox.timed_out.numpy()
        self._terms = torch.empty(most_pairs * most_width, dtype=float32, device=device)
        self._share = DeviceShare(
            counters=torch.zeros(4, dtype=int32, device=device),
            ids=torch.empty(most_pairs, dtype=int32, device=device),
            sources=torch.empty(most_experts, dtype=int64, device=device),
            positions=torch.full((2,), len(buffer), dtype=int64, device=device),
            ring=buffer,
            addresses=torch.empty((most_experts, 4), dtype=int64, device=device),
        )
        self.cpu_costs = torch.zeros((len(layers), 2), device=device)  # See `SharedLayer`.
        # These two are keyed by the layer's index.
        self._shared: dict[int, SharedLayer] = {}
        self._fetched: dict[int, HousedExperts] = {}  # The layer as the device computes it.
        for number, layer in enumerate(layers):
            num_experts = len(layer.down)
            self._shared[layer.index] = SharedLayer(
                index=number,
                addresses=layer.addresses,
                host=layer.host,
                cpu_costs=self.cpu_costs[number],
                fetched_at=torch.full((num_experts,), -1, dtype=int64, device=device),
                reads=reads[:, layer.index, :num_experts],
            )
            self._fetched[layer.index] = replace(layer, addresses=self._share.addresses[:num_experts])

        level = choose_simd_level(cores.simd)
        import lockstep.ops.cpu._native as native  # Choosing the level has shown that it is there.

        with cores.place.for_new_threads():
            self._worker = native.ExpertWorker(level, cores.num_threads, list(layers), self._mailbox)
        self._costs = CpuCosts(self._measure_rates(layers))
        self._num_steps = 0
        self._worker.take_work()
        self._upload_costs()
        self.forget_copies()
        reads.zero_()

    def serves(self, layer: HousedExperts) -> bool:
        return layer.index in self._shared

    def compute(
        self,
        ops: Ops,
        x: Tensor,
        layer: HousedExperts,
        ids: Tensor,
        weights: Tensor,
        out: Tensor,
        add: Tensor | None,
        limit: float | None,
    ) -> None:
        terms = self._terms_of(x, ids)
        device_ids = self._share.ids[: ids.numel()].view_as(ids)
        self._send(ops, x, ids, limit, self._shared[layer.index])
        ops.expert_terms(x, self._fetched[layer.index], device_ids, terms, limit)
        self._receive(ops, ids, terms)
        ops.add_terms(terms, ids, weights, out, add)

    def between_steps(self) -> None:
        self.check()
        self._num_steps += 1
        if self._num_steps % _STEPS_PER_SPLIT == 0:
            self._costs.learn(np.reshape(self._worker.take_work(), (-1, 3)))
            self._upload_costs()

    def forget_copies(self) -> None:
        """Before the buffer is put to another use, or the experts are overwritten."""
        self._share.positions.add_(len(self._share.ring))

    def check(self) -> None:
        """Raise if the CPU has failed a step that has ended."""
        if self._timed_out[0]:
            raise EngineError("the GPU stopped waiting for the experts that the CPU computes: was the process paused?")
        if error := self._worker.error():
            raise EngineError(f"the CPU could not compute its experts: {error}")

    def _upload_costs(self) -> None:
        self.cpu_costs.copy_(upload(self._costs.values.tolist(), float32, self._ops.device))

    def _terms_of(self, x: Tensor, ids: Tensor) -> Tensor:
        return self._terms[: ids.numel() * x.shape[1]].view(*ids.shape, -1)

    def _send(self, ops: Ops, x: Tensor, ids: Tensor, limit: float | None, layer: SharedLayer) -> None:
        def send() -> None:
            self._hand_over.send(x, ids, limit, layer, self._share, self._mailbox)
            self._hand_over.fetch(self._share, layer.host.shape[1])

        _queue(ops, send)

    def _receive(self, ops: Ops, ids: Tensor, terms: Tensor) -> None:
        _queue(ops, lambda: self._hand_over.receive(ids, self._share, self._mailbox, terms, _MOST_POLLS))

    # Start-up

    def _measure_rates(self, layers: Sequence[HousedExperts]) -> list[Rates]:
        rates_of_kinds = {}
        for kind in dict.fromkeys(map(_kind, layers)):
            alike = [layer for layer in layers if _kind(layer) == kind]
            rates = rates_of_kinds[kind] = self._measure(alike)
            formats = "/".join(matrix.format for matrix in _matrices(alike[0]) if matrix)
            gigabytes = alike[0].host.shape[1] / 1e9
            logger.info(
                "host experts in %s: the CPU computes %.0f GB/s, and the bus moves %.0f",
                formats, gigabytes / rates.cpu_first_row, gigabytes / rates.bus,
            )  # fmt: skip
        self.check()
        return [rates_of_kinds[_kind(layer)] for layer in layers]

    def _measure(self, alike: Sequence[HousedExperts]) -> Rates:
        """Layers take turns, so that no timing finds its experts in a cache."""
        turns = cycle(alike)

        def least_seconds(cpu_costs: tuple[float, float], num_rows: int) -> float:
            return min(self._time(next(turns), cpu_costs, num_rows) for _ in range(_TIMINGS))

        first_row = least_seconds(_ALL_ON_CPU, 1)
        further_rows = max(least_seconds(_ALL_ON_CPU, _TIMED_ROWS) - first_row, 0)
        return Rates(least_seconds(_NONE_ON_CPU, 1), first_row, further_rows / (_TIMED_ROWS - 1))

    def _time(self, layer: HousedExperts, cpu_costs: tuple[float, float], num_rows: int) -> float:
        """The seconds for each of some experts that all of `num_rows` rows chose. No expert has moved yet."""
        ops = self._ops
        shared = self._shared[layer.index]
        shared.cpu_costs.copy_(torch.tensor(cpu_costs))
        num_experts = min(len(layer.host), _TIMED_EXPERTS)
        ids = torch.arange(num_experts, dtype=int32, device=ops.device).repeat(num_rows, 1)
        x = torch.ones((num_rows, layer.down[0].n), dtype=ops.activation_dtype, device=ops.device)
        self.forget_copies()
        began = Fence(ops.device)
        self._send(ops, x, ids, None, shared)
        self._receive(ops, ids, self._terms_of(x, ids))
        ended = Fence(ops.device)
        ended.wait()
        return ended.seconds_since(began) / num_experts


def _hand_over_of(ops: Ops) -> HandOver:
    if ops.name != "cuda":
        return reference_hand_over
    from lockstep.ops.cuda import hand_over  # Needs Triton.

    return hand_over


def _queue(ops: Ops, work: Work) -> None:
    """The GPU's kernels are launched as any op's are. The reference is PyTorch, which a recording must be told."""
    if ops.name == "cuda":
        work()
    else:
        ops.run_torch(work)
