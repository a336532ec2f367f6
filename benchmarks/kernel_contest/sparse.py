"""FlashMLA's sparse attention. Its planning, and finding its entries' cells, are not timed."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernel_contest import shims
from benchmarks.kernel_contest.problems import BF16, Bind, Call, Fp8Pages, SparseAttention

_LEAST_DECODING_HEADS = 64
_ROW_BYTES = 576
_SCALE_BYTES = 8


@cache
def _repacked(pages: Fp8Pages) -> Tensor:
    """In FlashMLA's layout for V4: a page has all its entries' values, then their scales, then padding."""
    num_pages, page_entries, num_scales = pages.scales.shape
    values = torch.cat([pages.codes.view(torch.uint8), pages.rope.view(torch.uint8)], -1)
    scales = F.pad(pages.scales, (0, _SCALE_BYTES - num_scales))
    packed = torch.cat([values.flatten(1), scales.flatten(1)], -1)
    padded = F.pad(packed, (0, -packed.shape[1] % _ROW_BYTES))
    return padded[:, : packed.shape[1]].view(num_pages, page_entries, 1, -1)


def flashmla(problem: SparseAttention) -> dict[str, Bind]:
    """Its decoding kernel, for which heads are padded to 64; and its prefill kernel, on entries decoded beforehand."""
    shims.register_package("vllm")
    shims.register_package("vllm.third_party.flashmla")
    from vllm.third_party.flashmla import flash_mla_interface as peer

    def decode(q: Tensor, pages: Fp8Pages, recent: Tensor, pooled: Tensor, selected: Tensor, length: int) -> Call:
        num_heads = q.shape[2]
        padded = F.pad(q, (0, 0, 0, max(_LEAST_DECODING_HEADS - num_heads, 0)))
        window, chosen = problem.cells(recent, pooled, selected, length)
        entries = _repacked(pages)
        arguments = padded, entries, None, None, problem.width, peer.get_mla_metadata()[0]
        options = {"is_fp8_kvcache": True, "indices": window, "softmax_scale": problem.scale}
        options |= {"extra_k_cache": entries, "extra_indices_in_kvcache": chosen}
        return lambda: peer.flash_mla_with_kvcache(*arguments, **options)[0][:, :, :num_heads]

    def prefill(q: Tensor, pages: Fp8Pages, recent: Tensor, pooled: Tensor, selected: Tensor, length: int) -> Call:
        cells = torch.cat(problem.cells(recent, pooled, selected, length), -1)
        used, places = cells.unique(return_inverse=True)
        arguments = q.flatten(0, 1), pages.values(used).to(BF16)[:, None], places.int().flatten(0, 1)[:, None]
        return lambda: peer.flash_mla_sparse_fwd(*arguments, problem.scale)[0]

    return {"decoding": decode, "prefill, entries already BF16": prefill}
