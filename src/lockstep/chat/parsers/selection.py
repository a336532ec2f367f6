"""Picks the chat format and the parsers that suit a model."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lockstep.chat.formats.markers import CALLS, DSML, GRANITE_CALLS, QWEN_CALL, THINK, V4_TAGS, V41_TAGS
from lockstep.chat.parsers.parser import TOOL_CALL_PARSERS
from lockstep.chat.parsers.reasoning import REASONING_PARSERS
from lockstep.protocol.errors import SettingsError

FormatName = Literal["template", "deepseek-v32", "deepseek-v4", "deepseek-v41"]

_BUILT_IN_FORMATS: Mapping[str | None, FormatName] = {
    "deepseekv32": "deepseek-v32",
    "deepseekv4": "deepseek-v4",
    "deepseekv41": "deepseek-v41",
}


@dataclass(frozen=True)
class Selection:
    chat_format: FormatName | None  # None for a model that has no way to chat.
    reasoning_parser: str | None  # A key of REASONING_PARSERS.
    tool_call_parser: str | None  # A key of TOOL_CALL_PARSERS.


def select(
    config: Mapping[str, Any],
    template: str | None,
    *,
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
    template_is_given: bool = False,
) -> Selection:
    """Choose from `config.json` and the chat template's source whatever the two flags leave unset or `auto`.

    A flag of `none` turns its parser off. A template that the operator gave wins over the built-in formats.
    """
    model_type = str(config.get("model_type", ""))
    source = template or ""
    native = _native_tools(model_type, source)
    tools = _resolve("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS, native)
    built_in = None if template_is_given else _BUILT_IN_FORMATS.get(tools) or _BUILT_IN_FORMATS.get(native)
    guess = _native_reasoning(built_in, source)
    return Selection(
        chat_format=built_in or ("template" if template else None),
        reasoning_parser=_resolve("--reasoning-parser", reasoning_parser, REASONING_PARSERS, guess),
        tool_call_parser=tools,
    )


def _native_tools(model_type: str, source: str) -> str | None:
    if model_type == "deepseek_v41" or V41_TAGS.block in source:
        return "deepseekv41"
    if model_type == "deepseek_v4" or V4_TAGS.block in source:
        return "deepseekv4"
    if CALLS in source:  # V3.2-Exp is among these: it has V3.2's architecture and V3.1's template.
        return "deepseekv3" if "```json" in source else "deepseekv31"
    if model_type == "deepseek_v32" or DSML in source:
        return "deepseekv32"
    if QWEN_CALL in source and "<function=" not in source:  # Qwen3-Coder puts another syntax in the same tags.
        return "qwen25"
    if "<|start_of_role|>" in source and GRANITE_CALLS in source:
        return "granite"
    if "<|start_header_id|>" in source and "ipython" in source:  # Llama 3.1 brought tools, and this role for them.
        return "llama3"
    if model_type == "deepseek_v3" and source:
        return "deepseekv31" if _has_switch(source) else "deepseekv3"
    return None


def _native_reasoning(built_in: FormatName | None, source: str) -> str | None:
    if built_in:
        return "deepseek-v3" if built_in == "deepseek-v32" else built_in
    if "think>" not in source:
        return None
    if _has_switch(source):
        return "deepseek-v3"
    if "enable_thinking" in source:
        return "qwen3"
    # R1's templates cut old reasoning at the closing tag. Qwen3's without a switch do too, whether or not they think.
    if QWEN_CALL in source:
        return "qwen3" if THINK in source.rpartition("add_generation_prompt")[2] else None
    return "deepseek-r1"


def _has_switch(source: str) -> bool:
    return bool(re.search(r"\bthinking\b", source))


def _resolve(flag: str, given: str | None, names: Collection[str], guess: str | None) -> str | None:
    if given in (None, "auto"):
        return guess
    if given != "none" and given not in names:
        raise SettingsError(f"{flag} {given} is not supported: use one of {', '.join(names)}, auto or none")
    return None if given == "none" else given
