"""The sequences that wait for a slot, by client request, in the two orders in which they are considered."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator

from lockstep.scheduler.sequence import Group, Sequence

Rank = tuple[int, int, int]  # The least comes first. No two groups have the same.


def _turn(group: Group) -> Rank:
    return -group.priority, group.num_running, group.arrival


def _size(group: Group) -> Rank:
    """A prompt that has not been looked up yet counts as empty, so that it soon is."""
    demand = group.first_waiting.demand
    return -group.priority, group.num_admitted_rows + (demand.num_rows if demand else 0), group.arrival


class Order:
    """Groups, kept sorted, so that a step's work does not grow with the length of the queue."""

    def __init__(self, rank_of: Callable[[Group], Rank]) -> None:
        self._rank_of = rank_of
        self._ranks: dict[Group, Rank] = {}
        self._groups: list[Group] = []

    def refile(self, group: Group) -> None:
        rank = self._rank_of(group) if group.waiting else None
        if rank == self._ranks.get(group):
            return
        if group in self._ranks:
            del self._groups[bisect_left(self._groups, self._ranks[group], key=self._ranks.__getitem__)]
            del self._ranks[group]
        if rank is not None:
            self._ranks[group] = rank
            insort(self._groups, group, key=self._ranks.__getitem__)

    def until_refused(self, refused: set[Group]) -> Iterator[Group]:
        """The first group that is not in `refused`, again and again, while the caller changes both."""
        index = 0
        while index < len(self._groups):
            if self._groups[index] in refused:
                index += 1
            else:
                yield self._groups[index]


class WaitingQueue:
    """Call `refile` whenever something changes that a group's place depends on."""

    def __init__(self) -> None:
        self.by_turn = Order(_turn)
        self.by_size = Order(_size)
        self._num_sequences = 0

    def __len__(self) -> int:
        return self._num_sequences

    def add(self, sequence: Sequence, *, to_front: bool = False) -> None:
        """`to_front` puts it before the other sequences of its group."""
        sequence.demand = None
        sequence.group.waiting[sequence] = None
        sequence.group.waiting.move_to_end(sequence, last=not to_front)
        self._num_sequences += 1
        self.refile(sequence.group)

    def remove(self, sequence: Sequence) -> None:
        del sequence.group.waiting[sequence]
        self._num_sequences -= 1
        self.refile(sequence.group)

    def refile(self, group: Group) -> None:
        self.by_turn.refile(group)
        self.by_size.refile(group)
