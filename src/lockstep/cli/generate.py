"""`lockstep generate`."""

import asyncio
import os
import sys
from typing import Any

from lockstep.cli import COMMANDS
from lockstep.cli.arguments import Parser
from lockstep.cli.flags import ENGINE_FLAGS, GENERATE_FLAGS
from lockstep.cli.resolve import build, resolve
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.query import ChatQuery
from lockstep.frontend.text import FrontendSettings
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings


def run(arguments: list[str]) -> int:
    usage = "%(prog)s --model-path MODEL [flags] [PROMPT]"
    parser = Parser("lockstep generate", usage, COMMANDS["generate"], GENERATE_FLAGS | ENGINE_FLAGS)
    parser.add_argument("positional_prompt", nargs="?", metavar="PROMPT", help="The same as --prompt.")
    fields = resolve(parser.read(arguments, log_level="warning"), os.environ)
    frontend = Frontend(build(Settings, fields), build(FrontendSettings, fields))
    prompts = [fields[name] for name in ("prompt", "positional_prompt") if name in fields]
    if len(prompts) > 1 or (not prompts and sys.stdin.isatty()):
        raise SettingsError("give one prompt: as an argument, with --prompt, or on standard input")
    prompt = prompts[0] if prompts else sys.stdin.read()
    asyncio.run(_generate(frontend, prompt, fields))
    return 0


async def _generate(frontend: Frontend, prompt: str, fields: dict[str, Any]) -> None:
    asked = {name: fields[name] for name in SamplingParams.__struct_fields__ if name in fields}
    params = SamplingParams(**{"temperature": 0.0, **asked})
    try:
        await frontend.start()
        with frontend.admit(stream_interval=1) as batch:
            if fields.get("chat"):
                conversation = await frontend.prepare.conversation([{"role": "user", "content": prompt}])
                job = await frontend.prepare.chat(ChatQuery(conversation=conversation, params=params))
            else:
                job = await frontend.prepare.completion(prompt, params)
            frontend.submit(batch, [job], ["generate"])
            async for reply in batch.changes():
                print(reply.read().text, end="\n" if reply.finish_reason else "", flush=True)
    finally:
        await frontend.close()
    length = reply.acceptance.tokens_per_pass
    summary = f"{len(reply.tokens)} tokens in {reply.latency_seconds:.2f} s, finish reason {reply.finish_reason}"
    print(summary + (f", accept length {length:.2f}" if length else ""), file=sys.stderr)
