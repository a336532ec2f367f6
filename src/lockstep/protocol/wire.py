"""What the front end and the worker say to each other: length-prefixed MessagePack, data only."""

from collections.abc import Iterator
from types import UnionType
from typing import Generic, Self, TypeVar

import msgspec
from msgspec import Struct

from lockstep.protocol import errors
from lockstep.protocol.errors import EngineError, LockstepError
from lockstep.protocol.messages import EngineInfo, EngineStats, Request, Update
from lockstep.protocol.settings import Settings

_HEADER_BYTES = 4
# When a rank is lost, collectives fail on all the others. They wait this long, so that the cause is reported first.
CAUSE_SECONDS = 1.0


class _Message(Struct, frozen=True, tag=True):
    pass


class Start(_Message, frozen=True):
    """The first command. Answered by `Ready` or `Failed`."""

    settings: Settings
    log_level: int


class Submit(_Message, frozen=True):
    request: Request


class Abort(_Message, frozen=True):
    id: str


class Ping(_Message, frozen=True):
    """Answered by `Answer`, between steps."""


class FlushCache(_Message, frozen=True):
    """Answered by `Answer`, which says whether the cache was flushed."""


class Ready(_Message, frozen=True):
    info: EngineInfo
    stats: EngineStats


class Stepped(_Message, frozen=True):
    """Sent after every step, with or without updates, so that silence means that the worker is stuck."""

    updates: list[Update]
    stats: EngineStats
    seconds: float = 0.0  # How long the step took.


class Answer(_Message, frozen=True):
    """Answers come in the order of their questions."""

    ok: bool
    stats: EngineStats


class Failed(_Message, frozen=True):
    """The worker's last words."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        text = " ".join(str(error).split())
        if isinstance(error, LockstepError):
            known = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
            return cls(known.__name__, text)
        return cls(EngineError.__name__, f"the engine failed: {type(error).__name__}: {text}")

    def error(self) -> LockstepError:
        kind: type[LockstepError] = getattr(errors, self.kind)
        return kind(self.message)


Command = Start | Submit | Abort | Ping | FlushCache
Report = Ready | Stepped | Answer | Failed

M = TypeVar("M", Command, Report)


def pack(message: Struct) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return len(payload).to_bytes(_HEADER_BYTES) + payload


class Unpacker(Generic[M]):
    """Turns a byte stream, cut anywhere, back into messages."""

    def __init__(self, kinds: UnionType) -> None:
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(kinds)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        self._buffer += data
        while len(self._buffer) >= (end := _HEADER_BYTES + int.from_bytes(self._buffer[:_HEADER_BYTES])):
            payload = self._buffer[_HEADER_BYTES:end]
            del self._buffer[:end]
            yield self._decoder.decode(payload)
