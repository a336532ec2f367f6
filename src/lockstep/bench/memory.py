"""The worst step that an engine's limits allow, and the GPU memory that is in use at its peak."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from lockstep.bench.steps import GROUP, Load, checked_step, random_prompt
from lockstep.engine.core import Core
from lockstep.protocol.errors import EngineError
from lockstep.protocol.messages import LogprobQuery, Request, Sampling

_SAMPLING_SECONDS = 0.01
_SHORT_PROMPT_TOKENS = 16
_NUM_CHUNKS = 3
_NUM_TOP_LOGPROBS = 20


@dataclass
class Peak:
    used_bytes: int = 0  # By everything on the GPU, the driver included.
    total_bytes: int = 0


@contextmanager
def watch_peak(device: torch.device) -> Iterator[Peak]:
    """PyTorch keeps what it has once taken, so a peak in a step cannot fall between two samples."""
    peak = Peak()
    ended = threading.Event()

    def sample() -> None:
        free_bytes, peak.total_bytes = torch.cuda.mem_get_info(device)
        peak.used_bytes = max(peak.used_bytes, peak.total_bytes - free_bytes)

    def watch() -> None:
        while not ended.wait(_SAMPLING_SECONDS):
            sample()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield peak
    finally:
        ended.set()
        thread.join()
        sample()


@dataclass(frozen=True)
class WorstStep:
    prompt_rows: int
    num_verifying: int  # Requests, each with `depth` drafts.
    depth: int


def run_worst_step(core: Core) -> WorstStep:
    """Full prompt chunks in one slot, while all others verify at full depth. Every row asks for top logprobs."""
    settings = core.info.settings
    depth = settings.speculative_num_steps or 0
    top = LogprobQuery(num_top=_NUM_TOP_LOGPROBS)
    limits = core.rank.memory.limits
    load = Load(limits.num_slots - 1, _SHORT_PROMPT_TOKENS, num_steps=2 * _NUM_CHUNKS, depth=depth)
    verifying = [replace(request, logprobs=top) for request in load.requests(core)]
    for request in verifying:
        core.submit(request, group=GROUP)
    while len(checked_step(core)) < len(verifying):
        if not core.busy:
            raise EngineError(f"the cache does not hold {len(verifying)} short requests at once")

    num_tokens = min(_NUM_CHUNKS * limits.chunk_tokens, core.info.max_request_tokens - 1)
    prompt = random_prompt(core, num_tokens, seed=len(verifying))
    scored = replace(top, prompt_start=0)
    prefilling = Request(id="prompt", input_ids=prompt, sampling=Sampling(max_new_tokens=1), logprobs=scored)
    core.submit(prefilling, group=GROUP)
    steps = []
    while "prompt" in core.scheduler:
        updates = checked_step(core)
        prompt_rows = sum(len(update.prompt) for update in updates)
        num_verifying = sum(update.id != "prompt" and update.num_drafts == depth for update in updates)
        steps.append(WorstStep(prompt_rows, num_verifying, depth))
    for request in verifying:
        core.abort(request.id)
    while core.busy:
        core.step()
    return max(steps, key=lambda step: step.prompt_rows + step.num_verifying * (1 + depth))
