"""Reading flags from the command line and from a `--config` file."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from lockstep.cli import unbuilt
from lockstep.cli.config_file import config_arguments
from lockstep.cli.flags import Flag
from lockstep.protocol.errors import SettingsError
from lockstep.system.logs import LOG_LEVELS, start_logging

logger = logging.getLogger(__name__)


class Parser(argparse.ArgumentParser):
    """Takes the flags in `groups` and SGLang's unbuilt ones. No prefix matches: a new flag never breaks an old line."""

    def __init__(self, prog: str, usage: str, description: str, groups: Mapping[str, Sequence[Flag]]) -> None:
        super().__init__(prog, usage, description, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._valued = {name for flags in groups.values() for flag in flags if flag.parse for name in flag.names}
        self._valued |= {name for name in unbuilt.IGNORED if not unbuilt.is_switch(name)}
        self._valued |= {name for refused in unbuilt.REFUSED if refused.harmless is not None for name in refused.names}
        for title, flags in groups.items():
            group = self.add_argument_group(title)
            for flag in flags:
                text = flag.help.replace("`", "")
                if flag.parse is None:
                    group.add_argument(*flag.names, action="store_true", help=text)
                else:
                    group.add_argument(*flag.names, type=flag.parse, metavar="VALUE", help=text)
        for name in unbuilt.IGNORED:
            values = 0 if unbuilt.is_switch(name) else "+" if name.startswith("--cuda-graph-bs") else 1
            self.add_argument(name, action=_Ignore, nargs=values, dest="ignored", help=argparse.SUPPRESS)
        for refused in unbuilt.REFUSED:
            values = "*" if refused.harmless is None else 1
            self.add_argument(*refused.names, action=_Refuse, nargs=values, const=refused, help=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise SettingsError(message)

    def read(self, arguments: Sequence[str], log_level: str = "info") -> dict[str, Any]:
        """The flags that were given, by field name. Also sets up logging, which they govern."""
        kept = [argument for argument in arguments if argument != "-"]
        given = vars(self.parse_args(kept))
        if path := given.pop("config", None):
            stored = config_arguments(path, self._valued)
            try:
                from_file = vars(self.parse_args(stored))
            except SettingsError as error:
                raise SettingsError(f"{path}: {error}") from error
            given = from_file | given | {"ignored": from_file.get("ignored", []) + given.get("ignored", [])}
        if (level := given.pop("log_level", log_level)) not in LOG_LEVELS:
            self.error(f"--log-level must be one of {', '.join(LOG_LEVELS)}, not {level!r}")
        start_logging(level.upper())
        if len(kept) < len(arguments):
            logger.warning("skipping a lone '-' among the flags")
        if ignored := given.pop("ignored", None):
            logger.info("ignoring flags that only tune SGLang's internals: %s", ", ".join(dict.fromkeys(ignored)))
        return given


class _Ignore(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        vars(namespace).setdefault(self.dest, []).append(option_string)


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        refused: unbuilt.Refused = self.const
        if refused.harmless is None or values[0] not in (str(refused.harmless), f"{refused.harmless}.0"):
            fix = "drop the flag" if refused.harmless is None else f"only {refused.harmless} is accepted"
            parser.error(f"{' '.join([str(option_string), *values])}: {refused.feature} is not supported; {fix}")
