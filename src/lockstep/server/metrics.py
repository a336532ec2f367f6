"""Prometheus metrics, under the names that SGLang's dashboard reads."""

from collections import Counter, deque
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lockstep.frontend.acceptance import Acceptance
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.reply import Reply, ReplyStep
from lockstep.protocol.messages import OffloadStats, TierStats

_HIT_RATE_REQUESTS = 100
_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 1.5, 2, 3, 5, 7)]
_BUCKETS = [round(seconds, 4) for seconds in _SECONDS]

_COUNTERS = {
    "prompt_tokens": "Prompt tokens of finished requests.",
    "generation_tokens": "Tokens generated.",
    "num_requests": "Requests finished, aborted ones included.",
    "num_aborted_requests": "Requests aborted by their clients or by an error.",
}
_OFFLOAD_GAUGES = {
    "num_experts": "Routed experts of the first rank.",
    "num_host_experts": "Those in host memory.",
    "host_bytes": "Their size.",
}
_OFFLOAD_COUNTERS = {
    "num_reads": "Experts that a pass of their layer needed.",
    "num_host_reads": "Those that were in host memory.",
    "host_read_bytes": "Their size.",
    "num_cpu_reads": "Those of them that the CPU computed.",
    "num_swaps": "Experts that moved to the GPU, each in place of another.",
}
_TIER_GAUGES = {  # From each metric's name to its field and its text.
    "hicache_host_used_tokens": ("host_used_tokens", "Tokens that the host tier's used pages could hold."),
    "hicache_host_total_tokens": ("host_total_tokens", "Tokens that the host tier could hold."),
}
_TIER_COUNTERS = {
    "hicache_backup_tokens": ("stored_tokens", "Pages copied from the device to the host, in tokens."),
    "load_back_tokens": ("loaded_tokens", "Pages copied from the host to the device, in tokens."),
    "prefetched_tokens": ("read_tokens", "Pages read from the disk to the host, in tokens."),
}


