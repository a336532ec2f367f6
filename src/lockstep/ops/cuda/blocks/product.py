"""The product of a tile of block-type weights with a tile of inputs, by one of three methods.

The two integer methods give the bits of ops/reference/integer.py. Its integer sums are exact in any order, so the
methods need to agree only on the float steps: a chain over each segment of 256 inputs, then the chains in order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.cuda.blocks.decoders import decode
from lockstep.ops.cuda.blocks.exact import PART, load_factors
from lockstep.ops.cuda.blocks.words import add_products, unpack
from lockstep.ops.cuda.primitives import dot
from lockstep.ops.cuda.product import check_packed
from lockstep.ops.reference.integer import OFFSET_TYPES, SEGMENT, SHORT_SPAN_TYPES
from lockstep.ops.types import Matrix

_CHAIN = tl.constexpr(SEGMENT // PART.value)  # The parts of a segment.
_WORDS = tl.constexpr(PART.value // 4)  # The words of a part.


class BlockForm(NamedTuple):
    """What a kernel knows of a matrix besides its address. It may be dense, as the gate or the up of a mixed pair."""

    n: int
    num_parts: int  # In a row.
    row_elements: int  # Of `Matrix.data`.
    format: tl.constexpr
    block_parts: tl.constexpr
    block_bytes: tl.constexpr
    has_short_spans: tl.constexpr  # Each half of a part has a scale of its own.
    has_offsets: tl.constexpr

    @classmethod
    def of(cls, matrix: Matrix) -> "BlockForm":
        check_packed(matrix)
        block_type = BLOCK_TYPES.get(matrix.format)
        return cls(
            n=matrix.n,
            num_parts=matrix.k // PART.value,
            row_elements=matrix.data.shape[1],
            format=tl.constexpr(matrix.format),
            block_parts=tl.constexpr(block_type and block_type.block_values // PART.value),
            block_bytes=tl.constexpr(block_type and block_type.block_bytes),
            has_short_spans=tl.constexpr(matrix.format in SHORT_SPAN_TYPES),
            has_offsets=tl.constexpr(matrix.format in OFFSET_TYPES),
        )


@triton.jit
def _term(form, decoded, products, inputs):
    """A span's share of an output, before the inputs' scale, from its integer sums of products and of inputs."""
    _, scale, offset = decoded
    term = scale * products.to(tl.float32)
    if form.has_offsets:
        term = tl.fma(offset, inputs.to(tl.float32), term)
    return term


@triton.jit
def _part_terms(form, first, second, first_products, second_products, first_inputs, second_inputs):
    """The terms of a part's one or two spans. `first` and `second` were decoded in its two halves."""
    if form.has_short_spans:
        terms = [_term(form, first, first_products, first_inputs), _term(form, second, second_products, second_inputs)]
    else:
        terms = [_term(form, first, first_products + second_products, first_inputs + second_inputs)]
    return terms


@triton.jit
def _from_lane(values, lanes):
    return tl.gather(values, tl.zeros(values.shape, tl.int32) + lanes, 0)


@triton.jit
def _half_products(decoded, quads, HALF: tl.constexpr):
    """The sum of 16 products. `quads` points at the part's inputs, eight in each int64."""
    total = tl.zeros(quads.shape, tl.int32)
    for i in tl.static_range(2 * HALF, 2 * HALF + 2):
        inputs = tl.load(quads + i)
        total = add_products(decoded[2 * i][0], inputs.to(tl.int32), total)
        total = add_products(decoded[2 * i + 1][0], (inputs >> 32).to(tl.int32), total)
    return total


