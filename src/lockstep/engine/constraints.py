"""The grammars of the requests in flight, worked on beside the step loop so that a costly one delays nobody else."""

import math
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from lockstep.protocol.errors import LockstepError, RequestError
from lockstep.protocol.messages import Request, Scored, Update
from lockstep.protocol.step_plan import Outcome, Run
from lockstep.sampling.grammar import Constraint, Grammars, Mask, Masks, allows, open_masks

_NUM_THREADS = 8
_PATIENCE_SECONDS = 0.002  # A step waits this long for masks. A grammar that takes longer sits steps out.


@dataclass
class _Entry:
    """One request's grammar."""

    constraint: "futures.Future[Constraint]"  # Done once the mask for the request's next token is ready.
    is_slow: bool = False
    error: LockstepError | None = None  # Ends the request before its next step.
    # Of the step in flight: the mask of each row that can yield a token, and why the row after them cannot.
    row_masks: list[Mask] = field(default_factory=list)
    dead_end: RequestError | None = None

    def compute_row_masks(self, drafts: Sequence[int]) -> None:
        self.row_masks = []
        self.dead_end = None
        try:
            for mask in self.constraint.result().masks_along(drafts):
                self.row_masks.append(mask)
        except RequestError as error:
            self.dead_end = error

    def keep_legal(self, output: list[Scored]) -> list[Scored]:
        for row, (scored, mask) in enumerate(zip(output, self.row_masks, strict=False)):
            if not allows(mask, scored.token):
                # No allowed token had a finite logit. A logprob that is not finite makes the sequence report that.
                return [*output[:row], Scored(scored.token, -math.inf)]
        if len(output) > len(self.row_masks):
            self.error = self.dead_end
        return output[: len(self.row_masks)]


class Constraints:
    """For each step, call `wait_for_masks`, `masks`, `keep_legal` and `follow`, in that order."""

    def __init__(self, grammars: Grammars, vocab_size: int) -> None:
        self._grammars = grammars
        self._vocab_size = vocab_size
        self._threads = futures.ThreadPoolExecutor(_NUM_THREADS, "grammar")
        self._entries: dict[str, _Entry] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, request: Request) -> None:
        self._entries[request.id] = _Entry(self._threads.submit(self._grammars.compile, request.sampling))

    def wait_for_masks(self, *, idle: bool) -> tuple[dict[str, int | None], dict[str, LockstepError]]:
        """Returns the depth caps of slow grammars, where None sits the step out, and the errors of failed ones.

        With nothing else to do (`idle`), it also waits for a grammar that is known to be slow.
        """
        awaited = [entry.constraint for entry in self._entries.values() if idle or not entry.is_slow]
        futures.wait(awaited, _PATIENCE_SECONDS)
        depth_caps: dict[str, int | None] = {}
        errors: dict[str, LockstepError] = {}
        for request_id, entry in self._entries.items():
            if not entry.constraint.done():
                depth_caps[request_id] = None
                entry.is_slow = True
                continue
            error = entry.error or entry.constraint.exception()
            if isinstance(error, LockstepError):
                errors[request_id] = error
            elif entry.constraint.result().seconds > _PATIENCE_SECONDS:
                depth_caps[request_id] = 0  # The masks of drafts would be worked out inside the step.
        return depth_caps, errors

    def masks(self, runs: Sequence[Run], drafts: list[list[int]]) -> Masks:
        """A mask for each row that samples. `drafts` holds each run's."""
        rows_per_run = [int(run.samples) + len(tokens) for run, tokens in zip(runs, drafts, strict=True)]
        masks = open_masks(sum(rows_per_run), self._vocab_size)
        first_row = 0
        for run, tokens, num_rows in zip(runs, drafts, rows_per_run, strict=True):
            if run.masked:
                entry = self._entries[run.request_id]
                entry.compute_row_masks(tokens)
                for row, mask in enumerate(entry.row_masks, first_row):
                    masks[row] = mask.view(np.int32)
            first_row += num_rows
        return masks

    def keep_legal(self, runs: Sequence[Run], outcomes: list[Outcome]) -> list[Outcome]:
        """The outcomes without the tokens that no grammar allowed.

        The sampler draws a token for every row, even for one that accepted drafts have led into a dead end. The
        request then keeps the tokens before that row and fails, as it would have without drafts.
        """
        kept = []
        for run, outcome in zip(runs, outcomes, strict=True):
            entry = self._entries.get(run.request_id)
            if run.masked and entry is not None:
                outcome = replace(outcome, output=entry.keep_legal(outcome.output))
            kept.append(outcome)
        return kept

    def follow(self, update: Update) -> None:
        """Start on the mask that follows the committed tokens."""
        entry = self._entries.get(update.id)
        if entry is None:
            return
        if update.finish:
            del self._entries[update.id]
        elif update.output and entry.error is None:
            tokens = [scored.token for scored in update.output]
            entry.constraint = self._threads.submit(entry.constraint.result().advance, tokens)
            entry.is_slow = False
