"""Conversations in the shapes that the three agents send, with made-up words. Each yields one body for each turn."""

import json

from tests.agents.wire import CHAT_FIND, MESSAGES_FIND, RESPONSES_FIND, assistant, text, user

NUM_TURNS = 10
INSTRUCTIONS = "You help a sailor to plan a journey. Look each city up before you answer. " * 3
_MARK = {"cache_control": {"type": "ephemeral"}}
_LATE_TOOL = {"name": "book", "description": "Books a room.", "input_schema": {"type": "object"}, "defer_loading": True}


def _thought(turn):
    return f"City {turn} comes next."


def _arguments(turn):
    return {"days": turn, "city": f"City {turn}"}


def _finding(turn):
    return f"City {turn}: " + "Then the fox crossed the narrow bridge. " * (18 + turn)


def claude_code():
    """It adds system messages, moves its cache mark, loads a deferred tool, and changes its billing header."""
    tools = [MESSAGES_FIND, _LATE_TOOL | {"name": "placeholder"}]
    history = [user([text("<reminder>Be kind.</reminder>"), text("Plan a journey.")])]
    for turn in range(NUM_TURNS):
        reminder = f"{NUM_TURNS - turn} steps remain."
        yield {
            "system": [text(f"x-anthropic-billing-header: cch={turn};"), text(INSTRUCTIONS) | _MARK],
            "messages": [*history, {"role": "system", "content": [text(reminder) | _MARK]}],
            "tools": tools,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "max_tokens": 4,
        }
        history.append({"role": "system", "content": reminder})
        thinking = {"type": "thinking", "thinking": _thought(turn), "signature": ""}
        if turn == 6:
            history += [assistant([thinking, text("Here is the plan.")]), user(_finding(turn))]
            continue
        result = [text(_finding(turn))]
        if turn == 3:
            tools = [tools[0], _LATE_TOOL, tools[1]]
            result.append({"type": "tool_reference", "tool_name": "book"})
        call = {"type": "tool_use", "id": f"t{turn}", "name": "find", "input": _arguments(turn)}
        history.append(assistant([thinking, call]))
        history.append(user([{"type": "tool_result", "tool_use_id": f"t{turn}", "content": result}]))


def codex():
    """It opens with two developer and two user messages, and adds a developer message when a setting changes."""

    def said(role, words):
        part_type = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [text(words, part_type)]}

    tools = [
        RESPONSES_FIND | {"strict": False},
        {"type": "namespace", "name": "atlas", "description": "Maps.", "tools": [RESPONSES_FIND]},
        {"type": "web_search"},
    ]
    history = [said("developer", INSTRUCTIONS), said("developer", "Read only."), said("user", "In /home.")]
    history.append(said("user", "Plan a journey."))
    for turn in range(NUM_TURNS):
        yield {
            "input": list(history),
            "tools": tools,
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"effort": "low", "summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "journey",
            "max_output_tokens": 4,
        }
        content = [text(_thought(turn), "reasoning_text")]
        history.append({"type": "reasoning", "summary": [], "content": content, "encrypted_content": None})
        history.append(said("assistant", "One moment."))
        if turn == 6:
            history += [said("developer", "You may write now."), said("user", _finding(turn))]
            continue
        arguments = json.dumps(_arguments(turn))
        history.append({"type": "function_call", "call_id": f"c{turn}", "name": "find", "arguments": arguments})
        history.append({"type": "function_call_output", "call_id": f"c{turn}", "output": _finding(turn)})


def opencode():
    """It sends reasoning back beside empty content, and writes arguments again without spaces."""
    history = [{"role": "system", "content": INSTRUCTIONS}, user("Plan a journey.")]
    for turn in range(NUM_TURNS):
        yield {
            "messages": list(history),
            "tools": [CHAT_FIND],
            "tool_choice": "auto",
            "reasoning_effort": "low",
            "stream_options": {"include_usage": True},
            "max_tokens": 4,
        }
        reply = assistant("") | {"reasoning_content": _thought(turn)}
        if turn == 6:
            history += [reply | {"content": "Here is the plan."}, user(_finding(turn))]
            continue
        function = {"name": "find", "arguments": json.dumps(_arguments(turn), separators=(",", ":"))}
        history.append(reply | {"tool_calls": [{"id": f"c{turn}", "type": "function", "function": function}]})
        history.append({"role": "tool", "tool_call_id": f"c{turn}", "content": _finding(turn)})
