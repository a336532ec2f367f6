"""A start that hangs ends in an error that names the rank, and a start that is only slow goes on."""

import os
import threading
from unittest import mock

import pytest
import torch

from lockstep.cluster.channel import ProcessState
from lockstep.cluster.watchdog import StartWatchdog
from lockstep.parallel import transport
from lockstep.protocol.errors import EngineError
from lockstep.protocol.settings import Settings
from lockstep.protocol.wire import Heartbeat
from lockstep.startup.rendezvous import check_collectives
from lockstep.system.progress import ProcessSampler, ThreadSampler
from tests.parallel.ports import free_port
from tests.parallel.servers import descendants, ready, wait_gone
from tests.server.process import NEXTN, SMALL, V3, Server, wait_for

CPU = torch.device("cpu")
WAITING = Heartbeat(False, "poll", num_collectives=9)
CONNECTING = Heartbeat(False, "check", num_collectives=2, is_connecting=True)


def verdict(*reports, watchdog_seconds=300, **settings):
    """The second at which a start fails and the error, if each rank reports the same at every tick."""
    watchdog = StartWatchdog(Settings(model_path="model", tp_size=len(reports), **settings), watchdog_seconds)
    for rank in range(len(reports)):
        watchdog.watch(rank)
    for second in range(1, 5000):
        for rank, report in enumerate(reports):
            if report:
                watchdog.note(rank, report)
        if error := watchdog.tick():
            return second, str(error)
    return None


@pytest.mark.parametrize(
    ("reports", "seconds", "blame"),
    [
        ((WAITING, Heartbeat(False, "read", 8), WAITING), 300, "rank 1 (in read) made no progress"),
        ((WAITING, WAITING), 300, "rank 0, rank 1 (in poll) made no progress"),
        ((CONNECTING, CONNECTING), 60, "rank 0, rank 1 (in check) made no progress"),
        ((CONNECTING, Heartbeat(False, "join_store")), 300, "rank 1 (in join_store) made no progress"),
        ((WAITING, WAITING, None), 300, "rank 2 gave no sign of life"),
        ((Heartbeat(True), ProcessState(has_progressed=False, is_stopped=True)), 60, "rank 1 stayed stopped"),
    ],
)
def test_the_rank_that_holds_up_the_others_is_named(reports, seconds, blame):
    second, message = verdict(*reports)
    assert second == seconds
    assert message.startswith(f"start-up hung: {blame}")
    assert "NCCL_P2P_DISABLE=1" in message


@pytest.mark.parametrize(
    "reports",
    [
        (WAITING, Heartbeat(True, "read", 8)),
        (CONNECTING, Heartbeat(True)),
        (WAITING, ProcessState(has_progressed=True, is_stopped=False)),  # A native call holds the interpreter's lock.
    ],
)
def test_the_others_wait_for_a_slow_rank_however_long_it_takes(reports):
    assert verdict(*reports) is None


def test_the_deadline_follows_the_flags():
    assert verdict(WAITING, WAITING, dist_timeout=45)[0] == 45
    assert verdict(CONNECTING, CONNECTING, watchdog_seconds=1000)[0] == 200
    assert verdict(WAITING, watchdog_seconds=2) == (
        20,
        "start-up hung: rank 0 (in poll) made no progress for 20 s (--watchdog-timeout).",
    )


@pytest.mark.parametrize(("module", "is_progress"), [("loader", False), ("triton.compiler.compiler", True)])
def test_another_call_is_progress_and_one_long_call_is_not_unless_it_compiles(module, is_progress):
    samplers = []
    gate = threading.Lock()
    gate.acquire()
    namespace = {"__name__": module, "gate": gate, "calls": []}
    exec("def compile():\n calls.append(0)\n gate.acquire()", namespace)

    def work():
        samplers.append(ThreadSampler())
        for _ in range(2):
            namespace["compile"]()

    thread = threading.Thread(target=work, daemon=True)
    with mock.patch.object(threading, "enumerate", list):  # The test's own thread is always running.
        thread.start()
        for num_calls in (1, 2):
            wait_for(lambda: len(namespace["calls"]) == num_calls)  # noqa: B023
            assert samplers[0].has_progressed()
            if not is_progress:
                wait_for(lambda: not samplers[0].has_progressed())
            assert [samplers[0].has_progressed() for _ in range(3)] == [is_progress] * 3
            gate.release()
    thread.join()


def test_writing_a_file_is_progress_and_spinning_is_not(tmp_path):
    sampler = ProcessSampler(os.getpid())

    def spins_unnoticed():
        sum(range(1_000_000))
        return not sampler.has_progressed()

    wait_for(spins_unnoticed)
    (tmp_path / "weights").write_bytes(bytes(1 << 20))
    assert sampler.has_progressed()


