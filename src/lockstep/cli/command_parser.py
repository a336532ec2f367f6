"""The argument parser that every command builds on, and the types of its values."""

import argparse
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from lockstep.cli.suggestions import describe_unknown
from lockstep.protocol.errors import SettingsError

N = TypeVar("N", int, float)

_FLAG_NAME = re.compile(r"--?[A-Za-z][\w.-]*")


class CommandParser(argparse.ArgumentParser):
    """Raises `SettingsError` instead of exiting. It matches no prefixes, so a new flag never breaks an old line."""

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(prog, usage, description, allow_abbrev=False)
        self.vllm_advice: Mapping[str, str] = {}

    def error(self, message: str) -> NoReturn:
        raise SettingsError(message)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """`parse_args`, with a suggestion for a flag that does not exist."""
        is_value = False
        for argument in arguments:
            if argument == "--":
                break
            name = argument.partition("=")[0]
            if _FLAG_NAME.fullmatch(name) and name not in self.actions and not is_value:
                self.error(self.describe_unknown(name))
            is_value = argument in self.actions and self.actions[argument].nargs is None
        return self.parse_args(arguments)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """Even without abbreviations, argparse would take llama.cpp's `-hf` for `-h` and `-f`."""
        return []

    @property
    def actions(self) -> Mapping[str, argparse.Action]:
        """By every spelling of every flag."""
        return self._option_string_actions

    def describe_unknown(self, name: str) -> str:
        return describe_unknown(name, self.actions, self.vllm_advice)

    def flag_group(self, title: str) -> Callable[..., None]:
        """An `add_argument` for a new group, which ends each help text with the flag's default."""
        group = self.add_argument_group(title)

        def add(*names: str, help: str, **options: Any) -> None:
            if options.get("default") is not None:
                help += " Default: %(default)s."
            group.add_argument(*names, help=help, **options)

        return add


def number(kind: Callable[[str], N], low: float, high: float = math.inf) -> Callable[[str], N]:
    """An argparse type for numbers from `low` to `high`."""
    noun = "an integer" if kind is int else "a number"
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"

    def parse(text: str) -> N:
        refusal = argparse.ArgumentTypeError(f"must be {noun} {bounds}, not {text!r}")
        try:
            value = kind(text)
        except ValueError:
            raise refusal from None
        if not low <= value <= high:
            raise refusal
        return value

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
