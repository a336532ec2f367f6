"""The tools and a server that is not ready."""

import pytest

from lockstep.cli import main
from tests.client.mock import Raw

STARTING = Raw(b'{"object": "error", "message": "the server is starting"}', 503)
LOADING = Raw(b'{"error": {"message": "Loading model"}}', 503)
DRAINING = Raw(b'{"object": "error", "message": "the server is draining"}', 503)


@pytest.mark.parametrize(
    ("refusal", "flags", "status"),
    [
        (STARTING, [], 0),
        (LOADING, [], 0),
        (STARTING, ["--ready-timeout", "0"], 1),
        (DRAINING, [], 1),
        (DRAINING, ["--ready-timeout", "600"], 0),
    ],
)
def test_a_tool_waits_for_a_server_that_says_it_is_starting(mock, capsys, refusal, flags, status):
    mock.refusals = [refusal] * 6
    mock.answer = lambda prompt: "Hello"
    assert main(["bench", "send-one", "--base-url", mock.url, *flags]) == status
    has_waited_for_start = refusal is not DRAINING and status == 0
    assert capsys.readouterr().err.count("Waiting for") == has_waited_for_start
