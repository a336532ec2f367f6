"""One decoder for each block type. Every weight is scale * code + offset, with a code that fits in a signed byte.

A *part* is 32 consecutive weights of a row, so a block has one part or eight. A decoder is given the address of a
block, a part of it and a word of that part, from 0 to 7. It returns the word's four codes, and their float32 scale
and offset, both exact. Decoders work element by element, so their arguments may have any shapes that broadcast.
"""

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.blocks.words import (
    ONES,
    byte_of,
    load_byte,
    load_half,
    load_leading_word,
    load_short,
    load_word,
    look_up,
    negate,
    signed_byte_of,
    spread_bits,
    subtract,
)


@cache
def table_of(block_type: str, device: torch.device) -> Tensor | None:
    """The words that the type's decoder looks up. `pack` makes the first call, since a recording cannot upload."""
    if not block_type.startswith(("IQ", "MXFP4")):
        return None
    from gguf import quants  # Slow to import, and safetensors do not need it.

    reference = getattr(quants, "IQ4_NL" if block_type == "IQ4_XS" else block_type)
    reference.init_grid()
    values = np.array(reference.kvalues) if reference.grid is None else reference.grid
    if block_type.startswith("IQ1"):  # -1, 0 and 1 become eighths above -1.
        values = 8 * (values + 1)
    return torch.from_numpy(values.astype(np.int8).reshape(-1).view(np.int32)).to(device)


# Blocks of 32


@triton.jit
def _nibbles(field, word):
    """Sixteen bytes hold a part's first half in their low nibbles, and its second half in their high ones."""
    return load_word(field, word % 4) >> word // 4 * 4 & 15 * ONES


@triton.jit
def _five_bits(field, word):
    """A word of fifth bits, and then the nibbles."""
    return _nibbles(field + 4, word) | spread_bits(load_word(field, 0) >> 4 * word) << 4


@triton.jit
def _q4_0(block, word):
    return subtract(_nibbles(block + 2, word), 8), load_half(block), 0.0


@triton.jit
def _q4_1(block, word):
    return _nibbles(block + 4, word), load_half(block), load_half(block + 2)


@triton.jit
def _q5_0(block, word):
    return subtract(_five_bits(block + 2, word), 16), load_half(block), 0.0


@triton.jit
def _q5_1(block, word):
    return _five_bits(block + 4, word), load_half(block), load_half(block + 2)


@triton.jit
def _q8_0(block, word):
    return load_word(block + 2, word), load_half(block), 0.0


@triton.jit
def _iq4_nl(block, word, table):
    return look_up(_nibbles(block + 2, word), table), load_half(block), 0.0


@triton.jit
def _mxfp4(block, word, table):
    """The table's values are doubled, so the scale is 2^(exponent - 128). The two smallest are subnormal."""
    exponent = load_byte(block)
    bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return look_up(_nibbles(block + 1, word), table), bits.to(tl.float32, bitcast=True), 0.0


# The K types


