"""Which waiting sequences start before a step, and which running ones give way to them.

A sequence starts when its prompt would soon get rows, and there is a slot and are pages for it. One that cannot start
is passed by others. Time is counted in *rounds*, of which there is one for each step that is planned.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.cache.lookup import Hit
from lockstep.scheduler.forks import Forks
from lockstep.scheduler.prefill import rank_by_age, rank_by_size
from lockstep.scheduler.queue import Order, WaitingQueue
from lockstep.scheduler.running import Running, giving_way
from lockstep.scheduler.sequence import Demand, Group, Sequence, SlotState

# These three bound the work of a round.
_MAX_REFUSALS = 8  # In each of the queue's orders.
_MAX_HANDLED_TOKENS = 1 << 18  # Found in the cache, or sent to the device.
_DEMAND_ROUNDS = 32  # For which a look-up is trusted to say that a sequence cannot start.

# When only those that passed it keep a sequence from its pages, they have this long to end before they are preempted.
GRACE_ROUNDS = 512
_PASSER_SHARE = 1 / 4  # Of its pages, the most that one of them may need. Little is lost if that one is preempted.
_GROWTH_TOKENS = 256  # A passer must leave every sequence room for so many tokens, unless it ends sooner itself.


@dataclass
class _Round:
    prefilling: dict[Sequence, SlotState] = field(default_factory=dict)
    num_unplanned: int = 0  # Rows of those.
    num_promised: int = 0  # Pages that they have yet to reserve.
    num_handled_tokens: int = 0
    refused: set[Group] = field(default_factory=set)
    blocked: Sequence | None = None  # The first in turn that found too few pages.


class Admitter:
    def __init__(
        self,
        ledger: Ledger,
        queue: WaitingQueue,
        running: Running,
        *,
        chunk_tokens: int,
        overshoot_tokens: int,
        preemption_threshold: float,
    ) -> None:
        self.now = 0
        self.num_deferred = 0  # Client requests that the last round kept waiting because of other prompts' rows.
        self._ledger = ledger
        self._queue = queue
        self._running = running
        self._forks = Forks(ledger, queue)
        self._chunk_tokens = chunk_tokens
        self._overshoot_tokens = overshoot_tokens
        self._preemption_threshold = preemption_threshold
        self._round = _Round()

    def withdraw(self, sequence: Sequence) -> None:
        """Forget a sequence that has no slot."""
        if sequence in self._forks:
            self._forks.remove(sequence)
        else:
            self._queue.remove(sequence)

    def admit(self, held: Container[str]) -> None:
        """One round. The requests with the ids in `held` are not ready to start."""
        self.now += 1
        self.num_deferred = 0
        self._forks.release(self.now)
        if not self._queue:
            return
        self._count_prefills()
        if self._scan(self._queue.by_turn, held, stops_without_slot=True):
            self._scan(self._queue.by_size, held, stops_without_slot=False)
        self._round = _Round()

    def _scan(self, order: Order, held: Container[str], *, stops_without_slot: bool) -> bool:
        """False if no other sequence need be considered in this round."""
        refused = self._round.refused
        num_refusals = 0
        for group in order.until_refused(refused):
            sequence = group.first_waiting
            if self._round.num_handled_tokens >= _MAX_HANDLED_TOKENS:
                return False
            if sequence.request.id in held:
                refused.add(group)
                continue
            has_slot = self._running.has_free_slot or bool(self._outranked_by(sequence))
            if not has_slot and stops_without_slot:
                return False  # Those after it have less right to one.
            if not has_slot or not self._advance(sequence):
                refused.add(group)
                num_refusals += 1
                if num_refusals == _MAX_REFUSALS:
                    break
        return True

    def _advance(self, sequence: Sequence) -> bool:
        """Start the sequence, or find out what it needs, which may move it in the queue. False if it must wait."""
        if self._has_room_whatever_is_cached(sequence):
            return self._start_in_free_room(sequence)
        if sequence.demand is None or self.now - sequence.demand.found_at > _DEMAND_ROUNDS:
            self._note_hit(sequence, self._ledger.peek(sequence.prefix, sequence.tokens, sequence.max_cached))
            return True
        if not self._gets_rows_soon(sequence):
            self.num_deferred += 1
            return False
        return self._victims_for(sequence) is not None and self._make_room_and_start(sequence)

    def _start_in_free_room(self, sequence: Sequence) -> bool:
        """Returns whether the sequence has left the queue."""
        hit = self._ledger.look_up(sequence.prefix, sequence.tokens, sequence.max_cached)
        if hit is None:
            return False
        if not self._stands_aside(sequence, hit):
            self._start(sequence, hit)
        return True

    def _make_room_and_start(self, sequence: Sequence) -> bool:
        """Look the sequence up afresh, and preempt others if need be. Returns whether it has left the queue."""
        ledger = self._ledger
        hit = ledger.look_up(sequence.prefix, sequence.tokens, sequence.max_cached)
        if hit is None:
            return False
        if self._note_hit(sequence, hit):
            return True
        victims = self._victims_for(sequence)  # Its demand may have changed.
        if victims is None:
            return False
        for victim in victims:
            self._running.preempt(victim)
            self._count_prefills()
            hit = ledger.peek(sequence.prefix, sequence.tokens, sequence.max_cached)
            self._note_demand(sequence, hit)
            if self._shortfall(sequence) <= 0:
                break
        if not self._running.has_free_slot or self._shortfall(sequence) > 0:
            return False
        if self._round.blocked is sequence:
            self._round.blocked = None
        self._start(sequence, hit)
        return True

    def _start(self, sequence: Sequence, hit: Hit) -> None:
        self._count_prefill(sequence, self._running.start(sequence, hit, self.now))
        self._round.num_handled_tokens += len(sequence.tokens)

    # What a sequence needs

    def _note_hit(self, sequence: Sequence, hit: Hit) -> bool:
        """Whether the sequence now stands aside."""
        self._note_demand(sequence, hit)
        return self._stands_aside(sequence, hit)

    def _stands_aside(self, sequence: Sequence, hit: Hit) -> bool:
        """It leaves the queue for a while if its hit is about to grow."""
        self._round.num_handled_tokens += hit.length
        return self._forks.set_aside(sequence, hit.length, self._round.prefilling, self.now)

    def _note_demand(self, sequence: Sequence, hit: Hit) -> None:
        sequence.demand = Demand(
            num_rows=sequence.prefill_end - hit.length,
            num_pages=self._pages_for(sequence) - hit.num_shared_pages,
            num_shared_pages=hit.num_shared_pages,
            found_at=self.now,
        )
        self._queue.by_size.refile(sequence.group)

    def _pages_for(self, sequence: Sequence) -> int:
        return self._ledger.pools[0].pages_for(len(sequence.tokens) + self._overshoot_tokens)

    def _count_prefills(self) -> None:
        this = self._round
        this.prefilling = {}
        this.num_unplanned = 0
        this.num_promised = 0
        for sequence, state in self._running.states.items():
            if state.length < state.prefill.stop:
                self._count_prefill(sequence, state)

    def _count_prefill(self, sequence: Sequence, state: SlotState) -> None:
        this = self._round
        this.prefilling[sequence] = state
        this.num_unplanned += state.num_unplanned
        this.num_promised += self._pages_promised_to(sequence, state)

    def _pages_promised_to(self, sequence: Sequence, state: SlotState) -> int:
        if not state.num_unplanned:
            return 0
        return max(self._pages_for(sequence) - len(state.page_table.pages[0]), 0)

    def _has_room_whatever_is_cached(self, sequence: Sequence) -> bool:
        this = self._round
        if this.blocked or this.num_unplanned >= self._chunk_tokens or not self._running.has_free_slot:
            return False
        return self._pages_for(sequence) <= self._num_spare_pages

    def _gets_rows_soon(self, sequence: Sequence) -> bool:
        """Otherwise it would hold a slot and pages to no purpose."""
        if self._round.num_unplanned < self._chunk_tokens:
            return True
        assert sequence.demand is not None
        age = rank_by_age(sequence)
        size = rank_by_size(sequence, sequence.group.num_admitted_rows + sequence.demand.num_rows)
        num_older_rows = 0
        num_smaller_rows = 0
        for other, state in self._round.prefilling.items():
            if rank_by_age(other) < age:
                num_older_rows += state.num_unplanned
            if rank_by_size(other, state.size) < size:
                num_smaller_rows += state.num_unplanned
        return min(num_older_rows, num_smaller_rows) < self._chunk_tokens

    @property
    def _num_spare_pages(self) -> int:
        """Each running sequence is left one to grow into, or the next to start would be preempted at once."""
        return self._ledger.num_available - self._round.num_promised - len(self._running)

    def _shortfall(self, sequence: Sequence) -> int:
        assert sequence.demand is not None
        return sequence.demand.num_pages - self._num_spare_pages

    # Making room

    def _victims_for(self, sequence: Sequence) -> list[Sequence] | None:
        """Those that may be preempted, in order, until `sequence` can start. None if it must wait."""
        blocked = self._round.blocked
        if blocked not in (None, sequence) and not self._may_pass(sequence):
            return None
        if self._running.has_free_slot and self._shortfall(sequence) <= 0:
            return [] if blocked in (None, sequence) or self._leaves_room_to_grow(sequence) else None
        victims = self._outranked_by(sequence)
        if self._would_make_room(victims, sequence):
            return victims
        if blocked in (None, sequence) and self._shortfall(sequence) > 0:
            self._round.blocked = sequence
            return self._overdue_passers(sequence)
        return None

    def _outranked_by(self, sequence: Sequence) -> list[Sequence]:
        """Those of a much lower priority, and those whose client requests hold more than their share of the slots."""
        group = sequence.group
        fair_share = group.num_running + 1

        def is_outranked(other: Group, num_slots: int) -> bool:
            lead = group.priority - other.priority
            return lead > self._preemption_threshold or (lead >= 0 and num_slots > fair_share)

        groups = {other.group for other in self._running.states}
        outranked = {other for other in groups if is_outranked(other, other.num_running)}
        if not outranked:
            return []
        candidates = [other for other in self._running.states if other.group in outranked]
        return [other for other, num_slots in giving_way(candidates) if is_outranked(other.group, num_slots)]

    def _would_make_room(self, victims: list[Sequence], sequence: Sequence) -> bool:
        """It errs towards no. Pages that only victims share are not counted, unless nobody else is left."""
        if not victims:
            return False
        assert sequence.demand is not None
        num_missing = self._shortfall(sequence)
        if num_missing <= 0 or len(victims) == len(self._running):
            return True
        num_missing += sequence.demand.num_shared_pages  # The victims may be those that hold them.
        for victim in victims:
            state = self._running.states[victim]
            num_missing -= self._ledger.num_own_pages(state.page_table) + self._pages_promised_to(victim, state) + 1
        return num_missing <= 0

    # Passing a sequence that does not fit

    def _may_pass(self, sequence: Sequence) -> bool:
        blocked = self._round.blocked
        assert blocked is not None
        if sequence.group.priority != blocked.group.priority:
            return sequence.group.priority > blocked.group.priority
        assert sequence.demand is not None and blocked.demand is not None
        if sequence.demand.num_pages > _PASSER_SHARE * blocked.demand.num_pages:
            return False
        return blocked.grace_ends_at is None or self.now + sequence.num_wanted < blocked.grace_ends_at

    def _leaves_room_to_grow(self, passer: Sequence) -> bool:
        """Passers would otherwise keep the pool so full that every new page cost a preemption."""
        horizon = min(passer.num_wanted, _GROWTH_TOKENS)
        num_tokens = sum(min(sequence.num_wanted, horizon) for sequence in (passer, *self._running.states))
        return self._shortfall(passer) + num_tokens // self._ledger.page_tokens <= 0

    def _overdue_passers(self, blocked: Sequence) -> list[Sequence] | None:
        """Start or check the grace of the sequences that have passed `blocked`. Returns them once it is over."""
        if blocked.first_passer is None:
            blocked.first_passer = self._running.num_admissions
        passers = [
            other
            for other, state in self._running.states.items()
            if state.number >= blocked.first_passer and other.group.priority <= blocked.group.priority
        ]
        if not self._would_make_room(passers, blocked):
            blocked.grace_ends_at = None
            return None
        if blocked.grace_ends_at is None:
            blocked.grace_ends_at = self.now + GRACE_ROUNDS
        if self.now < blocked.grace_ends_at:
            return None
        return [other for other, _ in giving_way(passers)]
