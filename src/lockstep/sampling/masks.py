"""Sets of tokens, in the form in which the `sample` op reads them."""

import math
from collections.abc import Iterable

Mask = bytes  # Token t is bit t % 8 of byte t // 8, which in little-endian words is bit t % 32 of word t // 32.

WORD_BYTES = 4


def num_words(vocab_size: int) -> int:
    return math.ceil(vocab_size / (8 * WORD_BYTES))


def mask_of(tokens: Iterable[int], vocab_size: int) -> Mask:
    mask = bytearray(WORD_BYTES * num_words(vocab_size))
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return bytes(mask)


def allows(mask: Mask | None, token: int) -> bool:
    """None allows every token."""
    return mask is None or bool(mask[token // 8] & (1 << token % 8))