@triton.jit
def _two_bits(field, part, word):
    """Each 32 bytes hold two bits of four parts."""
    return load_word(field + part // 4 * 32, word) >> part % 4 * 2 & 3 * ONES


@triton.jit
def _q2_k(block, part, word):
    factors = load_byte(block + 2 * part + word // 4)
    scale = load_half(block + 80) * (factors & 15)
    return _two_bits(block + 16, part, word), scale, load_half(block + 82) * (factors >> 4) * -1.0


@triton.jit
def _q3_k(block, part, word):
    third_bits = load_leading_word(block, word) >> part & ONES
    span = 2 * part + word // 4
    low = load_byte(block + 96 + span % 8) >> span // 8 * 4 & 15
    high = load_byte(block + 104 + span % 4) >> span // 4 * 2 & 3
    scale = load_half(block + 108) * ((high << 4 | low) - 32)
    return subtract(_two_bits(block + 32, part, word) | third_bits << 2, 4), scale, 0.0


@triton.jit
def _q4_k(block, part, word, NIBBLES_AT: tl.constexpr = 16):
    """Scales and offsets have six bits. Those of the last four parts lie in what the first four leave over."""
    scale_bits = load_byte(block + 4 + part % 4)
    offset_bits = load_byte(block + 8 + part % 4)
    low_bits = load_byte(block + 12 + part % 4)
    scale = tl.where(part < 4, scale_bits & 63, scale_bits >> 6 << 4 | low_bits & 15)
    offset = tl.where(part < 4, offset_bits & 63, offset_bits >> 6 << 4 | low_bits >> 4)
    codes = load_word(block + NIBBLES_AT + part // 2 * 32, word) >> part % 2 * 4 & 15 * ONES
    return codes, load_half(block) * scale, load_half(block + 2) * offset * -1.0


@triton.jit
def _q5_k(block, part, word):
    nibbles, scale, offset = _q4_k(block, part, word, 48)
    fifth_bits = load_word(block + 16, word) >> part & ONES
    return nibbles | fifth_bits << 4, scale, offset


@triton.jit
def _q6_k(block, part, word):
    nibbles = load_leading_word(block + part // 4 * 64 + part % 2 * 32, word) >> part % 4 // 2 * 4 & 15 * ONES
    scale = load_half(block + 208) * signed_byte_of(load_byte(block + 192 + 2 * part + word // 4), 0)
    return subtract(nibbles | _two_bits(block + 128, part, word) << 4, 32), scale, 0.0


# The IQ types. IQ1 and IQ2 look up eight weights at a time, an *octet*, and IQ3 four.


@triton.jit
def _odd_scale(base, level, UNIT: tl.constexpr):
    return base * (2 * level + 1) * UNIT


@triton.jit
def _with_parity(bits):
    """The signs of an octet: seven stored ones, and an eighth that makes the number of negative weights even."""
    seven = bits & 127
    return seven | (0x6996 >> ((seven ^ seven >> 4) & 15) & 1) << 7


@triton.jit
def _signed_half_octet(table, entry, signs, word):
    return negate(tl.load(table + 2 * entry + word % 2), signs >> word % 2 * 4)


@triton.jit
def _iq2_xxs(block, part, word, table):
    octet = word // 2
    entries = load_word(block + 2 + 8 * part, 0)
    signs_and_level = load_word(block + 2 + 8 * part, 1)
    codes = _signed_half_octet(table, byte_of(entries, octet), _with_parity(signs_and_level >> 7 * octet), word)
    return codes, _odd_scale(load_half(block), signs_and_level >> 28 & 15, 0.125), 0.0


@triton.jit
def _iq2_xs(block, part, word, table):
    bits = load_short(block + 2 + 8 * part + word // 2 * 2)
    level = load_byte(block + 66 + part) >> word // 4 * 4 & 15
    codes = _signed_half_octet(table, bits & 511, _with_parity(bits >> 9), word)
    return codes, _odd_scale(load_half(block), level, 0.125), 0.0


@triton.jit
def _iq2_s(block, part, word, table):
    octet = word // 2
    entry = byte_of(load_word(block + 2, part), octet) | (load_byte(block + 66 + part) >> 2 * octet & 3) << 8
    signs = byte_of(load_word(block + 34, part), octet)
    level = load_byte(block + 74 + part) >> word // 4 * 4 & 15
    return _signed_half_octet(table, entry, signs, word), _odd_scale(load_half(block), level, 0.125), 0.0


@triton.jit
def _iq3_xxs(block, part, word, table):
    entry = byte_of(load_word(block + 2 + 8 * part, word // 4), word % 4)
    signs_and_level = load_word(block + 66, part)
    signs = _with_parity(signs_and_level >> word // 2 * 7) >> word % 2 * 4
    return negate(tl.load(table + entry), signs), _odd_scale(load_half(block), signs_and_level >> 28 & 15, 0.25), 0.0


@triton.jit
def _iq3_s(block, part, word, table):
    ninth_bit = load_byte(block + 66 + part) >> word & 1
    entry = byte_of(load_word(block + 2 + 8 * part, word // 4), word % 4) | ninth_bit << 8
    signs = load_word(block + 74, part) >> 4 * word
    level = load_byte(block + 106 + part // 2) >> part % 2 * 4 & 15
    return negate(tl.load(table + entry), signs), _odd_scale(load_half(block), level, 1.0), 0.0


@triton.jit
def _shifted_half_octet(table, entry, is_lowered, word):
    """In eighths: -1, 0 or 1, and then an eighth less or more."""
    return subtract(tl.load(table + 2 * entry + word % 2) + (1 - is_lowered) * (2 * ONES), 9)


@triton.jit
def _iq1_s(block, part, word, table):
    octet = word // 2
    bits = load_short(block + 34 + 2 * part)
    entry = byte_of(load_word(block + 2, part), octet) | (bits >> 3 * octet & 7) << 8
    return _shifted_half_octet(table, entry, bits >> 15, word), _odd_scale(load_half(block), bits >> 12 & 7, 0.125), 0.0


@triton.jit
def _iq1_m(block, part, word, table):
    """The block's float16 is spread over the top nibbles of the four shorts that hold its levels."""
    octet = word // 2
    bits = load_short(block + 32 + 2 * part) >> 4 * octet
    entry = byte_of(load_leading_word(block, part), octet) | (bits & 7) << 8
    level = load_short(block + 48 + part // 2 * 2) >> (part % 2 * 2 + word // 4) * 3 & 7
    base = load_short(block + 48) >> 12
    for i in tl.static_range(1, 4):
        base |= load_short(block + 48 + 2 * i) >> 12 << 4 * i
    scale = _odd_scale(base.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32), level, 0.125)
    return _shifted_half_octet(table, entry, bits >> 3 & 1, word), scale, 0.0


@triton.jit
def _iq4_xs(block, part, word, table):
    low = load_byte(block + 4 + part // 2) >> part % 2 * 4 & 15
    high = load_short(block + 2) >> 2 * part & 3
    return look_up(_nibbles(block + 8 + 16 * part, word), table), load_half(block) * ((high << 4 | low) - 32), 0.0


@triton.jit
def decode(form, table, row, part_of_row, word):
    """The codes, scale and offset of a word of the row at the address `row`. `form` is the matrix's `BlockForm`."""
    TYPE: tl.constexpr = form.format
    num_blocks_before = part_of_row // form.block_parts
    block = row + num_blocks_before * form.block_bytes
    part = part_of_row - num_blocks_before * form.block_parts
    if TYPE == "Q4_0":
        decoded = _q4_0(block, word)
    elif TYPE == "Q4_1":
        decoded = _q4_1(block, word)
    elif TYPE == "Q5_0":
        decoded = _q5_0(block, word)
    elif TYPE == "Q5_1":
        decoded = _q5_1(block, word)
    elif TYPE == "Q8_0":
        decoded = _q8_0(block, word)
    elif TYPE == "IQ4_NL":
        decoded = _iq4_nl(block, word, table)
    elif TYPE == "MXFP4":
        decoded = _mxfp4(block, word, table)
    elif TYPE == "Q2_K":
        decoded = _q2_k(block, part, word)
    elif TYPE == "Q3_K":
        decoded = _q3_k(block, part, word)
    elif TYPE == "Q4_K":
        decoded = _q4_k(block, part, word)
    elif TYPE == "Q5_K":
        decoded = _q5_k(block, part, word)
    elif TYPE == "Q6_K":
        decoded = _q6_k(block, part, word)
    elif TYPE == "IQ1_S":
        decoded = _iq1_s(block, part, word, table)
    elif TYPE == "IQ1_M":
        decoded = _iq1_m(block, part, word, table)
    elif TYPE == "IQ2_XXS":
        decoded = _iq2_xxs(block, part, word, table)
    elif TYPE == "IQ2_XS":
        decoded = _iq2_xs(block, part, word, table)
    elif TYPE == "IQ2_S":
        decoded = _iq2_s(block, part, word, table)
    elif TYPE == "IQ3_XXS":
        decoded = _iq3_xxs(block, part, word, table)
    elif TYPE == "IQ3_S":
        decoded = _iq3_s(block, part, word, table)
    else:
        tl.static_assert(TYPE == "IQ4_XS")
        decoded = _iq4_xs(block, part, word, table)
    return decoded
