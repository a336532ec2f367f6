"""Whole steps of the engine: decoding and verifying against their floor, and prefill."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch

from lockstep.bench.floor import Tally
from lockstep.bench.shard import Echo
from lockstep.engine.core import Core
from lockstep.ops.observed import ObservedOps
from lockstep.protocol.errors import EngineError
from lockstep.protocol.messages import Grammar, Request, Sampling, Update
from lockstep.protocol.settings import Settings

NUM_SETTLING_STEPS = 4
_NUM_COUNTED_STEPS = 8
_NUM_STEERED_TOKENS = 256
_NUM_COMPILING_STEPS = 256  # That the other sequences may take before those with a grammar have started.
# A load's sequences count as one client request, so that its prompts run in order and in whole chunks.
GROUP = "load"

Step = Callable[[], Sequence[Update]]


@dataclass(frozen=True)
class Load:
    """Sequences that decode together."""

    batch_size: int
    prompt_tokens: int
    num_steps: int
    depth: int | None = None  # Drafts to verify in each step. None leaves that to the engine.
    grammars: Sequence[Grammar] = ()  # Of the first sequences.

    def requests(self, core: Core) -> list[Request]:
        settings = core.info.settings
        requests = []
        chunk_tokens = (settings.chunked_prefill_size or 1) / settings.attn_dp_size
        num_chunks = int(self.batch_size * self.prompt_tokens / chunk_tokens)
        num_steps = max(self.num_steps, _NUM_COUNTED_STEPS) + num_chunks + 2 * NUM_SETTLING_STEPS
        if self.grammars:
            num_steps += _NUM_COMPILING_STEPS
        for index in range(self.batch_size):
            prompt = random_prompt(core, self.prompt_tokens, index)
            # N-gram lookup finds nothing in random text, unless the output is steered to the prompt's own tokens.
            looks_up = settings.speculative_algorithm == "NGRAM" and self.depth != 0
            sampling = Sampling(
                max_new_tokens=num_steps * ((settings.speculative_num_steps or 0) + 1),
                temperature=1.0 if looks_up else 0.0,
                seed=index,
                logit_bias=dict.fromkeys(prompt[-_NUM_STEERED_TOKENS:] if looks_up else [], 100.0),
                grammar=self.grammars[index] if index < len(self.grammars) else None,
            )
            requests.append(Request(id=str(index), input_ids=prompt, sampling=sampling, depth=self.depth))
        return requests


@dataclass(frozen=True)
class StepTiming:
    seconds: float  # Of a step.
    rows: float  # Per sequence and step.


@dataclass(frozen=True)
class StepCounts:
    """Per step."""

    weight_bytes: float
    cache_bytes: float
    experts_per_layer: float
    num_messages: float  # Collectives, and the bytes that they bring from other ranks.
    message_bytes: float


def start(settings: Settings) -> tuple[Core, Echo]:
    """The engine, or with --tp-size its first rank alone."""
    echo = Echo()
    if settings.world_size == 1:
        return Core(settings), echo
    # The rank has this machine to itself, and its output means nothing, so no self-check could pass.
    alone = replace(settings, nnodes=settings.world_size, dist_init_addr="localhost:1", skip_self_check=True)
    return Core(alone, join=echo), echo


def random_prompt(core: Core, num_tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(core.info.vocab_size), k=num_tokens)


class DirectDriver:
    """Drives the engine from this process."""

    def __init__(self, core: Core) -> None:
        self._core = core

    @contextmanager
    def decoding(self, load: Load) -> Iterator[Step]:
        """The steps of a batch whose prompts are all done."""
        core = self._core
        requests = load.requests(self._core)
        core.flush_cache()
        for request in requests:
            core.submit(request, group=None if request.sampling.grammar else GROUP)  # Each compiles its own grammar.

        def step() -> Sequence[Update]:
            updates = checked_step(core)
            if any(update.finish or update.num_retractions for update in updates):
                raise batch_too_large(load)
            return updates

        started: set[str] = set()
        while len(started) < load.batch_size:
            started.update(update.id for update in step())
        let_drafter_observe(core, observes=load.depth != 0)
        yield step
        let_drafter_observe(core, observes=True)
        for request in requests:
            core.abort(request.id)
        while core.busy:
            core.step()

    def time(self, load: Load) -> StepTiming:
        """The median step."""
        with self.decoding(load) as step:
            times = [time.perf_counter()]
            num_drafts = 0
            for _ in range(load.num_steps):
                num_drafts += sum(update.num_drafts for update in step())
                times.append(time.perf_counter())
        seconds = statistics.median(end - begin for begin, end in pairwise(times))
        return StepTiming(seconds, 1 + num_drafts / (load.batch_size * load.num_steps))


def let_drafter_observe(core: Core, *, observes: bool) -> None:
    """Plain decoding is timed without the cost of keeping a drafter's cache current."""
    if core.runner.drafting:
        core.runner.drafting.observes = observes


def batch_too_large(load: Load) -> EngineError:
    return EngineError(f"{load.batch_size} requests do not fit at once: see --max-running-requests and the pool")


def count_decoding(core: Core, load: Load, echo: Echo | None = None) -> StepCounts:
    """Runs the load's first steps op by op."""
    tally = Tally()
    echo = echo or Echo()
    counted_ops = ObservedOps(core.runner.ops, tally)
    with DirectDriver(core).decoding(load) as step, core.runner.through(counted_ops), echo.counting():
        for _ in range(_NUM_COUNTED_STEPS):
            step()
        return StepCounts(
            weight_bytes=tally.num_bytes / _NUM_COUNTED_STEPS,
            cache_bytes=tally.cache_bytes / _NUM_COUNTED_STEPS,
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
    # The first rows of V4.1's late layers may be NaN. A lone rank repeats its rows, so its logits may be too.
    step = partial(checked_step, core) if core.info.settings.world_size == 1 else core.step
    began = time.perf_counter()
    core.submit(request)
    while core.busy:
        step()
    seconds = time.perf_counter() - began
    if not on_gpu:
        return seconds, None
    held_bytes = core.info.weight_bytes + core.info.cache_bytes
    return seconds, torch.cuda.max_memory_allocated() - held_bytes


def count_prefill(core: Core, prompt_tokens: int) -> Tally:
    tally = Tally()
    with core.runner.through(ObservedOps(core.runner.ops, tally)):
        time_prefill(core, prompt_tokens)
    return tally


def checked_step(core: Core) -> list[Update]:
    """A step's updates. A request that fails ends the benchmark."""
    updates = core.step()
    for update in updates:
        if update.finish and update.finish.reason == "error":
            raise EngineError(update.finish.message)
    return updates
