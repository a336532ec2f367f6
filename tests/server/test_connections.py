"""Clients that stall lose their connections. The deadlines are shortened, and counted in ticks."""

import select
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from lockstep.server import connections, run
from lockstep.server.service import ServerSettings
from lockstep.system.sockets import allow_many
from tests.agents.stand_in import Script, StandIn
from tests.server.process import wait_for
from tests.server.raw_http import connect, post_head, read_reply, request_large_reply

HALF_A_HEAD = b"GET /liveness HTTP/1.1\r\nHost: localhost\r\n"
WHOLE_HEAD = HALF_A_HEAD + b"\r\n"


@pytest.fixture(scope="module")
def stand_in():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "TICK_SECONDS", 0.02)  # Each still counts for a second.
        with StandIn(server=ServerSettings(port=0, stream_keep_alive=0.01)) as running:
            yield running


def is_closed(connection):
    with suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def trickle_until_answered(connection):
    deadline = time.monotonic() + 120
    with suppress(ConnectionError):
        while not select.select([connection], [], [], 0.01)[0]:
            assert time.monotonic() < deadline
            connection.sendall(b" ")


def test_a_thousand_connections_that_never_finish_their_headers_are_closed(stand_in):
    allow_many()
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(stand_in.url, sent)) for sent in (b"", HALF_A_HEAD) * 500]
        assert stand_in.http.get("/health").status_code == 200
        assert all(map(is_closed, stalled))


def test_trickling_headers_buys_no_time_even_in_a_second_request(stand_in):
    with connect(stand_in.url, WHOLE_HEAD) as connection:
        read_reply(connection)
        connection.sendall(HALF_A_HEAD + b"X-Padding:")
        trickle_until_answered(connection)
        assert is_closed(connection)


def test_a_body_that_trickles_is_refused_and_then_closed(stand_in, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UPLOAD_LAG_SECONDS", 0.2)
    with connect(stand_in.url, post_head("/generate", 1 << 20)) as connection:
        trickle_until_answered(connection)
        assert b"less than 1024 bytes a second" in read_reply(connection, 408)
        trickle_until_answered(connection)
        assert is_closed(connection)


def test_a_reply_that_is_never_read_is_dropped(stand_in, monkeypatch, caplog):
    monkeypatch.setattr(connections, "MAX_READER_PAUSE_SECONDS", 5)
    with request_large_reply(stand_in.url):
        wait_for(lambda: "dropping a reply that was not read" in caplog.text)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": "Hi"}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/live", {"prompt": "Hi"}),
    ],
)
def test_a_request_that_waits_outlives_the_deadlines_and_gets_keep_alives(stand_in, path, body):
    gate = threading.Event()
    stand_in.play(Script("Hello", gate=gate))
    with stand_in.http.stream("POST", path, json=body | {"stream": True}) as response:
        lines = filter(None, response.iter_lines())
        num_keep_alives = 0
        while num_keep_alives < 80:  # At least 40 ticks.
            num_keep_alives += next(lines) == ": keep-alive"
        gate.set()
        assert list(lines)[-1] == "data: [DONE]"
