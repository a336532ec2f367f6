"""A prompt from a Jinja chat template, with whatever the template would leave out written for it."""

from collections.abc import Collection, Iterable, Sequence
from itertools import groupby, takewhile
from typing import Any

from lockstep.chat.formats.conversation import DEFAULT_RULES, Conversation, Message
from lockstep.chat.formats.escaping import AddedTokens, TokenEscaper
from lockstep.chat.formats.markers import THINK, THINK_END
from lockstep.chat.formats.prompt import Piece, Prompt, ThinkState, markup, plain
from lockstep.chat.formats.system_messages import fold_system, joined, split_system
from lockstep.chat.formats.template_traits import CallForm, Render, TemplateTraits, TurnShape
from lockstep.chat.formats.tool_styles import ToolStyle
from lockstep.chat.formats.tools import Call
from lockstep.protocol.errors import RequestError


class TemplateFormat:
    """Feeds a template and marks which parts of its output the client wrote.

    `render` runs the template on the given variables, adding `bos_token` and the like. `added_tokens` are the texts
    of all the tokenizer's added tokens. `style` writes whatever the template ignores of tools.
    """

    rules = DEFAULT_RULES

    def __init__(
        self, render: Render, traits: TemplateTraits, added_tokens: Collection[str], style: ToolStyle | None
    ) -> None:
        self._render = render
        self._traits = traits
        self._added_tokens = AddedTokens(added_tokens)
        self._style = style

    def encode(self, conversation: Conversation) -> Prompt:
        if any(message.task or message.role == "latest_reminder" for message in conversation.messages):
            raise RequestError("tasks and the latest_reminder role exist only in DeepSeek V4's chat format")
        escaper = TokenEscaper(self._added_tokens)
        variables = _TemplateInput(self._traits, self._style, escaper).variables(conversation)
        pieces = escaper.unescape(self._render(variables))
        ending = pieces[-1].text.rstrip()
        state: ThinkState = "undecided"
        if ending.endswith(THINK):
            state = "open"
        elif ending.endswith(THINK_END):
            state = "closed"
        return Prompt.join(pieces, state).continued(conversation.unfinished)


class _TemplateInput:
    """Writes one conversation in the shape that a template needs."""

    def __init__(self, traits: TemplateTraits, style: ToolStyle | None, escaper: TokenEscaper) -> None:
        self._traits = traits
        self._style = style
        self._escaper = escaper
        # A template that knows nothing of tools may still print any role, but its model has never seen that one.
        self._takes_results = traits.shows_results and (traits.describes_tools or bool(traits.call_forms))

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        variables: dict[str, Any] = self._escaper.escape_json(dict(conversation.template_kwargs))
        variables.pop("tools", None)
        messages = self._messages(self._place_system(conversation.messages))
        tools = conversation.listed_tools
        if tools and self._traits.describes_tools:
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

    def _place_system(self, messages: Sequence[Message]) -> list[Message]:
        system, turns = split_system(messages)
        if len(system) > 1 and not self._traits.keeps_all_opening_system:
            system = [Message("system", joined(system))]
        return system + (turns if self._traits.keeps_late_system else fold_system(turns))

    def _messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        written = []
        for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
            if is_result and not self._takes_results:
                results = self._tool_style().results([message.content for message in run])
                written.append({"role": "user", "content": self._escape(results)})
            else:
                written += map(self._message, run)
        return written

    def _message(self, message: Message) -> dict[str, Any]:
        content = [plain(message.content)]
        if message.role == "assistant" and self._traits.cuts_reasoning:  # It must see the tag that it cuts at.
            reasoning, tag, rest = message.content.rpartition(THINK_END)
            content = [plain(reasoning), markup(tag), plain(rest)]
        fields: dict[str, Any] = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_call_id": message.call_id,
        }
        empty_content: str | None = ""
        if message.calls:
            shape = TurnShape(has_text=bool(message.content), has_several_calls=len(message.calls) > 1)
            form = self._traits.call_forms.get(shape)
            if form is None:
                content += self._tool_style().calls(message.calls)
            else:
                fields["tool_calls"] = [_call(call, form) for call in message.calls]
                empty_content = form.empty_content
        return {
            "role": "user" if message.role == "developer" else message.role,
            "content": self._escape(content) or empty_content,
            **{key: self._escaper.escape_json(value) for key, value in fields.items() if value},
        }

    def _escape(self, pieces: Iterable[Piece]) -> str:
        return "".join(piece.text if piece.is_markup else self._escaper.escape(piece.text) for piece in pieces)

    def _tool_style(self) -> ToolStyle:
        if self._style is None:
            raise RequestError("the chat template has no place for tools: start the server with --tool-call-parser")
        return self._style


def _call(call: Call, form: CallForm) -> dict[str, Any]:
    arguments = call.arguments_json if form.arguments_as_text else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _append_system_text(messages: list[dict[str, Any]], text: str) -> None:
    """Add `text` to the system messages that open the conversation, or to a new one."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if opening:
        opening[-1]["content"] += text
    else:
        messages.insert(0, {"role": "system", "content": text})
