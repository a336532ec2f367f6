"""From the flags that were given, and the environment, to frozen settings."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from lockstep.cli import speculation
from lockstep.protocol.errors import SettingsError

T = TypeVar("T")

MAX_PREFILL_TOKENS = 16384
THINKING_VARIABLES = ("SGLANG_ENABLE_THINKING", "SGLANG_DEFAULT_THINKING")
EFFORT_VARIABLES = ("SGLANG_REASONING_EFFORT", "SGLANG_DSV4_REASONING_EFFORT")

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "y"), True) | dict.fromkeys(("0", "false", "no", "n"), False)

logger = logging.getLogger(__name__)


def resolve(given: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """`given`, with every flag that is not a field of some settings translated into those that are."""
    fields = speculation.translate(dict(given))
    if "model_path" not in fields:
        raise SettingsError("--model-path is required")
    if fields.get("chunked_prefill_size") == -1:
        fields["chunked_prefill_size"] = fields.pop("max_prefill_tokens", MAX_PREFILL_TOKENS)
    elif fields.pop("max_prefill_tokens", None):
        logger.info("ignoring --max-prefill-tokens: --chunked-prefill-size bounds the prompt tokens of a step")
    for switch, size in ("enable_ep_moe", "ep_size"), ("enable_prefill_cp", "attn_cp_size"):
        if fields.pop(switch, False):
            fields.setdefault(size, fields.get("tp_size", 1))
    chat_defaults = fields.get("default_chat_template_kwargs", {})
    fields["default_chat_template_kwargs"] = _chat_defaults(environment) | chat_defaults
    return fields


def build(kind: type[T], fields: Mapping[str, Any]) -> T:
    """The settings of one kind, from the fields of all."""
    assert dataclasses.is_dataclass(kind)
    return kind(**{field.name: fields[field.name] for field in dataclasses.fields(kind) if field.name in fields})


def _chat_defaults(environment: Mapping[str, str]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if name := next(filter(environment.get, THINKING_VARIABLES), None):
        if environment[name].lower() not in _BOOLEANS:
            raise SettingsError(f"{name} must be 1 or 0, not {environment[name]!r}")
        defaults["thinking"] = _BOOLEANS[environment[name].lower()]
    if name := next(filter(environment.get, EFFORT_VARIABLES), None):
        defaults["reasoning_effort"] = environment[name].lower()
    return defaults
