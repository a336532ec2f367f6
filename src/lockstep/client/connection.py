"""JSON and event streams over HTTP, with every failure turned into a `ServerError`."""

import asyncio
import json
import random
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp
import msgspec

from lockstep.client.errors import ServerError
from lockstep.system import sockets

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60
_READY_POLL_SECONDS = 0.05
_KEEP_ALIVE_SECONDS = 2  # Under uvicorn's 5, so that no request is sent down a connection that is being closed.
_SHOWN_CHARS = 300


@dataclass(frozen=True, kw_only=True)
class Address:
    url: str  # Without `/v1`.
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None  # By default the first that the server lists.
    timeout_seconds: float = 6 * 3600
    ready_timeout_seconds: float | None = 0  # None waits for as long as the server says that it is starting.
    keep_alive: bool = True


class ServedModel(msgspec.Struct, frozen=True, kw_only=True):
    """What a server says of itself. Only Lockstep and SGLang say more than the model's name and length."""

    model: str
    owner: str | None = None
    max_tokens: int | None = None
    fingerprint: str | None = None
    speculation: str | None = None

    @property
    def speaks_sglang(self) -> bool:
        return self.owner in ("lockstep", "sglang")


class _Model(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _ServerInfo(msgspec.Struct):
    system_fingerprint: str | None = None
    speculative_algorithm: str | None = None
    speculative_num_steps: int | None = None


class Connection:
    served: ServedModel

    def __init__(self, address: Address, session: aiohttp.ClientSession) -> None:
        self.address = address
        self._session = session

    async def fetch(self, path: str, kind: type[T], body: object = None) -> T:
        """GET, or with a body POST."""
        async with self._response(path, body) as response:
            return _decode(path, await response.read(), kind)

    async def command(self, path: str) -> None:
        async with self._response(path, {}) as response:
            await response.read()

    async def events(self, path: str, kind: type[T], body: object) -> AsyncGenerator[T, None]:
        async with self._response(path, body) as response:
            pending = b""
            async for data in response.content.iter_any():
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    event = line.removeprefix(b"data:").strip()
                    if line.startswith(b"data:") and event != b"[DONE]":
                        yield _decode(path, event, kind)

    @asynccontextmanager
    async def _response(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.address.url + path
        method = "GET" if body is None else "POST"
        data = None if body is None else aiohttp.BytesPayload(msgspec.json.encode(body))
        try:
            async with self._session.request(method, url, data=data) as response:
                if response.status >= 300:
                    raise _refusal(path, response, await response.read())
                yield response
        except aiohttp.ClientConnectorError as error:
            raise ServerError(f"cannot connect to {self.address.url}: {error.strerror or error}") from error
        except TimeoutError as error:
            raise ServerError(f"{path}: {str(error) or 'no whole reply within --timeout'}") from error
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"{path}: the connection broke: {error}") from error


@asynccontextmanager
async def connect(address: Address, num_retries: int = 1) -> AsyncIterator[Connection]:
    sockets.allow_many()
    headers = {"Content-Type": "application/json"}
    if address.api_key:
        headers["Authorization"] = f"Bearer {address.api_key}"
    if address.keep_alive:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
    else:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=address.timeout_seconds, sock_connect=60)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
        connection = Connection(address, session)
        connection.served = await _describe_when_ready(connection, num_retries)
        yield connection


async def with_retries(attempt: Callable[[], Awaitable[T]], num_retries: int) -> T:
    """Repeat `attempt` after failures that may pass, with pauses that double."""
    for number in range(num_retries):
        try:
            return await attempt()
        except ServerError as error:
            if not error.is_transient:
                raise
            pause = max(_FIRST_PAUSE_SECONDS * 2 ** min(number, 8), error.retry_after_seconds)
            await asyncio.sleep(min(pause, _LONGEST_PAUSE_SECONDS) * random.uniform(1, 1.5))
    return await attempt()


async def _describe_when_ready(connection: Connection, num_retries: int) -> ServedModel:
    address = connection.address
    began = time.monotonic()
    has_announced = False
    while True:
        try:
            return await with_retries(lambda: _describe(connection), num_retries)
        except ServerError as error:
            if address.ready_timeout_seconds is None:
                should_wait = error.is_starting
            else:
                should_wait = error.is_transient and time.monotonic() - began < address.ready_timeout_seconds
            if not should_wait:
                raise
            if error.is_starting and not has_announced:
                print(f"Waiting for {address.url}, which is starting", file=sys.stderr)
                has_announced = True
        await asyncio.sleep(_READY_POLL_SECONDS)


async def _describe(connection: Connection) -> ServedModel:
    wanted = connection.address.model
    try:
        models = (await connection.fetch("/v1/models", _Models)).data
    except ServerError as error:
        if error.status != 404:
            raise
        models = []
    if not models:
        if not wanted:
            raise ServerError(f"{connection.address.url}/v1/models lists no model: check the URL, or give --model", 404)
        return ServedModel(model=wanted)
    listed = next((model for model in models if model.id == wanted), models[0])
    served = ServedModel(model=wanted or listed.id, owner=listed.owned_by, max_tokens=listed.max_model_len)
    if not served.speaks_sglang:
        return served
    try:
        info = await connection.fetch("/get_server_info", _ServerInfo)
    except ServerError as error:
        if error.is_transient:
            raise
        return served  # A gateway may pass `/v1` alone.
    speculation = None
    if info.speculative_algorithm:
        speculation = f"{info.speculative_algorithm}, depth {info.speculative_num_steps}"
    return msgspec.structs.replace(served, fingerprint=info.system_fingerprint, speculation=speculation)


def _decode(path: str, data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ServerError(f"{path}: unexpected reply ({error}): {_message(data)}") from error


def _refusal(path: str, response: aiohttp.ClientResponse, data: bytes) -> ServerError:
    hint = "; check --api-key" if response.status in (401, 403) else ""
    pause = response.headers.get("Retry-After", "")
    message = f"{path}: HTTP {response.status}: {_message(data)}{hint}"
    return ServerError(message, response.status, int(pause) if pause.isdecimal() else 0)


def _message(data: bytes) -> str:
    """The text of an error, in whichever shape servers give it, on one line that is safe to print."""
    value: Any = data.decode(errors="replace")
    with suppress(ValueError):
        value = json.loads(value)
    for key in ("error", "message", "detail"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    shown = "".join(char if char.isprintable() else " " for char in str(value)[:_SHOWN_CHARS])
    return " ".join(shown.split())
