"""The peers' dense products."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.kernel_contest import shims
from benchmarks.kernel_contest.problems import BLOCK, Bind, Call, Gemm


def cublas(problem: Gemm) -> dict[str, Bind]:
    return {"": lambda x, weight, _: partial(torch.mm, x, weight.T)}


def deepgemm_bf16(problem: Gemm) -> dict[str, Bind]:
    import deep_gemm

    deep_gemm.use_deterministic_algorithms(True)  # Otherwise it hands BF16 to cuBLAS.

    def product(x: Tensor, weight: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(weight))
        deep_gemm.bf16_gemm_nt(x, weight, out)
        return out

    def bind(x: Tensor, weight: Tensor, scales: None) -> Call:
        return partial(product, x, weight)

    return {"": bind}


def deepgemm_fp8(problem: Gemm) -> dict[str, Bind]:
    """It takes FP8 inputs. In a server SGLang's kernel makes them, while Lockstep's `linear` takes BF16."""
    shims.sglang()
    import deep_gemm
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8

    def bind(timed: bool, x: Tensor, weight: Tensor, scales: Tensor) -> Call:
        quantize = partial(sglang_per_token_group_quant_fp8, x, BLOCK, column_major_scales=True, scale_tma_aligned=True)
        quantized = quantize()
        out = x.new_empty(len(x), len(weight))

        def call() -> Tensor:
            deep_gemm.fp8_gemm_nt(quantize() if timed else quantized, (weight, scales), out)
            return out

        return call

    return {"quantising timed": partial(bind, True), "inputs already FP8": partial(bind, False)}
