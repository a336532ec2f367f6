"""Chat formats: from a request's messages to a prompt, as pure text.

    conversation = read_conversation(body["messages"], body.get("tools"), rules=chat_format.rules)
    prompt = chat_format.encode(conversation)   # Tokenise `prompt.pieces` as `Prompt` describes.

A format is `DeepseekV32Format()`, `DeepseekV4Format(effort_scale)`, `DeepseekV41Format()` or `TemplateFormat(render,
probe_template(render), added_tokens, TOOL_STYLES.get(tool_call_parser))`. `lockstep.chat.parsers.select` says which of
them a model needs.
"""

from lockstep.chat.formats.conversation import (
    DEFAULT_RULES,
    EFFORTS,
    NUMERIC_EFFORTS,
    Conversation,
    Message,
    read_conversation,
)
from lockstep.chat.formats.deepseek_v4 import DEFAULT_EFFORT_SCALE, EFFORT_SCALES, DeepseekV4Format
from lockstep.chat.formats.deepseek_v32 import DeepseekV32Format
from lockstep.chat.formats.deepseek_v41 import DeepseekV41Format
from lockstep.chat.formats.prompt import ChatFormat, Piece, Prompt, ThinkState
from lockstep.chat.formats.template_traits import probe_template
from lockstep.chat.formats.templated import TemplateFormat
from lockstep.chat.formats.tool_styles import TOOL_STYLES
from lockstep.chat.formats.tools import Call, Tool

__all__ = [
    "DEFAULT_EFFORT_SCALE",
    "DEFAULT_RULES",
    "EFFORTS",
    "EFFORT_SCALES",
    "NUMERIC_EFFORTS",
    "TOOL_STYLES",
    "Call",
    "ChatFormat",
    "Conversation",
    "DeepseekV4Format",
    "DeepseekV32Format",
    "DeepseekV41Format",
    "Message",
    "Piece",
    "Prompt",
    "TemplateFormat",
    "ThinkState",
    "Tool",
    "probe_template",
    "read_conversation",
]
