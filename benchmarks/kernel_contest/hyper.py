"""The entries for a hyper-connection's projection. No op of Lockstep's ends there, so its kernel is called directly."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.kernel_contest.problems import Bind, Call, HyperProjection


def lockstep(problem: HyperProjection) -> dict[str, Bind]:
    from lockstep.ops.cuda.hopper.hyper import slice_sums  # Needs Triton.
    from lockstep.ops.cuda.launch import Workspace

    workspace = Workspace(torch.device(problem.device))

    def project(streams: Tensor, fn: Tensor) -> Tensor:
        workspace.take()
        return slice_sums(workspace, streams, fn)[:, :, : len(fn)]

    return {"": lambda streams, fn: partial(project, streams, fn)}


def deepgemm(problem: HyperProjection) -> dict[str, Bind]:
    """It reads BF16 streams, which are half the bytes, and rounds the weights to TF32."""
    import deep_gemm

    def bind(num_splits: int, streams: Tensor, fn: Tensor) -> Call:
        x = streams.flatten(1).bfloat16()
        products = fn.new_empty(num_splits, len(x), len(fn))
        squares = fn.new_empty(num_splits, len(x))

        def call() -> Tensor:
            deep_gemm.tf32_hc_prenorm_gemm(x, fn, products, squares, num_splits=num_splits)
            return products.transpose(0, 1)

        return call

    return {f"{num_splits} splits": partial(bind, num_splits) for num_splits in (16, 64)}