class Metrics:
    """An observer of the front end, and a Prometheus collector."""

    def __init__(self, frontend: Frontend, model_name: str) -> None:
        self._frontend = frontend
        self._model_name = model_name
        self._counts: Counter[str] = Counter()
        self._cached_tokens: Counter[str] = Counter()  # By tier.
        self._acceptance = Acceptance()  # Unlike the front end's, never reset.
        self._recent_cached_tokens: deque[int] = deque(maxlen=_HIT_RATE_REQUESTS)
        self._recent_prompt_tokens: deque[int] = deque(maxlen=_HIT_RATE_REQUESTS)
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        self._latency = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._inter_token = self._histogram("inter_token_latency_seconds", "Between tokens, averaged within a step.")
        self._queue_time = self._histogram("queue_time_seconds", "From arrival to the step that ends the prefill.")

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def on_step(self, reply: Reply, step: ReplyStep) -> None:
        self._counts["generation_tokens"] += step.num_tokens
        if step.verified:
            self._acceptance.add(step.num_drafts, step.num_accepted)
        if step.num_tokens == len(reply.tokens):
            self._first_token.observe(step.seconds)
        else:
            for _ in range(step.num_tokens):
                self._inter_token.observe(step.seconds / step.num_tokens)

    def on_finish(self, reply: Reply) -> None:
        self._counts.update(
            prompt_tokens=reply.prompt_tokens,
            num_requests=1,
            num_aborted_requests=1 if reply.finish_reason == "abort" else 0,
        )
        self._cached_tokens.update(reply.cached_tokens_by_tier)
        self._recent_cached_tokens.append(reply.cached_tokens)
        self._recent_prompt_tokens.append(reply.prompt_tokens)
        self._latency.observe(reply.latency_seconds)
        if reply.queue_seconds is not None:
            self._queue_time.observe(reply.queue_seconds)

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._gauges_by_dp_rank()
        yield from self._counters()
        yield self._cached_tokens_by_tier()
        yield self._drafts_by_position("proposed", self._acceptance.by_proposed)
        yield self._drafts_by_position("accepted", self._acceptance.by_accepted)

    def _gauges(self) -> Iterator[Metric]:
        frontend = self._frontend
        stats = frontend.stats
        recent = frontend.totals.acceptance
        capacity = (frontend.info.settings.max_total_tokens or 0) * len(stats.by_dp_rank)
        hit_rate = _ratio(sum(self._recent_cached_tokens), sum(self._recent_prompt_tokens))
        throughput = frontend.totals.tokens_per_second if frontend.is_busy else 0.0
        for name, value, text in (
            ("num_running_reqs", stats.num_running, "Requests in the batch."),
            ("num_queue_reqs", stats.num_waiting, "Requests waiting for a place in the batch."),
            ("frontend_reserved_bytes", frontend.budget.used_bytes, "Host memory that requests have reserved."),
            ("frontend_waiting_reqs", frontend.budget.num_waiting, "Requests waiting for host memory."),
            ("gen_throughput", throughput, "Tokens generated per second."),
            ("cache_hit_rate", hit_rate, f"Cached share of the last {_HIT_RATE_REQUESTS} prompts' tokens."),
            ("num_used_tokens", stats.used_tokens, "Pool tokens held by running requests."),
            ("max_total_num_tokens", capacity, "Tokens in the pool."),
            ("token_usage", _ratio(stats.used_tokens, capacity), "Share of the pool held by running requests."),
            ("spec_accept_length", recent.tokens_per_pass or 0, "Tokens per verify pass, since the last flush."),
            ("spec_accept_rate", recent.rate, "Accepted share of the drafts."),
            ("spec_accept_collapsed", frontend.totals.collapse.is_raised, "1 while hardly any draft is accepted."),
            *_offload_rows(stats.offload, _OFFLOAD_GAUGES),
            *_tier_rows(stats.tiers, _TIER_GAUGES),
        ):
            gauge = GaugeMetricFamily(f"sglang:{name}", text, labels=["model_name"])
            gauge.add_metric([self._model_name], value)
            yield gauge

    def _gauges_by_dp_rank(self) -> Iterator[Metric]:
        dp_ranks = self._frontend.stats.dp_ranks
        if not dp_ranks:
            return
        for name, values, text in (
            ("running_reqs", [stats.num_running for stats in dp_ranks], "Requests in a DP rank's batch."),
            ("queue_reqs", [stats.num_waiting for stats in dp_ranks], "Requests waiting for a place in it."),
            ("used_tokens", [stats.used_tokens for stats in dp_ranks], "Tokens of its pool that they hold."),
        ):
            gauge = GaugeMetricFamily(f"sglang:dp_rank_{name}", text, labels=["model_name", "dp_rank"])
            for dp_rank, value in enumerate(values):
                gauge.add_metric([self._model_name, str(dp_rank)], value)
            yield gauge

    def _counters(self) -> Iterator[Metric]:
        stats = self._frontend.stats
        for name, value, text in (
            *((name, self._counts[name], text) for name, text in _COUNTERS.items()),
            ("num_retracted_requests", stats.num_preemptions, "Preemptions for lack of pool space."),
            ("spec_verify_calls", self._acceptance.num_passes, "Verify passes, counted per request."),
            *_offload_rows(stats.offload, _OFFLOAD_COUNTERS),
            *_tier_rows(stats.tiers, _TIER_COUNTERS),
        ):
            counter = CounterMetricFamily(f"sglang:{name}", text, labels=["model_name"])
            counter.add_metric([self._model_name], value)
            yield counter

    def _cached_tokens_by_tier(self) -> Metric:
        counter = CounterMetricFamily(
            "sglang:cached_tokens",
            "Prompt tokens of finished requests that came from the prefix cache, by its tier.",
            labels=["model_name", "cache_source"],
        )
        settings = self._frontend.info.settings
        tiers = ["device"]
        if settings.enable_hierarchical_cache:
            tiers.append("host")
        if settings.hicache_storage_backend:
            tiers.append("storage")
        for tier in tiers:
            counter.add_metric([self._model_name, tier], self._cached_tokens[tier])
        return counter

    def _drafts_by_position(self, name: str, histogram: list[int]) -> Metric:
        counter = CounterMetricFamily(
            f"sglang:spec_{name}_drafts",
            f"Drafts {name}, by their position in the chain, from 1.",
            labels=["model_name", "position"],
        )
        for position in range(1, len(self._acceptance.by_proposed)):
            counter.add_metric([self._model_name, str(position)], sum(histogram[position:]))
        return counter

    def _histogram(self, name: str, text: str) -> prometheus_client.Histogram:
        family = prometheus_client.Histogram(
            f"sglang:{name}", text, ["model_name"], buckets=_BUCKETS, registry=self._registry
        )
        return family.labels(self._model_name)


def _offload_rows(stats: OffloadStats | None, texts: dict[str, str]) -> list[tuple[str, int, str]]:
    return [(f"offload_{name}", getattr(stats, name), text) for name, text in texts.items()] if stats else []


def _tier_rows(stats: TierStats | None, metrics: dict[str, tuple[str, str]]) -> list[tuple[str, int, str]]:
    return [(name, getattr(stats, field), text) for name, (field, text) in metrics.items()] if stats else []


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
