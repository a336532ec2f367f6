"""`python -m benchmarks.versus`, with toy servers on both sides."""

import math
import re
import shlex
import socket
import sys

import pytest

from benchmarks.versus.command import run
from benchmarks.versus.divergence import divergence
from lockstep.client.errors import ServerError
from lockstep.protocol.errors import SettingsError
from tests.client.mock import Mock
from tests.server.process import SMALL, V3, Server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def logs(*probabilities):
    return {token: math.log(p) for token, p in enumerate(probabilities)}


def test_tokens_that_one_side_does_not_list_count_as_one():
    assert divergence(logs(0.5, 0.25, 0.25), logs(0.5, 0.25, 0.25)) == 0
    expected = 0.5 * math.log(0.5 / 0.6) + 0.3 * math.log(0.3 / 0.1) + 0.2 * math.log(0.2 / 0.3)
    assert divergence(logs(0.5, 0.3, 0.15), logs(0.6, 0.1)) == pytest.approx(expected)


def test_every_row_of_the_table(capsys):
    port = free_port()
    serve = [sys.executable, "-m", "lockstep", "serve", V3, *SMALL, "--dtype", "bfloat16", "--port", str(port)]
    with Server(V3, *SMALL, "--speculative-algorithm", "NGRAM") as exact:
        flags = ["--url", f"http://127.0.0.1:{port}", "--command", shlex.join(serve)]
        flags += [part for role in ("peer", "float32", "verify") for part in (f"--{role}-url", exact.ready().url)]
        assert run([*flags, "--rounds", "1", "--prompt-tokens", "40", "--scored-tokens", "32"]) == 0
    rows = {label: cells for label, *cells in (re.split(" {2,}", line) for line in capsys.readouterr().out.split("\n"))}
    assert [len(rows[f"{label}, tokens/s"]) for label in ("Decode", "Prefill of 40", "8 at once")] == [3, 3, 3]
    assert float(rows["Memory reads, GB/s"][0].split()[0]) > 0
    assert len(rows["Verify step, median steps"]) == 1
    assert float(rows["Tokens from a verify step"][0]) > 1
    assert rows["Launch to first token, s"][1] == rows["Peak memory, MB"][1] == "-"
    assert sys.platform != "linux" or float(rows["Peak memory, MB"][0]) > 150  # PyTorch's process is counted.
    rounded, same = map(float, rows["KL from float32, nats"])
    assert 0 == same < rounded < 0.01
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_both_engines_are_started_on_one_gguf_file(monkeypatch):
    started = []

    async def compare(ours, peer, sizes, float32, speculating):
        started.extend([ours, peer, float32])
        raise ServerError("enough")

    monkeypatch.setattr("benchmarks.versus.command.compare", compare)
    with pytest.raises(ServerError, match="enough"):
        run(["--gguf", "my model.gguf", "--llama-server", "bin/llama-server -fa on", "--threads", "3"])
    assert len({server.address.url for server in started}) == 3
    ours, peer, float32 = (shlex.split(server.command) for server in started)
    assert peer[:5] == ["bin/llama-server", "-fa", "on", "-m", "my model.gguf"]
    assert peer[peer.index("-t") + 1] == ours[ours.index("--cpu-threads") + 1] == "3"
    assert "my model.gguf" in ours
    assert float32[:-2] == [*ours[:-2], "--dtype", "float32"]
    assert all(server.address.url.endswith(f":{server.command.split()[-1]}") for server in started)
    with pytest.raises(SettingsError, match="give --gguf, or both --url and --peer-url"):
        run(["--url", "http://127.0.0.1:1"])


def test_a_server_that_cannot_start_is_reported():
    url = f"http://127.0.0.1:{free_port()}"
    command = shlex.join([sys.executable, "-c", "raise SystemExit('no such model')"])
    with pytest.raises(ServerError, match="ended with status 1: no such model"):
        run(["--url", url, "--command", command, "--peer-url", url])
    with Mock() as other, pytest.raises(ServerError, match="answers already"):
        run(["--url", other.url, "--command", command, "--peer-url", other.url])
    with pytest.raises(SettingsError, match="--float32-url must be given"):
        run(["--url", url, "--peer-url", url, "--float32-command", command])
