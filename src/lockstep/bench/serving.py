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


async def measure(send: Sender, items: Sequence[BenchRequest], load: Load, rng: random.Random) -> LoadResult:
    """Nothing is retried: a second attempt would hide an overload. A request's clock starts when it is sent."""
    limit = asyncio.Semaphore(load.max_concurrency or len(items))
    replies: list[tuple[BenchRequest, Generation]] = []
    errors: Counter[str] = Counter()

    async def request(item: BenchRequest) -> None:
        async with limit:
            try:
                replies.append((item, await send(item)))
            except ServerError as error:
                errors[str(error)] += 1
        bar.update()

    with progress(str(load), len(items)) as bar:
        began = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for item, due in zip(items, arrival_times(rng, len(items), load.request_rate), strict=True):
                await asyncio.sleep(began + due - time.perf_counter())  # By the schedule, so that no lateness adds up.
                tasks.create_task(request(item))
        duration = time.perf_counter() - began
    return summarise(load, duration, replies, errors)


def summarise(
    load: Load, duration: float, answered: Sequence[tuple[BenchRequest, Generation]], errors: Counter[str]
) -> LoadResult:
    replies = [reply for _, reply in answered]
    seconds = _latencies(replies)
    input_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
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
        "Accept length": point.accept_length,
        **{f"  {category}": length for category, length in point.accept_length_by_category.items()},
    }
    yield from (row(label, value) for label, value in rows.items() if value is not None)
    for name, stats in point.milliseconds.items():
        title, label = _TITLES[name]
        yield title.center(_WIDTH, "-")
        yield from (row(f"{statistic.title()} {label} (ms)", value) for statistic, value in vars(stats).items())
    yield "=" * _WIDTH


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
