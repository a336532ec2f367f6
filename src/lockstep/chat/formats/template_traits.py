"""What a chat template does with tools, calls and system messages, found by rendering small conversations.

Published templates drop parts of a conversation without a word, each in its own way. One shows calls only if the
content is null, another fails if it is null, and a third loses the text beside every call but the first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from lockstep.chat.formats.fields import to_json
from lockstep.chat.formats.markers import THINK_END
from lockstep.protocol.errors import RequestError

Render = Callable[[dict[str, Any]], str]
Json = dict[str, Any]

_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe_description",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string", "description": "probe_key"}}},
    },
}


class TurnShape(NamedTuple):
    """A kind of assistant's turn with calls."""

    has_text: bool
    has_several_calls: bool


class CallForm(NamedTuple):
    """How a template wants such a turn."""

    arguments_as_text: bool
    empty_content: str | None


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    describes_tools: bool
    call_forms: dict[TurnShape, CallForm]  # Lacks the shapes of which the template loses a part in every form.
    shows_results: bool
    keeps_all_opening_system: bool  # It shows several system messages at the start.
    keeps_late_system: bool  # It shows a later one where it stands.
    cuts_reasoning: bool  # It drops an earlier turn's text up to the end of the thinking block.


def probe_template(render: Render) -> TemplateTraits:
    def show(messages: Sequence[Json], **variables: Any) -> str:
        """The prompt, which is empty if the template rejects the conversation."""
        try:
            return render({"messages": list(messages), "add_generation_prompt": True, **variables})
        except RequestError:
            return ""

    question = _message("user", "probe_question")
    call_forms = {}
    for shape in map(TurnShape._make, product((False, True), repeat=2)):
        for form in map(CallForm._make, product((False, True), ("", None))):
            messages, words = _tool_loop(shape, form)
            prompt = show([question, *messages], tools=[_TOOL])
            # An object that is pasted in as it is comes out in Python's quotes.
            if all(word in prompt for word in words) and "{'probe_key'" not in prompt:
                call_forms[shape] = form
                break

    plain_shape = TurnShape(has_text=False, has_several_calls=False)
    loop, _ = _tool_loop(plain_shape, call_forms.get(plain_shape, CallForm(False, "")))
    dialogue = [_message("user", "probe_first"), _message("assistant", f"probe_thought{THINK_END}probe_text"), question]
    plain_prompt = show(dialogue)
    late_prompt = show([*dialogue, _message("system", "probe_late")])
    two_systems = show([_message("system", "probe_one"), _message("system", "probe_two"), question])
    reply_opening = plain_prompt.partition("probe_question")[2]
    return TemplateTraits(
        describes_tools="probe_tool" in show([question], tools=[_TOOL]),
        call_forms=call_forms,
        shows_results="probe_result" in show([question, *loop], tools=[_TOOL]),
        keeps_all_opening_system="probe_one" in two_systems and "probe_two" in two_systems,
        keeps_late_system=late_prompt.partition("probe_question")[2].endswith("probe_late" + reply_opening),
        cuts_reasoning="probe_text" in plain_prompt and "probe_thought" not in plain_prompt,
    )


def _tool_loop(shape: TurnShape, form: CallForm) -> tuple[list[Json], list[str]]:
    """Two turns of calls and their results, and the words of those turns that a prompt has to show."""
    messages = []
    words = []
    for turn in range(2):
        # Mistral's templates take only ids of nine letters and digits.
        ids = [f"probeid{turn}{index}" for index in range(2 if shape.has_several_calls else 1)]
        text = f"probe_text{turn}" if shape.has_text else ""
        messages.append(_message("assistant", text or form.empty_content, tool_calls=[_call(id, form) for id in ids]))
        messages += [_message("tool", "probe_result", tool_call_id=id) for id in ids]
        words += [text, *(f"value_of_{id}" for id in ids)]
    return messages, words


def _call(id: str, form: CallForm) -> Json:
    arguments = {"probe_key": f"value_of_{id}"}
    function = {"name": "probe_tool", "arguments": to_json(arguments) if form.arguments_as_text else arguments}
    return {"id": id, "type": "function", "function": function}


def _message(role: str, content: str | None, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}
