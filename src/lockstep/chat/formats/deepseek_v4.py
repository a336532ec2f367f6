"""The prompt of DeepSeek V4, which ships no chat template."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lockstep.chat.formats.conversation import DEFAULT_RULES, Conversation, Message
from lockstep.chat.formats.markers import ASSISTANT, BOS, LATEST_REMINDER, SYSTEM, THINK, THINK_END, USER
from lockstep.chat.formats.prompt import Piece, Prompt, markup, plain
from lockstep.chat.formats.system_messages import fold_system, joined, split_system
from lockstep.chat.formats.tool_styles import ToolStyle, V4Style
from lockstep.chat.formats.turns import answer, assistant_turn, open_reply, tools_section
from lockstep.chat.formats.wording import ABSOLUTE_MAXIMUM, BEYOND_MAXIMUM

# The names of the levels moved between V4's releases. A level that is not listed adds no paragraph.
EFFORT_SCALES: Mapping[str, Mapping[str, str]] = {
    "first": {"max": ABSOLUTE_MAXIMUM},
    "0731": {"medium": ABSOLUTE_MAXIMUM, "high": ABSOLUTE_MAXIMUM, "xhigh": ABSOLUTE_MAXIMUM, "max": BEYOND_MAXIMUM},
}
DEFAULT_EFFORT_SCALE = "0731"

_USER_SIDE = ("user", "developer", "tool", "system")


@dataclass(frozen=True)
class DeepseekV4Format:
    """Tool results are part of a user turn. Reasoning is kept after the last such turn, and throughout with tools."""

    effort_scale: str = DEFAULT_EFFORT_SCALE  # A key of EFFORT_SCALES.
    rules = DEFAULT_RULES

    def encode(self, conversation: Conversation) -> Prompt:
        style = V4Style()
        system, turns = split_system(conversation.messages)
        effort = EFFORT_SCALES[self.effort_scale].get(str(conversation.effort), "") if conversation.thinking else ""
        opening = [markup(BOS), markup(effort), plain(joined(system)), *tools_section(conversation.tools, style)]
        return encode_turns(conversation, opening, fold_system(turns, into=("user",)), style)


def encode_turns(
    conversation: Conversation, opening: Iterable[Piece], turns: Sequence[Message], style: ToolStyle
) -> Prompt:
    """The prompt of V4 or V4.1, given the part before its first turn. Only V4.1 has system messages among `turns`."""
    thinking = bool(conversation.thinking)
    last_user = max((index for index, turn in enumerate(turns) if turn.role in _USER_SIDE), default=-1)
    first_kept = 0 if conversation.all_tools else last_user

    pieces = list(opening)
    in_user_turn = False
    after_task = False
    for index, turn in enumerate(turns):
        user_lead_in = markup("\n\n" if in_user_turn else USER)
        match turn.role:
            case "user":
                pieces += [user_lead_in, plain(turn.content)]
            case "tool":
                pieces += [user_lead_in, *style.results([turn.content])]
            case "developer":
                pieces += [markup(USER), plain(turn.content), *tools_section(turn.tools, style)]
            case "system":
                pieces += [markup(SYSTEM), plain(turn.content)]
            case "latest_reminder":
                pieces += [markup(LATEST_REMINDER), plain(turn.content)]
            case "assistant" if after_task:
                pieces += answer(turn, style)
            case _:
                pieces += [markup(ASSISTANT), *assistant_turn(turn, style, thinking and index >= first_kept)]
        if turn.task == "action":
            pieces += [markup(ASSISTANT), markup(THINK if thinking else THINK_END)]
        after_task = turn.task is not None
        if after_task:
            pieces.append(markup(f"<｜{turn.task}｜>"))
        in_user_turn = turn.role in ("user", "tool") and not after_task

    if after_task:  # A task is answered at once, without reasoning.
        return Prompt.join(pieces, "closed").continued(conversation.unfinished)
    return open_reply(conversation, pieces, ASSISTANT)
