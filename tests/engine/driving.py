"""Drives a `Core` in this process, and gathers its updates into replies."""

import json
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from lockstep.engine.core import Core
from lockstep.protocol.messages import LogprobQuery, Request, Sampling
from lockstep.protocol.settings import Settings
from lockstep.self_check.trial import drive
from lockstep.startup import resolve

TOYS = Path(__file__).parents[1] / "toy-models"


@cache
def golden(toy):
    return json.loads((TOYS / toy / "golden.json").read_text(encoding="utf-8"))["cases"]


@dataclass
class Reply:
    """Two replies are equal when their tokens, logprobs and endings are, bit for bit."""

    output: list = field(default_factory=list)
    prompt: list = field(default_factory=list)
    finish: object = None
    first_draft: object = field(default=None, compare=False)
    accepted: list = field(default_factory=list, compare=False)  # For each verify pass.
    num_drafts: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    num_retractions: int = field(default=0, compare=False)

    @property
    def tokens(self):
        return [scored.token for scored in self.output]

    def add(self, update):
        assert self.finish is None
        self.output += update.output
        self.prompt += update.prompt
        self.accepted += [update.num_accepted] if update.verified else []
        self.num_drafts += update.num_drafts
        self.first_draft = self.first_draft or update.first_draft
        self.finish, self.cached_tokens = update.finish, update.cached_tokens
        self.num_retractions = update.num_retractions


def small(model, **settings):
    """The settings of a small engine, for a toy's name or any folder."""
    defaults = {"device": "cpu", "max_total_tokens": 8192, "max_running_requests": 16, "chunked_prefill_size": 512}
    defaults |= {"speculative_algorithm": "NONE", "skip_self_check": True}
    defaults["cpu_threads"] = 1  # More would spin against the other tests' processes.
    path = TOYS / model if (TOYS / model).exists() else model
    return Settings(model_path=str(path), **defaults | settings)


def start(model, **settings):
    """A small engine whose unwritten memory is NaN."""
    core = Core(small(model, **settings))
    poison(core)
    return core


def overlapping():
    """A CPU engine that starts inside this pads its steps and plans a step ahead, as a GPU's does."""
    defaults = resolve.DEVICE_DEFAULTS
    return mock.patch.dict(defaults, cpu=replace(defaults["cpu"], asynchronous=True))


@torch.inference_mode()
def poison(core):
    """Fill the caches and the scratch with NaN. The engine must be idle, with nothing cached."""
    tensors = [part for cache in core.runner.caches.streams.values() for part in cache.parts]
    for tensor in [*tensors, *core.runner.scratch.memory]:
        if tensor.dtype != torch.int32:
            tensor.view(torch.uint8).fill_(0xFF)


def request(name, input_ids, *, first_draft=False, logprobs=None, **sampling):
    return Request(
        id=str(name),
        input_ids=list(input_ids),
        sampling=Sampling(**{"temperature": 0.0} | sampling),
        logprobs=logprobs or LogprobQuery(),
        return_first_draft=first_draft,
    )


def run(core, requests, arrivals=()):
    """The replies to `requests`, which are submitted at once or before the steps that `arrivals` give."""
    replies = {item.id: Reply() for item in requests}
    for update in drive(core, requests, arrivals):
        replies[update.id].add(update)
    assert core.stats().used_tokens == 0
    return list(replies.values())


def run_alone(core, requests):
    """Each request by itself, on an empty prefix cache."""
    replies = []
    for item in requests:
        assert core.flush_cache()
        replies += run(core, [item])
    return replies
