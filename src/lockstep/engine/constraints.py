"""The grammars and thinking budgets of the requests in flight, and the masks that they give each step.

A step's masks are worked out while the device runs the target's pass, so steps overlap as they do without masks.
Grammars run on threads. A step waits for them only briefly: a run keeps as many tokens as it got masks in time, and a
request whose grammar is slow sits steps out.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from lockstep.engine.turns import Turns
from lockstep.protocol.errors import LockstepError
from lockstep.protocol.messages import EngineInfo, Request, Sampling, Scored, Update
from lockstep.protocol.step_plan import Outcome, StepMasks
from lockstep.runner.readback import MaskedRun
from lockstep.sampling.constraint import Constraint
from lockstep.sampling.grammar import CompiledGrammar, Grammars
from lockstep.sampling.masks import Mask, allows

_NUM_THREADS = 8  # More only contend for the GIL: 26 masks then took 10 ms instead of 7.
_USUAL_MASK_SECONDS = 0.0002  # A step allows this much for each mask, which is several times what most take.
# Beyond that, it waits for a share of a step's time. With overlap the device has work meanwhile.
_PATIENCE_WITH_OVERLAP = 0.5
_PATIENCE_WITHOUT_OVERLAP = 0.05
_MIN_PATIENCE_SECONDS = 0.002
_NUM_NOTED_STEPS = 4

Row = Mask | None  # The mask of one pick.


@dataclass(eq=False)
class _Compilation:
    """A grammar, for all the sequences of one client request that have it."""

    result: Future[CompiledGrammar]
    users: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _Entry:
    """One sequence. While `job` runs, only its thread may touch `constraint`."""

    sampling: Sampling
    group: Hashable
    compilation: _Compilation | None
    constraint: Constraint | None = None  # Made for its first masked run.
    new_tokens: list[int] = field(default_factory=list)  # Committed, but not yet given to `constraint`.
    job: Future[None] | None = None
    excess_seconds: float = 0.0  # How much longer than usual each of its latest masks took.
    is_in_flight: bool = False  # It has a run whose tokens have not come back.

    @property
    def is_working(self) -> bool:
        return self.job is not None and not self.job.done()

    def take_new_tokens(self) -> list[int]:
        tokens = self.new_tokens
        self.new_tokens = []
        return tokens


class Constraints:
    """Call `prepare` before a step is planned, `masks` if it is masked, and then `keep_legal` and `follow`."""

    def __init__(self, grammars: Grammars, info: EngineInfo) -> None:
        self._grammars = grammars
        self._vocab_size = info.vocab_size
        overlaps = not info.settings.disable_overlap_schedule
        self._patience_share = _PATIENCE_WITH_OVERLAP if overlaps else _PATIENCE_WITHOUT_OVERLAP
        self._step_seconds: deque[float] = deque(maxlen=_NUM_NOTED_STEPS)
        self._turns = Turns(_NUM_THREADS, "grammar")  # Between client requests.
        self._entries: dict[str, _Entry] = {}
        self._compilations: dict[tuple[Hashable, str], _Compilation] = {}
        self._compiling: dict[_Compilation, bool] = {}  # Whether a step has waited for it once.
        self._parsing: dict[str, _Entry] = {}  # Those that have had a job.
        self._errors: dict[str, LockstepError] = {}
        self._in_flight: dict[int, tuple[_Entry, list[Row]]] = {}  # By the index of the run.

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, request: Request, group: Hashable) -> None:
        """`group` stands for the client request."""
        sampling = request.sampling
        compilation = None
        if sampling.grammar is not None:
            compilation = self._compile(group, sampling.grammar.source)
            compilation.users.add(request.id)
        if compilation or sampling.thinking_budget:
            self._entries[request.id] = _Entry(sampling, group, compilation)

    def prepare(self, *, idle: bool) -> tuple[dict[str, int | None], dict[str, LockstepError]]:
        """Returns the depth caps of slow grammars, where None sits the step out, and the errors of failed ones.

        With nothing else to do (`idle`), it also waits for a grammar that is known to be slow.
        """
        depth_caps: dict[str, int | None] = {}
        if self._compiling or self._parsing:
            affordable = self._affordable_masks()
            self._catch_up(affordable, idle=idle)
            self._check_compilations(depth_caps)
            self._check_jobs(affordable, depth_caps)
        errors = self._errors
        self._errors = {}
        return depth_caps, errors

    def masks(self, runs: Sequence[MaskedRun]) -> StepMasks:
        """Every earlier step must have been followed."""
        started = []
        jobs = []
        num_awaited = 0
        for run in runs:
            entry = self._entries.get(run.request_id)
            if entry is None:
                continue  # It ended with the step before.
            rows = self._start_masks(run, entry)
            started.append((run, entry, rows))
            if entry.job and not entry.job.done():
                jobs.append(entry.job)
                num_awaited += 1 + len(run.drafts)
        self._wait(jobs, num_awaited)

        distinct: dict[Mask, int] = {}
        mask_indices = {}
        max_tokens = {}
        for run, entry, growing_rows in started:
            rows = growing_rows.copy()
            entry.is_in_flight = True
            self._in_flight[run.run_index] = (entry, rows)
            for pick, mask in enumerate(rows, run.first_pick):
                if mask is not None:
                    mask_indices[pick] = distinct.setdefault(mask, len(distinct))
            if _may_draw_past(rows, run.drafts):
                max_tokens[run.run_index] = len(rows)
        return StepMasks(list(distinct), mask_indices, max_tokens)

    def keep_legal(self, outcomes: list[Outcome]) -> list[Outcome]:
        """The outcomes of the step in flight, without the tokens that were drawn with no mask."""
        for index, (entry, rows) in self._in_flight.items():
            entry.is_in_flight = False
            outcomes[index] = replace(outcomes[index], output=_legal_part(outcomes[index].output, rows))
        self._in_flight.clear()
        return outcomes

    def follow(self, updates: Sequence[Update]) -> None:
        """Take note of committed tokens, and of sequences that have ended."""
        if not self._entries:
            return
        for update in updates:
            entry = self._entries.get(update.id)
            if entry is None:
                continue
            if update.finish:
                self._remove(update.id)
            else:
                entry.new_tokens += [scored.token for scored in update.output]

    def note_step(self, seconds: float) -> None:
        self._step_seconds.append(seconds)

    # Compiling

    def _compile(self, group: Hashable, source: str) -> _Compilation:
        """Client requests share nothing, since what one does to a grammar's lexer could delay or fail another."""
        if (group, source) not in self._compilations:
            compilation = _Compilation(self._turns.submit(group, partial(self._grammars.compile, source)))
            self._compilations[group, source] = compilation
            self._compiling[compilation] = False
        return self._compilations[group, source]

    def _check_compilations(self, depth_caps: dict[str, int | None]) -> None:
        for compilation in list(self._compiling):
            if not compilation.result.done():
                depth_caps.update(dict.fromkeys(compilation.users))
                continue
            del self._compiling[compilation]
            if error := _error_of(compilation.result):
                self._errors.update(dict.fromkeys(compilation.users, error))

    def _remove(self, request_id: str) -> None:
        entry = self._entries.pop(request_id)
        self._parsing.pop(request_id, None)
        self._errors.pop(request_id, None)
        if entry.job:
            entry.job.cancel()
        if entry.compilation and entry.sampling.grammar:
            entry.compilation.users.remove(request_id)
            if not entry.compilation.users:
                entry.compilation.result.cancel()
                self._compiling.pop(entry.compilation, None)
                del self._compilations[entry.group, entry.sampling.grammar.source]

    # Slow grammars

    @property
    def _patience_seconds(self) -> float:
        return max(self._patience_share * min(self._step_seconds, default=0.0), _MIN_PATIENCE_SECONDS)

    def _wait(self, jobs: Sequence[Future[Any]], num_masks: int) -> None:
        if jobs:
            futures.wait(jobs, self._patience_seconds + num_masks * _USUAL_MASK_SECONDS)

    def _affordable_masks(self) -> dict[Hashable, int]:
        """For a client request with costly masks, how many for each of its sequences a step has time for."""
        seconds: dict[Hashable, float] = defaultdict(float)
        for entry in self._parsing.values():
            if entry.excess_seconds:
                seconds[entry.group] += entry.excess_seconds
        patience = self._patience_seconds
        return {group: int(patience / total) for group, total in seconds.items()}

    def _catch_up(self, affordable: dict[Hashable, int], *, idle: bool) -> None:
        """Start on the masks that no step has asked for yet, and wait for those that should be quick."""
        awaited: list[Future[Any]] = []
        for compilation, was_awaited in self._compiling.items():
            if idle or not was_awaited:
                awaited.append(compilation.result)
            self._compiling[compilation] = True
        num_masks = 0
        for entry in self._parsing.values():
            if entry.new_tokens and entry.job and entry.job.done() and not entry.job.exception():
                entry.job = self._turns.submit(entry.group, partial(_work, entry, entry.take_new_tokens(), [], []))
                if affordable.get(entry.group) != 0:
                    awaited.append(entry.job)
                    num_masks += 1
            if idle and entry.job and entry.is_working:
                awaited.append(entry.job)
        self._wait(awaited, num_masks)

    def _check_jobs(self, affordable: dict[Hashable, int], depth_caps: dict[str, int | None]) -> None:
        working = {entry for entry in self._parsing.values() if entry.is_working}
        behind = {entry.group for entry in working}
        for request_id, entry in self._parsing.items():
            assert entry.job is not None
            num_masks = affordable.get(entry.group)
            if entry.job.done() and (error := _error_of(entry.job)):
                self._errors[request_id] = error
            elif entry in working or entry.new_tokens:
                depth_caps[request_id] = None
            elif num_masks == 0 or entry.group in behind:
                # It runs only when its one mask is ready, so that no step waits for it.
                depth_caps[request_id] = None if entry.is_in_flight else 0
            elif num_masks is not None:
                depth_caps[request_id] = num_masks - 1

    # Masks

    def _start_masks(self, run: MaskedRun, entry: _Entry) -> list[Row]:
        """The masks of the run's picks, in order. If a job is started, it goes on adding to the list."""
        rows: list[Row] = []
        if entry.constraint is None:
            grammar = entry.compilation.result.result() if entry.compilation else None
            try:
                entry.constraint = Constraint(entry.sampling, grammar, self._vocab_size)
            except LockstepError as error:
                self._errors[run.request_id] = error
                return rows
        constraint = entry.constraint
        tokens = entry.take_new_tokens()
        if not tokens:
            rows.append(constraint.next_mask)
            if not run.drafts:
                return rows
        if constraint.parses(tokens + run.drafts):
            entry.job = self._turns.submit(entry.group, partial(_work, entry, tokens, run.drafts, rows))
            self._parsing[run.request_id] = entry
        else:
            _add_masks(constraint, tokens, run.drafts, rows)
        return rows


