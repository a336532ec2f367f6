"""`lockstep verify`."""

import argparse
import asyncio
import os
from pathlib import Path

import msgspec

from lockstep.cli import COMMANDS
from lockstep.cli.command_parser import CommandParser, number, positive
from lockstep.cli.remote import checked_api_key, server_url
from lockstep.cli.serve import read_settings
from lockstep.client.connection import Address
from lockstep.client.reports import printable
from lockstep.cluster.node import run_node
from lockstep.protocol.errors import SettingsError
from lockstep.verify.prompts import read_prompts
from lockstep.verify.report import Report
from lockstep.verify.servers import Comparison, compare

_USAGE = "%(prog)s [MODEL] [the flags of `lockstep serve`] [flags]\n       %(prog)s --url A --against B [flags]"


def run(arguments: list[str]) -> int:
    names = {argument.partition("=")[0] for argument in arguments}
    is_remote = not names.isdisjoint(("--url", "--against", "-h", "--help"))
    parser = _parser(is_remote=is_remote)
    if is_remote:
        flags = parser.parse(arguments)
        return _report(_compare_servers(flags), as_json=flags.json)

    flags, serve_arguments = parser.parse_known_args(arguments)
    settings, frontend, server = read_settings(serve_arguments, os.environ)
    if settings.node_rank:
        run_node(settings, server.drain_timeout)
        return 0
    prompts = read_prompts(flags.prompts)
    from lockstep.verify.launch import verify  # Imports torch, which comparing servers has no use for.

    return _report(verify(settings, frontend, prompts, flags.max_new_tokens), as_json=flags.json)


def _report(result: Report | Comparison, *, as_json: bool) -> int:
    if as_json:
        text = msgspec.json.encode({"ok": result.ok, **msgspec.to_builtins(result)}).decode()
    else:
        text = "\n".join(result.lines())
    print(printable(text))
    return 0 if result.ok else 1


def _parser(*, is_remote: bool) -> CommandParser:
    parser = CommandParser("lockstep verify", COMMANDS["verify"], _USAGE)
    add = parser.flag_group("both forms")
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines or CSV with a `prompt` field, in place of the probes.")
    add("--max-new-tokens", type=positive, default=32, metavar="N", help="For each prompt.")
    add("--json", action="store_true", help="Print one JSON object in place of the table.")
    if is_remote:
        add = parser.flag_group("two servers")
        add("--url", required=True, help="The server to test; with or without /v1.")
        add("--against", required=True, metavar="URL", help="The server to trust, such as one without speculation.")
        add("--api-key", help="For --url. Default: $OPENAI_API_KEY.")
        add("--against-api-key", metavar="API_KEY", help="For --against. Default: $OPENAI_API_KEY.")
        add("--model", help="For --url. Default: the first that it lists.")
        add("--against-model", metavar="MODEL", help="For --against. Default: the first that it lists.")
        add("--margin", type=number(float, 0), default=0.5, help="The widest near-tie, in nats.")
        add("--exact", action="store_true", help="Fail unless tokens and logprobs are identical.")
        add("--timeout", type=number(float, 0.001, 1e9), default=600, help="Seconds per request.")
    return parser


def _compare_servers(flags: argparse.Namespace) -> Comparison:
    def address(url: str, api_key: str | None, model: str | None) -> Address:
        if not url:
            raise SettingsError("--url and --against each need an address")
        key = checked_api_key(api_key or os.environ.get("OPENAI_API_KEY"))
        return Address(
            url=server_url(url), api_key=key, model=model, timeout_seconds=flags.timeout, ready_timeout_seconds=None
        )

    tested = address(flags.url, flags.api_key, flags.model)
    trusted = address(flags.against, flags.against_api_key, flags.against_model)
    prompts = read_prompts(flags.prompts)
    return asyncio.run(compare(tested, trusted, prompts, flags.max_new_tokens, flags.margin, exact=flags.exact))
