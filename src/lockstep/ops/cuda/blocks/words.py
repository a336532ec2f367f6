"""Integer work on *words*: int32s that each hold four bytes, the first byte lowest."""

import triton
import triton.language as tl
from triton.language.target_info import current_target

from lockstep.ops.cuda.primitives import INTERPRETED

ONES = tl.constexpr(0x01010101)
_TOP_BITS = tl.constexpr(0x80808080 - 2**32)


@triton.constexpr_function
def _on_nvidia():
    return not INTERPRETED and current_target().backend == "cuda"


@triton.jit
def load_byte(address):
    return tl.load(address).to(tl.int32)


@triton.jit
def load_short(address):
    """Two bytes at an even address, without a sign."""
    return tl.load(address.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def load_half(address):
    """The float32 value of a float16 at an even address."""
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def load_word(field, index):
    """Word `index` of a field at any address, cut from two aligned loads. Adjacent words share one of them.

    Each load includes a byte of the field or the byte before it, so the field must not be the first of its block.
    """
    skew = ((field.to(tl.int64) - 1) & 3) + 1
    aligned = (field - skew).to(tl.pointer_type(tl.uint32))
    low = tl.load(aligned + index).to(tl.int64)
    high = tl.load(aligned + (index + 1)).to(tl.int64)
    return ((high << 32 | low) >> 8 * skew).to(tl.int32)


@triton.jit
def load_leading_word(field, index):
    """As `load_word`, for a field at an even address that may be the first of its block."""
    return load_short(field + 4 * index) | load_short(field + 4 * index + 2) << 16


@triton.jit
def byte_of(word, index):
    return word >> 8 * index & 255


@triton.jit
def signed_byte_of(word, index):
    return word << 24 - 8 * index >> 24


@triton.jit
def spread_bits(bits):
    """The four lowest bits, one in each byte."""
    return (bits & 15) * 0x00204081 & ONES


@triton.jit
def subtract(word, AMOUNT: tl.constexpr):
    """Signed bytes: each of the word's, which are below 128, less `AMOUNT`. None borrows from its neighbour."""
    return (word + (128 - AMOUNT) * ONES) ^ _TOP_BITS


@triton.jit
def negate(word, bits):
    """Negate byte i where bit i is set. No byte may be 0, which would carry."""
    ones = spread_bits(bits)
    return (word ^ ones * 255) + ones


@triton.jit
def _pick_bytes(low, high, places):
    """Byte i is the one of the eight in `low` and `high` that nibble i of `places` names."""
    if _on_nvidia():
        arguments = low, high, places
        picked = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1)
    else:
        picked = tl.zeros_like(places)
        for i in tl.static_range(4):
            place = places >> 4 * i & 7
            picked |= byte_of(tl.where(place < 4, low, high), place & 3) << 8 * i
    return picked


@triton.jit
def look_up(word, table):
    """Each byte, which is below 16, replaced by that one of the 16 bytes at `table`."""
    pairs = word | word >> 4
    places = pairs & 0xFF | pairs >> 8 & 0xFF00
    low = _pick_bytes(tl.load(table), tl.load(table + 1), places & 0x7777)
    high = _pick_bytes(tl.load(table + 2), tl.load(table + 3), places & 0x7777)
    return _pick_bytes(low, high, places >> 1 & 0x4444 | 0x3210)


@triton.jit
def add_products(a, b, total):
    """`total` plus the four products of the words' signed bytes."""
    if _on_nvidia():
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    else:
        for i in tl.static_range(4):
            total += signed_byte_of(a, i) * signed_byte_of(b, i)
    return total


@triton.jit
def unpack(words):
    """Int8 [rows, 4 * columns] from words [rows, columns]."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(words.shape[0], 4 * words.shape[1])
