"""The prompt of DeepSeek V4.1: V4's, with a marker for system messages and a number for the effort."""

from collections.abc import Mapping

from lockstep.chat.formats.conversation import Conversation, ReadingRules
from lockstep.chat.formats.deepseek_v4 import encode_turns
from lockstep.chat.formats.markers import BOS, SYSTEM
from lockstep.chat.formats.prompt import Prompt, markup, plain
from lockstep.chat.formats.tool_styles import V41Style
from lockstep.chat.formats.turns import tools_section
from lockstep.chat.formats.wording import V41_EFFORT

_EFFORT_NUMBERS: Mapping[str | None, int] = {"minimal": 50, "low": 50, "max": 100}
_DEFAULT_EFFORT_NUMBER = 75


class DeepseekV41Format:
    """One marker opens the effort, the first system message and the tools. Every other system message has its own."""

    rules = ReadingRules(part_separator="\n\n", takes_numeric_effort=True, has_vision=True)

    def encode(self, conversation: Conversation) -> Prompt:
        style = V41Style()
        turns = [message for message in conversation.messages if message.content or message.role != "system"]
        system_turn = []
        if conversation.thinking:
            system_turn.append(markup(V41_EFFORT.format(_effort_number(conversation.effort))))
        if turns and turns[0].role == "system":
            system_turn.append(plain(turns.pop(0).content))
        system_turn += tools_section(conversation.tools, style)
        opening = [markup(BOS + SYSTEM if system_turn else BOS), *system_turn]
        return encode_turns(conversation, opening, turns, style)


def _effort_number(effort: str | int | None) -> int:
    return effort if isinstance(effort, int) else _EFFORT_NUMBERS.get(effort, _DEFAULT_EFFORT_NUMBER)
