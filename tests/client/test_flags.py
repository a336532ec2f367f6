import subprocess
import sys

import pytest

from lockstep.cli.command_parser import CommandParser
from lockstep.cli.remote import add_address_flags, read_address
from lockstep.protocol.errors import SettingsError


def url(line):
    parser = CommandParser("tool", "")
    add_address_flags(parser)
    return read_address(parser.parse(line.split())).url


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "http://127.0.0.1:30000"),
        ("--host http://localhost --port 30300", "http://localhost:30300"),
        ("--host 0.0.0.0 --port 9", "http://127.0.0.1:9"),
        ("--host ::1", "http://[::1]:30000"),
        ("--host localhost:81/", "http://localhost:81"),
        ("--base-url https://localhost/llm/v1/", "https://localhost/llm"),
    ],
)
def test_addresses(line, expected):
    assert url(line) == expected


@pytest.mark.parametrize(
    "line",
    ["--port 0", "--host localhost:1 --port 2", "--host ftp://localhost", "--host a:b@localhost", "--timeout nan"],
)
def test_bad_addresses(line):
    with pytest.raises(SettingsError):
        url(line)


def test_the_tools_import_nothing_heavy():
    code = "import sys, lockstep.cli.eval, lockstep.cli.bench, lockstep.cli.bench_serving, lockstep.cli.bench_send_one"
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; print(*sys.modules)"], text=True).split()
    assert not {"torch", "numpy", "sympy", "lockstep.engine", "lockstep.server"} & set(loaded)
