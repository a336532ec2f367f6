"""Which pages each sequence holds, in every pool."""

from dataclasses import dataclass

from lockstep.protocol.streams import Pool
from lockstep.scheduler.cache.pages import Pages
from lockstep.scheduler.cache.prefix import Node, PrefixTree

TableWrites = dict[tuple[int, int, int], int]  # (pool, slot, page index) -> page


@dataclass(eq=False)
class Holding:
    """One running sequence's pages. In each pool it holds `pages[first:]`, the leading ones through `path`."""

    slot: int
    pages: list[list[int]]
    first: list[int]
    path: list[Node]
    num_reserved: int = 0  # Positions that are known to have pages.


class Ledger:
    """A page may be released while a step that uses it is in flight: its next user runs after that step."""

    def __init__(self, pools: tuple[Pool, ...], num_pages: tuple[int, ...], *, share_prefixes: bool) -> None:
        self.pools = pools
        self.pages = [Pages(count) for count in num_pages]
        self.page_tokens = pools[0].page_tokens
        lookahead = max((stream.lookahead for pool in pools for stream in pool.streams), default=0)
        self.tree = PrefixTree(self.pages, self.page_tokens, lookahead)
        self._share_prefixes = share_prefixes
        self._writes: TableWrites = {}

    @property
    def num_available(self) -> int:
        """Pages of the first pool that no sequence holds."""
        return self.pages[0].num_free + self.tree.num_idle

    def take_writes(self) -> TableWrites:
        """The page-table entries that have changed since the last call."""
        writes, self._writes = self._writes, {}
        return writes

    def open(self, slot: int, path: list[Node]) -> Holding:
        """Start a sequence at the end of a path that `tree.match` returned."""
        self.tree.hold(path)
        length = len(path) * self.page_tokens
        first = [pool.first_page(length) for pool in self.pools]
        holding = Holding(slot, [[-1] * count for count in first], first, path)
        if path:
            self.tree.mark(path[-1])
            self._append(holding, 0, [node.page for node in path])
            for index, pages in enumerate(path[-1].windows or (), start=1):
                self.pages[index].hold(pages)
                self._append(holding, index, pages)
        return holding

    def reserve(self, holding: Holding, num_tokens: int) -> bool:
        """Give every position below `num_tokens` a page, or return False."""
        if num_tokens <= holding.num_reserved:
            return True
        for index, (pool, pages) in enumerate(zip(self.pools, self.pages, strict=True)):
            missing = pool.pages_for(num_tokens) - len(holding.pages[index])
            if missing > 0:
                if not self.tree.make_room(pages, missing):
                    return False
                self._append(holding, index, [pages.allocate() for _ in range(missing)])
        holding.num_reserved = min(pool.pages_for(num_tokens) * pool.page_tokens for pool in self.pools)
        return True

    def commit(self, holding: Holding, tokens: list[int], length: int) -> None:
        """The positions below `length` are final: publish their full pages, and let go of what no row will read."""
        while self._share_prefixes and len(holding.path) < self.tree.num_complete(tokens, length):
            self._publish(holding, tokens)
        for index in range(1, len(self.pools)):
            if (first := self.pools[index].first_page(length)) > holding.first[index]:
                self.pages[index].release(holding.pages[index][holding.first[index] : first])
                holding.first[index] = first

    def mark(self, holding: Holding) -> None:
        """A later request is likely to share the sequence up to here."""
        if holding.path:
            self.tree.mark(holding.path[-1])

    def close(self, holding: Holding) -> None:
        self.mark(holding)
        self.tree.release(holding.path)
        for index, pages in enumerate(self.pages):
            pages.release(holding.pages[index][holding.first[index] if index else len(holding.path) :])

    def _publish(self, holding: Holding, tokens: list[int]) -> None:
        index = len(holding.path)
        end = (index + 1) * self.page_tokens
        windows = [
            pages[pool.first_page(end) : pool.pages_for(end)]
            for pool, pages in zip(self.pools[1:], holding.pages[1:], strict=True)
        ]
        node = self.tree.extend(holding.path, tokens, holding.pages[0][index], windows)
        holding.path.append(node)
        if node.page != holding.pages[0][index]:
            holding.pages[0][index] = self._writes[0, holding.slot, index] = node.page

    def _append(self, holding: Holding, pool: int, pages: list[int]) -> None:
        for page in pages:
            self._writes[pool, holding.slot, len(holding.pages[pool])] = page
            holding.pages[pool].append(page)
