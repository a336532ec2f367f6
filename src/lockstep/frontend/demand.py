"""What a request's jobs ask of the server all together: the limits on those totals, and the memory that they need."""

import asyncio
import math
from collections.abc import Sequence

from lockstep.frontend import limits
from lockstep.frontend.budget import Account
from lockstep.frontend.job import Job
from lockstep.frontend.routed_experts import BYTES_PER_EXPERT
from lockstep.protocol.messages import LOGPROB_PAIR

# A reply that may end by itself is expected to have this many tokens, or its maximum if that is lower. Most chats set
# no maximum, and few of them fill the context.
EXPECTED_REPLY_TOKENS = 4096

_BYTES_PER_PROMPT_POSITION = 128  # A `Scored`.
_BYTES_PER_REPEATED_LOGPROB = 48  # Packed, and as JSON.
_BYTES_PER_SAMPLING_ENTRY = 128  # A bias, a stop or a stop token, here and in the worker.
_COPIES_OF_A_GRAMMAR = 2  # On its way to the worker, and in the worker.


class Demand:
    """One request's. Its prompts are not counted here, since what its body reserved covers them."""

    def __init__(self, account: Account) -> None:
        self.repeats_logprobs = False  # Every event of the stream has all of them so far, so their JSON is kept.
        self._account = account
        self._num_logprobs = 0  # In the output so far.
        self._num_reserved_logprobs = 0
        self._num_experts = 0  # Routed experts, likewise.
        self._num_reserved_experts = 0

    def reserve(self, jobs: Sequence[Job], num_choices: int) -> asyncio.Future[None]:
        """Check the totals, and ask the budget for the memory."""
        num_tokens = num_choices * sum(len(job.request.input_ids) for job in jobs)
        num_scored = num_choices * sum(map(_num_scored_positions, jobs))
        num_prompt_logprobs = num_choices * sum(_num_scored_positions(job) * (1 + _num_pairs(job)) for job in jobs)
        num_output_logprobs = num_choices * sum(_expected_tokens(job) * _num_pairs(job) for job in jobs)
        num_experts = num_choices * sum(map(_num_expected_experts, jobs))
        num_grammar_chars = sum(map(_num_grammar_chars, jobs))
        limits.at_most("the number of prompt tokens times n", num_tokens, limits.MAX_PROMPT_TOKENS)
        limits.at_most("the number of prompt logprobs", num_prompt_logprobs, limits.MAX_PROMPT_LOGPROBS)
        self._check_output(num_output_logprobs)
        _check_experts(num_experts)
        limits.at_most("the length of all the prompts' grammars", num_grammar_chars, limits.MAX_BATCH_GRAMMAR_CHARS)

        self._num_reserved_logprobs = num_output_logprobs
        self._num_reserved_experts = num_experts
        return self._account.reserve(
            num_scored * _BYTES_PER_PROMPT_POSITION
            + (num_prompt_logprobs + num_output_logprobs) * self._bytes_per_logprob
            + num_experts * BYTES_PER_EXPERT
            + num_grammar_chars * _COPIES_OF_A_GRAMMAR
            + sum(map(_num_sampling_entries, jobs)) * _BYTES_PER_SAMPLING_ENTRY
        )

    def count_output(self, job: Job, num_tokens: int) -> None:
        """Replies that grow longer than expected go on, at the cost of requests that wait, up to the limit."""
        self._num_logprobs += num_tokens * _num_pairs(job)
        if self._num_logprobs > self._num_reserved_logprobs:
            self._check_output(self._num_logprobs)
            self._account.overdraw((self._num_logprobs - self._num_reserved_logprobs) * self._bytes_per_logprob)
            self._num_reserved_logprobs = self._num_logprobs

    def count_experts(self, packed: bytes) -> None:
        """As `count_output`, for an update's routed experts."""
        self._num_experts += len(packed) // BYTES_PER_EXPERT
        if self._num_experts > self._num_reserved_experts:
            _check_experts(self._num_experts)
            self._account.overdraw((self._num_experts - self._num_reserved_experts) * BYTES_PER_EXPERT)
            self._num_reserved_experts = self._num_experts

    @property
    def _bytes_per_logprob(self) -> int:
        return _BYTES_PER_REPEATED_LOGPROB if self.repeats_logprobs else LOGPROB_PAIR.size

    def _check_output(self, num_logprobs: int) -> None:
        name = "the number of output logprobs (top, or of given tokens)"
        limits.at_most(name, num_logprobs, limits.MAX_OUTPUT_LOGPROBS)
        if self.repeats_logprobs:
            name += ", which a stream repeats without --incremental-streaming-output,"
            limits.at_most(name, num_logprobs, limits.MAX_REPEATED_OUTPUT_LOGPROBS)


def _check_experts(num_experts: int) -> None:
    limits.at_most("return_routed_experts: the number of experts", num_experts, limits.MAX_ROUTED_EXPERTS)


def _num_expected_experts(job: Job) -> int:
    start = job.request.routed_experts_start
    if start is None or job.routed_shape is None:
        return 0
    return (len(job.request.input_ids) - start + _expected_tokens(job)) * math.prod(job.routed_shape)


def _num_pairs(job: Job) -> int:
    """The logprobs at each position, beside that of its own token."""
    return job.request.logprobs.entries_per_position - 1


def _num_scored_positions(job: Job) -> int:
    start = job.request.logprobs.prompt_start
    return 0 if start is None else len(job.request.input_ids) - start


def _expected_tokens(job: Job) -> int:
    sampling = job.request.sampling
    if not (sampling.stop_token_ids or job.stops.strings or job.stops.patterns):
        return sampling.max_new_tokens
    return min(sampling.max_new_tokens, max(sampling.min_new_tokens, EXPECTED_REPLY_TOKENS))


def _num_grammar_chars(job: Job) -> int:
    grammar = job.request.sampling.grammar
    return len(grammar.source) if grammar else 0


def _num_sampling_entries(job: Job) -> int:
    sampling = job.request.sampling
    return len(sampling.logit_bias) + len(sampling.stop_token_ids) + len(job.stops.strings)