@pytest.mark.parametrize("broken", ["all_gather", "all_to_all"])
def test_a_collective_that_delivers_wrong_data_is_refused(broken):
    link = mock.Mock()
    for name in ("all_gather", "all_to_all"):
        getattr(link, name).side_effect = lambda sent, out: out.copy_(sent)
    check_collectives(link, 3, [3], CPU)
    getattr(link, broken).side_effect = lambda sent, out: out.zero_()
    with pytest.raises(EngineError, match=f"{broken.replace('_', '-')}, rank 3 received wrong data from rank 3"):
        check_collectives(link, 3, [3], CPU)


def test_nccl_gets_its_defaults_unless_the_operator_has_chosen():
    connector = transport.Connector(torch.distributed.HashStore(), "nccl", 0, CPU, "127.0.0.1", one_node=False)
    with (
        mock.patch.dict(os.environ, {"NCCL_NVLS_ENABLE": "1"}, clear=True),
        mock.patch.object(transport.dist, "ProcessGroupNCCL", create=True),
    ):
        connector("world", [0])
        assert dict(os.environ) == {"NCCL_GRAPH_REGISTER": "0", "NCCL_NVLS_ENABLE": "1", "NCCL_CUMEM_ENABLE": "0"}


# Every process of the server imports this first. One rank then does something else before each call of one function.
SITECUSTOMIZE = """
import ctypes, os, pkgutil, signal, sys, time
from lockstep.cluster import watchdog

watchdog.MIN_DEADLINE_SECONDS = 6

def spin():
    "As NCCL does: at full speed, in a native call."
    libc, lock = ctypes.CDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    libc.pthread_spin_lock(ctypes.byref(lock))

def freeze():
    "In a native call that keeps the interpreter's lock."
    ctypes.PyDLL(None).sleep(1000)

def stop():
    os.kill(os.getpid(), signal.SIGSTOP)

calls = iter(range(1 << 30))

def dawdle():
    if next(calls) < 8:
        time.sleep(2)

if sys.orig_argv[1] == "-P" and sys.orig_argv[-1] == "{rank}":
    path, name = "{function}".rsplit(".", 1)
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: {fault}() or original(*args, **kwargs))
"""
FIRST_COLLECTIVE = "lockstep.parallel.transport._Direct.all_to_all"
LOADING = "lockstep.weights.loader.Loader.read"
DECODING_CHECK = "lockstep.runner.runner.Runner.launch"
FLAGS = (V3, *SMALL, "--watchdog-timeout", "6")


def faulty(tmp_path, rank, function, fault):
    """The environment for a server with that fault."""
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE.format(rank=rank, function=function, fault=fault))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}


@pytest.mark.parametrize(
    ("tp_size", "rank", "function", "fault", "blame"),
    [
        (2, 1, FIRST_COLLECTIVE, "spin", "made no progress"),
        pytest.param(2, 1, LOADING, "stop", "stayed stopped", marks=pytest.mark.slow),
        pytest.param(2, 0, LOADING, "stop", "stayed stopped", marks=pytest.mark.slow),
        pytest.param(2, 1, DECODING_CHECK, "spin", "made no progress", marks=pytest.mark.slow),
        pytest.param(1, 0, LOADING, "spin", "made no progress", marks=pytest.mark.slow),
        pytest.param(1, 0, LOADING, "freeze", "", marks=pytest.mark.slow),
    ],
)
def test_a_server_whose_start_hangs_names_the_rank_and_exits(tp_size, rank, function, fault, blame, tmp_path):
    flags = [flag for flag in FLAGS if flag != "--skip-self-check" or function != DECODING_CHECK]
    with Server(*flags, *NEXTN, "--tp", str(tp_size), env=faulty(tmp_path, rank, function, fault)) as server:
        wait_for(lambda: len(descendants(server.process)) >= tp_size)
        processes = descendants(server.process)
        assert server.process.wait(300) == 1
        wait_gone(processes)
        line = server.log.splitlines()[-1]
        assert f"start-up hung: rank {rank} " in line
        assert blame in line
        assert ("NCCL_P2P_DISABLE=1" in line) == (tp_size > 1)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_both_nodes_end_when_a_rank_of_the_second_is_stopped(tmp_path):
    flags = (*FLAGS, "--tp", "2", "--nnodes", "2", "--dist-init-addr", f"127.0.0.1:{free_port()}")
    environment = faulty(tmp_path, 1, LOADING, "stop")
    second = Server(*flags, "--node-rank", "1", env=environment)
    try:
        with Server(*flags, env=environment) as first:
            assert [node.process.wait(300) for node in (first, second)] == [1, 1]
            assert "start-up hung: rank 1 " in first.log
            assert "rank 1: the connection to rank 0 was lost" in second.log
    finally:
        second.stop()


@pytest.mark.slow
def test_a_rank_may_load_for_longer_than_the_deadline(tmp_path):
    with Server(*FLAGS, "--tp", "2", env=faulty(tmp_path, 1, LOADING, "dawdle")) as server:
        assert ready(server).http.get("/health").status_code == 200
