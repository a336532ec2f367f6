"""Finding a Jinja chat template, and rendering it in a sandbox."""

import codecs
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
        # `{% generation %}` only marks the assistant's text for training.
        source = _TRAINING_TAG.sub(lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", source)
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
    if (file := folder / "chat_template.jinja").exists():
        return _read_source(file)
    if (file := folder / "chat_template.json").exists():
        return _default_of(read_json(file))
    return _default_of(tokenizer_config)


def operator_template(path: str) -> str:
    file = Path(path).expanduser()
    if not file.is_file():
        raise SettingsError(f"--chat-template {path} is not a file")
    source = _default_of(read_json(file)) if file.suffix.lower() == ".json" else _read_source(file).strip("\n")
    if not source or source.isspace():
        raise SettingsError(f"--chat-template {path} holds no chat_template")
    return source


def _read_source(file: Path) -> str:
    """A byte-order mark, which some editors write, would otherwise begin every prompt."""
    try:
        is_wide = file.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return file.read_text(encoding="utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"cannot read the chat template {file}: {error.strerror}") from error
    except UnicodeError as error:
        raise CheckpointError(f"the chat template {file} must be saved as UTF-8: {error}") from error


def _default_of(config: Mapping[str, Any]) -> str | None:
    template = config.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else None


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
