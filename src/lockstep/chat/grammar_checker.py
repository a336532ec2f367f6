"""Compiling clients' grammars in child processes that can be lost: `python -m lockstep.chat.grammar_checker EOS_ID...`.

llguidance recurses and allocates without bound on some grammars, such as a chain of 10,000 rules, and takes its process
with it. Only a grammar that has compiled here, on a smaller stack, reaches the step loop.

A child reads a line with the size of tokenizer.json, then the file's bytes, and answers "ready". From then on it
answers each JSON line `[kind, text]` with a JSON line `[grammar, problem]`.
"""

import asyncio
import json
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

from lockstep.chat.grammar import GrammarCompiler
from lockstep.protocol.errors import EngineError, LockstepError, RequestError
from lockstep.system.processes import child_environment

MAX_COMPILE_SECONDS = 3  # Of processor time.

_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # A quarter of the usual.
_NUM_PROCESSES = 4
_CACHED_GRAMMARS = 64


class GrammarChecker:
    """A pool of checking processes, each started when it is first needed."""

    def __init__(self, tokenizer_json: bytes, eos_ids: Sequence[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._command = [sys.executable, "-P", "-m", __name__, *map(str, eos_ids)]
        # Threads of its own, so that costly grammars cannot hold up requests that have none.
        self._threads = ThreadPoolExecutor(_NUM_PROCESSES, "lockstep-grammar")
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # By thread.
        self._check_cached = lru_cache(_CACHED_GRAMMARS)(self._check)

    async def compile(self, kind: str, text: str) -> str:
        """`GrammarCompiler.compile`, at no risk to this process."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._check_cached, kind, text)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()
        self._threads.shutdown()
        for process in self._processes.values():
            _dispose(process)

    def _check(self, kind: str, text: str) -> str:
        process = self._process_of_this_thread()
        answer = _exchange(process, json.dumps([kind, text]).encode() + b"\n")
        if not answer:
            raise _error_of_exit(process.wait(), kind)
        source, problem = json.loads(answer)
        if problem:
            raise RequestError(problem)
        return str(source)

    def _process_of_this_thread(self) -> subprocess.Popen[bytes]:
        thread = threading.get_ident()
        process = self._processes.get(thread)
        if process is not None:
            if process.poll() is None:
                return process
            _dispose(process)
        process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=child_environment()
        )
        self._processes[thread] = process
        if not _exchange(process, b"%d\n" % len(self._tokenizer_json) + self._tokenizer_json):
            raise EngineError("the grammar checker could not start; the log has the cause")
        return process


def _exchange(process: subprocess.Popen[bytes], message: bytes) -> bytes:
    """The line that the process answers, which is empty if it has died."""
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.write(message)
        process.stdin.flush()
    return process.stdout.readline()


def _error_of_exit(status: int, kind: str) -> LockstepError:
    if status == -signal.SIGKILL:  # A grammar that exhausts the process's own limits ends it in other ways.
        return EngineError(f"the process that was compiling the {kind} was killed")
    cost = f"{MAX_COMPILE_SECONDS} s" if status == -signal.SIGPROF else "the stack or memory allowed"
    return RequestError(f"{kind} is too complex: compiling it takes more than {cost}")


def _dispose(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # Closes the pipes and waits.
        process.kill()


def _answer_until_hang_up(compiler: GrammarCompiler) -> None:
    print("ready", flush=True)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)  # Nothing handles it, so it ends the process.
        try:
            answer = [compiler.compile(*json.loads(line)), ""]
        except RequestError as error:
            answer = ["", str(error)]
        print(json.dumps(answer), flush=True)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # As in the worker: the front end decides when to stop.
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is lower already, or this is macOS.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    num_bytes = int(sys.stdin.buffer.readline())
    tokenizer_json = sys.stdin.buffer.read(num_bytes).decode()
    compiler = GrammarCompiler(tokenizer_json, eos_ids=[int(argument) for argument in sys.argv[1:]])
    threading.stack_size(_STACK_BYTES)
    answering = threading.Thread(target=_answer_until_hang_up, args=(compiler,))
    answering.start()
    answering.join()


if __name__ == "__main__":
    main()
