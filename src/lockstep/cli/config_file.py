"""A `--config` file as a command line. Its keys are flags without their dashes."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

import yaml

from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import flag as spelling

CONFIG_VERSION = 1

_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def config_arguments(path: str, valued: Collection[str]) -> list[str]:
    """The flags in `valued` get their value as it is written: YAML would turn 0123 into 83, and `no` into false."""
    try:
        loader = yaml.SafeLoader(Path(path).expanduser().read_bytes())
        return list(_arguments(loader, valued))
    except OSError as error:
        raise SettingsError(f"cannot read --config {path}: {error.strerror}") from error
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from error
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise SettingsError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def _arguments(loader: yaml.SafeLoader, valued: Collection[str]) -> Iterator[str]:
    for name, node in _entries(loader).items():
        if name == "--config":
            raise SettingsError("a config file cannot name another")
        if name == "--version":
            if node.value != str(CONFIG_VERSION):
                raise SettingsError(f"the file has version {node.value}; this Lockstep reads version {CONFIG_VERSION}")
        elif isinstance(node, yaml.MappingNode):
            yield f"{name}={json.dumps(loader.construct_mapping(node, deep=True), default=str)}"
        elif isinstance(node, yaml.SequenceNode):
            yield from (name, *map(str, loader.construct_sequence(node, deep=True)))
        elif node.tag.endswith(":null"):
            if not node.value:  # An unset variable in a deployment's template must not drop, say, the API key.
                raise SettingsError(f"line {node.start_mark.line + 1}: {name[2:]} has no value; give one, or null")
        elif name in valued or node.value.lower() not in _SWITCH:
            yield f"{name}={node.value}"
        elif _SWITCH[node.value.lower()]:
            yield name


def _entries(loader: yaml.SafeLoader) -> dict[str, yaml.Node]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise SettingsError("the file must map flag names to values")
    seen: set[str] = set()
    for key, _ in root.value:
        if (name := _name(key)) in seen:
            raise SettingsError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
        seen.add(name)
    loader.flatten_mapping(root)
    return {_name(key): node for key, node in root.value}


def _name(key: yaml.Node) -> str:
    return spelling(str(key.value).removeprefix("--"))
