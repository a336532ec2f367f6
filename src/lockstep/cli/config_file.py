"""A `--config` file as a command line. Its keys are flags without their dashes."""

import argparse
import json
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from lockstep.cli.command_parser import CommandParser
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import flag

CONFIG_VERSION = 1

_ON = ("true", "yes", "on", "1")
_OFF = ("false", "no", "off", "0")


@dataclass(frozen=True)
class Config:
    arguments: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_config(path: str, parser: CommandParser) -> Config:
    try:
        loader = yaml.SafeLoader(Path(path).expanduser().read_bytes())
        return _read_entries(loader, parser)
    except OSError as error:
        raise SettingsError(f"cannot read --config {path}: {error.strerror}") from error
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from error
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise SettingsError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def _read_entries(loader: yaml.SafeLoader, parser: CommandParser) -> Config:
    config = Config()
    for name, node in _nodes_by_flag(loader).items():
        if name == "--config":
            raise SettingsError("a config file cannot name another")
        if name == "--version":
            if node.value != str(CONFIG_VERSION):
                raise SettingsError(f"the file has version {node.value}; this Lockstep reads version {CONFIG_VERSION}")
        elif name in parser.actions:
            config.arguments.extend(_arguments(loader, name, node, parser.actions[name]))
        elif _is_null(node) or _is_one_of(node, _OFF):  # It asks for nothing.
            config.warnings.append(f"--config: {_line(node)}: skipping {parser.describe_unknown(name)}")
        else:
            raise SettingsError(f"{_line(node)}: {parser.describe_unknown(name)}")
    return config


def _arguments(loader: yaml.SafeLoader, name: str, node: yaml.Node, action: argparse.Action) -> list[str]:
    """A scalar is passed as it is written, because YAML would turn 0123 into 83, and `no` into false."""
    where = f"{_line(node)}: {name.removeprefix('--')}"
    if _is_null(node):
        if not node.value:  # An unset variable in a deployment's template must not drop, say, the API key.
            raise SettingsError(f"{where} has no value; give one, or null")
        return []
    if action.nargs == 0:
        if _is_one_of(node, _ON):
            return [name]
        if _is_one_of(node, _OFF):
            return []
        raise SettingsError(f"{where} must be true or false")
    if isinstance(node, yaml.MappingNode):
        mapping = loader.construct_mapping(node, deep=True)
        return [f"{name}={json.dumps(mapping, default=str)}"]
    if isinstance(node, yaml.SequenceNode):
        values = [str(value) for value in loader.construct_sequence(node, deep=True)]
        if action.nargs in ("*", "+"):
            return [name, *values] if values else []
        if len(values) != 1:
            raise SettingsError(f"{where} takes one value, not a list")
        return [f"{name}={values[0]}"]
    return [f"{name}={node.value}"]


def _nodes_by_flag(loader: yaml.SafeLoader) -> dict[str, yaml.Node]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise SettingsError("the file must map flag names to values")
    seen: set[str] = set()
    for key, _ in root.value:
        name = _flag_of(key)
        if name in seen:
            raise SettingsError(f"{_line(key)}: {key.value} is given twice")
        seen.add(name)
    loader.flatten_mapping(root)
    return {_flag_of(key): node for key, node in root.value}


def _flag_of(key: yaml.Node) -> str:
    return flag(str(key.value).removeprefix("--"))


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _is_one_of(node: yaml.Node, words: tuple[str, ...]) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value.lower() in words


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"
