"""Load on a server at a request rate or a concurrency, and what its users would have felt."""

import asyncio
import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from lockstep.bench.workloads import BenchRequest
from lockstep.client.connection import Connection
from lockstep.client.errors import ServerError
from lockstep.client.generation import Generation, Route, accept_length, generate
from lockstep.client.reports import progress

_WIDTH = 52
_TITLES = {
    "e2e_latency": ("End-to-End Latency", "E2E Latency"),
    "ttft": ("Time to First Token", "TTFT"),
    "tpot": ("Time per Output Token (excl. 1st token)", "TPOT"),
    "itl": ("Inter-Token Latency", "ITL"),
}


@dataclass(frozen=True)
class Load:
    request_rate: float | None  # Per second, as a Poisson process. None sends all at once.
    max_concurrency: int | None

    def __str__(self) -> str:
        parts = []
        if self.request_rate:
            parts.append(f"{self.request_rate:g} req/s")
        if self.max_concurrency:
            parts.append(f"{self.max_concurrency} at once")
        return ", ".join(parts) or "all at once"


@dataclass(frozen=True)
class LatencyStats:
    mean: float
    median: float
    p90: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True, kw_only=True)
class TurnResult:
    """The same turn of every conversation."""

    turn: int
    completed: int
    mean_input_tokens: float
    cache_hit_rate: float | None
    ttft_ms: LatencyStats | None


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """One load's result. Failed requests count in `errors` alone."""

    load: Load
    duration: float
    completed: int
    errors: dict[str, int]
    total_input_tokens: int
    total_output_tokens: int
    request_throughput: float
    input_throughput: float
    output_throughput: float
    concurrency: float
    user_speed: float | None  # Tokens per second after the first, for the median request.
    accept_length: float | None
    accept_length_by_category: dict[str, float]
    milliseconds: dict[str, LatencyStats]  # By the keys of `_TITLES`; one that no request gave a value for is absent.
    cache_hit_rate: float | None  # The share of the input tokens. None if the server reports none.
    turns: list[TurnResult]  # Empty unless the requests were conversations.


@dataclass(frozen=True)
class Sender:
    connection: Connection
    route: Route
    params: dict[str, Any]

    async def __call__(self, item: BenchRequest) -> Generation:
        params = {"max_tokens": item.max_tokens, **self.params}
        reply = await generate(self.connection, self.route, item.prompt, params, stream=True)
        if not reply.output_tokens:
            raise ServerError(f"{self.route}: the stream has no token count (stream_options.include_usage)")
        return reply


def arrival_times(rng: random.Random, count: int, rate: float | None) -> Iterator[float]:
    now = 0.0
    for _ in range(count):
        yield now
        now += rng.expovariate(rate) if rate else 0


async def measure(
    send: Sender, items: Sequence[BenchRequest], load: Load, rng: random.Random, pause_seconds: float = 0
) -> LoadResult:
    """Nothing is retried: a second attempt would hide an overload. A request's clock starts when it is sent.

    A conversation pauses after each reply and then queues behind the others. It ends at a turn that fails.
    """
    limit = asyncio.Semaphore(load.max_concurrency or len(items))
    replies: list[tuple[BenchRequest, Generation]] = []
    errors: Counter[str] = Counter()

    async def converse(item: BenchRequest) -> None:
        while True:
            try:
                async with limit:
                    reply = await send(item)
            except ServerError as error:
                errors[str(error)] += 1
                bar.update(1 + len(item.later_inputs))
                return
            replies.append((item, reply))
            bar.update()
            following = item.next_turn(reply.text)
            if following is None:
                return
            item = following
            await asyncio.sleep(pause_seconds)

    with progress(str(load), sum(1 + len(item.later_inputs) for item in items)) as bar:
        began = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for item, due in zip(items, arrival_times(rng, len(items), load.request_rate), strict=True):
                await asyncio.sleep(began + due - time.perf_counter())  # By the schedule, so that no lateness adds up.
                tasks.create_task(converse(item))
        duration = time.perf_counter() - began
    return summarise(load, duration, replies, errors)


def summarise(
    load: Load, duration: float, answered: Sequence[tuple[BenchRequest, Generation]], errors: Counter[str]
) -> LoadResult:
    replies = [reply for _, reply in answered]
    seconds = _latencies(replies)
    input_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    # SGLang leaves the count out where it is 0, so one reply that has it shows that the server reports it.
    reports_hits = any(reply.cached_tokens is not None for reply in replies)
    return LoadResult(
        load=load,
        duration=duration,
        completed=len(replies),
        errors=dict(errors.most_common()),
        total_input_tokens=input_tokens,
        total_output_tokens=output_tokens,
        request_throughput=len(replies) / duration,
        input_throughput=input_tokens / duration,
        output_throughput=output_tokens / duration,
        concurrency=sum(seconds["e2e_latency"]) / duration,
        user_speed=1 / statistics.median(seconds["tpot"]) if seconds["tpot"] else None,
        accept_length=_accept_length(replies),
        accept_length_by_category=_accept_length_by_category(answered),
        milliseconds={name: _in_milliseconds(values) for name, values in seconds.items() if values},
        cache_hit_rate=_hit_rate(replies) if reports_hits else None,
        turns=list(_turns(answered, reports_hits)),
    )


def _hit_rate(replies: Sequence[Generation]) -> float | None:
    input_tokens = sum(reply.prompt_tokens for reply in replies)
    return sum(reply.cached_tokens or 0 for reply in replies) / input_tokens if input_tokens else None


