"""Which positions' routed experts a sequence is still to report."""

_NO_SPAN = (0, 0)


class RoutedCursor:
    """Each position from `start` on is reported once, in order, when it is final. None reports nothing."""

    def __init__(self, start: int | None) -> None:
        self._next = start

    def span(self, low: int, high: int) -> tuple[int, int]:
        """What a run is to fetch. The runs in flight before it make the positions below `low` final."""
        if self._next is None or self._next >= high:
            return _NO_SPAN
        return max(self._next, low), high

    def take(self, span: range, fetched: bytes, length: int) -> bytes:
        """Of the entries that a run has `fetched` for `span`, the new ones below the sequence's `length`."""
        if self._next is None or self._next >= length:
            return b""
        assert span.start <= self._next and length <= span.stop
        entry_bytes = len(fetched) // len(span)
        taken = fetched[(self._next - span.start) * entry_bytes : (length - span.start) * entry_bytes]
        self._next = length
        return taken
