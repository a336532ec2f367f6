"""`lockstep serve`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lockstep.cli import COMMANDS
from lockstep.cli.arguments import Parser
from lockstep.cli.flags import ENGINE_FLAGS, SERVER_FLAGS
from lockstep.cli.resolve import build, keys_from, resolve
from lockstep.cluster.node import run_node
from lockstep.cluster.process import early_worker
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings

if TYPE_CHECKING:
    from lockstep.frontend.text import FrontendSettings
    from lockstep.server.service import ServerSettings


def run(arguments: list[str]) -> int:
    fields = read_fields(make_parser(), arguments, os.environ)
    if build(Settings, fields).node_rank:
        settings, _, server = _build_all(fields)
        run_node(settings, server.drain_timeout)
        return 0
    with early_worker() as worker:  # It imports PyTorch while this process imports the server.
        from lockstep.server.run import serve

        serve(*_build_all(fields), worker)
    return 0


def read_settings(
    arguments: list[str], environment: Mapping[str, str]
) -> "tuple[Settings, FrontendSettings, ServerSettings]":
    return _build_all(read_fields(make_parser(), arguments, environment))


def make_parser(prog: str = "lockstep serve", description: str = COMMANDS["serve"]) -> Parser:
    """A command that takes serve's flags adds its own to this parser."""
    parser = Parser(prog, "%(prog)s [MODEL] [flags]", description, ENGINE_FLAGS | SERVER_FLAGS)
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="The same as --model-path.")
    return parser


def read_fields(parser: Parser, arguments: list[str], environment: Mapping[str, str]) -> dict[str, Any]:
    """The fields of every kind of settings, for `build`, and the values of the flags that were added to `parser`."""
    given = parser.read(arguments)
    if model := given.pop("positional_model", None):
        given.setdefault("model_path", model)
        if given["model_path"] != model:
            raise SettingsError(f"unexpected argument {model!r}: --model-path is {given['model_path']!r}")
    return keys_from(environment) | resolve(given, environment)


def _build_all(fields: dict[str, Any]) -> "tuple[Settings, FrontendSettings, ServerSettings]":
    from lockstep.frontend.text import FrontendSettings
    from lockstep.server.service import ServerSettings

    return build(Settings, fields), build(FrontendSettings, fields), build(ServerSettings, fields)
