"""The prompt of DeepSeek V4, which ships no chat template."""

from collections.abc import Mapping
from dataclasses import dataclass

from lockstep.chat.formats.conversation import Conversation
from lockstep.chat.formats.markers import ASSISTANT, BOS, LATEST_REMINDER, THINK, THINK_END, USER
from lockstep.chat.formats.prompt import Prompt, markup, plain
from lockstep.chat.formats.tool_styles import V4Style
from lockstep.chat.formats.turns import answer, assistant_turn, open_reply, system_text, tools_section
from lockstep.chat.formats.wording import ABSOLUTE_MAXIMUM, BEYOND_MAXIMUM

# The names of the levels moved between V4's releases. A level that is not listed adds no paragraph.
EFFORT_SCALES: Mapping[str, Mapping[str, str]] = {
    "first": {"max": ABSOLUTE_MAXIMUM},
    "0731": {"medium": ABSOLUTE_MAXIMUM, "high": ABSOLUTE_MAXIMUM, "xhigh": ABSOLUTE_MAXIMUM, "max": BEYOND_MAXIMUM},
}
DEFAULT_EFFORT_SCALE = "0731"

_USER_SIDE = ("user", "developer", "tool")


@dataclass(frozen=True)
class DeepseekV4Format:
    """Tool results are part of a user turn. Reasoning is kept after the last such turn, and throughout with tools."""

    effort_scale: str = DEFAULT_EFFORT_SCALE  # A key of EFFORT_SCALES.

    def encode(self, conversation: Conversation) -> Prompt:
        style = V4Style()
        thinking = bool(conversation.thinking)
        turns = [message for message in conversation.messages if message.role != "system"]
        last_user = max((index for index, turn in enumerate(turns) if turn.role in _USER_SIDE), default=-1)
        first_kept = 0 if conversation.all_tools else last_user
        effort = EFFORT_SCALES[self.effort_scale].get(conversation.effort or "", "") if thinking else ""

        pieces = [markup(BOS), markup(effort), *system_text(conversation, style)]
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
