"""How far a server's next-token distributions are from a reference server's, on text that the reference sampled."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from lockstep.client.connection import Connection
from lockstep.client.generation import GENERATE

Top = Mapping[int, float]  # The logprobs of the likeliest tokens.

_NUM_TOP = 64
_LEAST_MASS = 1e-7  # Float32 logprobs cannot resolve a smaller remainder.


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    start: int  # The first position that was sampled.


class _Meta(Struct):
    input_top_logprobs: list[list[tuple[float, int, Any]] | None] | None = None


class _Reply(Struct):
    output_ids: list[int]
    meta_info: _Meta


class _Candidate(Struct):
    id: int
    logprob: float


class _Position(Struct):
    top_logprobs: list[_Candidate]


class _LlamaReply(Struct):
    completion_probabilities: list[_Position] = []


def divergence(reference: Top, other: Top) -> float:
    """KL(reference, other) in nats. Tokens that either side does not list count as one, so it is a lower bound."""
    pairs = [(math.exp(reference[token]), math.exp(other[token])) for token in reference.keys() & other.keys()]
    reference_rest = max(1 - sum(p for p, _ in pairs), _LEAST_MASS)
    other_rest = max(1 - sum(q for _, q in pairs), _LEAST_MASS)
    pairs.append((reference_rest, other_rest))
    return sum(p * math.log(p / q) for p, q in pairs if p > 0 and q > 0)


async def sample(reference: Connection, prompt: list[int], num_tokens: int) -> Passage:
    sampling = {"max_new_tokens": num_tokens, "min_new_tokens": num_tokens, "temperature": 0.8, "sampling_seed": 0}
    reply = await reference.fetch(GENERATE, _Reply, {"input_ids": prompt, "sampling_params": sampling})
    return Passage(prompt + reply.output_ids, len(prompt))


async def distributions(server: Connection, passages: Sequence[Passage]) -> list[Top]:
    """One for each sampled position. It is empty if the server gave none."""
    read = _from_sglang if server.served.speaks_sglang else _from_llama_cpp
    return [top for passage in passages for top in await read(server, passage)]


async def _from_sglang(server: Connection, passage: Passage) -> list[Top]:
    body: dict[str, Any] = {"input_ids": passage.tokens, "sampling_params": {"max_new_tokens": 1}}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": _NUM_TOP}
    tops = (await server.fetch(GENERATE, _Reply, body)).meta_info.input_top_logprobs or []
    return [{token: logprob for logprob, token, _ in top or ()} for top in tops[passage.start :]]


async def _from_llama_cpp(server: Connection, passage: Passage) -> list[Top]:
    """It scores no prompt, so each position is a request. It gives nothing after drawing part of a character."""
    tops: list[Top] = []
    for end in range(passage.start, len(passage.tokens)):
        body = {"prompt": passage.tokens[:end], "n_predict": 1, "n_probs": _NUM_TOP, "temperature": 0}
        positions = (await server.fetch("/completion", _LlamaReply, body)).completion_probabilities
        tops.append({entry.id: entry.logprob for position in positions[:1] for entry in position.top_logprobs})
    return tops
