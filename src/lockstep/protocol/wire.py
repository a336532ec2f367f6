"""What the engine's processes say to each other: length-prefixed MessagePack, data only."""

from collections.abc import Iterator
from types import UnionType
from typing import Generic, Self, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lockstep.protocol import errors
from lockstep.protocol.errors import EngineError, LockstepError
from lockstep.protocol.messages import EngineInfo, EngineStats, Request, Update
from lockstep.protocol.rollouts import RolloutOperation, ServingState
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
    watchdog_seconds: float


class Submit(_Message, frozen=True):
    """One prompt with all its choices, so that its tokens are sent and held once."""

    request: Request  # The first choice.
    other_ids: list[str] = []  # Of the choices after it, which differ only in their ids and in `Sampling.choice`.
    group: str | None = None  # The same for all prompts of one client request. None is a group of its own.

    def choices(self) -> list[Request]:
        """They share one list of tokens."""
        first = self.request
        requests = [first]
        for choice, id in enumerate(self.other_ids, start=first.sampling.choice + 1):
            requests.append(replace(first, id=id, sampling=replace(first.sampling, choice=choice)))
        return requests


class Abort(_Message, frozen=True):
    id: str


class Ping(_Message, frozen=True):
    """Succeeds on any rank that is not stuck."""


class FlushCache(_Message, frozen=True):
    """Empties the prefix cache on the device and the host. It fails while requests are running."""


class ClearStorage(_Message, frozen=True):
    """Empties the prefix cache on the disk. It fails if there is none."""


Operation = Ping | FlushCache | ClearStorage | RolloutOperation


class Call(_Message, frozen=True):
    """The operation is carried out between two steps, and answered by a `Reply` with the same id."""

    id: int
    operation: Operation


class Reply(_Message, frozen=True):
    """Rank 0 answers the front end for all ranks, and adds its statistics."""

    id: int
    ok: bool
    stats: EngineStats | None = None
    error: "Failed | None" = None  # Why a `RolloutOperation` failed.


class Changed(_Message, frozen=True):
    """Updates that follow it are of the weights that it names."""

    state: ServingState


class Heartbeat(_Message, frozen=True):
    """A rank's report on itself, once a second while it starts or updates its weights."""

    has_progressed: bool  # Since the last heartbeat.
    location: str = ""  # The function of Lockstep's that it is in.
    num_collectives: int = 0  # That it has entered so far.
    is_connecting: bool = False


class Ready(_Message, frozen=True):
    info: EngineInfo
    stats: EngineStats


class Stepped(_Message, frozen=True):
    """Sent after every step, with or without updates, so that silence means that the worker is stuck."""

    updates: list[Update]
    stats: EngineStats
    seconds: float = 0.0  # How long the step took.


class Failed(_Message, frozen=True):
    """The error with which a process or an operation ends."""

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


Command = Start | Submit | Abort | Call  # From the front end to the worker.
Report = Heartbeat | Ready | Stepped | Changed | Reply | Failed  # And back.

M = TypeVar("M")


class FrameError(ConnectionError):
    """The other end does not speak this protocol."""


def pack(message: Struct) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return len(payload).to_bytes(_HEADER_BYTES) + payload


class Unpacker(Generic[M]):
    """Turns a byte stream, cut anywhere, back into messages of the given kinds."""

    def __init__(self, kinds: UnionType | type[M], max_message_bytes: int = 1 << 32) -> None:
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(kinds)
        self._max_message_bytes = max_message_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        self._buffer += data
        while len(self._buffer) >= _HEADER_BYTES:
            size = int.from_bytes(self._buffer[:_HEADER_BYTES])
            if size > self._max_message_bytes:
                raise FrameError(f"a message of {size} bytes is too long")
            end = _HEADER_BYTES + size
            if len(self._buffer) < end:
                return
            payload = self._buffer[_HEADER_BYTES:end]
            del self._buffer[:end]
            yield self._decode(payload)

    def _decode(self, payload: bytearray) -> M:
        try:
            return self._decoder.decode(payload)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FrameError(f"a message is malformed: {error}") from error
