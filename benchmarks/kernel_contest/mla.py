"""The peers' MLA decoding. Their planning is not timed."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.kernel_contest import shims
from benchmarks.kernel_contest.problems import BF16, Bind, Call, Mla


def _extents(q: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """0, 1, ... up to the number of sequences; and each one's length."""
    steps = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    return steps, torch.full_like(steps[1:], length)


def flashmla(problem: Mla) -> dict[str, Bind]:
    shims.register_package("vllm")
    shims.register_package("vllm.third_party.flashmla")
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

    def bind(q: Tensor, cache: Tensor, table: Tensor, length: int) -> Call:
        arguments = q, cache.unsqueeze(2), table, _extents(q, length)[1], problem.latent, get_mla_metadata()[0]
        return lambda: flash_mla_with_kvcache(*arguments, softmax_scale=problem.scale, causal=True)[0]

    return {"": bind}


def flashinfer(problem: Mla) -> dict[str, Bind]:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    scratch = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
    latent = problem.latent

    def bind(q: Tensor, cache: Tensor, table: Tensor, length: int) -> Call:
        wrapper = BatchMLAPagedAttentionWrapper(scratch, backend="fa3")
        steps, lengths = _extents(q, length)
        wrapper.plan(
            qo_indptr=steps * q.shape[1],
            kv_indptr=steps * table.shape[1],
            kv_indices=table.flatten(),
            kv_len_arr=lengths,
            num_heads=q.shape[2],
            head_dim_ckv=latent,
            head_dim_kpe=problem.width - latent,
            page_size=problem.page_tokens,
            causal=True,
            sm_scale=problem.scale,
            q_data_type=BF16,
            kv_data_type=BF16,
        )
        q_nope, q_pe = q.flatten(0, 1).split(latent, -1)
        ckv, kpe = cache.split(latent, -1)
        return partial(wrapper.run, q_nope=q_nope, q_pe=q_pe, ckv_cache=ckv, kpe_cache=kpe)

    return {"fa3": bind}


def flash_attention(problem: Mla) -> dict[str, Bind]:
    """With vLLM's number of splits under graphs, and with the single one of its invariant mode."""
    shims.register_package("vllm")
    shims.register_package("vllm.vllm_flash_attn")
    shims.register_package("vllm.platforms", current_platform=SimpleNamespace(is_cuda=lambda: True))
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

    def bind(num_splits: int, q: Tensor, cache: Tensor, table: Tensor, length: int) -> Call:
        batch, size, heads, _ = q.shape
        steps, lengths = _extents(q, length)
        longest = problem.context_tokens
        q_v, q = q.flatten(0, 1).split(problem.latent, -1)
        v, k = cache.unsqueeze(2).split(problem.latent, -1)
        common = {"cu_seqlens_q": steps * size, "causal": True, "num_splits": num_splits}
        sizes = batch, size, longest, heads, 1, q.shape[-1], lengths
        plan = get_scheduler_metadata(*sizes, headdim_v=problem.latent, page_size=problem.page_tokens, **common)
        common |= {"max_seqlen_q": size, "max_seqlen_k": longest, "seqused_k": lengths, "block_table": table}
        common |= {"softmax_scale": problem.scale, "fa_version": 3, "scheduler_metadata": plan}
        return partial(flash_attn_varlen_func, q=q, k=k, v=v, q_v=q_v, **common)

    return {"32 splits": partial(bind, 32), "1 split": partial(bind, 1)}