@triton.jit
def _by_lanes(form, table, rows, codes, factors, starts, num_live):
    """For few inputs. Adjacent threads, a feature's *lanes*, decode adjacent parts of its row, once for all inputs.

    Lanes pass their terms to one another, so each can follow every chain. Lane j keeps the total for input j.
    """
    LANES: tl.constexpr = starts.shape[0]
    # Triton gives adjacent threads to the first axis of a scattered load, so with lanes there nothing changes layout.
    zeros = tl.zeros((LANES, rows.shape[0]), tl.int32)
    lanes = zeros + tl.arange(0, LANES)[:, None]
    first_parts = zeros + (starts // PART).to(tl.int32)[:, None]
    totals = zeros.to(tl.float32)
    for step in range(0, form.num_parts, LANES):
        inside = step + lanes < form.num_parts
        parts = tl.minimum(step + lanes, form.num_parts - 1)
        decoded = [decode(form, table, rows[None, :], parts, word) for word in (0, 1, 2, 3, 4, 5, 6, 7)]

        for column in range(num_live):
            cells = (_from_lane(first_parts, column) + parts).to(tl.int64)
            quads = codes.to(tl.pointer_type(tl.int64)) + 4 * cells
            input_scales, first_inputs, second_inputs = load_factors(factors, cells)
            terms = _part_terms(
                form, decoded[0], decoded[4], _half_products(decoded, quads, 0), _half_products(decoded, quads, 1),
                first_inputs, second_inputs,
            )  # fmt: skip
            input_scales = tl.where(inside, input_scales, 0.0)  # Beyond the row, a chain takes steps of 0 * 0.
            chains = zeros.to(tl.float32)
            for link in tl.static_range(_CHAIN):
                sources = lanes // _CHAIN * _CHAIN + link
                scale = _from_lane(input_scales, sources)
                for span in tl.static_range(len(terms)):
                    chains = tl.fma(_from_lane(tl.where(inside, terms[span], 0.0), sources), scale, chains)
            sums = totals
            for first_lane in tl.static_range(0, LANES, _CHAIN):
                sums += _from_lane(chains, first_lane)
            totals = tl.where(lanes == column, sums, totals)
    return totals.trans()


@triton.jit
def _on_tensor_cores(form, table, rows, codes, factors, starts):
    """For many inputs: an int8 matrix instruction for each span."""
    words = tl.arange(0, _WORDS)[None, :]
    total = tl.zeros((rows.shape[0], starts.shape[0]), tl.float32)
    for first_part in range(0, form.num_parts, _CHAIN):
        chain = tl.zeros_like(total)
        # Loads depend on other loads here, so a pipeline would wait for all of its stages at every step.
        for part in tl.range(first_part, tl.minimum(first_part + _CHAIN, form.num_parts), num_stages=1):
            weights = decode(form, table, rows[:, None], part, words)[0]
            inputs = tl.load(codes + starts[None, :] + part * PART + tl.arange(0, PART)[:, None])
            if form.has_short_spans:  # The instruction is 32 deep.
                first_products = tl.dot(unpack(tl.where(words < 4, weights, 0)), inputs, out_dtype=tl.int32)
                second_products = tl.dot(unpack(tl.where(words < 4, 0, weights)), inputs, out_dtype=tl.int32)
            else:
                first_products = tl.dot(unpack(weights), inputs, out_dtype=tl.int32)
                second_products = 0
            input_scales, first_inputs, second_inputs = load_factors(factors, (starts // PART + part)[None, :])
            terms = _part_terms(
                form, decode(form, table, rows[:, None], part, 0), decode(form, table, rows[:, None], part, 4),
                first_products, second_products, first_inputs, second_inputs,
            )  # fmt: skip
            for span in tl.static_range(len(terms)):
                chain = tl.fma(terms[span], input_scales, chain)
        total += chain
    return total


@triton.jit
def float_weights(form, table, rows, parts):
    """Float32 [len(rows), 32] with ggml's bits. `rows` is a column of addresses, and `parts` broadcasts to it."""
    if form.format == "dense":
        weights = tl.load(rows + parts * PART + tl.arange(0, PART)[None, :]).to(tl.float32)
    else:
        places = tl.arange(0, PART)[None, :]
        codes, scale, offset = decode(form, table, rows, parts, places // 4)
        weights = scale * (codes >> places % 4 * 8).to(tl.int8).to(tl.float32)
        if form.has_offsets:
            weights += offset
    return weights


@triton.jit
def _in_floats(form, table, rows, x, starts):
    """For inputs that are not rounded: one chain in rising order."""
    total = tl.zeros((rows.shape[0], starts.shape[0]), tl.float32)
    for part in range(form.num_parts):
        inputs = tl.load(x + starts[None, :] + part * PART + tl.arange(0, PART)[:, None])
        total = dot(float_weights(form, table, rows[:, None], part).to(inputs.dtype), inputs, total)
    return total


@triton.jit
def product(data, table, form, features, x, factors, starts, num_live, METHOD: tl.constexpr):
    """Float32 [features, inputs]. Each input starts at x + starts, and only the first `num_live` need a result."""
    rows = data + features.to(tl.int64) * form.row_elements
    if METHOD == "lanes":
        total = _by_lanes(form, table, rows, x, factors, starts, num_live)
    elif METHOD == "tensor cores":
        total = _on_tensor_cores(form, table, rows, x, factors, starts)
    else:
        total = _in_floats(form, table, rows, x, starts)
    return total
