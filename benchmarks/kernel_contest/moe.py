"""The peers' MoE layers. Each call sorts by expert, runs both products and the SwiGLU, and sums."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.kernel_contest import shims
from benchmarks.kernel_contest.problems import BF16, BLOCK, Bind, Call, Moe
from lockstep.bench.ceilings import Burst

_MOST_FLASHINFER_TACTICS = 1024  # A tactic is its number for a choice of tiles. Those that do not exist are refused.


def _module(**tensors: Tensor) -> Any:
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return module


def _timed_whole(layer: Callable[..., Tensor], *settings: Any) -> Bind:
    """Nothing is prepared outside the timed call."""

    def bind(*inputs: Tensor) -> Call:
        return partial(layer, *settings, *inputs)

    return bind


def marlin(problem: Moe) -> dict[str, Bind]:
    shims.sglang()
    from sgl_kernel.scalar_type import scalar_types
    from sglang.kernels.ops.moe.moe_wna16_marlin import _jit_moe_wna16_marlin_module as build
    from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import fused_marlin_moe
    from sglang.srt.layers.quantization.marlin_utils_fp4 import prepare_moe_mxfp4_layer_for_marlin

    torch.cuda.init()
    with ThreadPoolExecutor() as pool:  # Its two modules take a minute each to compile.
        for second in (False, True):
            pool.submit(build, BF16, scalar_types.float4_e2m1f.id, False, False, True, second, True)
        names = "w13_weight", "w13_weight_scale", "w2_weight", "w2_weight_scale"
        held = _module(**dict(zip(names, problem.stacked(), strict=True)))
        prepare_moe_mxfp4_layer_for_marlin(held)
        torch.cuda.empty_cache()
    matrices = held.w13_weight, held.w2_weight, held.w13_weight_scale, held.w2_weight_scale
    # The locks are reused, which favours Marlin: SGLang zeroes new ones for each call.
    fused = partial(fused_marlin_moe, workspace=held.workspace, num_bits=4, clamp_limit=problem.limit)
    return {"": _timed_whole(lambda x, ids, weights: fused(x, *matrices, weights, weights, ids))}


def humming(problem: Moe) -> dict[str, Bind]:
    """Its indexed layout, with SGLang's sort, activation and sum."""
    shims.sglang()
    from humming.layer import HummingMethod
    from sglang.kernels.ops.activation.activation import silu_and_mul, silu_and_mul_with_activation_rounding
    from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum
    from sglang.srt.layers.moe.fused_moe_triton import moe_align_block_size

    held = _humming_weights(problem)

    @cache
    def tile(name: str, num_pairs: int, invariant: bool) -> tuple[int, dict[str, str]]:
        """Only the default tile for this size, since Humming compiles every one that it is given."""
        compute = {"gemm_type": "indexed", "use_batch_invariant": invariant}
        tiles = HummingMethod.get_default_tuning_configs(held, sublayer_name=name, **compute)
        sizes = [size * problem.num_chosen for size in (1, *problem.sizes)]
        used = [entry for entry in tiles if any(entry[0] < size <= entry[1] for size in sizes)]
        height = next(config["block_shape"][0] for low, high, config in used if low < num_pairs <= high)
        return height, {"compute_config": json.dumps(compute), "tuning_config": json.dumps(used), "sublayer_name": name}

    def layer(invariant: bool, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        num_pairs = ids.numel()
        sort = cache(lambda height: moe_align_block_size(ids, height, problem.num_experts, ignore_invalid_expert=True))

        def product(name: str, inputs: Tensor, n: int, top_k: int) -> Tensor:
            height, configs = tile(name, num_pairs, invariant)
            out = x.new_empty(num_pairs, n)
            order = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), sort(height), strict=True))
            HummingMethod.forward_layer(held, inputs, out, valid_shape_m=num_pairs, top_k=top_k, **configs, **order)
            return out

        gate_up = product("w13", x, 2 * problem.inner, problem.num_chosen)
        gated = x.new_empty(num_pairs, problem.inner)
        if problem.limit:
            silu_and_mul_with_activation_rounding(gate_up, gated, clamp_limit=problem.limit)
        else:
            silu_and_mul(gate_up, gated)
        return moe_fused_mul_sum(product("w2", gated, problem.hidden, 1).view(*ids.shape, -1), weights, topk_ids=ids)

    return {"": _timed_whole(layer, False), "invariant mode": _timed_whole(layer, True)}


