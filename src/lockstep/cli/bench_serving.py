"""`lockstep bench serving`."""

import argparse
import asyncio
import math
import random
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from lockstep.bench import serving, workloads
from lockstep.bench.serving_report import write_reports
from lockstep.cli.command_parser import CommandParser, number, positive
from lockstep.cli.remote import add_address_flags, read_address
from lockstep.client.connection import Address, connect
from lockstep.client.download import default_cache, fetch
from lockstep.client.generation import CHAT, COMPLETIONS, GENERATE, Route
from lockstep.client.reports import check_writable, printable
from lockstep.protocol.errors import SettingsError

T = TypeVar("T")
_Draw = Callable[[random.Random, int], list[workloads.BenchRequest]]

_BACKENDS = {
    **dict.fromkeys(("openai", "sglang-oai", "vllm"), COMPLETIONS),
    **dict.fromkeys(("openai-chat", "sglang-oai-chat", "vllm-chat"), CHAT),
    "sglang": GENERATE,
}
_NUM_PROMPTS = 1000
_NUM_CONVERSATIONS = 32
_PROMPTS_PER_CLIENT = 8
_WARM_UP_TOKENS = 32
_FLUSH = "/flush_cache?timeout=60"


def run(name: str, summary: str, arguments: list[str]) -> int:
    flags = _parser(name, summary).parse(arguments)
    address = read_address(flags)
    is_random = (flags.dataset_name or "").startswith("random")
    if flags.dataset_name == "custom" and not flags.dataset_path:
        raise SettingsError("--dataset-name custom needs --dataset-path")
    if flags.output_file and flags.output_file.suffix == ".html":
        raise SettingsError("--output-file names the JSON file; the HTML page is written beside it")
    is_agent = flags.dataset_name == "agent"
    if is_agent and flags.dataset_path:
        raise SettingsError("--dataset-name agent makes up its conversations, and takes no --dataset-path")
    flags.backend = flags.backend or ("openai-chat" if is_agent else "openai")
    flags.output_file = flags.output_file or Path(f"bench-results/serving-{datetime.now():%Y%m%d-%H%M%S}.json")
    check_writable(flags.output_file)
    check_writable(flags.output_file.with_suffix(".html"))
    if is_random and flags.dataset_path:
        print("Random prompts need no file: --dataset-path is not read.", file=sys.stderr)
        flags.dataset_path = None
    if flags.dataset_name == "sharegpt" and not flags.dataset_path:
        flags.dataset_path = fetch(workloads.SHAREGPT, flags.cache_dir)
    return asyncio.run(_sweep(address, flags))


def _parser(name: str, summary: str) -> CommandParser:
    parser = CommandParser(f"lockstep bench {name}", summary)
    add_address_flags(parser)
    add = parser.flag_group("load")
    several = "Several values make a sweep."
    add(
        "--request-rate",
        type=_comma_separated(number(float, 1e-6)),
        nargs="+",
        help=f"Per second. Default: inf. {several}",
    )
    add("--max-concurrency", type=_comma_separated(positive), nargs="+", help=f"Requests in flight. {several}")
    count = f"{_PROMPTS_PER_CLIENT} x --max-concurrency, or else {_NUM_PROMPTS} ({_NUM_CONVERSATIONS} for agents)"
    add("--num-prompts", type=positive, help=f"Requests or conversations at each load. Default: {count}.")
    add("--warmup-requests", type=number(int, 0), default=1, help="Sent first, and not measured.")
    add("--flush-cache", action="store_true", help="Empty the server's prefix cache before each load.")
    add("--seed", type=int, default=1, help="Of the prompts and their times of arrival.")

    add = parser.flag_group("requests")
    routes = "The route: completions, chat, or SGLang's /generate. Default: openai, or openai-chat for agents."
    add("--backend", choices=_BACKENDS, help=routes)
    datasets = ("random", "random-ids", "sharegpt", "custom", "agent")
    add("--dataset-name", choices=datasets, help="Default: random, or custom with --dataset-path.")
    add("--dataset-path", type=Path, help="Rows with a `prompt` and perhaps a `category`, or ShareGPT's file.")
    add("--cache-dir", type=Path, default=default_cache(), help="Where ShareGPT is kept once downloaded.")
    add("--output-len", "--sharegpt-output-len", type=positive, help="Tokens in each reply to a file's prompts.")
    add("--random-input-len", "--random-input", type=positive, default=1024, help="The longest prompt.")
    add("--random-output-len", "--random-output", type=positive, default=1024, help="The longest reply.")
    add("--random-range-ratio", type=number(float, 0, 1), default=0.0, help="Shortest / longest; 1 fixes the lengths.")
    add("--random-vocab-size", type=number(int, 32), default=512, help="Random token ids lie below this.")
    add("--disable-ignore-eos", action="store_true", help="Let replies end early.")
    add("--temperature", type=number(float, 0, 1e6), default=0.0, help="0 is greedy.")

    add = parser.flag_group("conversations (--dataset-name agent)")
    add("--agent-turns", type=positive, default=10, help="Requests in each conversation.")
    add("--agent-system-len", type=positive, default=2048, help="The system prompt, which all conversations share.")
    add("--agent-input-len", type=positive, default=384, help="The task, and then each turn's tool result.")
    add("--agent-output-len", type=positive, default=64, help="Each reply.")
    add("--agent-pause", type=number(float, 0, 1e6), default=0.0, help="Seconds between a reply and the next turn.")

    add = parser.flag_group("results")
    add("--output-file", type=Path, help="JSON, with an HTML page beside it. Default: a file in bench-results/.")
    return parser


