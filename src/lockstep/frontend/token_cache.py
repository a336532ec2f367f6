"""Tokenising a prompt piece by piece, and remembering the pieces, so that a conversation's next turn costs little."""

import asyncio
import hashlib
import math
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from lockstep.chat.tokenizer import Segment, Text, to_utf8
from lockstep.frontend.text import TextModel

_ENTRY_BYTES = 256  # Beside its ids: the key, the array's header and the links.
_CHARS_PER_CALL = 1 << 16
_CHARS_PER_PIECE = 64  # What a piece costs however short it is, as the characters that take as long.


class TokenCache:
    """Keeps the most recently used pieces, up to `capacity_bytes`. It holds their hashes, and not their text.

    The salt is part of each key. How fast a request is tokenised therefore says nothing about another salt's text.
    """

    def __init__(self, text: TextModel, capacity_bytes: int) -> None:
        self._text = text
        self._capacity_bytes = capacity_bytes
        self._num_bytes = 0
        self._entries: OrderedDict[bytes, array[int]] = OrderedDict()
        self._lock = threading.Lock()
        # Prompts share these objects, so that a token takes 8 bytes and not 40.
        self._numbers = list(range(text.tokenizer.size if text.optional_tokenizer else 0))

    async def encode(self, segments: Iterable[Segment], salt: str, max_tokens: float = math.inf) -> list[int]:
        """`Tokenizer.encode_segments`, as short calls on a thread. Other requests' calls run between them.

        It may stop early once it has more than `max_tokens` ids.
        """
        pieces = self._text.tokenizer.pieces(segments)
        ids: list[int] = []
        while len(ids) <= max_tokens and await asyncio.to_thread(self._encode_some, pieces, salt, ids):
            pass
        return ids

    def encode_blocking(self, segments: Iterable[Segment], salt: str, max_tokens: float = math.inf) -> list[int]:
        """`encode`, for a caller that is on a thread already."""
        pieces = self._text.tokenizer.pieces(segments)
        ids: list[int] = []
        while len(ids) <= max_tokens and self._encode_some(pieces, salt, ids):
            pass
        return ids

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._num_bytes = 0

    def _encode_some(self, pieces: Iterator[Segment], salt: str, ids: list[int]) -> bool:
        """Extend `ids` by the next pieces. Returns whether there may be more."""
        num_chars = 0
        for piece in pieces:
            if isinstance(piece, int):
                ids.append(piece)
            else:
                ids += map(self._numbers.__getitem__, self._ids_of(piece, salt))
                num_chars += len(piece.text)
            num_chars += _CHARS_PER_PIECE
            if num_chars >= _CHARS_PER_CALL:
                return True
        return False

    def _ids_of(self, piece: Text, salt: str) -> "array[int]":
        hasher = hashlib.sha256(ascii((salt, piece.mode)).encode())
        hasher.update(to_utf8(piece.text))
        key = hasher.digest()
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        ids = array("I", self._text.tokenizer.encode_piece(piece))
        with self._lock:
            if key not in self._entries:  # Another thread may have been faster.
                self._entries[key] = ids
                self._num_bytes += _size_of(ids)
            while self._num_bytes > self._capacity_bytes:
                _, oldest = self._entries.popitem(last=False)
                self._num_bytes -= _size_of(oldest)
        return ids


def _size_of(ids: "array[int]") -> int:
    return _ENTRY_BYTES + ids.itemsize * len(ids)
