"""Nodes meet at --dist-init-addr, whatever else connects to it."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from lockstep.cluster import joining
from lockstep.cluster.channel import Channel, Stop, Welcome
from lockstep.cluster.joining import Hello, Reception
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError, SettingsError
from lockstep.protocol.settings import Settings
from lockstep.system import sockets
from tests.parallel.ports import free_port

WELCOME = Welcome(store_port=1234)


@contextmanager
def reception(nnodes=2, dist_timeout=60):
    """Node 0's settings, and the future of its channels."""
    with sockets.listening("127.0.0.1", 0, socket.SOMAXCONN) as listener, ThreadPoolExecutor(1) as thread:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        settings = Settings(
            model_path="model", tp_size=nnodes, nnodes=nnodes, dist_init_addr=address, dist_timeout=dist_timeout
        )
        yield settings, thread.submit(Reception(settings, listener, WELCOME).gather)


def join(settings, rank):
    channel, welcome = joining.join(settings, rank, check_signals=lambda: None)
    assert welcome == WELCOME
    return channel


def test_stray_connections_neither_delay_nor_end_the_start():
    garbage = [
        b"GET /health HTTP/1.1\r\n\r\n",
        b"\x00\x00\x00\x00",
        b"\x00\x00\x00\x03\xc1\xc1\xc1",
        b"\x00\x00\x10\x00half a message",
        (100_003).to_bytes(4) + b"\x81\xa1x" + b"\x91" * 100_000,
        wire.pack(Stop()),
    ]
    with reception() as (settings, gathered), ExitStack() as stack:

        def connect():
            return stack.enter_context(socket.create_connection(settings.first_node))

        for _ in range(300):
            connect()
        connect().close()
        for data in garbage:
            connect().sendall(data)
        for hello in (Hello(1, {}), Hello.of(7, settings), Hello.of(1, replace(settings, tp_size=4))):
            foreigner = Channel(connect())
            foreigner.socket.sendall(wire.pack(hello))
            assert isinstance(foreigner.receive(), wire.Failed)

        node = join(replace(settings, model_path="/elsewhere", node_rank=1), 1)
        gathered.result()[1].send(Stop())
        assert node.receive() == Stop()


def test_a_leftover_node_is_refused_and_the_right_one_takes_its_place():
    with reception() as (settings, gathered):
        with pytest.raises(EngineError, match=r"differs from node 0 in --ep-size$"):
            join(replace(settings, ep_size=2), 1)
        join(settings, 1)
        assert list(gathered.result()) == [1]


def test_a_mismatched_node_that_nothing_replaces_ends_the_start(monkeypatch):
    monkeypatch.setattr(joining, "MISMATCH_GRACE_SECONDS", 0)
    with reception() as (settings, gathered):
        with pytest.raises(EngineError, match="--ep-size"):
            join(replace(settings, ep_size=2), 1)
        with pytest.raises(SettingsError, match="--ep-size"):
            gathered.result()


def test_a_rank_is_held_by_one_node_until_that_node_has_gone():
    with reception(nnodes=3) as (settings, gathered):
        first = join(settings, 1)
        with pytest.raises(EngineError, match="rank 1 joined twice"):
            join(settings, 1)
        first.socket.close()
        restarted = join(settings, 1)
        join(settings, 2)
        gathered.result()[1].send(Stop())
        assert restarted.receive() == Stop()


def test_node_0_names_the_rank_that_never_came():
    with reception(dist_timeout=1) as (_, gathered), pytest.raises(EngineError, match="rank 1 did not join"):
        gathered.result()


@pytest.mark.parametrize("is_listening", [False, True])
def test_a_node_gives_up_on_a_node_0_that_is_absent_or_silent(is_listening):
    port = free_port()
    settings = Settings(model_path="model", tp_size=2, nnodes=2, dist_init_addr=f"127.0.0.1:{port}", dist_timeout=1)
    with ExitStack() as stack:
        if is_listening:
            stack.enter_context(sockets.listening("127.0.0.1", port))
        with pytest.raises(EngineError, match="rank 1 cannot reach rank 0"):
            join(settings, 1)