def _turns(answered: Sequence[tuple[BenchRequest, Generation]], reports_hits: bool) -> Iterator[TurnResult]:
    for turn in sorted({item.turn for item, _ in answered if item.turn}):
        replies = [reply for item, reply in answered if item.turn == turn]
        ttfts = [reply.first_token_seconds for reply in replies if reply.arrivals]
        yield TurnResult(
            turn=turn,
            completed=len(replies),
            mean_input_tokens=statistics.fmean(reply.prompt_tokens for reply in replies),
            cache_hit_rate=_hit_rate(replies) if reports_hits else None,
            ttft_ms=_in_milliseconds(ttfts) if ttfts else None,
        )


def _latencies(replies: Sequence[Generation]) -> dict[str, list[float]]:
    """In seconds, by the keys of `_TITLES`."""
    seconds: dict[str, list[float]] = {name: [] for name in _TITLES}
    for reply in replies:
        seconds["e2e_latency"].append(reply.seconds)
        if not reply.arrivals:
            continue
        seconds["ttft"].append(reply.first_token_seconds)
        if reply.output_tokens > 1:
            seconds["tpot"].append((reply.seconds - reply.first_token_seconds) / (reply.output_tokens - 1))
        for (then, _), (now, num_tokens) in pairwise(reply.arrivals):
            # A verify pass brings several tokens in one event. They share its gap, as in SGLang.
            seconds["itl"] += [(now - then) / num_tokens] * num_tokens
    return seconds


def _accept_length(replies: Sequence[Generation]) -> float | None:
    return accept_length((reply.output_tokens, reply.verify_passes) for reply in replies)


def _accept_length_by_category(answered: Sequence[tuple[BenchRequest, Generation]]) -> dict[str, float]:
    lengths = {}
    for category in sorted({item.category for item, _ in answered if item.category}):
        length = _accept_length([reply for item, reply in answered if item.category == category])
        if length:
            lengths[category] = length
    return lengths


def lines(point: LoadResult, backend: str) -> Iterator[str]:
    """In SGLang's layout and with its labels."""

    def row(label: str, value: object) -> str:
        return f"{label + ':':<40} " + (f"{value:.2f}" if isinstance(value, float) else str(value))

    yield " Serving Benchmark Result ".center(_WIDTH, "=")
    rows = {
        "Backend": backend,
        "Traffic request rate": point.load.request_rate or math.inf,
        "Max request concurrency": point.load.max_concurrency or "not set",
        "Successful requests": point.completed,
        "Failed requests": sum(point.errors.values()),
        "Benchmark duration (s)": point.duration,
        "Total input tokens": point.total_input_tokens,
        "Total generated tokens": point.total_output_tokens,
        "Request throughput (req/s)": point.request_throughput,
        "Input token throughput (tok/s)": point.input_throughput,
        "Output token throughput (tok/s)": point.output_throughput,
        "Total token throughput (tok/s)": point.input_throughput + point.output_throughput,
        "Speed per user (tok/s)": point.user_speed,
        "Concurrency": point.concurrency,
        "Cache hit rate": None if point.cache_hit_rate is None else f"{point.cache_hit_rate:.1%}",
        "Accept length": point.accept_length,
        **{f"  {category}": length for category, length in point.accept_length_by_category.items()},
    }
    yield from (row(label, value) for label, value in rows.items() if value is not None)
    for name, stats in point.milliseconds.items():
        title, label = _TITLES[name]
        yield title.center(_WIDTH, "-")
        yield from (row(f"{statistic.title()} {label} (ms)", value) for statistic, value in vars(stats).items())
    if point.turns:
        yield "By Turn".center(_WIDTH, "-")
        yield from aligned(turn_table(point))
    yield "=" * _WIDTH


def turn_table(point: LoadResult) -> list[list[str]]:
    """With a row of headings."""
    rows = [["Turn", "Replies", "Input", "Hit rate", "TTFT p50 ms", "p99"]]
    for turn in point.turns:
        hit_rate = "-" if turn.cache_hit_rate is None else f"{turn.cache_hit_rate:.1%}"
        ttfts = [f"{turn.ttft_ms.median:.1f}", f"{turn.ttft_ms.p99:.1f}"] if turn.ttft_ms else ["-", "-"]
        rows.append([str(turn.turn), str(turn.completed), f"{turn.mean_input_tokens:.0f}", hit_rate, *ttfts])
    return rows


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))


def table(points: Sequence[LoadResult]) -> list[list[str]]:
    """A sweep, with a row of headings."""
    heads = ["Load", "Output tok/s", "Per user tok/s", "Accept length", "TTFT p50 ms", "p99", "ITL p50 ms", "p99"]
    rows = [heads]
    for point in points:
        figures = [point.output_throughput, point.user_speed, point.accept_length]
        for name in ("ttft", "itl"):
            stats = point.milliseconds.get(name)
            figures += [stats.median, stats.p99] if stats else [None, None]
        cells = ["-" if figure is None else f"{figure:.2f}" for figure in figures]
        rows.append([str(point.load), *cells])
    return rows


def _in_milliseconds(seconds: Sequence[float]) -> LatencyStats:
    values = [1e3 * value for value in seconds]
    percentiles = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    return LatencyStats(
        mean=statistics.fmean(values),
        median=percentiles[49],
        p90=percentiles[89],
        p95=percentiles[94],
        p99=percentiles[98],
        max=max(values),
    )