def _work(entry: _Entry, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
    assert entry.constraint is not None
    began = time.thread_time()
    _add_masks(entry.constraint, tokens, drafts, rows)
    entry.excess_seconds = max((time.thread_time() - began) / len(rows) - _USUAL_MASK_SECONDS, 0.0)


def _add_masks(constraint: Constraint, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
    if tokens:
        constraint.advance(tokens)
        rows.append(constraint.next_mask)
    for mask in constraint.masks_along(drafts):
        rows.append(mask)


def _error_of(job: Future[Any]) -> LockstepError | None:
    """An error of any other kind is a fault of the engine, and is raised."""
    try:
        job.result()
    except LockstepError as error:
        return error
    return None


def _may_draw_past(rows: Sequence[Row], drafts: Sequence[int]) -> bool:
    """Whether a run could get to a pick that has no mask. It cannot get past a draft that is illegal."""
    if len(rows) > len(drafts):
        return False
    return not rows or allows(rows[-1], drafts[len(rows) - 1])


def _legal_part(output: list[Scored], rows: Sequence[Row]) -> list[Scored]:
    for index, (scored, mask) in enumerate(zip(output, rows, strict=False)):
        if not allows(mask, scored.token):
            # No allowed token had a finite logit. A logprob that is not finite makes the sequence report that.
            return [*output[:index], Scored(scored.token, -math.inf)]
    return output[: len(rows)]
