"""The sequences that have a slot: starting them, preempting them, and which of them gives way first."""

from collections import Counter
from collections.abc import Iterator, Reversible

from lockstep.protocol.step_plan import Admission
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.cache.lookup import Hit
from lockstep.scheduler.queue import WaitingQueue
from lockstep.scheduler.sequence import Group, Sequence, SlotState


class Running:
    def __init__(self, ledger: Ledger, queue: WaitingQueue, num_slots: int) -> None:
        self.states: dict[Sequence, SlotState] = {}  # In the order of their admission.
        self.num_admissions = 0
        self.num_preemptions = 0
        self._ledger = ledger
        self._queue = queue
        self._free_slots = list(reversed(range(num_slots)))
        self._admissions: dict[int, Admission] = {}  # By slot, until a plan carries them.

    def __len__(self) -> int:
        return len(self.states)

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def start(self, sequence: Sequence, hit: Hit, now: int) -> SlotState:
        """Move a waiting sequence into a free slot."""
        slot = self._free_slots.pop()
        request = sequence.request
        group = sequence.group
        state = SlotState(
            number=self.num_admissions,
            page_table=self._ledger.open(slot, hit, len(request.input_ids)),
            length=hit.length,
            prefill=range(hit.length, sequence.prefill_end),
            num_unplanned=sequence.prefill_end - hit.length,
            num_earlier_rows=group.num_admitted_rows,
            served_at=now,
        )
        sequence.start(state, hit)
        self.states[sequence] = state
        self.num_admissions += 1
        group.num_running += 1
        group.num_admitted_rows += state.num_unplanned
        self._queue.remove(sequence)
        self._admissions[slot] = Admission(
            slot, request.sampling, sequence.seed, sequence.tokens.as_list(), len(request.input_ids), hit.length
        )
        return state

    def vacate(self, sequence: Sequence) -> None:
        state = self.states.pop(sequence)
        slot = state.page_table.slot
        self._ledger.close(state.page_table)
        self._free_slots.append(slot)
        self._admissions.pop(slot, None)
        sequence.state = None
        sequence.group.num_running -= 1
        self._queue.refile(sequence.group)

    def preempt(self, sequence: Sequence) -> None:
        """Its results in flight are dropped. It resumes from what the prefix cache then still holds."""
        self.vacate(sequence)
        self._queue.add(sequence, to_front=True)
        sequence.num_retractions += 1
        self.num_preemptions += 1

    def reserve(self, sequence: Sequence, end: int) -> None:
        """Get `sequence` its pages up to `end`, preempting as many as that takes. It may have to give way itself."""
        while sequence.state and not self._ledger.reserve(sequence.state.page_table, end):
            assert len(self.states) > 1, "the pools hold any one request"
            self.preempt(next(giving_way(self.states))[0])

    def take_admissions(self) -> list[Admission]:
        admissions = list(self._admissions.values())
        self._admissions.clear()
        return admissions


def giving_way(sequences: Reversible[Sequence]) -> Iterator[tuple[Sequence, int]]:
    """The lowest priority first, then the client request that holds the most slots, then the last admitted.

    `sequences` are in the order of their admission. Each is returned with the number of slots that its client request
    holds once those before it have gone.
    """
    num_gone: Counter[Group] = Counter()
    with_slots = []
    for sequence in reversed(sequences):
        with_slots.append((sequence, sequence.group.num_running - num_gone[sequence.group]))
        num_gone[sequence.group] += 1
    return iter(sorted(with_slots, key=lambda entry: (entry[0].group.priority, -entry[1])))
