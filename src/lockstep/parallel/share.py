"""A rank's part of one axis of a weight."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    """`span` out of `total`.

    With more ranks than units, some hold a copy of another's unit. They run the same code as the rest, and `counts`
    tells the sum over ranks to leave them out.
    """

    total: int
    span: range
    counts: bool = True

    @classmethod
    def whole(cls, size: "int | Share") -> "Share":
        return size if isinstance(size, Share) else cls(size, range(size))

    @classmethod
    def of(cls, total: int, num_ranks: int, rank: int, unit: int = 1) -> "Share":
        """As even a part as whole units allow. The last unit may be short."""
        num_units = -(-total // unit)
        first, stop = (-(-index * num_units // num_ranks) for index in (rank, rank + 1))
        start = first if stop > first else first - 1
        return cls(total, range(start * unit, min(max(stop, start + 1) * unit, total)), counts=stop > first)

    def __len__(self) -> int:
        return len(self.span)

    def __mul__(self, width: int) -> "Share":
        """The channels of these heads, each `width` wide."""
        return Share(self.total * width, range(self.span.start * width, self.span.stop * width), self.counts)

    @property
    def slice(self) -> slice:
        return slice(self.span.start, self.span.stop)


def share_heads(num_heads: int, num_kv_heads: int, num_ranks: int, rank: int) -> tuple[Share, Share]:
    """A rank's query heads and key-value heads. Ranks that hold the same key-value head divide its queries."""
    kv = Share.of(num_kv_heads, num_ranks, rank)
    group = num_heads // num_kv_heads
    if num_kv_heads >= num_ranks:
        return kv * group, kv
    holders = [other for other in range(num_ranks) if Share.of(num_kv_heads, num_ranks, other).span == kv.span]
    within = Share.of(group, len(holders), holders.index(rank))
    first = kv.span.start * group
    return Share(num_heads, range(first + within.span.start, first + within.span.stop), within.counts), kv
