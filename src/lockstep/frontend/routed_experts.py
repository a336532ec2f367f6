"""The experts that a reply's positions chose, and SGLang's encoding of them."""

import base64
import math
from collections.abc import Iterator

BYTES_PER_EXPERT = 2  # Until they are sent.

_PART_BYTES = 3 << 13  # A multiple of 3, so that no part but the last has base64's padding.


class RoutedExperts:
    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape  # Of one position: the model's layers, and the experts that a layer chooses.
        self.packed = bytearray()  # Little-endian int16.

    def add(self, packed: bytes) -> None:
        self.packed += packed

    def cut_to(self, num_positions: int) -> bool:
        """Drop the later positions, such as those past a stop string. False if there are fewer."""
        num_bytes = num_positions * math.prod(self.shape) * BYTES_PER_EXPERT
        del self.packed[num_bytes:]
        return len(self.packed) == num_bytes

    def base64_parts(self) -> Iterator[bytes]:
        """The base64 of the experts as little-endian int32, a little at a time."""
        for start in range(0, len(self.packed), _PART_BYTES):
            narrow = self.packed[start : start + _PART_BYTES]
            wide = bytearray(2 * len(narrow))
            wide[0::4] = narrow[0::2]
            wide[1::4] = narrow[1::2]
            yield base64.b64encode(wide)
