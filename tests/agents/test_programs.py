"""The real agents, each in a network namespace that has only loopback. docs/agents.md says how to install them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agents.programs import AGENTS, ANSWER, SUMMARY, thought

# With process ids of its own too, so that nothing an agent starts outlives the test.
ISOLATED = ("unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")

pytestmark = pytest.mark.slow


def run(name, folder, context_length, num_calls):
    command = [*ISOLATED, sys.executable, "-m", "tests.agents.programs", name, folder, context_length, num_calls]
    ended = subprocess.run(list(map(str, command)), cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


@pytest.fixture(scope="module", params=AGENTS)
def name(request):
    for program in (request.param, "unshare", "ip"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not on PATH")
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    return request.param


@pytest.fixture(scope="module")
def tool_loop(name, tmp_path_factory):
    return run(name, tmp_path_factory.mktemp(name), context_length=1_000_000, num_calls=2)


def working_turns(name, outcome):
    """The lengths and prompts of the requests that have the agent's tools, unlike one for a title."""
    marker = f'"name": "{AGENTS[name].shell_tool}"'
    return [(length, prompt) for length, prompt in outcome["prompts"] if marker in prompt]


def test_a_tool_loop(name, tool_loop):
    assert tool_loop["status"] == 0, tool_loop["stderr"]
    assert ANSWER in tool_loop["stdout"]
    first, second, third = (prompt for _, prompt in working_turns(name, tool_loop))
    assert second.startswith(first + thought(1))
    assert third.startswith(second + thought(2))
    assert "Note 2 begins." in third.removeprefix(second)


def test_a_full_context(name, tool_loop, tmp_path):
    first, second, _ = (length for length, _ in working_turns(name, tool_loop))
    room_for_three_notes = first + 7 * (second - first) // 2
    outcome = run(name, tmp_path, context_length=room_for_three_notes, num_calls=8)
    if name == "codex":
        assert "ran out of room in the model's context window" in outcome["stderr"]
        return
    _, last_prompt = outcome["prompts"][-1]
    assert SUMMARY in last_prompt
    assert ANSWER in outcome["stdout"]
