"""Generated bodies seldom get as far as a block's fields. So each value of a rich request is damaged in turn."""

import copy

import pytest

from tests.agents.test_history import INPUT, MESSAGES
from tests.agents.test_responses import APPLY_PATCH, ATLAS, TOOL_SEARCH
from tests.agents.wire import MESSAGES_FIND, messages_body, responses_body, text, user

DOCUMENT = {"type": "document", "title": "Letter", "source": {"type": "content", "content": [text("Dear fox")]}}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "find"}}
BODIES = {
    "/v1/messages": messages_body(
        system=[text("Be brief.")],
        messages=[*MESSAGES, user([DOCUMENT]), {"role": "system", "content": [ADDITION], "output_config": {}}],
        tools=[MESSAGES_FIND | {"defer_loading": True, "input_examples": [{}]}, {"name": "done"}],
        tool_choice={"type": "auto"},
        thinking={"type": "enabled", "budget_tokens": 1},
        output_config={"effort": "low"},
        max_tokens=1,
    ),
    "/v1/responses": responses_body(
        input=[
            *INPUT,
            {"type": "tool_search_call", "call_id": "s", "arguments": {}},
            {"type": "tool_search_output", "call_id": "s", "tools": [ATLAS]},
            {"type": "custom_tool_call", "call_id": "p", "name": "apply_patch", "input": "Begin"},
            {"type": "configuration_update", "reasoning": {"effort": "low"}},
        ],
        tools=[APPLY_PATCH, TOOL_SEARCH],
        tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "apply_patch"}]},
        max_output_tokens=1,
    ),
}
DAMAGES = [None, "", -1, [], [None], {"type": []}]


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def damaged(body, place, damage):
    body = copy.deepcopy(body)
    parent = body
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = damage
    return body


@pytest.mark.parametrize("num_damages", [1, pytest.param(len(DAMAGES), marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", BODIES)
def test_a_damaged_value_is_accepted_or_gets_a_400_in_the_clients_words(server, path, num_damages):
    body = BODIES[path]
    assert server.http.post(path, json=body).status_code == 200
    for index, place in enumerate(places(body)):
        for offset in range(num_damages):
            response = server.http.post(path, json=damaged(body, place, DAMAGES[(index + offset) % len(DAMAGES)]))
            assert response.status_code in (200, 400), (place, response.text)
            if response.status_code == 400:
                problem = response.json()["error"]["message"]
                assert not any(ours in problem for ours in (".function", "tool_calls", "tool_call_id")), place