def _humming_weights(problem: Moe) -> Any:
    from humming.layer import HummingInputSchema, HummingMethod
    from humming.ops import get_stream_k_locks_numel
    from humming.schema import BaseWeightSchema

    held = _module(anchor=torch.zeros(1, device="cuda"))
    parts = problem.stacked()
    held.locks = torch.zeros(get_stream_k_locks_numel(0), dtype=torch.int32, device="cuda")
    config: dict[str, Any] = {"quant_method": problem.format}
    rounding: dict[str, Any] = {}
    scale_name = "weight_scale"
    count = problem.num_experts
    if problem.format == "fp8":
        config["weight_block_size"] = [BLOCK, BLOCK]
        scale_name = "weight_scale_inv"
        rounding = {"a_dtype": "float8e4m3", "input_quant_mode": "dynamic_group"}
        rounding |= {"input_scale_group_size": BLOCK, "input_scale_dtype": "float32"}
    for name, heights, k in (("w13", [problem.inner] * 2, problem.hidden), ("w2", [problem.hidden], problem.inner)):
        shapes = {"shape_n_stacks": heights, "shape_k_stacks": [k], "num_experts": count, "param_dtype": BF16}
        tensors = {"weight": parts.pop(0), scale_name: parts.pop(0)}
        schema, tensors = BaseWeightSchema.from_config(config).convert_humming(tensors=tensors, **shapes)
        inputs, _ = HummingInputSchema(**rounding).convert_humming(tensors={}, **shapes)
        sizes = sum(heights), k, schema, inputs, count, 256, 128  # The last two pad n and k.
        HummingMethod.prepare_layer_meta(held, *sizes, torch_dtype=BF16, sublayer_name=name, tensors=tensors)
        for key, tensor in tensors.items():
            HummingMethod.may_set_param(held, f"{name}_{key}", tensor)
        HummingMethod.transform_humming_layer(held, sublayer_name=name)
    return held


