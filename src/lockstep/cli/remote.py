"""The flags that the HTTP tools share."""

import argparse
import json
import math
import os
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar
from urllib.parse import urlsplit

from lockstep.client.connection import Address
from lockstep.protocol.errors import SettingsError

N = TypeVar("N", int, float)

_DEFAULT_PORT = 30000


class ToolParser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise SettingsError(message)

    def flag_group(self, title: str) -> Callable[..., None]:
        """An `add_argument` for a new group, which ends each help text with the flag's default."""
        group = self.add_argument_group(title)

        def add(*names: str, help: str, **options: Any) -> None:
            shown = " Default: %(default)s." if options.get("default") is not None else ""
            group.add_argument(*names, help=help + shown, **options)

        return add


def number(kind: Callable[[str], N], low: float, high: float = math.inf) -> Callable[[str], N]:
    """An argparse type for numbers from `low` to `high`."""

    def parse(text: str) -> N:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(
            f"must be {'an integer' if kind is int else 'a number'} {bounds}, not {text!r}"
        )

    return parse


positive = number(int, 1)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def add_address_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="With or without http://. Default: %(default)s.")
    add("--port", type=number(int, 1, 65535), help=f"Default: {_DEFAULT_PORT}.")
    add("--base-url", help="In place of --host and --port; with or without /v1.")
    add("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="Default: $OPENAI_API_KEY.")
    add("--model", help="Default: the first that the server lists.")
    timeout = Address.timeout_seconds
    add("--timeout", type=number(float, 0.001, 1e9), default=timeout, help="Seconds per request. Default: %(default)s.")
    add("--ready-timeout", type=number(float, 0), default=0, help="Seconds to wait for a server that is starting.")
    add("--extra-request-body", type=json_object, default={}, metavar="JSON", help="Laid over each request.")


def read_address(flags: argparse.Namespace) -> Address:
    given = flags.base_url or flags.host
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]", "::1": "[::1]"}.get(given, given)  # As servers are told to listen.
    try:
        url = urlsplit(host if "://" in host else f"http://{host}")
        port = url.port
    except ValueError as error:
        raise SettingsError(f"{given!r} is not a valid address: {error}") from error
    if url.scheme not in ("http", "https") or not url.hostname:
        raise SettingsError(f"{given!r} is not an HTTP address")
    if url.username is not None:  # It would be stored with the results.
        raise SettingsError("the address must not hold a user name or password: give --api-key")
    if flags.port and port not in (None, flags.port):
        raise SettingsError(f"--port {flags.port} conflicts with the port in {given}")
    if flags.api_key and not flags.api_key.isprintable():
        raise SettingsError("the API key holds a line break or another control character")
    added = None if port else flags.port or (None if flags.base_url else _DEFAULT_PORT)
    path = url.path.rstrip("/").removesuffix("/v1")
    return Address(
        url=f"{url.scheme}://{url.netloc}{f':{added}' if added else ''}{path}",
        api_key=flags.api_key,
        model=flags.model,
        timeout_seconds=flags.timeout,
        ready_timeout_seconds=flags.ready_timeout,
    )
