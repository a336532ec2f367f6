"""Running requests on an idle engine, and finding where two replies to one request part."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING

from lockstep.protocol.messages import EngineInfo, LogprobQuery, Request, Sampling, Scored, Update

if TYPE_CHECKING:
    from lockstep.engine.core import Core

RUNNER_UP = LogprobQuery(num_top=2)  # A near-certain token's own logprob is too close to 0 to show much.


@dataclass
class Transcript:
    output: list[Scored] = field(default_factory=list)
    error: str | None = None
    accepted: list[int] = field(default_factory=list)  # For each verify pass that had drafts.
    cached_tokens: int = 0


@dataclass(frozen=True)
class Difference:
    index: int  # In the output.
    expected: Scored | None
    got: Scored | None
    error: str | None

    @classmethod
    def between(cls, plain: Transcript, other: Transcript) -> "Difference | None":
        """The first, in any bit. A reply that failed differs even from itself."""
        error = other.error or plain.error
        for index, (expected, got) in enumerate(zip_longest(plain.output, other.output)):
            if expected != got:
                return cls(index, expected, got, None if expected and got else error)
        return cls(len(plain.output), None, None, error) if error else None

    def describe(self, spell: Callable[[int], str] = str) -> str:
        def show(scored: Scored | None) -> str:
            return f"{spell(scored.token)} (logprob {scored.logprob!r})" if scored else "nothing"

        where, expected, got = f"output token {self.index}", self.expected, self.got
        if self.error:
            return f"at {where}, {self.error}"
        if expected and got and show(expected) == show(got):
            return f"{where} has the top logprobs {got.top}, but {expected.top} in plain decoding"
        return f"{where} is {show(got)}, but {show(expected)} in plain decoding"


def drive(core: "Core", requests: Sequence[Request], arrivals: Sequence[int] = ()) -> Iterator[Update]:
    """Submit `requests` at once, or before the steps that `arrivals` give, and run them to their end."""
    queue = deque(sorted(zip(arrivals or [0] * len(requests), requests, strict=True), key=lambda entry: entry[0]))
    num_steps = 0
    while queue or core.busy:
        while queue and queue[0][0] <= num_steps:
            core.submit(queue.popleft()[1])
        yield from core.step()
        num_steps += 1


def run(core: "Core", requests: Sequence[Request], arrivals: Sequence[int] = ()) -> list[Transcript]:
    transcripts = {request.id: Transcript() for request in requests}
    for update in drive(core, requests, arrivals):
        transcript = transcripts[update.id]
        transcript.output += update.output
        transcript.accepted += [update.num_accepted] if update.num_drafts else []
        transcript.cached_tokens = update.cached_tokens
        if update.finish and update.finish.reason == "error":
            transcript.error = update.finish.message
    return list(transcripts.values())


def arbitrary_tokens(count: int, vocab_size: int, salt: int = 0) -> list[int]:
    """The same on every rank and at every start."""
    return [(7919 * (index + 1) ** 2 + 104729 * (salt + 1)) % vocab_size for index in range(count)]


def forced_request(info: EngineInfo) -> Request:
    """A request whose drafts are all accepted, so that every row of a verify pass shows in its reply.

    A bias makes target and drafter repeat one token, and leaves the logprobs the model's own.
    """
    *opening, token = arbitrary_tokens(4, info.vocab_size)
    num_new = min((info.settings.speculative_num_steps or 0) + 2, info.max_request_tokens - 1)
    prompt = opening + [token] * info.settings.speculative_ngram_min_match
    return Request(
        id="forced",
        input_ids=prompt[num_new - info.max_request_tokens :],
        sampling=Sampling(max_new_tokens=num_new, temperature=0, logit_bias={token: 1e9}, seed=0),
        logprobs=RUNNER_UP,
    )
