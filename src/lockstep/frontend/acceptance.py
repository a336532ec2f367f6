"""How many drafts the target accepts."""

from dataclasses import dataclass, field


@dataclass
class Acceptance:
    """Two histograms of verify passes: entry k counts the passes that were given, or that accepted, k drafts."""

    by_proposed: list[int] = field(default_factory=list)
    by_accepted: list[int] = field(default_factory=list)

    def add(self, num_drafts: int, num_accepted: int) -> None:
        _increment(self.by_proposed, num_drafts)
        _increment(self.by_accepted, num_accepted)

    @property
    def num_passes(self) -> int:
        return sum(self.by_proposed)

    @property
    def num_proposed(self) -> int:
        return sum(count * passes for count, passes in enumerate(self.by_proposed))

    @property
    def num_accepted(self) -> int:
        return sum(count * passes for count, passes in enumerate(self.by_accepted))

    @property
    def rate(self) -> float:
        return self.num_accepted / self.num_proposed if self.num_proposed else 0.0

    @property
    def tokens_per_pass(self) -> float | None:
        return 1 + self.num_accepted / self.num_passes if self.num_passes else None


def _increment(histogram: list[int], index: int) -> None:
    while len(histogram) <= index:
        histogram.append(0)
    histogram[index] += 1
