"""The life of a server: listen, load, serve, drain, exit."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import uvicorn

from lockstep.cluster.process import WorkerHandle
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.text import FrontendSettings
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.server.app import build_app, endpoints
from lockstep.server.connections import TICK_SECONDS, Connection
from lockstep.server.service import ServerSettings, Service
from lockstep.system import sockets
from lockstep.system.clock import RunningClock

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # Longer than clients' and proxies', so that they are the ones to close an idle connection.
_LAST_WRITES_SECONDS = 5
_POLL_SECONDS = 0.05
_FAILED_LINGER_SECONDS = 1  # In which health checks get a 503 rather than a refused connection.
_REPORT_SECONDS = 10

logger = logging.getLogger(__name__)


def serve(
    settings: Settings, frontend_settings: FrontendSettings, server_settings: ServerSettings, worker: WorkerHandle
) -> None:
    """Returns after SIGTERM or SIGINT. Raises if the engine cannot start, or dies."""
    with listen(server_settings) as listener:  # Before the load, so that a port in use fails at once.
        server_settings = replace(server_settings, port=listener.getsockname()[1])
        name = server_settings.served_model_name or settings.model_path
        serve_on(listener, Service(Frontend(settings, frontend_settings, worker), server_settings, name))


def serve_on(listener: socket.socket, service: Service) -> None:
    sockets.allow_many()
    asyncio.run(_serve(service, listener))


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            build_app(service, endpoints(with_metrics=service.settings.enable_metrics)),
            http=Connection,
            ws="none",
            lifespan="off",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
            log_config=None,
            log_level=service.settings.log_level_http,
            server_header=False,
        )
        super().__init__(config)

    @property
    def connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))

    @property
    def num_owed_replies(self) -> int:
        return sum(connection.owes_reply for connection in self.connections)

    async def main_loop(self) -> None:
        await _race(super().main_loop(), self._enforce_deadlines())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Aborted requests get a moment to send their last events. Then every connection is closed."""
        clock = RunningClock(TICK_SECONDS)
        while self.num_owed_replies and not self.force_exit and clock.read() < _LAST_WRITES_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
        if self.num_owed_replies:
            logger.warning("cutting off %d replies that their clients have not read", self.num_owed_replies)
        for connection in self.connections:
            connection.transport.abort()
        await super().shutdown(sockets)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would stop listening at once, and health checks must be answered while requests drain.

    async def _enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for connection in self.connections:
                connection.tick()


async def _serve(service: Service, listener: socket.socket) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    http = HttpServer(service)
    listening = asyncio.create_task(http.serve([listener]))
    try:
        await _race(_run_engine(service), _drain_on_signal(service, http, signals))
    finally:
        service.phase = "stopping"
        await service.frontend.close()
        http.should_exit = True
        await listening


async def _run_engine(service: Service) -> None:
    frontend = service.frontend
    url = _url(service.settings)
    logger.info("loading %s; %s answers 503 until then", service.model_name, url)
    await frontend.start()
    gc.freeze()  # Collections need not walk what start-up left behind.
    service.phase = "serving"
    dialect = frontend.text.optional_dialect
    if dialect:
        chosen = dialect.selection
        logger.info("reasoning parser: %s, tool-call parser: %s", chosen.reasoning_parser, chosen.tool_call_parser)
    else:
        logger.warning("no tokenizer: /generate takes input_ids and returns output_ids, and text is refused")
    logger.info("The server is fired up and ready to roll! %s", url)  # SGLang's words: start-up scripts wait for them.
    reporting = asyncio.create_task(_log_progress(frontend))
    try:
        error = await frontend.wait_failed()
    finally:
        reporting.cancel()
    service.phase = "stopping"
    await asyncio.sleep(_FAILED_LINGER_SECONDS)
    raise error


async def _drain_on_signal(service: Service, http: HttpServer, signals: asyncio.Queue[None]) -> None:
    await signals.get()
    if service.phase == "serving":
        service.phase = "draining"
        logger.info("draining %d open requests; a second signal aborts them", service.frontend.num_admitted)
        clock = RunningClock(TICK_SECONDS)
        while http.num_owed_replies and signals.empty() and service.phase == "draining":
            if clock.read() >= service.settings.drain_timeout:
                logger.warning("--drain-timeout has passed: ending %d unfinished replies", http.num_owed_replies)
                break
            await asyncio.sleep(_POLL_SECONDS)
    if service.phase == "stopping":  # The engine has died, and the exit status must say so.
        raise await service.frontend.wait_failed()


async def _race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run until one of them returns or raises."""
    done, pending = await asyncio.wait(map(asyncio.create_task, coroutines), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()


async def _log_progress(frontend: Frontend) -> None:
    while True:
        await asyncio.sleep(_REPORT_SECONDS)
        if frontend.is_busy:
            stats = frontend.stats
            length = frontend.totals.acceptance.tokens_per_pass
            logger.info(
                "%d running, %d waiting, %d pool tokens in use, %.0f tokens/s%s",
                stats.num_running,
                stats.num_waiting,
                stats.used_tokens,
                frontend.totals.tokens_per_second,
                f", accept length {length:.2f}" if length else "",
            )


def _url(settings: ServerSettings) -> str:
    is_ipv6 = ":" in settings.host
    host = f"[{settings.host}]" if is_ipv6 else settings.host
    return f"http://{host}:{settings.port}"


def listen(settings: ServerSettings) -> socket.socket:
    try:
        listener = sockets.listening(settings.host, settings.port, _BACKLOG)
    except OSError as error:
        raise SettingsError(f"cannot listen on --host {settings.host} --port {settings.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener
