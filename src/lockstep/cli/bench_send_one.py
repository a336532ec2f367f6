"""`lockstep bench send-one`."""

import argparse
import asyncio
from collections.abc import Iterator

from lockstep.cli.command_parser import CommandParser, number, positive
from lockstep.cli.remote import add_address_flags, read_address
from lockstep.client.connection import Address, connect
from lockstep.client.errors import ServerError
from lockstep.client.generation import CHAT, COMPLETIONS, Generation, generate
from lockstep.client.reports import printable

_REQUEST = "Give me a fully functional FastAPI server. Show the python code."
_STOPS = ["Question", "Assistant:", "<|separator|>", "<|eos|>"]
_HEADS = ("Latency (s)", "Tokens", "Acc Length", "Speed (token/s)")


def run(name: str, summary: str, arguments: list[str]) -> int:
    parser = CommandParser(f"lockstep bench {name}", summary)
    add_address_flags(parser)
    add = parser.flag_group("request")
    add("--prompt", help="Default: SGLang's, which asks for a FastAPI server.")
    add("--chat", action="store_true", help="Send the prompt as a chat message, not as raw text.")
    add("--max-new-tokens", "--max-tokens", type=positive, default=512, help="Per reply.")
    add("--temperature", type=number(float, 0, 1e6), default=0.0, help="0 is greedy.")
    add("--seed", type=int, help="For sampling.")
    add("--stream", action="store_true", help="Ask for a stream, and also report the time to the first token.")
    add("--batch-size", type=positive, default=1, help="Send so many copies at once, and report the first.")
    flags = parser.parse(arguments)
    reply = asyncio.run(_send(read_address(flags), flags))
    if not reply.output_tokens:
        raise ServerError("the server's reply has no token count (`usage`), so its speed is unknown")
    print(printable("\n\n".join(filter(None, (reply.reasoning, reply.text)))), end="\n\n")
    # As in SGLang, the prefill's token counts here, so a short reply can exceed the verify window.
    length = reply.output_tokens / reply.verify_passes if reply.verify_passes else 1
    speed = reply.output_tokens / reply.seconds
    print("\n".join(_box((f"{reply.seconds:.3f}", str(reply.output_tokens), f"{length:.3f}", f"{speed:.2f}"))))
    if reply.arrivals:
        print(f"Time to first token: {reply.first_token_seconds:.3f} s")
    return 0


async def _send(address: Address, flags: argparse.Namespace) -> Generation:
    params = {"max_tokens": flags.max_new_tokens, "temperature": flags.temperature}
    if flags.seed is not None:
        params["seed"] = flags.seed
    prompt = flags.prompt
    if prompt is None and flags.chat:
        prompt = _REQUEST
    elif prompt is None:
        prompt = f"Human: {_REQUEST}\n\nAssistant:"
        params["stop"] = _STOPS
    params |= flags.extra_request_body
    route = CHAT if flags.chat else COMPLETIONS
    async with connect(address) as connection:
        copies = (generate(connection, route, prompt, params, stream=flags.stream) for _ in range(flags.batch_size))
        replies = await asyncio.gather(*copies)
    return replies[0]


def _box(values: tuple[str, ...]) -> Iterator[str]:
    widths = [max(len(head), len(value)) + 2 for head, value in zip(_HEADS, values, strict=True)]
    rule = f"+{'+'.join('-' * width for width in widths)}+"
    for row in (_HEADS, values):
        yield rule
        yield f"|{'|'.join(cell.center(width) for cell, width in zip(row, widths, strict=True))}|"
    yield rule
