"""Grouped-query attention of a whole prompt, at Qwen3-8B's shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.kernel_contest import shims
from benchmarks.kernel_contest.ours import ops_on
from benchmarks.kernel_contest.problems import BF16, Bind, Call, Case
from lockstep.ops.types import Paged, Rows

_WIDTH = 128
_PAGE_TOKENS = 16
_SCALE = _WIDTH**-0.5
_ANSWERED_ROWS = 64  # At a time.


@dataclass(frozen=True, kw_only=True)
class Prefill:
    """Causal attention of one whole prompt.

    A call takes `q` [rows, heads, 128] for the last rows, `keys` and `values` [pages, 16, KV heads, 128], the
    sequence's `pages`, and its length, which includes those rows.
    """

    heads: int = 32
    kv_heads: int = 8
    sizes: tuple[int, ...] = (1024, 8192, 32768)
    device: str = "cuda"

    def cases(self) -> Iterator[Case]:
        torch.manual_seed(0)
        for size in self.sizes:
            q = torch.randn(size, self.heads, _WIDTH, dtype=BF16, device=self.device)
            shape = size // _PAGE_TOKENS, _PAGE_TOKENS, self.kv_heads, _WIDTH
            keys, values = torch.randn(2, *shape, dtype=BF16, device=self.device)
            pages = torch.randperm(len(keys), dtype=torch.int32, device=self.device)
            yield Case(
                shape=f"{self.heads} heads, {self.kv_heads} KV heads",
                num_rows=size,
                inputs=[(q, keys, values, pages, size)] * 2,
                expected=_answer(q, keys[pages].flatten(0, 1).float(), values[pages].flatten(0, 1).float()),
                alone={row: (q[row][None], keys, values, pages, row + 1) for row in (size // 2, size - 1)},
                num_bytes=keys.nbytes + values.nbytes,
                flops=2 * size * size * self.heads * _WIDTH,
            )


def _answer(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    positions = torch.arange(len(q), device=q.device)
    parts = []
    for start in reversed(range(0, len(q), _ANSWERED_ROWS)):  # The largest first, so that the rest reuse its memory.
        stop = start + _ANSWERED_ROWS
        groups = q[start:stop].float().unflatten(1, (keys.shape[1], -1))
        logits = torch.einsum("rghc,sgc->ghrs", groups * _SCALE, keys[:stop])
        logits.masked_fill_(positions[:stop] > positions[start:stop, None], -torch.inf)
        parts.append(torch.einsum("ghrs,sgc->rghc", logits.softmax(-1), values[:stop]).flatten(1))
    return torch.cat(parts[::-1])


def lockstep(problem: Prefill) -> dict[str, Bind]:
    ops = ops_on(problem.device)

    def bind(q: Tensor, keys: Tensor, values: Tensor, pages: Tensor, length: int) -> Call:
        index = torch.arange(len(q), dtype=torch.int32, device=q.device)
        rows = Rows(index * 0, length - len(q) + index, index * 0, index)
        key_cache, value_cache = (Paged(data=data.flatten(2), table=pages[None]) for data in (keys, values))
        out = torch.empty_like(q)

        def call() -> Tensor:
            ops.attention(q, key_cache, value_cache, rows, _SCALE, out)
            return out

        return call

    return {"": bind}


def flash_attention(problem: Prefill) -> dict[str, Bind]:
    """From the same pages."""
    shims.register_package("vllm")
    shims.register_package("vllm.vllm_flash_attn")
    shims.register_package("vllm.platforms", current_platform=SimpleNamespace(is_cuda=lambda: True))
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

    def bind(q: Tensor, keys: Tensor, values: Tensor, pages: Tensor, length: int) -> Call:
        extents = {"cu_seqlens_q": pages.new_tensor([0, len(q)]), "seqused_k": pages.new_tensor([length])}
        sizes = {"max_seqlen_q": len(q), "max_seqlen_k": length, "block_table": pages[None]}
        options = {"softmax_scale": _SCALE, "causal": True, "fa_version": 3}
        return partial(flash_attn_varlen_func, q=q, k=keys, v=values, **extents, **sizes, **options)

    return {"": bind}


def cudnn(problem: Prefill) -> dict[str, Bind]:
    """Through PyTorch, which takes no pages. Gathering them is not timed."""

    def bind(q: Tensor, keys: Tensor, values: Tensor, pages: Tensor, length: int) -> Call:
        entries = [data[pages].flatten(0, 1)[:length] for data in (keys, values)]
        query, key, value = (x.transpose(0, 1)[None] for x in (q, *entries))

        def call() -> Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = F.scaled_dot_product_attention(query, key, value, is_causal=len(q) > 1, enable_gqa=True)
            return out[0].transpose(0, 1)

        return call

    return {"": bind}
