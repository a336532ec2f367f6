"""Integer products with ggml's block types, in which every rounding is spelt out.

The kernels of every SIMD level and of the GPU give exactly these bits, except that any NaN may stand for another.
Every step is in float32, rounds to nearest with ties to even, and keeps subnormals. Only `fma` is fused.
"""

import torch
from torch import Tensor

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.reference.blocks import decode_blocks
from lockstep.ops.types import Experts, Matrix

INPUT_BLOCK = 32  # Inputs that share a scale.
SEGMENT = 256  # Inputs whose terms form one chain. Chains are independent, so a GPU may share them out.
# A *span* is the weights that share a scale. It has 16 in these types, and 32 in the others.
SHORT_SPAN_TYPES = ("Q2_K", "Q3_K", "Q6_K", "IQ1_M", "IQ2_XS", "IQ2_S")
# A weight is its span's scale times an integer code. These types then add an offset, which the span shares too.
OFFSET_TYPES = ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")


def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """a * b + c for float32 values, rounded once."""
    product = a.double() * torch.as_tensor(b, dtype=torch.float32).double()
    addend = torch.as_tensor(c, dtype=torch.float32).double()
    total = product + addend
    added = total - product
    error = (product - (total - added)) + (addend - added)
    # An inexact float64 sum is given an odd last bit, so that rounding it again is as good as rounding once.
    moves = total.isfinite() & (error != 0) & (total.view(torch.int64) % 2 == 0)
    return torch.where(moves, total.nextafter(error * torch.inf), total).float()


def round_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [rows, k] from -127 to 127, and scales [rows, k / 32]. A block that is not finite has the scale NaN."""
    blocks = x.float().unflatten(1, (-1, INPUT_BLOCK))
    peaks = blocks.abs().amax(dim=2)
    scales = (peaks / torch.full_like(peaks, 127)).clamp(min=2.0**-126)
    scales = scales.masked_fill(~peaks.isfinite(), torch.nan)
    codes = (blocks / scales[:, :, None]).round().nan_to_num(0)
    return codes.flatten(1), scales


def product(x: Tensor, weight: Matrix) -> Tensor:
    """x [rows, k] times all the rows of `weight`, without its `up`."""
    span = 16 if weight.format in SHORT_SPAN_TYPES else 32
    codes, input_scales = round_inputs(x)
    scaled_codes, offsets = _parts(weight)
    total = codes.new_zeros(len(x), len(scaled_codes))
    for start in range(0, weight.k, SEGMENT):
        chain = torch.zeros_like(total)
        for first in range(start, min(start + SEGMENT, weight.k), span):
            inputs = codes[:, first : first + span]
            # Float64 holds this sum exactly, so it equals a kernel's scale * float(integer sum).
            term = (inputs.double() @ scaled_codes[:, first : first + span].double().T).float()
            if offsets is not None:
                term = fma(offsets[:, first], inputs.sum(dim=1, keepdim=True), term)
            chain = fma(term, input_scales[:, first // INPUT_BLOCK, None], chain)
        total += chain
    return total


def _parts(weight: Matrix) -> tuple[Tensor, Tensor | None]:
    """Each weight's scale times its code, and its offset. Both are exact in float32."""
    if weight.format not in OFFSET_TYPES:
        return decode_blocks(weight.data, weight.format), None
    block_type = BLOCK_TYPES[weight.format]

    def without(field: int) -> Tensor:
        blocks = weight.data.reshape(-1, block_type.block_bytes).clone()
        blocks[:, field : field + 2] = 0
        return decode_blocks(blocks, weight.format).view(-1, weight.k)

    scale_field, offset_field = block_type.scale_offsets
    return without(offset_field), without(scale_field)


def exp(x: Tensor) -> Tensor:
    """Within two ulps, but 0 below -87 and infinite above 88."""
    rounder = 1.5 * 2**23  # Adding it rounds to an integer.
    n = fma(x, 1.44269504, rounder) - rounder
    rest = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # x - n ln 2
    series = torch.full_like(x, 1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, coefficient)
    power = ((n.int() + 127) << 23).view(torch.float32)
    return (series * power).masked_fill(x < -87, 0).masked_fill(x > 88, torch.inf)


def swiglu(gate: Tensor, up: Tensor, limit: float | None = None) -> Tensor:
    if limit is not None:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    return gate / (1 + exp(-gate)) * up


def gated_product(x: Tensor, gate_up: Matrix, limit: float | None = None) -> Tensor:
    assert gate_up.up is not None
    return swiglu(product(x, gate_up), product(x, gate_up.up), limit)


def experts(
    x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, add: Tensor | None = None, limit: float | None = None
) -> Tensor:
    """For experts whose three matrices all have block types. A row's terms are added in the order of its choices."""
    terms = x.new_zeros((*ids.shape, experts.down[0].n), dtype=torch.float32)
    for expert in set(ids.flatten().tolist()) - {-1}:
        row, choice = (ids == expert).nonzero(as_tuple=True)
        terms[row, choice] = product(gated_product(x[row], experts.gate_up[expert], limit), experts.down[expert])
    total = torch.zeros_like(terms[:, 0])
    for j in range(ids.shape[1]):
        total = torch.where(ids[:, j, None] < 0, total, fma(terms[:, j], weights[:, j, None], total))
    return total if add is None else total + add.float()
