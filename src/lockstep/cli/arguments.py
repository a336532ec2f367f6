"""Reading the engine's flags from the command line and from a `--config` file."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.cli import llama_flags, sglang_flags
from lockstep.cli.command_parser import CommandParser
from lockstep.cli.config_file import read_config
from lockstep.cli.flags import Flag
from lockstep.cli.suggestions import VLLM_ADVICE
from lockstep.protocol.errors import SettingsError
from lockstep.system.logs import LOG_LEVELS, start_logging

_NARGS: dict[str, int | str | None] = {"nothing": 0, "one value": None, "a list": "*"}

logger = logging.getLogger(__name__)


class Parser(CommandParser):
    """Takes the flags in `groups` and llama.cpp's, and ignores or refuses SGLang's others. Absent ones are left out."""

    def __init__(self, prog: str, usage: str, description: str, groups: Mapping[str, Sequence[Flag]]) -> None:
        super().__init__(prog, description, usage)
        self.argument_default = argparse.SUPPRESS
        self.vllm_advice = VLLM_ADVICE
        for title, flags in groups.items():
            self._add_group(title, flags)
        for ignored in sglang_flags.IGNORED:
            nargs: Any = _NARGS[ignored.takes]
            self.add_argument(*ignored.names, action=_Ignore, nargs=nargs, dest="ignored", help=argparse.SUPPRESS)
        for refused in sglang_flags.REFUSED:
            # A flag whose value is missing is refused for what it asks, not for the missing value.
            nargs = "?" if refused.takes == "one value" else _NARGS[refused.takes]
            self.add_argument(*refused.names, action=_Refuse, nargs=nargs, flag=refused, help=argparse.SUPPRESS)

    def _add_group(self, title: str, flags: Sequence[Flag]) -> None:
        group = self.add_argument_group(title)
        for flag in flags:
            text = flag.help.replace("`", "")
            if flag.parse is None:
                group.add_argument(*flag.names, action="store_true", help=text)
            elif flag.is_list:
                group.add_argument(*flag.names, type=flag.parse, action="extend", nargs="+", metavar="VALUE", help=text)
            else:
                group.add_argument(*flag.names, type=flag.parse, metavar="VALUE", help=text)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Without llama.cpp's flags, which `read` adds."""
        return super().parse(llama_flags.translate(arguments, self.actions).arguments)

    def read(self, arguments: Sequence[str], log_level: str = "info") -> dict[str, Any]:
        """The flags that were given, by field name. Also sets up logging, which they govern."""
        warnings = []
        if "-" in arguments:
            warnings.append("skipping a lone '-' among the flags")
        arguments = [argument for argument in arguments if argument != "-"]
        line = llama_flags.translate(arguments, self.actions)
        given = vars(self.parse(arguments))
        ignored = given.pop("ignored", [])

        if path := given.pop("config", None):
            config = read_config(path, self)
            warnings += config.warnings
            try:
                from_file = vars(self.parse_args(config.arguments))
            except SettingsError as error:
                raise SettingsError(f"{path}: {error}") from error
            ignored = from_file.pop("ignored", []) + ignored
            given = from_file | given
        given = line.add_to(given)

        level = given.pop("log_level", log_level)
        if level not in LOG_LEVELS:
            self.error(f"--log-level must be one of {', '.join(LOG_LEVELS)}, not {level!r}")
        start_logging(level.upper())
        for warning in warnings:
            logger.warning(warning)
        line.log()
        if ignored:
            logger.info("ignoring flags that only tune SGLang's internals: %s", ", ".join(dict.fromkeys(ignored)))
        return given


class _Ignore(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        vars(namespace).setdefault(self.dest, []).append(option_string)


class _Refuse(argparse.Action):
    def __init__(self, flag: sglang_flags.SglangFlag, **options: Any) -> None:
        super().__init__(**options)
        self._flag = flag

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        flag = self._flag
        if flag.default is None:  # The value is left out, as it may be a password.
            parser.error(f"{option_string}: {flag.topic} is not supported; drop the flag")
        if values is None or not flag.is_default(values):
            given = option_string if values is None else f"{option_string} {values}"
            parser.error(f"{given}: {flag.topic} is not supported; only {flag.default or repr('')} is accepted")
