"""The prompt of DeepSeek V3.2, which ships no chat template."""

from itertools import groupby

from lockstep.chat.formats.conversation import DEFAULT_RULES, Conversation
from lockstep.chat.formats.markers import ASSISTANT, BOS, USER
from lockstep.chat.formats.prompt import Prompt, markup, plain
from lockstep.chat.formats.system_messages import fold_system, joined, split_system
from lockstep.chat.formats.tool_styles import V32Style
from lockstep.chat.formats.turns import assistant_turn, open_reply, tools_section
from lockstep.protocol.errors import RequestError


class DeepseekV32Format:
    """Reasoning is kept after the last user message. The assistant's turn runs on through tool results."""

    rules = DEFAULT_RULES

    def encode(self, conversation: Conversation) -> Prompt:
        style = V32Style()
        system, turns = split_system(conversation.messages)
        turns = fold_system(turns)
        last_user = max((index for index, turn in enumerate(turns) if turn.role in ("user", "developer")), default=-1)
        pieces = [markup(BOS), plain(joined(system)), *tools_section(conversation.tools, style)]
        lead_in = ASSISTANT
        for is_result, run in groupby(enumerate(turns), key=lambda item: item[1].role == "tool"):
            if is_result:
                pieces += style.results([turn.content for _, turn in run])
                lead_in = "\n\n"
                continue
            for index, turn in run:
                if turn.task or turn.role == "latest_reminder":
                    raise RequestError("tasks and the latest_reminder role exist only in DeepSeek V4's chat format")
                if turn.role == "assistant":
                    thinks = bool(conversation.thinking) and index > last_user
                    pieces += [markup(lead_in), *assistant_turn(turn, style, thinks)]
                elif turn.role == "developer":
                    pieces += [markup(USER), *tools_section(turn.tools, style)]
                    pieces += [markup("\n\n# The user's message is: "), plain(turn.content)]
                else:
                    pieces += [markup(USER), plain(turn.content)]
                lead_in = ASSISTANT
        return open_reply(conversation, pieces, lead_in)