def flashinfer(problem: Moe) -> dict[str, Bind]:
    """Its CUTLASS kernels, called as SGLang does, with the fastest tiles for each size."""
    from flashinfer import fused_moe

    assert problem.limit is not None
    pack_codes = fused_moe.interleave_moe_weights_for_sm90_mixed_gemm
    pack_scales = fused_moe.interleave_moe_scales_for_sm90_mixed_gemm
    gate_up, gate_up_scales, down, down_scales = problem.stacked()
    # FlashInfer wants the up projection before the gate.
    gate_up = pack_codes(gate_up.roll(problem.inner, 1))
    gate_up_scales = pack_scales(gate_up_scales.roll(problem.inner, 1))
    down = pack_codes(down)
    down_scales = pack_scales(down_scales)
    layer = partial(
        fused_moe.cutlass_fused_moe,
        fc1_expert_weights=gate_up,
        fc2_expert_weights=down,
        output_dtype=BF16,
        quant_scales=[gate_up_scales.view(torch.int32), down_scales.view(torch.int32)],
        swiglu_limit=torch.full((problem.num_experts,), problem.limit, device=problem.device),
        use_w4_group_scaling=True,
    )

    def call(tactics: list[int], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty_like(x)
        layer(x, ids, weights, output=out, profile_ids=tactics)
        return out

    fastest = _fastest_tactics(call, problem)
    return {"": lambda x, ids, weights: partial(call, fastest[len(x)], x, ids, weights)}


def _fastest_tactics(call: Callable[..., Tensor], problem: Moe) -> dict[int, list[int]]:
    """For each size, FlashInfer's tiles for the two products. Every one that it accepts is timed on real routing."""
    inputs = {size: problem.tokens(size) for size in problem.sizes}
    fastest = {size: [-1, -1] for size in problem.sizes}  # Its defaults.
    for product in range(2):
        least_seconds = dict.fromkeys(problem.sizes, math.inf)
        for tactic in range(_MOST_FLASHINFER_TACTICS):
            with suppress(RuntimeError):  # It refuses the other product's, and those that do not suit the shape.
                for size in problem.sizes:
                    tactics = list(fastest[size])
                    tactics[product] = tactic
                    seconds = Burst([partial(call, tactics, *inputs[size])]).seconds(0)
                    if seconds < least_seconds[size]:
                        least_seconds[size] = seconds
                        fastest[size] = tactics
    if any(-1 in tactics for tactics in fastest.values()):
        raise RuntimeError("FlashInfer accepted no tiles for one of the products")
    return fastest


@triton.jit
def _clamped_swiglu(pairs, limit):
    gate, up = tl.split(tl.reshape(pairs.to(tl.float32), (pairs.shape[0], pairs.shape[1] // 2, 2)))
    gate = tl.minimum(gate, limit)
    return gate * tl.sigmoid(gate) * tl.clamp(up, -limit, limit)


def triton_kernels(problem: Moe) -> dict[str, Bind]:
    """Its routing tables are built outside the timed call, which saves it from 2 to 20 microseconds."""
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
    from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
    from triton_kernels.routing import routing_torch
    from triton_kernels.tensor import FP4, Storage, wrap_torch_tensor
    from triton_kernels.tensor import Tensor as Swizzled
    from triton_kernels.tensor_details import layout

    def swizzled(stack: Tensor, form: Any, dtype: Any = None) -> Any:
        """A few experts at a time: all at once takes tens of gigabytes."""
        whole = wrap_torch_tensor(stack.mT, dtype=dtype)
        kind, options = form
        parts = [kind(some.shape, **options).swizzle_data(some) for some in stack.mT.split(4)]
        data = torch.cat([part.mT for part in parts]).mT if parts[0].stride(-2) == 1 else torch.cat(parts)
        return Swizzled(Storage(data, kind(stack.mT.shape, **options)), dtype=whole.dtype, shape=whole.shape)

    update_opt_flags_constraints({"split_k": 1})  # As vLLM sets it on Hopper.
    codes = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scales = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    parts = problem.stacked()
    parts[:2] = [torch.stack(part.chunk(2, 1), 2).flatten(1, 2) for part in parts[:2]]  # Gate and up rows alternate.
    gate_up = swizzled(parts.pop(0), codes, FP4)
    first = PrecisionConfig(weight_scale=swizzled(parts.pop(0), scales))
    down = swizzled(parts.pop(0), codes, FP4)
    second = PrecisionConfig(weight_scale=swizzled(parts.pop(0), scales))
    swiglu = FusedActivation(FnSpecs("clamped_swiglu", _clamped_swiglu, ("limit",)), (problem.limit,), 2)

    def bind(x: Tensor, ids: Tensor, weights: Tensor) -> Call:
        logits = weights.new_zeros(len(x), problem.num_experts).scatter_(1, ids.long(), weights.log())
        route, gather, scatter = routing_torch(logits, problem.num_chosen, expt_indx=ids)
        up = partial(matmul_ogs, x, gate_up, None, route, gather, precision_config=first, fused_activation=swiglu)
        return lambda: matmul_ogs(
            up(), down, None, route, scatter_indx=scatter, precision_config=second, gammas=route.gate_scal
        )

    return {"sort untimed": bind}


def sglang_triton(problem: Moe) -> dict[str, Bind]:
    """SGLang ships no H100 tiles for this shape, so besides its defaults it gets its H200 table for 257 experts."""
    switch = shims.sglang()
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config

    gate_up, gate_up_scales, down, down_scales = problem.stacked()
    folder = tempfile.TemporaryDirectory()
    card = torch.cuda.get_device_name().replace(" ", "_")
    for name in ("default", "h200"):
        tables = Path(folder.name, name, "configs", f"triton_{triton.__version__.replace('.', '_')}")
        tables.mkdir(parents=True)
    for path in Path(fused_moe.__file__).parent.glob("configs/triton_3_5_1/E=257,N=256,device_name=NVIDIA_H200,*"):
        shutil.copy(path, tables / path.name.replace("E=257", "E=256").replace("NVIDIA_H200", card))

    def layer(tiles: str, deterministic: bool, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        os.environ["SGLANG_MOE_CONFIG_DIR"] = str(Path(folder.name, tiles))
        switch.enable_deterministic_inference = deterministic
        fused_moe_triton_config.get_moe_configs.cache_clear()
        fp8 = {"use_fp8_w8a8": True, "w1_scale": gate_up_scales, "w2_scale": down_scales, "block_shape": [BLOCK, BLOCK]}
        return fused_moe.fused_experts_impl(x, gate_up, down, weights, ids, filter_expert=False, **fp8)

    return {
        "default tiles": _timed_whole(layer, "default", False),
        "H200 tiles": _timed_whole(layer, "h200", False),
        "deterministic": _timed_whole(layer, "default", True),
    }
