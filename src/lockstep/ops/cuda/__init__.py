"""The ops as Triton kernels, tuned for Hopper. docs/gpu-kernels.md gives the order of every sum.

On the CPU the same kernels run in Triton's interpreter, for tests.
"""

import gc
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from lockstep.ops.cores import available_cores
from lockstep.ops.cuda import (
    attention,
    card,
    compressors,
    copies,
    drafts,
    engram,
    hyper,
    indexer,
    interpreter,
    lookup,
    matrices,
    moe,
    product,
    route,
    rows,
    rowwise,
    runs,
    shared_entries,
    surveys,
    tokens,
)
from lockstep.ops.cuda.blocks import matrices as block_matrices
from lockstep.ops.cuda.hopper import grouped
from lockstep.ops.cuda.hopper import layout as tiling
from lockstep.ops.cuda.lanes import Lanes
from lockstep.ops.cuda.launch import Workspace, compilers
from lockstep.ops.cuda.primitives import INTERPRETED
from lockstep.ops.cuda.tokens import score as score_tokens
from lockstep.ops.interface import Work
from lockstep.ops.releasable import ReleasableMemory
from lockstep.ops.types import (
    Candidates,
    Experts,
    HeadRotation,
    HyperWeights,
    Matrix,
    Norm,
    Paged,
    Rope,
    Rows,
    SlotTable,
    Surveyed,
    Window,
)
from lockstep.ops.update import Update

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    scratch: list[Tensor]  # The graph points into it, and a workspace may since have moved to a larger buffer.

    def __call__(self) -> None:
        self.graph.replay()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing a graph, as collecting an earlier engine does, would invalidate the capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaOps:
    """Ops share their workspaces, so they and their recordings must be queued on one stream."""

    name = "cuda"
    layout = product.LAYOUT

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        fnuz: bool = False,
        fp8_inputs: bool = True,
        portable: bool = False,
        weight_memory: ReleasableMemory | None = None,
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"the cuda back end computes in bfloat16, float16 or float32, not {dtype}")
        kernel_device = "cpu" if INTERPRETED else "cuda"
        if device.type not in (kernel_device, "meta"):  # On "meta", kernels are only compiled or sized.
            raise ValueError("the cuda back end runs on a GPU, or with TRITON_INTERPRET=1 on the CPU")
        self.device = device
        self.activation_dtype = dtype
        self.fnuz = fnuz
        self._fp8_inputs = fp8_inputs
        self._weight_memory = weight_memory
        self.hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"
        if portable:
            card.use_portable_forms()
        if card.current().is_made_portable:
            self.hardware += ", portable"
        self._lanes = Lanes(device)
        self.both = self._lanes.both
        self._latest_graph: torch.cuda.CUDAGraph | None = None  # Keeps alive the memory pool that all graphs share.
        if INTERPRETED:
            interpreter.repair()
        if card.current().arch != "sm_90":
            logger.warning(
                "the portable kernels have never been run on %s. Only the start-up check "
                "vouches for their results and their equal bits. See docs/gpu-kernels.md",
                card.current().arch,
            )
        if device.type == "cuda":
            self._capture_stream = torch.cuda.Stream(device)

    @property
    def _workspace(self) -> Workspace:
        return self._lanes.current.workspace

    def pack(self, matrix: Matrix) -> Matrix:
        if matrix.layout != "rows":
            raise ValueError(f"only a matrix in the 'rows' layout can be packed, not one in {matrix.layout!r}")
        if matrix.has_blocks:
            return block_matrices.pack(matrix)
        has_kernel = card.current().is_hopper and self.activation_dtype == torch.bfloat16
        if has_kernel and tiling.takes(matrix):
            return replace(tiling.pack(matrix, fp8_inputs=self._fp8_inputs), layout=self.layout)
        return product.pack(matrix)

    def empty(self, num_bytes: int) -> Tensor:
        if self._weight_memory:
            return self._weight_memory.empty(num_bytes)
        return torch.empty(num_bytes, dtype=torch.uint8, device=self.device)

    def reserve_workspaces(self, lane_bytes: Sequence[int]) -> None:
        for depth, num_bytes in enumerate(lane_bytes):
            self._lanes.at(depth).workspace.reserve(num_bytes)

    def record(self, work: Work) -> Work:
        if INTERPRETED:
            return work
        graph = torch.cuda.CUDAGraph()
        pool = None if self._latest_graph is None else self._latest_graph.pool()
        # On ROCm, a collective that is still pending makes its watchdog query an event, which breaks the capture.
        torch.cuda.synchronize(self.device)
        # `torch.cuda.graph` would also empty the allocator's cache, for each of hundreds of graphs.
        with torch.cuda.stream(self._capture_stream), _no_collection():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._latest_graph = graph
        return _Recording(graph, [lane.workspace.buffer for lane in self._lanes.all])

    def compile(self, work: Work) -> None:
        if INTERPRETED:
            return
        with ThreadPoolExecutor(available_cores()) as pool, triton.AsyncCompileMode(pool):
            token = compilers.set(pool)
            try:
                work()
            finally:
                compilers.reset(token)

    def run_torch(self, work: Work) -> None:
        if not compilers.get():
            work()

    def linear(self, x: Tensor, weight: Matrix, out: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> None:
        matrices.linear(self._workspace, x, weight, out, bias=bias, scale=scale)

    def normed_linear(self, x: Tensor, norm: Norm, normed: Tensor, weight: Matrix, out: Tensor) -> None:
        matrices.normed_linear(self._workspace, x, norm, normed, weight, out)

    def gated_linear(self, x: Tensor, gate_up: Matrix, out: Tensor, limit: float | None = None) -> None:
        matrices.linear(self._workspace, x, gate_up, out, gated=True, limit=limit)

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        ids: Tensor,
        weights: Tensor,
        out: Tensor,
        add: Tensor | None = None,
        limit: float | None = None,
    ) -> None:
        moe.experts(self._workspace, x, experts, ids, weights, out, add, limit)

    def expert_terms(self, x: Tensor, experts: Experts, ids: Tensor, terms: Tensor, limit: float | None = None) -> None:
        moe.expert_terms(self._workspace, x, experts, ids, terms, limit)

    def hyper_read(self, streams: Tensor, weights: HyperWeights, out: Tensor) -> None:
        hyper.hyper_read(self._workspace, streams, weights, out, self.activation_dtype)

    def hyper_mix(self, streams: Tensor, weights: HyperWeights, mix: Tensor, pre: Tensor | None = None) -> None:
        hyper.hyper_mix(self._workspace, streams, weights, mix, pre, self.activation_dtype)

    def hyper_step(
        self, streams: Tensor, update: Update | None, mix: Tensor, pre: HyperWeights | Tensor, norm: Norm, out: Tensor
    ) -> None:
        hyper.hyper_step(self._workspace, streams, update, mix, pre, norm, out)

    def attention(self, q: Tensor, keys: Paged, values: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        if grouped.suits(q, keys, values):
            grouped.attend(self._workspace, q, keys, values, rows, scale, out)
        else:
            attention.attend(self._workspace, q, rows, scale, out, keys=keys, values=values)

    def latent_attention(self, q: Tensor, cache: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        self.sparse_attention(q, rows, scale, out, cache=cache)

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
        shared_entries.attend(self._workspace, q, rows, scale, out, window, cache, selected, sinks, rotation)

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
        indexer.select(self._workspace, q, weights, keys, rows, out, among, nominate, rope)

    def compress(self, x: Tensor, raw: Paged, ape: Tensor, norm: Norm, rope: Rope, cache: Paged, rows: Rows) -> None:
        compressors.compress(self._workspace, x, raw, ape, norm, rope, cache, rows)

    def score(self, logits: Tensor, tokens: Tensor, logprobs: Tensor, normalizers: Tensor) -> None:
        score_tokens(self._workspace, logits, tokens, logprobs, normalizers)

    def sample(self, logits: Tensor, table: SlotTable, rows: Rows, out: Tensor, masks: Tensor | None = None) -> None:
        tokens.sample(self._workspace, logits, table, rows, out, masks)

    def survey(self, logits: Tensor, surveyed: Surveyed, out: Tensor) -> None:
        surveys.survey(self._workspace, logits, surveyed, out)

    def match_ngram(self, table: SlotTable, slots: Tensor, longest: int, ends: Tensor, sizes: Tensor) -> None:
        lookup.match_ngram(self._workspace, table, slots, longest, ends, sizes)

    conclude = staticmethod(surveys.conclude)
    add_terms = staticmethod(moe.add_terms)
    embed = staticmethod(matrices.embed)
    route = staticmethod(route.route)
    rms_norm = staticmethod(matrices.rms_norm)
    add_up = staticmethod(rowwise.add_up)
    rotate = staticmethod(rowwise.rotate)
    store = staticmethod(rowwise.store)
    hyper_write = staticmethod(hyper.hyper_write)
    lay_out = staticmethod(runs.lay_out)
    pick = staticmethod(runs.pick)
    accept = staticmethod(runs.accept)
    copy = staticmethod(copies.copy)
    add = staticmethod(copies.add)
    hyper_mean = staticmethod(copies.hyper_mean)
    hash_ngrams = staticmethod(engram.hash_ngrams)
    fetch_rows = staticmethod(engram.fetch_rows)
    engram_write = staticmethod(engram.engram_write)
    pool_pairs = staticmethod(compressors.pool_pairs)
    expand_rows = staticmethod(rows.expand_rows)
    split_rows = staticmethod(rows.split_rows)
    next_tokens = staticmethod(rows.next_tokens)
    begin_drafts = staticmethod(drafts.begin_drafts)
    append_draft = staticmethod(drafts.append_draft)
    append_lookup = staticmethod(drafts.append_lookup)
