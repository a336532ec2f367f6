import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.chat.formats import DeepseekV4Format, DeepseekV32Format, read_conversation
from lockstep.chat.formats.markers import BOS
from lockstep.protocol.errors import RequestError
from tests.formats.samples import assistant, call, result, tool, user


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"default_thinking": True}, True),
        ({"default_thinking": True, "reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"default_effort": "max"}, None),
        ({"reasoning_effort": "low", "thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "disabled"}, "chat_template_kwargs": {"thinking": True}}, True),
        ({"default_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_the_order_of_the_thinking_switches(options, expected):
    assert read_conversation([user("u")], **options).thinking is expected


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "messages must not be empty"),
        (["hello"], {}, "messages[0] must be an object"),
        ([{"role": "robot"}], {}, "messages[0].role must be one of"),
        ([user(None)], {}, "messages[0].content is required"),
        ([user(3)], {}, "messages[0].content must be a string or a list"),
        ([user([{"type": "image_url"}])], {}, "messages[0].content[0] is an image"),
        ([user([{"type": "input_audio"}])], {}, "messages[0].content[0].type must be text"),
        ([user("u", tool_calls=[call("1")])], {}, "only in an assistant message"),
        ([user("u"), result("1", "x")], {}, "messages[1] is a tool result"),
        ([assistant(tool_calls=[call("1")]), result("2", "x")], {}, "messages[1].tool_call_id matches none"),
        ([user("\ud800")], {}, "lone surrogate"),
        ([assistant(tool_calls=[call("1")])], {"continue_final_message": True}, "cannot continue"),
        ([user("u")], {"tools": [tool('a"b')]}, "tools[0].function.name must be"),
        ([user("u")], {"tools": [tool("f", [1])]}, "tools[0].function.parameters must be an object"),
        ([user("u")], {"reasoning_effort": "extreme"}, "reasoning_effort must be one of"),
        ([user("u")], {"chat_template_kwargs": {"thinking": "yes"}}, "thinking must be true or false"),
    ],
)
def test_a_malformed_conversation_names_its_cause(messages, options, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        DeepseekV4Format().encode(read_conversation(messages, **options))


junk = st.sampled_from([None, "", "x", 1, True, [], [1], {}, {"type": []}, [{}], [{"function": {}}]])
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "developer", "user", "assistant", "tool", "latest_reminder"]), "content": junk},
    optional={
        "reasoning_content": junk,
        "tool_calls": junk | st.lists(st.builds(call, junk, junk), max_size=2),
        "tool_call_id": junk,
        "tools": junk | st.just([tool()]),
        "task": st.sampled_from(["action", "title", []]),
    },
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(messages, max_size=3), st.booleans())
def test_any_json_is_encoded_or_refused(messages, continued):
    for chat_format in (DeepseekV32Format(), DeepseekV4Format()):
        with contextlib.suppress(RequestError):
            assert chat_format.encode(read_conversation(messages, continue_final_message=continued)).text.startswith(
                BOS
            )
