"""The flags with which the HTTP tools find a server."""

import argparse
import os
from urllib.parse import urlsplit

from lockstep.cli.command_parser import json_object, number
from lockstep.client.connection import Address
from lockstep.protocol.errors import SettingsError

_DEFAULT_PORT = 30000
# Operators pass a tool the address that they told the server to listen on.
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "[::1]", "::1": "[::1]"}


def add_address_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="With or without http://. Default: %(default)s.")
    add("--port", type=number(int, 1, 65535), help=f"Default: {_DEFAULT_PORT}.")
    add("--base-url", help="In place of --host and --port; with or without /v1.")
    add("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="Default: $OPENAI_API_KEY.")
    add("--model", help="Default: the first that the server lists.")
    timeout = Address.timeout_seconds
    add("--timeout", type=number(float, 0.001, 1e9), default=timeout, help="Seconds per request. Default: %(default)s.")
    waiting = "Seconds to wait until the server is ready. Default: for as long as it says that it is starting."
    add("--ready-timeout", type=number(float, 0), help=waiting)
    add("--extra-request-body", type=json_object, default={}, metavar="JSON", help="Laid over each request.")


def read_address(flags: argparse.Namespace) -> Address:
    if flags.base_url:
        url = server_url(flags.base_url, flags.port)
    else:
        url = server_url(flags.host, flags.port, _DEFAULT_PORT)
    return Address(
        url=url,
        api_key=checked_api_key(flags.api_key),
        model=flags.model,
        timeout_seconds=flags.timeout,
        ready_timeout_seconds=flags.ready_timeout,
    )


def server_url(given: str, port: int | None = None, default_port: int | None = None) -> str:
    """The server's root, from a host or URL as it was typed. `port` is that of `--port`."""
    text = _LOOPBACK.get(given, given)
    if "://" not in text:
        text = f"http://{text}"
    try:
        url = urlsplit(text)
        own_port = url.port
    except ValueError as error:
        raise SettingsError(f"{given!r} is not a valid address: {error}") from error
    if url.scheme not in ("http", "https") or not url.hostname:
        raise SettingsError(f"{given!r} is not an HTTP address")
    if url.username is not None:  # It would be stored with the results.
        raise SettingsError("the address must not hold a user name or password: give --api-key")
    if port and own_port not in (None, port):
        raise SettingsError(f"--port {port} conflicts with the port in {given}")

    location = url.netloc
    port = port or default_port
    if port and not own_port:
        location += f":{port}"
    path = url.path.rstrip("/").removesuffix("/v1")
    return f"{url.scheme}://{location}{path}"


def checked_api_key(key: str | None) -> str | None:
    if key and not key.isprintable():
        raise SettingsError("the API key holds a line break or another control character")
    return key
