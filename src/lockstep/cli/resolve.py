"""From the flags that were given, and the environment, to frozen settings."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from lockstep.cli import speculation
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import flag

T = TypeVar("T")

MAX_PREFILL_TOKENS = 16384
THINKING_VARIABLES = ("SGLANG_ENABLE_THINKING", "SGLANG_DEFAULT_THINKING")
EFFORT_VARIABLES = ("SGLANG_REASONING_EFFORT", "SGLANG_DSV4_REASONING_EFFORT")
KEY_VARIABLES = {"api_key": "LOCKSTEP_API_KEY", "admin_api_key": "LOCKSTEP_ADMIN_API_KEY"}

_TRUE = ("1", "true", "yes", "y")
_FALSE = ("0", "false", "no", "n")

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
    if fields.get("gpu_layers") == 0:  # As in llama.cpp.
        del fields["gpu_layers"]
        fields.setdefault("device", "cpu")
    if fields.get("quantization") == "gguf":  # SGLang needs to be told.
        del fields["quantization"]
    _resolve_data_parallelism(fields)
    tp_size = fields.get("tp_size", 1)
    if fields.pop("enable_ep_moe", False):
        fields.setdefault("ep_size", tp_size)
    if fields.pop("enable_prefill_cp", False):
        fields.setdefault("attn_cp_size", max(tp_size // max(fields.get("attn_dp_size", 1), 1), 1))
    chat_defaults = fields.get("default_chat_template_kwargs", {})
    fields["default_chat_template_kwargs"] = _chat_defaults(environment) | chat_defaults
    return fields


def _resolve_data_parallelism(fields: dict[str, Any]) -> None:
    dp_size = fields.pop("dp_size", 1)
    is_dp_attention = fields.pop("enable_dp_attention", False)
    if dp_size != 1 and not is_dp_attention:
        raise SettingsError(
            f"--dp-size {dp_size} without --enable-dp-attention asks for replicas: start a server for each, behind "
            "sglang-router. See docs/deployment.md"
        )
    if dp_size != 1 and fields.setdefault("attn_dp_size", dp_size) != dp_size:
        raise SettingsError(f"--dp-size {dp_size} and --attn-dp-size {fields['attn_dp_size']} disagree: drop one")
    if fields.get("attn_dp_size", 1) == 1:
        for name in ("enable_eplb", "ep_num_redundant_experts"):
            if fields.pop(name, None):
                logger.info("ignoring %s: experts move between ranks only under --attn-dp-size", flag(name))


def keys_from(environment: Mapping[str, str]) -> dict[str, str]:
    """The server's keys, by field name."""
    keys = {}
    for name, variable in KEY_VARIABLES.items():
        if variable in environment:
            keys[name] = environment[variable].strip()  # A secret that came from a file often ends in a newline.
            if not keys[name]:  # A secret that failed to load must not leave the server open.
                raise SettingsError(f"{variable} is empty: give it a key, or unset it")
    return keys


def build(kind: type[T], fields: Mapping[str, Any]) -> T:
    """The settings of one kind, from the fields of all."""
    assert dataclasses.is_dataclass(kind)
    return kind(**{field.name: fields[field.name] for field in dataclasses.fields(kind) if field.name in fields})


def _chat_defaults(environment: Mapping[str, str]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if name := _first_set(THINKING_VARIABLES, environment):
        value = environment[name].lower()
        if value not in _TRUE + _FALSE:
            raise SettingsError(f"{name} must be 1 or 0, not {environment[name]!r}")
        defaults["thinking"] = value in _TRUE
    if name := _first_set(EFFORT_VARIABLES, environment):
        defaults["reasoning_effort"] = environment[name].lower()
    return defaults


def _first_set(variables: tuple[str, ...], environment: Mapping[str, str]) -> str | None:
    return next((name for name in variables if environment.get(name)), None)
