"""A request's committed tokens, and the one path by which tokens are committed."""

import math
from collections import deque
from dataclasses import dataclass, field

from lockstep.protocol.messages import Finish, Request, Update
from lockstep.protocol.step_plan import Outcome, Run
from lockstep.scheduler.cache.ledger import Holding

_NOT_FINITE = Finish("error", "the model produced a logit that is not finite (float16 may have overflowed)")


@dataclass(eq=False)
class Residence:
    """A sequence's stay in a slot, from admission until it ends or is preempted."""

    holding: Holding
    length: int  # Positions whose results have come back. The device may be ahead by what is in flight.
    num_unplanned: int  # Rows of its prefill for which no run has been planned yet.
    in_flight: deque[Run] = field(default_factory=deque)
    rows_in_flight: int = 0
    samples_in_flight: int = 0

    @property
    def max_length(self) -> int:
        """An upper bound of the length on the device; exact until the first draft is planned."""
        return self.length + self.rows_in_flight

    def send(self, run: Run) -> None:
        self.in_flight.append(run)
        self.rows_in_flight += run.max_rows
        self.samples_in_flight += run.samples

    def receive(self, run: Run) -> bool:
        """False for a run of an earlier stay."""
        if not self.in_flight or self.in_flight[0] is not run:
            return False
        self.in_flight.popleft()
        self.rows_in_flight -= run.max_rows
        self.samples_in_flight -= run.samples
        return True


class Sequence:
    def __init__(self, request: Request, seed: int) -> None:
        self.request = request
        self.seed = seed
        self.tokens = list(request.input_ids)
        self.num_wanted = request.sampling.max_new_tokens  # Output tokens still to come, at most.
        self.residence: Residence | None = None
        self.cached_tokens = 0
        self.num_retractions = 0
        self.owes_draft = request.return_first_draft
        self._stop_tokens = frozenset(request.sampling.stop_token_ids)
        start = request.logprobs.prompt_start
        # The positions whose logits are still to score the next prompt token.
        self.unscored = range(0) if start is None else range(start, len(self.tokens) - 1)

    def commit(self, run: Run, outcome: Outcome, *, verified: bool, looked_up: bool) -> Update:
        """Take the outcome token by token, so that the sequence ends just where one-token decoding would."""
        assert self.residence is not None
        finish, num_taken = None, 0
        for scored in outcome.output:
            if not math.isfinite(scored.logprob):
                finish = _NOT_FINITE
                break
            self.tokens.append(scored.token)
            num_taken, self.num_wanted = num_taken + 1, self.num_wanted - 1
            if scored.token in self._stop_tokens:
                finish = Finish("stop")
            if finish or not self.num_wanted:
                break
        if outcome.prompt:
            self.unscored = self.unscored[len(outcome.prompt) :]
            if not all(math.isfinite(scored.logprob) for scored in outcome.prompt):
                finish = _NOT_FINITE
        self.residence.length += run.num_known + max(num_taken - 1, 0)
        if not finish and not self.num_wanted and self.residence.length >= len(self.request.input_ids):
            finish = Finish("length")
        first_draft = outcome.draft if self.owes_draft else None
        self.owes_draft &= first_draft is None
        return Update(
            id=self.request.id,
            output=outcome.output[:num_taken],
            prompt=[] if finish is _NOT_FINITE else outcome.prompt,
            verified=verified,
            num_drafts=outcome.num_drafts,
            num_accepted=min(num_taken, max(len(outcome.output) - 1, 0)),
            looked_up=looked_up,
            cached_tokens=self.cached_tokens,
            num_retractions=self.num_retractions,
            first_draft=first_draft,
            finish=finish,
        )
