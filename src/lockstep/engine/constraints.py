"""The grammars of the requests in flight, worked on beside the step loop so that a costly one delays nobody else."""

from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass

from lockstep.protocol.errors import LockstepError
from lockstep.protocol.messages import Request, Update
from lockstep.protocol.step_plan import Run
from lockstep.sampling.grammar import Constraint, Grammars, Masks, open_masks

_NUM_THREADS = 8
_PATIENCE_SECONDS = 0.002  # A step waits this long for masks. A grammar that takes longer sits steps out.


@dataclass
class _Entry:
    work: "futures.Future[Constraint]"  # Done once the mask for the request's next token is ready.
    is_slow: bool = False


class Constraints:
    def __init__(self, grammars: Grammars, vocab_size: int) -> None:
        self._grammars, self._vocab_size = grammars, vocab_size
        self._threads = futures.ThreadPoolExecutor(_NUM_THREADS, "grammar")
        self._entries: dict[str, _Entry] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, request: Request) -> None:
        self._entries[request.id] = _Entry(self._threads.submit(self._grammars.compile, request.sampling))

    def follow(self, update: Update) -> None:
        if update.finish:
            self._entries.pop(update.id, None)
        elif update.output and (entry := self._entries.get(update.id)):
            tokens = [scored.token for scored in update.output]
            entry.work, entry.is_slow = self._threads.submit(entry.work.result().advanced, tokens), False

    def settle(self, *, idle: bool) -> tuple[dict[str, int | None], dict[str, str]]:
        """The requests that cannot run freely, with a cap on their depth or None to sit out; and those that failed.

        With nothing else to do (`idle`), it also waits for a grammar that is known to be slow.
        """
        futures.wait([entry.work for entry in self._entries.values() if idle or not entry.is_slow], _PATIENCE_SECONDS)
        caps: dict[str, int | None] = {}
        errors = {}
        for name, entry in self._entries.items():
            if not entry.work.done():
                caps[name], entry.is_slow = None, True
            elif isinstance(entry.work.exception(), LockstepError) or entry.work.result().error:
                errors[name] = f"the grammar failed: {entry.work.exception() or entry.work.result().error}"
            elif entry.work.result().seconds > _PATIENCE_SECONDS:
                caps[name] = 0  # The masks of drafts are worked out inside the step.
        return caps, errors

    def masks(self, runs: Sequence[Run], drafts: list[list[int]]) -> Masks:
        masks, start = open_masks(sum(run.samples for run in runs) + sum(map(len, drafts)), self._vocab_size), 0
        for run, tokens in zip(runs, drafts, strict=True):
            if run.masked:
                self._entries[run.request_id].work.result().fill(masks[start : start + 1 + len(tokens)], tokens)
            start += run.samples + len(tokens)
        return masks