def _comma_separated(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(part) for part in text.split(",")]


def _loads(flags: argparse.Namespace) -> list[serving.Load]:
    rates: list[float | None] = [None]
    if flags.request_rate:
        rates = [rate if math.isfinite(rate) else None for rate in chain.from_iterable(flags.request_rate)]
    limits: list[int | None] = [None]
    if flags.max_concurrency:
        limits = list(chain.from_iterable(flags.max_concurrency))
    return [serving.Load(rate, limit) for rate in rates for limit in limits]


def _num_prompts(flags: argparse.Namespace, load: serving.Load) -> int:
    if flags.num_prompts:
        return int(flags.num_prompts)
    if load.max_concurrency:
        return _PROMPTS_PER_CLIENT * load.max_concurrency
    return _NUM_CONVERSATIONS if flags.dataset_name == "agent" else _NUM_PROMPTS


def _workload(flags: argparse.Namespace, route: Route, context_tokens: int | None) -> tuple[_Draw, dict[str, Any]]:
    """How to draw requests, and the settings that describe them in the report."""
    if flags.dataset_path:
        stored = workloads.file_items(flags.dataset_path, flags.output_len, context_tokens)

        def draw_stored(rng: random.Random, count: int) -> list[workloads.BenchRequest]:
            return workloads.draw(rng, stored, count)

        return draw_stored, {"dataset": str(flags.dataset_path), "output_len": flags.output_len}

    vocab_size = None if route == CHAT else flags.random_vocab_size
    if flags.dataset_name == "agent":
        agents = workloads.AgentWorkload(
            num_turns=flags.agent_turns,
            system_tokens=flags.agent_system_len,
            input_tokens=flags.agent_input_len,
            output_tokens=flags.agent_output_len,
            vocab_size=vocab_size,
        )
        return agents.first_turns, {name: value for name, value in vars(flags).items() if name.startswith("agent_")}

    draw_random = partial(
        workloads.random_items,
        input_tokens=flags.random_input_len,
        output_tokens=flags.random_output_len,
        range_ratio=flags.random_range_ratio,
        vocab_size=vocab_size,
    )
    return draw_random, {name: value for name, value in vars(flags).items() if name.startswith("random_")}


async def _sweep(address: Address, flags: argparse.Namespace) -> int:
    route = _BACKENDS[flags.backend]
    params = {"temperature": flags.temperature}
    if not flags.disable_ignore_eos:
        params["ignore_eos"] = True
    path = flags.output_file
    async with connect(address) as connection:
        if route == CHAT and connection.served.owner == "lockstep":
            params["return_meta_info"] = True  # It has the cached tokens even without --enable-cache-report.
        send = serving.Sender(connection, route, params | flags.extra_request_body)
        draw, workload = _workload(flags, route, connection.served.max_tokens)
        settings = {"url": address.url + route, **workload, "seed": flags.seed, **send.params}

        points: list[serving.LoadResult] = []
        for item in draw(random.Random(f"{flags.seed} warm-up"), flags.warmup_requests):
            await send(replace(item, max_tokens=min(item.max_tokens, _WARM_UP_TOKENS)))
        for load in _loads(flags):
            if flags.flush_cache:
                await connection.command(_FLUSH)
            # Other prompts for each load, or the prefix cache would answer all but the first.
            rng = random.Random(f"{flags.seed} {load}")
            point = await serving.measure(send, draw(rng, _num_prompts(flags, load)), load, rng, flags.agent_pause)
            points.append(point)
            try:
                print(printable("\n".join(serving.lines(point, flags.backend))), flush=True)
            finally:  # If either the output or the file fails, the other still has the figures.
                write_reports(path, connection.served, settings, points, flags.backend)
    return _conclude(points, path)


def _conclude(points: list[serving.LoadResult], path: Path) -> int:
    if len(points) > 1:
        print(*serving.aligned(serving.table(points)), sep="\n")
    if any(point.turns and point.cache_hit_rate is None for point in points):
        hint = "Lockstep and SGLang need --enable-cache-report, and vLLM --enable-prompt-tokens-details"
        print(f"No hit rate: the server reported no cached tokens. {hint}.", file=sys.stderr)
    print(f"Results: {path}\nPlot: {path.with_suffix('.html')}", flush=True)
    for point in points:
        for cause, count in list(point.errors.items())[:3]:
            print(f"FAILED ({point.load}): {count} x {cause}", file=sys.stderr)
    return 1 if any(point.errors for point in points) else 0
