"""JSON that is too long to build at once, such as millions of logprobs.

A handler puts a `LongList` where a reply has a list. Its items are then made, encoded and sent a few at a time, so the
reply never exists as a whole, and other requests run in between.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar, cast

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from lockstep.frontend.turns import Turns

S = TypeVar("S")
T = TypeVar("T")

_CHUNK_BYTES = 1 << 16
_PART_ENTRIES = 1024
_HOLE = b"\0"  # No JSON holds this byte.


class LongList:
    """A JSON array. `entries_per_item` says about how many numbers or logprobs each item has.

    It can be encoded once, unless it is `kept`. A kept list can grow and be encoded again, and encodes each item once.
    """

    def __init__(self, entries_per_item: int = 1, *, kept: bool = False) -> None:
        self._items_per_part = max(_PART_ENTRIES // max(entries_per_item, 1), 1)
        self._unencoded: deque[Iterator[object]] = deque()
        self._encoded = bytearray() if kept else None

    def extend(self, items: Iterable[object]) -> None:
        """`items` is read only when the list is encoded."""
        self._unencoded.append(iter(items))

    def parts(self) -> Iterator[bytes]:
        yield b"["
        separator = b""
        if self._encoded:
            separator = b","
            for start in range(0, len(self._encoded), _CHUNK_BYTES):
                yield bytes(self._encoded[start : start + _CHUNK_BYTES])
        while self._unencoded:
            items = self._unencoded.popleft()
            while batch := list(islice(items, self._items_per_part)):
                part = separator + msgspec.json.encode(batch)[1:-1]
                separator = b","
                if self._encoded is not None:
                    self._encoded += part
                yield part
        yield b"]"


def long_list(items: Iterable[T], entries_per_item: int = 1) -> list[T]:
    """A `LongList` of `items`, under the type that it has in JSON. It is good for nothing but to be encoded."""
    result = LongList(entries_per_item)
    result.extend(items)
    return cast(list[T], result)


def mapped_list(convert: Callable[[S], T], items: Sequence[S], entries_per_item: int = 1) -> list[T]:
    """`long_list(map(convert, items))`, for a list that several events hold. It is converted again for each."""
    return cast(list[T], _MappedList(convert, items, entries_per_item))


def long_text(parts: Iterable[bytes]) -> str:
    """A JSON string that is made part by part as it is sent. The parts must need no escaping."""
    return cast(str, _LongText(parts))


def encode(value: object, prefix: bytes = b"", suffix: bytes = b"") -> bytes | Iterator[bytes]:
    """The JSON of `value` between `prefix` and `suffix`. If it has a `LongList`, it comes in chunks."""
    long_lists: list[LongList] = []

    def leave_hole(unknown: Any) -> msgspec.Raw:
        if not isinstance(unknown, LongList):
            raise NotImplementedError(f"cannot encode a {type(unknown).__name__} as JSON")
        long_lists.append(unknown)
        return msgspec.Raw(_HOLE)

    outline = prefix + msgspec.json.encode(value, enc_hook=leave_hole) + suffix
    return _joined(_filled(outline, long_lists)) if long_lists else outline


async def in_turns(chunks: Iterator[bytes], turns: Turns) -> AsyncIterator[bytes]:
    """The chunks of `encode`. Only the first is made without waiting for a turn, and it is often the only one."""
    chunk = next(chunks)
    while len(chunk) >= _CHUNK_BYTES:
        yield chunk
        chunk = await turns.call(lambda: next(chunks))
    yield chunk


def long_json_response(value: object, turns: Turns) -> Response:
    """A response that is longer than one chunk has no Content-Length."""
    encoded = encode(value)
    if isinstance(encoded, bytes):
        return Response(encoded, media_type="application/json")
    first = next(encoded)
    if len(first) < _CHUNK_BYTES:
        return Response(first, media_type="application/json")
    return _ChunkedResponse(in_turns(chain([first], encoded), turns), media_type="application/json")


class _MappedList(LongList):
    def __init__(self, convert: Callable[[Any], object], items: Sequence[object], entries_per_item: int) -> None:
        super().__init__(entries_per_item)
        self._convert = convert
        self._items = items

    def parts(self) -> Iterator[bytes]:
        self.extend(map(self._convert, self._items))
        return super().parts()


class _LongText(LongList):
    def __init__(self, parts: Iterable[bytes]) -> None:
        super().__init__()
        self._parts = parts

    def parts(self) -> Iterator[bytes]:
        return chain([b'"'], self._parts, [b'"'])


class _ChunkedResponse(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # The endpoint is the one that listens for a hang-up.


def _filled(outline: bytes, long_lists: list[LongList]) -> Iterator[bytes]:
    first, *rest = outline.split(_HOLE)
    yield first
    for items, following in zip(long_lists, rest, strict=True):
        yield from items.parts()
        yield following


def _joined(parts: Iterator[bytes]) -> Iterator[bytes]:
    """Every chunk but the last has at least `_CHUNK_BYTES`. The last has fewer, and may be empty."""
    chunk = bytearray()
    for part in parts:
        chunk += part
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
