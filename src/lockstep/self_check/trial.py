"""Running requests on an idle engine, and finding the first difference between two replies."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING

from msgspec.structs import replace

from lockstep.protocol.messages import EngineInfo, LogprobQuery, Request, Sampling, Scored, Update

if TYPE_CHECKING:
    from lockstep.engine.core import Core

# A near-certain token's logprob is too close to 0 to show a small error, so the second-best token's is compared too.
RUNNER_UP = LogprobQuery(num_top=2)


@dataclass
class Transcript:
    """A whole reply."""

    output: list[Scored] = field(default_factory=list)
    error: str | None = None
    accepted: list[int] = field(default_factory=list)  # How many drafts each verify pass accepted, if it had any.
    cached_tokens: int = 0


@dataclass(frozen=True)
class Difference:
    index: int  # In the output.
    expected: Scored | None
    got: Scored | None
    error: str | None

    @classmethod
    def between(cls, plain: Transcript, other: Transcript) -> "Difference | None":
        """The first token that differs in any bit. A reply that failed differs even from itself."""
        error = other.error or plain.error
        for index, (expected, got) in enumerate(zip_longest(plain.output, other.output)):
            if expected is None or got is None:  # One reply ended early, which an error would explain.
                return cls(index, expected, got, error)
            if expected != got:
                return cls(index, expected, got, error=None)
        if error:
            return cls(len(plain.output), expected=None, got=None, error=error)
        return None

    def describe(self, spell: Callable[[int], str] = str) -> str:
        def show(scored: Scored | None) -> str:
            return f"{spell(scored.token)} (logprob {scored.logprob!r})" if scored else "nothing"

        where = f"output token {self.index}"
        if self.error:
            return f"at {where}, {self.error}"
        if self.expected and self.got and show(self.expected) == show(self.got):
            return f"{where} has the top logprobs {self.got.top}, but {self.expected.top} in plain decoding"
        return f"{where} is {show(self.got)}, but {show(self.expected)} in plain decoding"


def drive(core: "Core", requests: Sequence[Request], arrivals: Sequence[int] = ()) -> Iterator[Update]:
    """Run `requests` to their end. `arrivals` gives the step before which each is submitted: by default, the first."""
    arrival_steps = arrivals or [0] * len(requests)
    schedule = sorted(zip(arrival_steps, requests, strict=True), key=lambda entry: entry[0])
    pending = deque(schedule)
    num_steps = 0
    while pending or core.busy:
        while pending and pending[0][0] <= num_steps:
            _, request = pending.popleft()
            core.submit(request)
        yield from core.step()
        num_steps += 1


def run(core: "Core", requests: Sequence[Request], arrivals: Sequence[int] = ()) -> list[Transcript]:
    transcripts = {request.id: Transcript() for request in requests}
    for update in drive(core, requests, arrivals):
        transcript = transcripts[update.id]
        transcript.output += update.output
        if update.num_drafts:
            transcript.accepted.append(update.num_accepted)
        transcript.cached_tokens = update.cached_tokens
        if update.finish and update.finish.reason == "error":
            transcript.error = update.finish.message
    return list(transcripts.values())


def with_max_new_tokens(request: Request, max_new_tokens: int) -> Request:
    return replace(request, sampling=replace(request.sampling, max_new_tokens=max_new_tokens))


def arbitrary_tokens(count: int, vocab_size: int, salt: int = 0) -> list[int]:
    """Tokens that look random, but are the same on every rank and at every start."""
    return [(7919 * (index + 1) ** 2 + 104729 * (salt + 1)) % vocab_size for index in range(count)]


def tokens_for_one_verify_pass(depth: int) -> int:
    """The length of a reply that has the prefill's token, `depth` accepted drafts, and the token after them."""
    return depth + 2


def forced_request(info: EngineInfo) -> Request:
    """A request whose drafts are all accepted, so that every row of a verify pass shows in its reply.

    A logit bias makes the target and the drafter repeat one token. The bias does not enter the reported logprobs.
    """
    *opening, token = arbitrary_tokens(4, info.vocab_size)
    prompt = opening + [token] * info.settings.speculative_ngram_min_match  # So that n-gram lookup drafts it too.
    depth = info.settings.speculative_num_steps or 0
    num_new_tokens = min(tokens_for_one_verify_pass(depth), info.max_request_tokens - 1)
    max_prompt_tokens = info.max_request_tokens - num_new_tokens
    return Request(
        id="forced",
        input_ids=prompt[-max_prompt_tokens:],
        sampling=Sampling(max_new_tokens=num_new_tokens, temperature=0, logit_bias={token: 1e9}, seed=0),
        logprobs=RUNNER_UP,
    )
