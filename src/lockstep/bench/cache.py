"""How much sooner a long prompt's first token comes from each tier of the prefix cache than from computing it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.bench.steps import checked_step, random_prompt
from lockstep.engine.core import Core
from lockstep.protocol.errors import EngineError
from lockstep.protocol.messages import LogprobQuery, Request, Sampling, Update
from lockstep.scheduler.scheduler import Scheduler

_NUM_TOP_LOGPROBS = 8  # So that a small difference in the bits shows.


@dataclass(frozen=True)
class FirstToken:
    seconds: float
    update: Update


def print_table(core: Core, sizes: Sequence[int], num_rounds: int) -> None:
    """Raises `EngineError` if a hit is not from the tier that it is meant to be from, or changes a bit."""
    print(core.info.fingerprint)
    print(" tokens  from      cached  seconds  times as fast")
    for num_tokens in sizes:
        rounds = [_time_tiers(core, num_tokens, seed) for seed in range(num_rounds)]
        computing_seconds = statistics.median(timings["computed"].seconds for timings in rounds)
        for tier, first in rounds[0].items():
            seconds = statistics.median(timings[tier].seconds for timings in rounds)
            cached = first.update.cached_tokens
            print(f"{num_tokens:7}  {tier:8} {cached:7} {seconds:8.3f} {computing_seconds / seconds:14.1f}", flush=True)


def _time_tiers(core: Core, num_tokens: int, seed: int) -> dict[str, FirstToken]:
    request = Request(
        id="",
        input_ids=random_prompt(core, num_tokens, seed),
        sampling=Sampling(max_new_tokens=1, temperature=0),
        logprobs=LogprobQuery(num_top=_NUM_TOP_LOGPROBS),
        cache_salt=str(time.time_ns()),  # The disk may hold the pages of an earlier run.
    )
    assert isinstance(core.scheduler, Scheduler)
    ledger = core.scheduler.ledger
    ledger.flush()
    timings = {"computed": _time_first_token(core, request)}

    def time_hit(tier: str, tokens_from_tier: Callable[[Update], int]) -> None:
        timings[tier] = _time_first_token(core, request)
        update = timings[tier].update
        if not update.cached_tokens or tokens_from_tier(update) < update.cached_tokens:
            raise EngineError(f"the prompt did not come from the {tier}: it is shorter than a page, or does not fit")
        is_whole_model = core.info.settings.world_size == 1  # A lone rank's output means nothing.
        if is_whole_model and update.output != timings["computed"].update.output:
            raise EngineError(f"a hit from the {tier} gave other logprobs than the computed prompt")

    time_hit("device", lambda update: update.cached_tokens)
    ledger.tree.clear()
    time_hit("host", lambda update: update.cached_host_tokens)
    if core.info.settings.hicache_storage_backend:
        ledger.flush()
        time_hit("disk", lambda update: update.cached_storage_tokens)
    return timings


def _time_first_token(core: Core, request: Request) -> FirstToken:
    """It returns once the request's pages have reached every tier."""
    began = time.perf_counter()
    core.submit(request)
    while not (updates := checked_step(core)):
        pass
    first = FirstToken(time.perf_counter() - began, updates[0])
    while core.busy:
        checked_step(core)
    return first
