"""Finding a Jinja chat template, and rendering it in a sandbox."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lockstep.protocol.errors import CheckpointError, RequestError, SettingsError
from lockstep.system.hub import read_json

_TRAINING_TAG = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")


class Template:
    """The one place where a template runs. It offers what transformers offers, and no way into Python."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_raise, strftime_now=lambda format: datetime.now().strftime(format))
        source = _TRAINING_TAG.sub(_as_plain_block, source)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is invalid at line {error.lineno}: {error.message}") from error
        self._named_tokens = dict(named_tokens)

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables | self._named_tokens)
        except Exception as error:  # A template is a program: given odd messages, it can raise anything.
            raise RequestError(f"the chat template rejected the conversation: {error}") from error


def checkpoint_template(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    for file in (folder / "chat_template.jinja", folder / "chat_template.json"):
        if file.exists():
            return _read_template(file)
    return _default_template(tokenizer_config)


def operator_template(path: str) -> str:
    file = Path(path).expanduser()
    if not file.is_file():
        raise SettingsError(f"--chat-template {path} is not a file")
    source = _read_template(file)
    if source and not _is_json(file):
        source = source.strip("\n")
    if not source or source.isspace():
        raise SettingsError(f"--chat-template {path} holds no chat_template")
    return source


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def _read_template(file: Path) -> str | None:
    if _is_json(file):
        return _default_template(read_json(file))
    try:
        # The same encodings as a template in a JSON file may have: UTF-8, 16 or 32, with or without a mark.
        return file.read_text(encoding=json.detect_encoding(file.read_bytes()))
    except OSError as error:
        raise CheckpointError(f"cannot read the chat template {file}: {error.strerror}") from error
    except UnicodeError as error:
        raise CheckpointError(f"the chat template {file} must be saved as UTF-8: {error}") from error


def _default_template(config: Mapping[str, Any]) -> str | None:
    """`chat_template` holds one template, or a list of named ones."""
    template = config.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else None


def _as_plain_block(tag: re.Match[str]) -> str:
    """`{% generation %}` only marks the assistant's text for training, so it becomes `{% if true %}`."""
    opening, is_end, closing = tag.groups()
    statement = "endif" if is_end else "if true"
    return f"{opening} {statement} {closing}"


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys; models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
