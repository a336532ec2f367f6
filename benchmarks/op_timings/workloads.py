"""Each GPU op with random operands at published dimensions.

A workload has several sets of weights, experts or pages, so that L2 does not help a graph that repeats it.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lockstep.experts.pinned import pinned
from lockstep.ops.interface import Ops
from lockstep.ops.types import (
    Candidates,
    Experts,
    Format,
    HostTable,
    HyperWeights,
    Matrix,
    NgramHashes,
    Norm,
    Paged,
    Rope,
    Routing,
    Rows,
    SlotTable,
    Window,
)

NUM_CALLS = 16
_PAGE_ENTRIES = 16
PREFILL_ROWS = 512  # From here on the rows are one prefill chunk; below, each decodes a sequence of its own.


class Workload(NamedTuple):
    call: Callable[[int], None]  # Runs the op on the i-th of `NUM_CALLS` sets of inputs.
    num_bytes: float = 0  # Of weights or cache, read by one call.
    flops: float = 0


@dataclass(frozen=True)
class Inputs:
    """Random operands for one number of rows."""

    ops: Ops
    num_rows: int

    def floats(self, *shape: int, dtype: torch.dtype | None = None, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=self.ops.device) * std).to(dtype or self.ops.activation_dtype)

    def per_row(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.floats(self.num_rows, *shape, dtype=dtype)

    def full(self, value: float, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=self.ops.device)

    def matrices(self, count: int, format: Format | Literal["mxfp8"], n: int, k: int, groups: int = 1) -> list[Matrix]:
        height = groups * n
        matrix = partial(
            Matrix, format="fp8" if format == "mxfp8" else format, n=n, k=k, groups=groups, gated=groups == 2
        )
        if format == "dense":
            first = matrix(data=self.floats(height, k, std=k**-0.5))
        elif format == "fp8":
            scales = self.full(k**-0.5, -(-height // 128), -(-k // 128), dtype=torch.float32)
            first = matrix(data=self.floats(height, k, dtype=torch.float8_e4m3fn), scales=scales, block=(128, 128))
        elif format == "mxfp8":
            scales = self.full(2.0**-6, height // 32, k // 32, dtype=torch.float32)
            data = self.floats(height, k, dtype=torch.float8_e4m3fn)
            first = matrix(data=data, scales=scales, block=(32, 32), microscaled=True)
        elif format == "int8":
            data = torch.randint(-127, 128, (height, k), dtype=torch.int8, device=self.ops.device)
            scales = self.full(k**-0.5 / 74, height, k // 32, dtype=torch.bfloat16)
            first = matrix(data=data, scales=scales, block=(1, 32))
        else:
            data = torch.randint(256, (height, k // 2), dtype=torch.uint8, device=self.ops.device)
            first = matrix(data=data, scales=self.full(120, height, k // 32, dtype=torch.uint8))
        first = self.ops.pack(first)
        return [
            replace(first, data=first.data.clone(), scales=None if first.scales is None else first.scales.clone())
            for _ in range(count)
        ]

    def rows(self, context_tokens: int) -> Rows:
        index = torch.arange(self.num_rows, dtype=torch.int32, device=self.ops.device)
        if self.num_rows < PREFILL_ROWS:
            return Rows(index, index * 0 + context_tokens - 1, index, index * 0)
        return Rows(index * 0, index + max(context_tokens - self.num_rows, 0), index, index)

    def cache(self, context_tokens: int, width: int, stride: int = 1, coded: int = 0, f32: bool = False) -> Paged:
        if self.num_rows < PREFILL_ROWS:
            num_slots = self.num_rows
            num_tokens = context_tokens
        else:
            num_slots = 1
            num_tokens = math.ceil(self.num_rows / context_tokens) * context_tokens
        num_pages = num_slots * num_tokens // stride // _PAGE_ENTRIES
        cells = num_pages, _PAGE_ENTRIES
        return Paged(
            data=self.floats(*cells, width - coded, dtype=torch.float32 if f32 else None),
            codes=self.floats(*cells, coded, dtype=torch.float8_e4m3fn) if coded else None,
            scales=self.full(127, *cells, -(-coded // 64), dtype=torch.uint8) if coded else None,
            table=torch.randperm(num_pages, dtype=torch.int32, device=self.ops.device).view(num_slots, -1),
            stride=stride,
        )

    def v41_cache(self, context_tokens: int, kind: Literal["window", "entries", "keys"], stride: int = 1) -> Paged:
        width = 128 if kind == "keys" else 512
        group = 16 if kind == "entries" else 32
        cache = self.cache(context_tokens, width, stride, coded=width)
        cells = cache.data.shape[:2]
        cache = replace(cache, scales=self.full(127, *cells, width // group, dtype=torch.uint8), group=group)
        if kind != "window":
            cache = replace(cache, codes=torch.randint(256, (*cells, width // 2), device=self.ops.device).byte())
        if kind == "entries":
            cache = replace(cache, scales=self.full(0.5, *cells, width // group, dtype=torch.float8_e4m3fn))
        return cache

    def norm(self, width: int) -> Norm:
        return Norm(width, 1e-6, self.floats(width, dtype=torch.float32))

    def rope(self, start: int) -> Rope:
        return Rope(frequencies=self.floats(32, dtype=torch.float32, std=0.1), start=start, interleaved=True)


def _linear(
    inputs: Inputs, format: Format | Literal["mxfp8"], k: int, n: int, groups: int = 1, gated: bool = False
) -> Workload:
    weights = inputs.matrices(NUM_CALLS, format, n, k, 2 if gated else groups)
    x = inputs.per_row(groups, k).squeeze(1)
    out = inputs.per_row(groups, n).squeeze(1)
    op: Callable[..., None] = inputs.ops.gated_linear if gated else inputs.ops.linear
    return Workload(lambda i: op(x, weights[i], out), weights[0].nbytes, 2 * len(x) * weights[0].groups * n * k)


def _experts(inputs: Inputs, format: Format, hidden: int, inner: int, count: int, chosen: int) -> Workload:
    experts = Experts.of(
        inputs.matrices(count, format, inner, hidden, 2), inputs.matrices(count, format, hidden, inner)
    )
    return routed(inputs, experts, chosen)


def routed(inputs: Inputs, experts: Experts, chosen: int) -> Workload:
    """Each row chooses `chosen` of the experts at random."""
    hidden = experts.down[0].n
    inner = experts.down[0].k
    draws = torch.rand(NUM_CALLS, inputs.num_rows, len(experts.down)).topk(chosen).indices
    ids = [draw.to(inputs.ops.device, torch.int32) for draw in draws]
    x = inputs.per_row(hidden)
    out = inputs.per_row(hidden)
    weights = inputs.per_row(chosen, dtype=torch.float32)
    num_touched = statistics.mean(len(draw.unique()) for draw in draws)
    return Workload(
        lambda i: inputs.ops.experts(x, experts, ids[i], weights, out),
        num_touched * (experts.gate_up[0].nbytes + experts.down[0].nbytes),
        6 * len(x) * chosen * hidden * inner,
    )


def _pairs(inputs: Inputs, context_tokens: int) -> float:
    """The number of (row, visible position) pairs."""
    last = max(context_tokens, inputs.num_rows)
    return inputs.num_rows * (last if inputs.num_rows < PREFILL_ROWS else last - inputs.num_rows / 2)


def _latent(inputs: Inputs, heads: int, context_tokens: int, coded: int = 0) -> Workload:
    caches = [inputs.cache(context_tokens, 576, coded=coded) for _ in range(4)]
    rows = inputs.rows(context_tokens)
    q = inputs.per_row(heads, 576)
    out = inputs.per_row(heads, 512)
    return Workload(
        lambda i: inputs.ops.latent_attention(q, caches[i % 4], rows, 0.04, out),
        caches[0].data.nbytes + len(caches[0].data) * coded,
        2 * _pairs(inputs, context_tokens) * heads * (576 + 512),
    )


def _grouped(inputs: Inputs, heads: int, kv_heads: int, context_tokens: int) -> Workload:
    caches = [inputs.cache(context_tokens, kv_heads * 128) for _ in range(4)]
    rows = inputs.rows(context_tokens)
    q = inputs.per_row(heads, 128)
    out = inputs.per_row(heads, 128)
    return Workload(
        lambda i: inputs.ops.attention(q, caches[i % 4], caches[(i + 2) % 4], rows, 0.09, out),
        2 * caches[0].data.nbytes,
        4 * _pairs(inputs, context_tokens) * heads * 128,
    )


def _v4_attention(inputs: Inputs, coded: int) -> Workload:
    return _sparse(inputs, 64, inputs.cache(8192, 512, coded=coded), inputs.cache(8192, 512, 4, coded))


def _v41_attention(inputs: Inputs) -> Workload:
    return _sparse(inputs, 16, inputs.v41_cache(8192, "window"), inputs.v41_cache(8192, "entries", 2))


def _sparse(inputs: Inputs, heads: int, recent: Paged, cache: Paged) -> Workload:
    window = Window(recent, 128)
    rows = inputs.rows(8192)
    q = inputs.per_row(heads, 512)
    out = inputs.per_row(heads, 512)
    sinks = inputs.floats(heads, dtype=torch.float32)
    selected = torch.arange(512, dtype=torch.int32, device=inputs.ops.device).repeat(len(q), 1)
    return Workload(
        lambda i: inputs.ops.sparse_attention(q, rows, 0.04, out, window, cache, selected, sinks),
        flops=4 * q.numel() * 640,
    )


def _select(inputs: Inputs, context_tokens: int) -> Workload:
    keys = inputs.cache(context_tokens, 128, 4, coded=128)
    keys = replace(keys, scales=inputs.full(127, *keys.data.shape[:2], 1, dtype=torch.uint8), group=128, hadamard=True)
    rope = inputs.rope(64)
    rows = inputs.rows(context_tokens)
    q = inputs.per_row(64, 128)
    weights = inputs.per_row(64, dtype=torch.float32)
    out = inputs.full(0, len(rows), 512)
    flops = 2 * _pairs(inputs, context_tokens) / 4 * 64 * 128
    num_bytes = sum(part.nbytes for part in keys.parts)
    return Workload(lambda i: inputs.ops.select(q, weights, keys, rows, out, rope=rope), num_bytes, flops)


def _v41_select(inputs: Inputs) -> Workload:
    """One selection that nominates candidates, and one among them."""
    keys = inputs.v41_cache(65536, "keys")
    rows = inputs.rows(65536)
    q = inputs.per_row(32, 128)
    weights = inputs.per_row(32, dtype=torch.float32)
    out = inputs.full(0, len(rows), 512)
    candidates = Candidates(inputs.full(0, len(rows), 2048), 8)

    def call(i: int) -> None:
        inputs.ops.select(q, weights, keys, rows, out, nominate=candidates)
        inputs.ops.select(q, weights, keys, rows, out, among=candidates)

    return Workload(call, flops=2 * (_pairs(inputs, 65536) + len(rows) * candidates.capacity) * 32 * 128)


def _v41_entries(inputs: Inputs) -> Workload:
    raw = inputs.cache(256, 1024, f32=True)
    caches = inputs.v41_cache(256, "entries", 2), inputs.v41_cache(256, "keys", 2)
    treatments = [(inputs.norm(cache.width), inputs.rope(cache.width - 64)) for cache in caches]
    rows = inputs.rows(256)
    x = inputs.per_row(1024, dtype=torch.float32)
    pooled = inputs.per_row(512, dtype=torch.float32)

    def call(i: int) -> None:
        inputs.ops.pool_pairs(x, raw, rows, pooled)
        for cache, (norm, rope) in zip(caches, treatments, strict=True):
            inputs.ops.store(pooled[:, None, : cache.width], cache, rows, norm, rope)

    return Workload(call)


def _engram(inputs: Inputs) -> Workload:
    """Without its projection. The table is far shorter than the published ones."""
    device = inputs.ops.device
    prime = 100_003
    table = HostTable(
        codes=pinned(6 * prime * 256, device).view(torch.float8_e4m3fn).view(-1, 256),
        scales=pinned(6 * prime * 8, device).view(-1, 8),
    )
    hashes = NgramHashes(
        folded=torch.arange(129280, dtype=torch.int32, device=device),
        pad_token=2,
        multipliers=torch.randint(2**45, (6, 4), device=device),
        moduli=inputs.full(prime, 6),
        first_rows=torch.arange(6, dtype=torch.int32, device=device) * prime,
    )
    history = inputs.cache(256, 1, f32=True)
    rows = inputs.rows(256)
    indices = inputs.full(0, len(rows), 6)
    found = inputs.per_row(6, 256)
    streams = inputs.per_row(4, 5120, dtype=torch.float32)
    memory = inputs.per_row(5, 5120)
    weights = inputs.floats(4, 5120, dtype=torch.float32)

    def call(i: int) -> None:
        inputs.ops.hash_ngrams(hashes, history, rows, indices)
        inputs.ops.fetch_rows(table, indices, found)
        inputs.ops.engram_write(streams, memory, weights, 1e-20)

    return Workload(call)


def _compress(inputs: Inputs, ratio: int = 4) -> Workload:
    raw_width = 1024 if ratio == 4 else 512  # Groups of 4 overlap.
    context_tokens = max(256, ratio * _PAGE_ENTRIES)
    raw = inputs.cache(context_tokens, 2 * raw_width, f32=True)
    cache = inputs.cache(context_tokens, 512, ratio, 448)
    rows = inputs.rows(context_tokens)
    ape = inputs.floats(ratio, raw_width, dtype=torch.float32)
    norm = inputs.norm(512)
    rope = inputs.rope(448)
    x = inputs.floats(len(rows), 2 * raw_width, dtype=torch.float32)
    return Workload(lambda i: inputs.ops.compress(x, raw, ape, norm, rope, cache, rows))


def _hyper(inputs: Inputs, hidden: int = 4096, *, shifted: bool = False) -> Workload:
    fn = inputs.floats(24, 4 * hidden, dtype=torch.float32, std=0.01)
    base = inputs.floats(24, dtype=torch.float32, std=0.01)
    scale = inputs.floats(3, dtype=torch.float32, std=0.01)
    weights = HyperWeights(fn=fn, base=base, scale=scale, norm_eps=1e-6, eps=1e-6, iterations=20)
    streams = inputs.per_row(4, hidden, dtype=torch.float32)
    mix = inputs.per_row(20, dtype=torch.float32)
    update = inputs.per_row(hidden)
    out = inputs.per_row(hidden)
    norm = inputs.norm(hidden)
    pre = inputs.per_row(4, dtype=torch.float32) if shifted else None

    def call(index: int) -> None:
        inputs.ops.hyper_step(streams, update, mix, weights if pre is None else pre, norm, out)
        inputs.ops.hyper_mix(streams, weights, mix, pre)

    return Workload(call)


def _rms_norm(inputs: Inputs, width: int) -> Workload:
    x = inputs.per_row(width, dtype=torch.float32)
    add = inputs.per_row(width)
    out = inputs.per_row(width)
    norm = inputs.norm(width)
    return Workload(lambda i: inputs.ops.rms_norm(x, norm, out, add))


def _rotate(inputs: Inputs) -> Workload:
    q = inputs.per_row(16, 64)
    rope = inputs.rope(0)
    rows = inputs.rows(256)
    return Workload(lambda i: inputs.ops.rotate(q, rope, rows, q))


def _store(inputs: Inputs) -> Workload:
    x = inputs.per_row(1, 576)
    cache = inputs.cache(256, 576)
    rows = inputs.rows(256)
    norm = inputs.norm(512)
    rope = inputs.rope(512)
    return Workload(lambda i: inputs.ops.store(x, cache, rows, norm, rope))


def _route(inputs: Inputs, count: int, chosen: int, routing: Routing) -> Workload:
    logits = inputs.per_row(count, dtype=torch.float32)
    weights = inputs.per_row(chosen, dtype=torch.float32)
    ids = inputs.full(0, len(logits), chosen)
    rows = inputs.rows(256)
    return Workload(lambda i: inputs.ops.route(logits, routing, rows, ids, weights))


def _slot_table(inputs: Inputs, **values: float) -> SlotTable:
    count = inputs.num_rows
    floats = {"temperature": 0.0, "top_p": 1.0, "min_p": 0.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
    parts: dict[str, Any] = {field.name: inputs.full(0, count) for field in fields(SlotTable)}
    for name, value in (floats | {"repetition_penalty": 1.0} | values).items():
        parts[name] = inputs.full(value, count, dtype=torch.float32)
    parts |= {name: inputs.full(0, count, 16) for name in ("bias_tokens", "bias_bans")}
    parts |= {"bias_values": inputs.per_row(16, dtype=torch.float32), "top_k": inputs.full(2**30, count)}
    parts |= {"seeds": inputs.full(1, count, dtype=torch.int64), "lengths": inputs.full(8000, count)}
    tokens = torch.randint(1000, (count, 8192), dtype=torch.int32, device=inputs.ops.device)
    return SlotTable(**parts | {"tokens": tokens})


def _sample(inputs: Inputs, **values: float) -> Workload:
    logits = inputs.per_row(129280, dtype=torch.float32) * 3
    table = _slot_table(inputs, **values)
    rows = inputs.rows(256)
    out = inputs.full(0, len(logits))
    return Workload(lambda i: inputs.ops.sample(logits, table, rows, out))


def _score(inputs: Inputs) -> Workload:
    logits = inputs.per_row(129280, dtype=torch.float32)
    tokens = inputs.full(0, inputs.num_rows)
    logprobs = inputs.per_row(dtype=torch.float32)
    normalizers = inputs.per_row(dtype=torch.float32)
    return Workload(lambda i: inputs.ops.score(logits, tokens, logprobs, normalizers))


def _match_ngram(inputs: Inputs) -> Workload:
    table = _slot_table(inputs)
    slots, ends, sizes = (inputs.full(0, inputs.num_rows) for _ in range(3))
    return Workload(lambda i: inputs.ops.match_ngram(table, slots, 8, ends, sizes))


def _chain(inputs: Inputs, names: list[str]) -> Workload:
    """The ops one after another, so that each starts while the one before it ends."""
    parts = [WORKLOADS[name](inputs) for name in names]

    def call(i: int) -> None:
        for part in parts:
            part.call(i)

    return Workload(call, sum(part.num_bytes for part in parts), sum(part.flops for part in parts))


_V2_LITE_OPS = "norm qkv rotate store absorb-k mla absorb-v o norm router route shared-up shared-down experts"
_V3_ROUTING = Routing(scoring="sigmoid", normalize=True, num_groups=8, top_groups=4)

WORKLOADS: dict[str, Callable[[Inputs], Workload]] = {
    "v2-lite/layer": lambda inputs: _chain(inputs, [f"v2-lite/{name}" for name in _V2_LITE_OPS.split()]),
    "v2-lite/norm": lambda inputs: _rms_norm(inputs, 2048),
    "v2-lite/qkv": lambda inputs: _linear(inputs, "dense", 2048, 3648),
    "v2-lite/rotate": _rotate,
    "v2-lite/store": _store,
    "v2-lite/absorb-k": lambda inputs: _linear(inputs, "dense", 128, 512, 16),
    "v2-lite/mla": lambda inputs: _latent(inputs, 16, 1024),
    "v2-lite/absorb-v": lambda inputs: _linear(inputs, "dense", 512, 128, 16),
    "v2-lite/o": lambda inputs: _linear(inputs, "dense", 2048, 2048),
    "v2-lite/router": lambda inputs: _linear(inputs, "dense", 2048, 64),
    "v2-lite/route": lambda inputs: _route(inputs, 64, 6, Routing(scoring="softmax", normalize=False)),
    "v2-lite/shared-up": lambda inputs: _linear(inputs, "dense", 2048, 2816, gated=True),
    "v2-lite/shared-down": lambda inputs: _linear(inputs, "dense", 2816, 2048),
    "v2-lite/experts": lambda inputs: _experts(inputs, "dense", 2048, 1408, 64, 6),
    "v2-lite/head": lambda inputs: _linear(inputs, "dense", 2048, 102400),
    "gemm/dense-7168x2112": lambda inputs: _linear(inputs, "dense", 7168, 2112),
    "gemm/dense-4096x8192": lambda inputs: _linear(inputs, "dense", 4096, 8192),
    "gemm/fp8-7168x2112": lambda inputs: _linear(inputs, "fp8", 7168, 2112),
    "gemm/int8-4096x8192": lambda inputs: _linear(inputs, "int8", 4096, 8192),
    "gemm/fp8-4096x8192": lambda inputs: _linear(inputs, "fp8", 4096, 8192),
    "mla/16-heads-4k": lambda inputs: _latent(inputs, 16, 4096),
    "mla/128-heads-4k": lambda inputs: _latent(inputs, 128, 4096),
    "mla/16-heads-4k-fp8": lambda inputs: _latent(inputs, 16, 4096, 512),
    "gqa/32-heads-4k": lambda inputs: _grouped(inputs, 32, 8, 4096),
    "v3/route": lambda inputs: _route(inputs, 256, 8, _V3_ROUTING),
    "v3/experts-tp8": lambda inputs: _experts(inputs, "fp8", 7168, 256, 256, 8),
    "v4/experts": lambda inputs: _experts(inputs, "mxfp4", 4096, 2048, 256, 6),
    "v4/experts-tp4": lambda inputs: _experts(inputs, "mxfp4", 4096, 512, 256, 6),
    "v4/router": lambda inputs: _linear(inputs, "dense", 4096, 256),
    "v4/down": lambda inputs: _linear(inputs, "fp8", 4096, 1536),
    "v4/hyper": _hyper,
    "v4/compress": _compress,
    "v4/compress-128": lambda inputs: _compress(inputs, 128),
    "v4/select-128k": lambda inputs: _select(inputs, 131072),
    "v4/attention": lambda inputs: _v4_attention(inputs, 0),
    "v4/attention-fp8": lambda inputs: _v4_attention(inputs, 448),
    "v4.1/attention-tp4": _v41_attention,
    "v4.1/entries": _v41_entries,
    "v4.1/select-64k": _v41_select,
    "v4.1/hyper": lambda inputs: _hyper(inputs, 5120, shifted=True),
    "v4.1/engram-tp4": _engram,
    "gemm/fp8-in-32s-5120x1792": lambda inputs: _linear(inputs, "mxfp8", 5120, 1792),
    "tokens/greedy": _sample,
    "tokens/top-p": lambda inputs: _sample(inputs, temperature=1.0, top_p=0.9),
    "tokens/score": _score,
    "tokens/ngram": _match_ngram,
}
