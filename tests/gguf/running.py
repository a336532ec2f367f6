"""Small engines on GGUF files."""

import random

import pytest

from lockstep.engine.core import Core
from lockstep.protocol.messages import LogprobQuery
from tests.engine.driving import request, run, small

BACKENDS = ["reference", "cpu"]


def start_settings(path, **settings):
    return small(str(path), **{"dtype": "float32", "kernel_backend": BACKENDS[-1], "cpu_threads": 1} | settings)


def start_gguf(path, **settings):
    return Core(start_settings(path, **settings))


def score(core, length=40):
    """The logprobs of a random prompt."""
    prompt = random.Random(0).choices(range(3, 96), k=length)
    (reply,) = run(core, [request(0, prompt, logprobs=LogprobQuery(prompt_start=0), max_new_tokens=1)])
    return [scored.logprob for scored in reply.prompt + reply.output]


def assert_close(logprobs, expected):
    assert logprobs == pytest.approx(expected, abs=1e-3)
