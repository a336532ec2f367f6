"""Claude Code, Codex and opencode, set up as docs/agents.md says, against scripted tokens.

`python -m tests.agents.programs AGENT FOLDER CONTEXT_LENGTH NUM_CALLS` runs one and prints what happened as JSON. It
refuses to start unless loopback is the only network interface.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lockstep.server.service import ServerSettings
from tests.agents.stand_in import Script, StandIn, dsml

KEY = "a-key-for-tests"
TASK = "Read the notes, one after another."
ANSWER = "All of the notes are read."
SUMMARY = "So far the notes were about foxes."


def note(number):
    return f"Note {number} begins. " + "The fox crossed the narrow bridge. " * 150


def thought(number):
    return f"Next comes note {number}."


def claude_code(url, home):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": "deepseek-v4",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return ["claude", "--print", TASK, "--allowedTools", "Bash"], environment


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "deepseek-v4"
        model_provider = "lockstep"
        model_reasoning_effort = "low"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false

        [model_providers.lockstep]
        name = "Lockstep"
        base_url = "{url}/v1"
        env_key = "LOCKSTEP_API_KEY"
    """)
    return ["codex", "exec", "--skip-git-repo-check", TASK], {"LOCKSTEP_API_KEY": KEY}


def opencode(url, home):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {"deepseek-v4": {"options": {"reasoningEffort": "low"}}},
    }
    config = {"model": "lockstep/deepseek-v4", "provider": {"lockstep": provider}, "share": "disabled"}
    (home / "opencode.json").write_text(json.dumps(config))
    environment = {
        "OPENCODE_CONFIG": str(home / "opencode.json"),
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "npm_config_offline": "true",
    }
    return ["opencode", "run", TASK], environment


@dataclass(frozen=True)
class Agent:
    set_up: Callable
    shell_tool: str
    command_key: str


AGENTS = {
    "claude": Agent(claude_code, "Bash", "command"),
    "codex": Agent(codex, "exec_command", "cmd"),
    "opencode": Agent(opencode, "bash", "command"),
}


class Model:
    """Reads `num_calls` notes and then answers. Given a summary, it answers at once."""

    def __init__(self, agent, num_calls):
        self._agent = agent
        self._num_calls = num_calls

    def __call__(self, prompt):
        reasoning, answer = self._reply(prompt)
        return Script(f"{reasoning}</think>{answer}" if prompt.endswith("<think>") else answer, tokens_per_step=5)

    def _reply(self, prompt):
        last_turn = prompt.rpartition("<｜User｜>")[2]
        if SUMMARY in prompt:
            return "Enough.", ANSWER
        if "narrow bridge" in prompt and "summary" in last_turn.lower():
            return "In short.", f"<summary>{SUMMARY}</summary>"
        if f'"name": "{self._agent.shell_tool}"' not in prompt:
            return "A title.", "Notes"
        number = prompt.count("<tool_result>") + 1
        if number > self._num_calls:
            return "That was the last.", ANSWER
        return thought(number), dsml((self._agent.shell_tool, {self._agent.command_key: f"cat note-{number}.txt"}))


def main(name, folder, context_length, num_calls):
    assert [interface for _, interface in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    home = Path(folder) / "home"
    project = Path(folder) / "project"
    home.mkdir(parents=True)
    project.mkdir()
    for number in range(1, int(num_calls) + 1):
        (project / f"note-{number}.txt").write_text(note(number))

    model = Model(AGENTS[name], int(num_calls))
    settings = ServerSettings(port=0, api_key=KEY)
    with StandIn(context_length=int(context_length), answer=model, server=settings) as server:
        command, environment = AGENTS[name].set_up(server.url, home)
        environment |= {"HOME": str(home), "TMPDIR": folder, "PATH": os.environ["PATH"]}
        ended = subprocess.run(
            command, cwd=project, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900
        )
        prompts = [[len(request.input_ids), server.decode(request.input_ids)] for request in server.requests]
    json.dump(
        {"status": ended.returncode, "stdout": ended.stdout, "stderr": ended.stderr, "prompts": prompts}, sys.stdout
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
