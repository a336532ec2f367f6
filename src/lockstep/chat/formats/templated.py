"""A prompt from a Jinja chat template, with what the templates of V3, R1 and V3.1 leave out."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from typing import Any

from lockstep.chat.formats.conversation import Call, Conversation, Message
from lockstep.chat.formats.escaping import TokenEscaper
from lockstep.chat.formats.markers import CALLS, THINK, THINK_END
from lockstep.chat.formats.prompt import Piece, Prompt, ThinkState, markup, plain
from lockstep.chat.formats.tool_styles import ToolStyle
from lockstep.protocol.errors import RequestError

Render = Callable[[dict[str, Any]], str]


class TemplateFormat:
    """Feeds a template and marks which parts of its output the client wrote.

    `render` runs the template `source` on the given variables, adding `bos_token` and the like. `added_tokens` are
    the texts of all the tokenizer's added tokens. `style` writes whatever the template ignores of tools.
    """

    def __init__(self, source: str, render: Render, added_tokens: Collection[str], style: ToolStyle | None) -> None:
        self._render = render
        self._escaper = TokenEscaper(added_tokens)
        self._style = style
        self._describes_tools = bool(re.search(r"\btools\b", source))
        self._writes_calls = "tool_calls" in source
        self._cuts_reasoning = bool(re.search(r"""split\(\s*['"]</think>""", source))
        # DeepSeek's templates paste the arguments in as a string, and tell a bare call by its null content.
        self._pastes_arguments = bool(re.search(r"""\[['"]arguments['"]\]\s*\+""", source))
        self._no_content = None if CALLS in source else ""

    def encode(self, conversation: Conversation) -> Prompt:
        if any(message.task or message.role == "latest_reminder" for message in conversation.messages):
            raise RequestError("tasks and the latest_reminder role exist only in DeepSeek V4's chat format")
        pieces = self._escaper.unescape(self._render(self._variables(conversation)))
        ending = pieces[-1].text.rstrip()
        state: ThinkState = "undecided"
        if ending.endswith(THINK):
            state = "open"
        elif ending.endswith(THINK_END):
            state = "closed"
        return Prompt.join(pieces, state).continued(conversation.unfinished)

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        variables: dict[str, Any] = self._escaper.escape_json(dict(conversation.template_kwargs))
        variables.pop("tools", None)
        messages = self._messages(conversation.messages)
        tools = conversation.all_tools
        if tools and self._describes_tools:
            functions = [self._escaper.escape_json(tool.function) for tool in tools]
            variables["tools"] = [{"type": "function", "function": function} for function in functions]
        elif tools:
            _append_system_text(messages, "\n\n" + self._escape(self._tool_style().describe(tools)))
        thinks = conversation.reply_thinks
        if thinks is not None:
            variables |= {"thinking": thinks, "enable_thinking": thinks}
        if conversation.effort:
            variables["reasoning_effort"] = conversation.effort
        return variables | {"messages": messages, "add_generation_prompt": conversation.add_generation_prompt}

    def _messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        written = []
        for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
            if is_result and not self._writes_calls:  # The template would drop them without a word.
                results = self._tool_style().results([message.content for message in run])
                written.append({"role": "user", "content": self._escape(results)})
            else:
                written += map(self._message, run)
        return written

    def _message(self, message: Message) -> dict[str, Any]:
        content = [plain(message.content)]
        if message.role == "assistant" and self._cuts_reasoning:  # The template must see the tag that it cuts at.
            reasoning, tag, rest = message.content.rpartition(THINK_END)
            content = [plain(reasoning), markup(tag), plain(rest)]
        fields: dict[str, Any] = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_call_id": message.call_id,
        }
        if self._writes_calls:
            fields["tool_calls"] = [self._call(call) for call in message.calls]
        elif message.calls:
            content += self._tool_style().calls(message.calls)
        return {
            "role": "user" if message.role == "developer" else message.role,
            "content": self._escape(content) or (self._no_content if message.calls else ""),
            **{key: self._escaper.escape_json(value) for key, value in fields.items() if value},
        }

    def _call(self, call: Call) -> dict[str, Any]:
        arguments = call.arguments_json if self._pastes_arguments else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _escape(self, pieces: Iterable[Piece]) -> str:
        return "".join(piece.text if piece.is_markup else self._escaper.escape(piece.text) for piece in pieces)

    def _tool_style(self) -> ToolStyle:
        if self._style is None:
            raise RequestError("the chat template has no place for tools: start the server with --tool-call-parser")
        return self._style


def _append_system_text(messages: list[dict[str, Any]], text: str) -> None:
    """Add `text` to the last system message, or to a new one at the start."""
    for message in reversed(messages):
        if message["role"] == "system":
            message["content"] += text
            return
    messages.insert(0, {"role": "system", "content": text})
