"""Whole steps of the engine: decoding and verifying against their floor, and prefill."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch

from lockstep.bench.floor import Tally
from lockstep.bench.shard import Echo
from lockstep.engine.core import Core
from lockstep.errors import EngineError
from lockstep.messages import Request, Sampling, Update
from lockstep.ops.interface import Ops
from lockstep.settings import Settings

_NUM_COUNTED_STEPS = 8
_NUM_STEERED_TOKENS = 256


@dataclass(frozen=True)
class Decoding:
    seconds: float  # Of the median step.
    rows: float  # Per sequence and step.
    weight_bytes: float  # Per step.
    experts_per_layer: float
    num_messages: float  # Per step: collectives, and the bytes that they bring from other ranks.
    message_bytes: float


def start(settings: Settings) -> tuple[Core, Echo]:
    """The engine, or with --tp-size its first rank alone."""
    echo = Echo()
    return Core(settings, join=echo if settings.tp_size > 1 else None), echo


def random_prompt(core: Core, num_tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(core.info.vocab_size), k=num_tokens)


def time_decoding(
    core: Core, batch_size: int, prompt_tokens: int, num_steps: int, echo: Echo | None = None
) -> Decoding:
    """Time steps in which every sequence decodes, then run the first of them again to count the bytes they read."""
    with _decoding(core, batch_size, prompt_tokens, num_steps) as steps:
        times, num_drafts = [time.perf_counter()], 0
        for _ in range(num_steps):
            num_drafts += sum(update.num_drafts for update in next(steps))
            times.append(time.perf_counter())
    tally, echo = Tally(core.runner.ops), echo or Echo()
    with _decoding(core, batch_size, prompt_tokens, num_steps) as steps, core.runner.through(cast(Ops, tally)):
        echo.num_messages = echo.num_bytes = 0
        for _ in range(_NUM_COUNTED_STEPS):
            next(steps)
    return Decoding(
        seconds=statistics.median(end - begin for begin, end in pairwise(times)),
        rows=1 + num_drafts / (batch_size * num_steps),
        weight_bytes=tally.num_bytes / _NUM_COUNTED_STEPS,
        experts_per_layer=tally.num_experts / max(tally.num_expert_layers, 1),
        num_messages=echo.num_messages / _NUM_COUNTED_STEPS,
        message_bytes=echo.num_bytes / _NUM_COUNTED_STEPS,
    )


def time_prefill(core: Core, prompt_tokens: int) -> tuple[float, int | None]:
    """Seconds to the first token of one uncached prompt, and on a GPU the peak bytes beside weights and pools."""
    on_gpu = core.info.settings.device == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    core.flush_cache()
    request = Request(id="", input_ids=random_prompt(core, prompt_tokens, 0), sampling=Sampling(max_new_tokens=1))
    began = time.perf_counter()
    core.submit(request)
    while core.busy:
        checked_step(core)
    held = core.info.weight_bytes + core.info.cache_bytes
    return time.perf_counter() - began, torch.cuda.max_memory_allocated() - held if on_gpu else None


@contextmanager
def _decoding(core: Core, batch_size: int, prompt_tokens: int, num_steps: int) -> Iterator[Iterator[Sequence[Update]]]:
    """The steps of a batch whose prompts are all done."""
    settings = core.info.settings
    depth, num_chunks = (
        settings.speculative_num_steps or 0,
        batch_size * prompt_tokens // (settings.chunked_prefill_size or 1),
    )
    max_new_tokens = (max(num_steps, _NUM_COUNTED_STEPS) + num_chunks + 8) * (depth + 1)
    core.flush_cache()
    for index in range(batch_size):
        prompt = random_prompt(core, prompt_tokens, index)
        # N-gram lookup finds nothing in random text, unless the output is steered to the prompt's own tokens.
        steered = prompt[-_NUM_STEERED_TOKENS:] if settings.speculative_algorithm == "NGRAM" else []
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            temperature=1.0 if steered else 0.0,
            seed=index,
            logit_bias=dict.fromkeys(steered, 100.0),
        )
        core.submit(Request(id=str(index), input_ids=prompt, sampling=sampling))

    def steps() -> Iterator[Sequence[Update]]:
        while True:
            updates = checked_step(core)
            if any(update.finish or update.num_retractions for update in updates):
                raise EngineError(f"{batch_size} requests do not fit at once: see --max-running-requests and the pool")
            yield updates

    running = steps()
    while len(next(running)) < batch_size:
        pass
    yield running
    for index in range(batch_size):
        core.abort(str(index))
    while core.busy:
        core.step()


def checked_step(core: Core) -> list[Update]:
    """A step's updates. A request that fails ends the benchmark."""
    updates = core.step()
    for update in updates:
        if update.finish and update.finish.reason == "error":
            raise EngineError(update.finish.message)
    return updates
