"""Decoding through HTTP, with this process as the server's worker so that its steps can be profiled.

The front end and the clients each have a process, as in a deployment.
"""

import select
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import msgspec

from lockstep.bench.http_clients import ClientJob
from lockstep.bench.steps import GROUP, NUM_SETTLING_STEPS, Load, Step, StepTiming, batch_too_large
from lockstep.cluster.process import socket_pair
from lockstep.engine.control import Control
from lockstep.engine.core import Core
from lockstep.engine.worker import Link
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError
from lockstep.protocol.messages import Update
from lockstep.system.processes import child_environment

_IDLE_SECONDS = 0.002
_SPARE_TOKENS = 2048  # The engine runs on while a client that has fallen behind catches up.


class HttpDriver:
    """Offers what `DirectDriver` does."""

    def __init__(self, stack: ExitStack, core: Core, front_end: Sequence[str]) -> None:
        """`front_end` is Python's arguments for a server that takes its worker's socket as standard input.

        It prints its URL. The processes end with `stack`.
        """

        def spawn(arguments: Sequence[str], stdin: int, stdout: int) -> subprocess.Popen[bytes]:
            environment = child_environment()
            process = subprocess.Popen([sys.executable, *arguments], 0, stdin=stdin, stdout=stdout, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        ours, theirs = socket_pair()
        self._core = core
        self._link = Link(stack.enter_context(ours))
        self._client = spawn(["-m", "lockstep.bench.http_clients"], subprocess.PIPE, subprocess.PIPE)
        with theirs:
            server = spawn(front_end, theirs.fileno(), subprocess.PIPE)
        assert server.stdout
        self._url = server.stdout.readline().decode().strip()
        if not self._url:
            raise EngineError("the HTTP front end did not start")
        self._link.send(wire.Ready(core.info, core.stats()))

    @contextmanager
    def decoding(self, load: Load) -> Iterator[Step]:
        core = self._core
        link = self._link
        control = Control(core, link.send)
        client = self._client
        assert client.stdin
        answers = client.stdout
        assert answers
        requests = load.requests(core)
        max_new_tokens = min(
            requests[0].sampling.max_new_tokens + _SPARE_TOKENS, core.info.max_request_tokens - load.prompt_tokens
        )
        core.flush_cache()
        job = msgspec.json.encode(ClientJob(self._url, requests, max_new_tokens, NUM_SETTLING_STEPS, load.num_steps))
        with open(client.stdin.fileno(), "wb", closefd=False) as pipe:
            pipe.write(job + b"\n")

        def serve_one_step() -> Sequence[Update]:
            for command in link.receive(block=False):
                if isinstance(command, wire.Submit):  # HTTP has no field for the depth.
                    request = msgspec.structs.replace(command.request, depth=load.depth)
                    command = msgspec.structs.replace(command, request=request, group=GROUP)
                control.handle(command)
            if not core.busy:
                time.sleep(_IDLE_SECONDS)
                return []
            return control.advance()

        def has_answered() -> bool:
            if core.busy:
                return False
            readable, _, _ = select.select([answers], [], [], 0)
            return bool(readable)

        while True:
            updates = serve_one_step()
            if len(updates) >= load.batch_size:
                break
            if has_answered() or any(update.finish or update.num_retractions for update in updates):
                raise batch_too_large(load)
        yield serve_one_step
        while not has_answered():
            if any(update.num_retractions for update in serve_one_step()):
                raise batch_too_large(load)
        answer = answers.readline()
        if not answer:
            raise EngineError("the HTTP clients failed")
        self._seconds = float(answer)

    def time(self, load: Load) -> StepTiming:
        """The mean step, as the clients see it."""
        with self.decoding(load) as serve_one_step:
            num_drafts = sum(update.num_drafts for _ in range(load.num_steps) for update in serve_one_step())
        return StepTiming(self._seconds, 1 + num_drafts / (load.batch_size * load.num_steps))
