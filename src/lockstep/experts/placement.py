"""How many of each layer's experts stay in host memory."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from lockstep.experts.cells import CELL_ALIGNMENT_BYTES
from lockstep.experts.swaps import spare_shape
from lockstep.ops.footprint import round_up

_DEVICE_EXPERTS_PER_AHEAD = 16  # A long look ahead takes the room of at most one in so many of the device's experts.


@dataclass(frozen=True)
class ExpertPlacement:
    """The first `num_host_layers` keep all their experts on the host, and every other layer the same share of them.

    The sequences have an entry for each layer of experts: first the target's layers, then the drafter's.
    """

    num_experts: Sequence[int]
    cell_bytes: Sequence[int]  # The size of one expert.
    total_on_host: int = 0
    num_host_layers: int = 0
    term_bytes: int = 0  # The room on the device for a step's terms, if the CPU can compute some of them.

    @property
    def num_on_host(self) -> list[int]:
        whole = self.num_experts[: self.num_host_layers]
        others = self.num_experts[self.num_host_layers :]
        num_shared_out = self.total_on_host - sum(whole)
        num_others = sum(others)
        # Rounding the running totals, and not each layer's count, makes the counts add up exactly.
        ends = [end * num_shared_out // num_others for end in accumulate(others)]
        return [*whole, *(stop - start for start, stop in pairwise([0, *ends]))]

    @property
    def least_on_host(self) -> int:
        return sum(self.num_experts[: self.num_host_layers])

    @property
    def expert_bytes(self) -> int:
        return sum(size * count for size, count in zip(self.cell_bytes, self.num_experts, strict=True))

    @property
    def host_share(self) -> float:
        return self.total_on_host / max(sum(self.num_experts), 1)

    @property
    def host_bytes(self) -> int:
        return sum(size * count for size, count in zip(self.cell_bytes, self.num_on_host, strict=True))

    @property
    def buffer_bytes(self) -> int:
        """Room to stage one layer's host experts, and for a quarter of the next layer's to arrive meanwhile.

        Integer products take longer, so they get up to all of the next layer. Small steps keep experts there too.
        """
        layer_bytes = max(size * count for size, count in zip(self.cell_bytes, self.num_on_host, strict=True))
        ahead_bytes = layer_bytes // 4
        if self.term_bytes:
            affordable_bytes = (self.expert_bytes - self.host_bytes) // _DEVICE_EXPERTS_PER_AHEAD
            ahead_bytes = min(max(affordable_bytes, ahead_bytes), layer_bytes)
        return round_up(layer_bytes + ahead_bytes, CELL_ALIGNMENT_BYTES)

    @property
    def staging_bytes(self) -> int:
        """The device memory that staging, sharing and swapping the host's experts take."""
        if not self.total_on_host:
            return 0
        num_spares, spare_bytes = spare_shape(self.cell_bytes, self.num_on_host)
        return self.buffer_bytes + num_spares * spare_bytes + self.term_bytes

    @property
    def saved_bytes(self) -> int:
        """The device memory that this placement frees."""
        return self.host_bytes - self.staging_bytes

    def with_host_layers(self, num_layers: int) -> "ExpertPlacement":
        """With the experts of the first so many layers on the host, and no others."""
        return replace(self, num_host_layers=num_layers, total_on_host=sum(self.num_experts[:num_layers]))

    def with_host_bytes(self, num_bytes: int) -> "ExpertPlacement":
        """The fewest experts on the host that take at least `num_bytes` there. All of them, if they take less."""
        return self.fewest(lambda placement: placement.host_bytes >= num_bytes)

    def within_host_bytes(self, num_bytes: int) -> "ExpertPlacement":
        """The most experts on the host that fit in `num_bytes`, which must hold those of the host's layers."""
        too_many = self.with_host_bytes(num_bytes + 1)
        if too_many.host_bytes <= num_bytes:  # All experts fit.
            return too_many
        return replace(self, total_on_host=too_many.total_on_host - 1)

    def fewest(self, is_enough: Callable[["ExpertPlacement"], bool]) -> "ExpertPlacement":
        """The fewest experts on the host that are enough, or else all of them."""

        def suffices(count: int) -> bool:
            return is_enough(replace(self, total_on_host=count))

        count = bisect_left(range(sum(self.num_experts)), True, lo=self.least_on_host, key=suffices)
        return replace(self, total_on_host=count)
