"""A request's committed tokens, and the one path by which tokens are committed."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.protocol.messages import Finish, Request, Scored, Update
from lockstep.protocol.step_plan import Outcome, Run
from lockstep.sampling.thinking import Reasoning
from lockstep.scheduler.cache.ledger import PageTable
from lockstep.scheduler.cache.lookup import Hit, Prefix
from lockstep.scheduler.routed_experts import RoutedCursor
from lockstep.scheduler.tokens import Tokens

_NOT_FINITE = Finish("error", "the model produced a logit that is not finite (float16 may have overflowed)")


@dataclass(eq=False, kw_only=True)
class Group:
    """The sequences of one client request. The engine is shared fairly between groups, not between sequences."""

    key: Hashable
    priority: int
    arrival: int
    num_sequences: int = 0  # That have not ended.
    num_running: int = 0
    num_admitted_rows: int = 0  # Of all its prefills so far.
    waiting: OrderedDict["Sequence", None] = field(default_factory=OrderedDict)

    @property
    def first_waiting(self) -> "Sequence":
        return next(iter(self.waiting))


class Demand(NamedTuple):
    """What a waiting sequence would have needed when it was last looked up in the cache."""

    num_rows: int
    num_pages: int
    num_shared_pages: int  # That it would share with running sequences, beside those.
    found_at: int  # Times are rounds of admission.


@dataclass(eq=False, kw_only=True)
class SlotState:
    """What a sequence has while it occupies a slot: from admission until it ends or is preempted."""

    number: int  # Of its admission, among all since the start.
    page_table: PageTable
    length: int  # Positions whose results have come back. The device may be ahead by what is in flight.
    prefill: range  # The positions that were not in the cache.
    num_unplanned: int  # Rows of its prefill for which no run has been planned yet.
    num_earlier_rows: int  # Of the prefills that its group had begun before.
    served_at: int  # When its prefill last got rows.
    in_flight: deque[Run] = field(default_factory=deque)
    rows_in_flight: int = 0
    samples_in_flight: int = 0

    @property
    def max_length(self) -> int:
        """An upper bound of the length on the device; exact until the first draft is planned."""
        return self.length + self.rows_in_flight

    @property
    def size(self) -> int:
        """What its prefill counts as, when the smallest are served first."""
        return self.num_earlier_rows + self.num_unplanned

    def send(self, run: Run) -> None:
        self.in_flight.append(run)
        self.rows_in_flight += run.max_rows
        self.samples_in_flight += run.samples

    def receive(self, run: Run) -> bool:
        """False for a run that was planned before the sequence was last preempted."""
        if not self.in_flight or self.in_flight[0] is not run:
            return False
        self.in_flight.popleft()
        self.rows_in_flight -= run.max_rows
        self.samples_in_flight -= run.samples
        return True


class Sequence:
    def __init__(self, request: Request, seed: int, group: Group, arrival: int) -> None:
        self.request = request
        self.seed = seed
        self.group = group
        self.arrival = arrival
        self.tokens = Tokens(request.input_ids)
        self.num_wanted = request.sampling.max_new_tokens  # Output tokens still to come, at most.
        self.state: SlotState | None = None
        self.prefix = Prefix(request.cache_salt)

        # While it waits:
        self.demand: Demand | None = None
        self.first_passer: int | None = None  # The number of the next admission after it first found too few pages.
        self.grace_ends_at: int | None = None  # For the sequences that have passed it since.

        self.cached_tokens = 0
        self.cached_host_tokens = 0
        self.cached_storage_tokens = 0
        self.num_retractions = 0
        self.owes_draft = request.return_first_draft
        self.routed = RoutedCursor(request.routed_experts_start)
        self._reasoning = Reasoning(request.sampling.thinking_budget)
        # The positions whose logits are still to score the next prompt token.
        self.unscored = range(0)
        if request.logprobs.prompt_start is not None:
            self.unscored = range(request.logprobs.prompt_start, len(self.tokens) - 1)

    @property
    def prefill_end(self) -> int:
        """A resumed sequence's last token is left to a decoding step, so that even its drafts stay the same."""
        return max(len(self.request.input_ids), len(self.tokens) - 1)

    @property
    def max_cached(self) -> int:
        """The cache holds no logits, so a row that is scored or sampled from must run."""
        return self.unscored.start if self.unscored else self.prefill_end - 1

    def start(self, state: SlotState, hit: Hit) -> None:
        self.state = state
        self.first_passer = None
        self.grace_ends_at = None
        if not self.num_retractions:
            self.cached_tokens = hit.length
            self.cached_host_tokens = hit.host_tokens
            self.cached_storage_tokens = hit.storage_tokens

    def last_update(self, finish: Finish) -> Update:
        """For a sequence that ends between steps."""
        return Update(
            id=self.request.id,
            cached_tokens=self.cached_tokens,
            cached_host_tokens=self.cached_host_tokens,
            cached_storage_tokens=self.cached_storage_tokens,
            num_retractions=self.num_retractions,
            finish=finish,
        )

    def is_masked_up_to(self, position: int) -> bool:
        """Whether a grammar or the thinking budget may restrict a token that is drawn for `position` or before it."""
        if self.request.sampling.grammar is not None:
            return True
        if self.request.sampling.thinking_budget is None:
            return False
        return position >= len(self.tokens) + self._reasoning.num_free_tokens

    def commit(self, run: Run, outcome: Outcome, *, verified: bool, looked_up: bool) -> Update:
        """Take the outcome token by token, so that the sequence ends just where one-token decoding would."""
        assert self.state is not None
        output = self.tokens.output
        num_before = len(output)
        if outcome.prompt and not all(math.isfinite(scored.logprob) for scored in outcome.prompt):
            finish: Finish | None = _NOT_FINITE
        else:
            finish = self._take_tokens(outcome.output)
        num_taken = len(output) - num_before
        if outcome.prompt:
            self.unscored = self.unscored[len(outcome.prompt) :]

        if run.samples:
            # The sequence's last token is the next to run. If a late mask kept the run from adding one, it runs again.
            self.state.length = len(self.request.input_ids) + len(output) - 1
        else:
            self.state.length += run.num_known
        has_read_prompt = self.state.length >= len(self.request.input_ids)
        if finish is None and self.num_wanted == 0 and has_read_prompt:
            finish = Finish("length")

        first_draft = None
        if self.owes_draft and outcome.draft is not None:
            first_draft = outcome.draft
            self.owes_draft = False
        return Update(
            id=self.request.id,
            output=outcome.output[:num_taken],
            prompt=[] if finish is _NOT_FINITE else outcome.prompt,
            routed_experts=self.routed.take(run.routed, outcome.routed_experts, self.state.length),
            verified=verified,
            num_drafts=outcome.num_drafts,
            num_accepted=min(num_taken, max(len(outcome.output) - 1, 0)),
            looked_up=looked_up,
            cached_tokens=self.cached_tokens,
            cached_host_tokens=self.cached_host_tokens,
            cached_storage_tokens=self.cached_storage_tokens,
            num_retractions=self.num_retractions,
            first_draft=first_draft,
            finish=finish,
        )

    def _take_tokens(self, output: list[Scored]) -> Finish | None:
        """Append tokens up to the length limit. Returns the finish if a stop token or a fault comes first."""
        for scored in output[: self.num_wanted]:
            is_stop = scored.token in self.request.sampling.stop_token_ids
            # The sampler draws a banned token only if no other token has a finite logit.
            if not math.isfinite(scored.logprob) or (is_stop and self._bans_stop_tokens()):
                return _NOT_FINITE
            self.tokens.output.append(scored.token)
            self._reasoning.take(scored.token)
            self.num_wanted -= 1
            if is_stop:
                return Finish("stop")
        return None

    def _bans_stop_tokens(self) -> bool:
        return len(self.tokens.output) < self.request.sampling.min_new_tokens
