"""`lockstep bench serving`."""

import argparse
import asyncio
import math
import random
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from lockstep.bench import serving, workloads
from lockstep.bench.serving_report import write_reports
from lockstep.cli.command_parser import CommandParser, number, positive
from lockstep.cli.remote import add_address_flags, read_address
from lockstep.client.connection import Address, connect
from lockstep.client.download import default_cache, fetch
from lockstep.client.generation import CHAT, COMPLETIONS, GENERATE
from lockstep.client.reports import printable
from lockstep.protocol.errors import SettingsError

T = TypeVar("T")

_BACKENDS = {
    **dict.fromkeys(("openai", "sglang-oai", "vllm"), COMPLETIONS),
    **dict.fromkeys(("openai-chat", "sglang-oai-chat", "vllm-chat"), CHAT),
    "sglang": GENERATE,
}
_NUM_PROMPTS = 1000
_PROMPTS_PER_SEAT = 8
_WARM_UP_TOKENS = 32
_FLUSH = "/flush_cache?timeout=60"


def run(name: str, summary: str, arguments: list[str]) -> int:
    flags = _parser(name, summary).parse(arguments)
    address, is_random = read_address(flags), (flags.dataset_name or "").startswith("random")
    if flags.dataset_name == "custom" and not flags.dataset_path:
        raise SettingsError("--dataset-name custom needs --dataset-path")
    if flags.output_file and flags.output_file.suffix == ".html":
        raise SettingsError("--output-file names the JSON file; the HTML page is written beside it")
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
    add("--request-rate", type=_list(number(float, 1e-6)), nargs="+", help=f"Per second. Default: inf. {several}")
    add("--max-concurrency", type=_list(positive), nargs="+", help=f"Requests in flight. {several}")
    count = f"{_NUM_PROMPTS}, or {_PROMPTS_PER_SEAT} x --max-concurrency"
    add("--num-prompts", type=positive, help=f"Requests at each load. Default: {count}.")
    add("--warmup-requests", type=number(int, 0), default=1, help="Sent first, and not measured.")
    add("--flush-cache", action="store_true", help="Empty the server's prefix cache before each load.")
    add("--seed", type=int, default=1, help="Of the prompts and their times of arrival.")

    add = parser.flag_group("requests")
    add("--backend", choices=_BACKENDS, default="openai", help="The route: completions, chat, or SGLang's /generate.")
    datasets = ("random", "random-ids", "sharegpt", "custom")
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

    add = parser.flag_group("results")
    add("--output-file", type=Path, help="JSON, with an HTML page beside it. Default: a file in bench-results/.")
    return parser


def _list(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(part) for part in text.split(",")]


def _loads(flags: argparse.Namespace) -> list[serving.Load]:
    rates = [rate if math.isfinite(rate) else None for part in flags.request_rate or [[math.inf]] for rate in part]
    limits = [limit for part in flags.max_concurrency or [[None]] for limit in part]
    return [serving.Load(rate, limit) for rate in rates for limit in limits]


async def _sweep(address: Address, flags: argparse.Namespace) -> int:
    route, loads = _BACKENDS[flags.backend], _loads(flags)
    params = {"temperature": flags.temperature} | ({} if flags.disable_ignore_eos else {"ignore_eos": True})
    path = flags.output_file or Path(f"bench-results/serving-{datetime.now():%Y%m%d-%H%M%S}.json")
    async with connect(address) as connection:
        send = serving.Sender(connection, route, params | flags.extra_request_body)
        if flags.dataset_path:
            stored = workloads.file_items(flags.dataset_path, flags.output_len, connection.served.max_tokens)
            workload = {"dataset": str(flags.dataset_path), "output_len": flags.output_len}
        else:
            workload = {name: value for name, value in vars(flags).items() if name.startswith("random_")}
        settings = {"url": address.url + route, **workload, "seed": flags.seed, **send.params}

        def draw(rng: random.Random, count: int) -> list[workloads.Item]:
            if flags.dataset_path:
                return workloads.draw(rng, stored, count)
            lengths = (flags.random_input_len, flags.random_output_len, flags.random_range_ratio)
            return workloads.random_items(rng, count, *lengths, None if route == CHAT else flags.random_vocab_size)

        # Now, so that a path that cannot be written is found before the run and not after it.
        points: list[serving.Point] = []
        write_reports(path, connection.served, settings, points, flags.backend)
        for item in draw(random.Random(f"{flags.seed} warm-up"), flags.warmup_requests):
            await send(replace(item, max_tokens=min(item.max_tokens, _WARM_UP_TOKENS)))
        for load in loads:
            if flags.flush_cache:
                await connection.command(_FLUSH)
            # Other prompts for each load, or the prefix cache would answer all but the first.
            rng = random.Random(f"{flags.seed} {load}")
            count = flags.num_prompts or _PROMPTS_PER_SEAT * (load.max_concurrency or 0) or _NUM_PROMPTS
            points.append(await serving.measure(send, draw(rng, count), load, rng))
            print(printable("\n".join(serving.lines(points[-1], flags.backend))), flush=True)
            write_reports(path, connection.served, settings, points, flags.backend)
    if len(points) > 1:
        _print_table(serving.table(points))
    print(f"Results: {path}\nPlot: {path.with_suffix('.html')}", flush=True)
    for point in points:
        for cause, count in list(point.errors.items())[:3]:
            print(f"FAILED ({point.load}): {count} x {cause}", file=sys.stderr)
    return int(any(point.errors for point in points))


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))
