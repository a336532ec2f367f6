"""Who enters which contest. Nothing here imports PyTorch or a peer."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OURS = "Lockstep"
_SGLANG = ("sglang", "sgl_kernel", "tvm_ffi")


@dataclass(frozen=True)
class Entrant:
    name: str
    entry: str  # A function in this package, from the problem to a `Bind` for each of the entrant's modes.
    needs: tuple[str, ...] = ()  # Patterns of paths on `sys.path`.

    def lacks(self) -> list[str]:
        return [need for need in self.needs if not any(any(Path(root).glob(need)) for root in sys.path)]


@dataclass(frozen=True)
class Contest:
    title: str
    problem: str  # A class of `problems`, or of the module that it names,
    arguments: dict[str, Any]  # and what it is made from.
    entrants: tuple[Entrant, ...]


_HUMMING = Entrant("Humming", "moe.humming", ("humming", *_SGLANG))
_MXFP4_ENTRANTS = (
    Entrant(OURS, "ours.moe"),
    Entrant("Marlin", "moe.marlin", _SGLANG),
    _HUMMING,
    Entrant("triton_kernels", "moe.triton_kernels", ("triton_kernels",)),
    Entrant("FlashInfer", "moe.flashinfer", ("flashinfer", "tvm_ffi")),
)


def _mxfp4_moe(shape: str, **sizes: int) -> Contest:
    arguments = {"format": "mxfp4", "num_chosen": 6, "limit": 10.0, **sizes}
    return Contest(f"MXFP4 MoE with BF16 inputs, {shape}", "Moe", arguments, _MXFP4_ENTRANTS)


CONTESTS = {
    "mxfp4-moe": _mxfp4_moe("V4-Flash's shape", hidden=4096, inner=2048),
    "mxfp4-moe-tp4": _mxfp4_moe("V4-Flash's shape at TP4", hidden=4096, inner=512),
    "mxfp4-moe-tp8": _mxfp4_moe("V4-Pro's shape at TP8", hidden=7168, inner=384, num_experts=384),
    "fp8-moe": Contest(
        "Block-FP8 MoE, V3's shape at TP8",
        "Moe",
        {"format": "fp8", "hidden": 7168, "inner": 256, "num_chosen": 8},
        (Entrant(OURS, "ours.moe"), Entrant("SGLang Triton", "moe.sglang_triton", _SGLANG), _HUMMING),
    ),
    "bf16-gemm": Contest(
        "BF16 GEMM",
        "Gemm",
        {"fp8": False},
        (
            Entrant(OURS, "ours.gemm"),
            Entrant("cuBLAS", "gemm.cublas"),
            Entrant("DeepGEMM", "gemm.deepgemm_bf16", ("deep_gemm",)),
        ),
    ),
    "fp8-gemm": Contest(
        "Block-FP8 GEMM",
        "Gemm",
        {"fp8": True},
        (Entrant(OURS, "ours.gemm"), Entrant("DeepGEMM", "gemm.deepgemm_fp8", ("deep_gemm", *_SGLANG))),
    ),
    "hyper": Contest(
        "The projection of a hyper-connection",
        "HyperProjection",
        {},
        (Entrant(OURS, "hyper.lockstep"), Entrant("DeepGEMM", "hyper.deepgemm", ("deep_gemm",))),
    ),
    "indexer": Contest(
        "The indexer's FP8 scores over 32,768 positions",
        "indexer.Scores",
        {},
        (Entrant(OURS, "indexer.lockstep"), Entrant("DeepGEMM", "indexer.deepgemm", ("deep_gemm",))),
    ),
    "grouped-prefill": Contest(
        "Grouped-query attention of a whole prompt",
        "grouped.Prefill",
        {},
        (
            Entrant(OURS, "grouped.lockstep"),
            Entrant("FlashAttention-3", "grouped.flash_attention", ("vllm/vllm_flash_attn/_vllm_fa3_C*",)),
            Entrant("cuDNN", "grouped.cudnn"),
        ),
    ),
    "mla": Contest(
        "MLA decoding over 4,096 positions",
        "Mla",
        {},
        (
            Entrant(OURS, "ours.mla"),
            Entrant("FlashMLA", "mla.flashmla", ("vllm/_flashmla_C*",)),
            Entrant("FlashInfer", "mla.flashinfer", ("flashinfer", "tvm_ffi")),
            Entrant("FlashAttention-3", "mla.flash_attention", ("vllm/vllm_flash_attn/_vllm_fa3_C*",)),
        ),
    ),
    "sparse-attention": Contest(
        "V4's attention to a window of 128 and 512 selected entries",
        "SparseAttention",
        {},
        (Entrant(OURS, "ours.sparse_attention"), Entrant("FlashMLA", "sparse.flashmla", ("vllm/_flashmla_C*",))),
    ),
}
