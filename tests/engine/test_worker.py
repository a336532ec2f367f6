import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.engine.worker import Link
from lockstep.protocol import wire
from lockstep.protocol.errors import CapacityError, EngineError
from lockstep.protocol.messages import Request, Sampling

COMMANDS = [
    wire.Submit(Request(id="a", input_ids=[1, 2], sampling=Sampling(logit_bias={3: -1.5}, seed=2**64 - 1))),
    wire.Call(7, wire.Ping()),
    wire.Abort("a"),
]


@given(st.integers(1, 40))
def test_messages_survive_any_cut(size):
    data, unpacker = b"".join(map(wire.pack, COMMANDS)), wire.Unpacker(wire.Command)
    assert [m for at in range(0, len(data), size) for m in unpacker.feed(data[at : at + size])] == COMMANDS


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (CapacityError("too\n little"), CapacityError, "too little"),
        (KeyError(1), EngineError, "the engine failed: KeyError: 1"),
    ],
)
def test_errors_cross_as_their_class_and_one_line(error, kind, message):
    crossed = wire.Failed.of(error).error()
    assert (type(crossed), str(crossed)) == (kind, message)


def test_sending_never_waits_for_the_front_end_and_an_idle_worker_catches_up():
    front, back = socket.socketpair()
    with front, back:
        link, reports = Link(back), [wire.Failed(str(i), "x" * 100_000) for i in range(100)]
        for report in reports:
            link.send(report)
        assert link.receive(block=False) == []

        received, unpacker = [], wire.Unpacker(wire.Report)

        def read_all_then_ping():
            while len(received) < len(reports):
                received.extend(unpacker.feed(front.recv(1 << 16)))
            front.sendall(wire.pack(wire.Call(7, wire.Ping())))

        threading.Thread(target=read_all_then_ping, daemon=True).start()
        assert link.receive(block=True) == [wire.Call(7, wire.Ping())]
        assert received == reports
        front.close()
        with pytest.raises(ConnectionError):
            link.receive(block=True)
