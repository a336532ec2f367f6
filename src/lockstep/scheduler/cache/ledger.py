"""Which pages each sequence holds, in every pool."""

from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.protocol.streams import Pool
from lockstep.scheduler.cache.pages import FreePages, Pages
from lockstep.scheduler.cache.prefix import Node, PrefixTree
from lockstep.scheduler.cache.sizes import CacheSizes, saved_window_pages

TableWrites = dict[tuple[int, int, int], int]  # (pool, slot, page index) -> page

NO_PAGE = -1  # In a page table, for positions that are not kept.
_PASSED_WINDOWS_SHARE = 1 / 8  # Of a full cache, for the windows that let a later prompt branch off anywhere.


@dataclass(eq=False)
class PageTable:
    """One running sequence's pages. In each pool it holds `pages[first:]`, the leading ones through `path`."""

    slot: int
    pages: list[list[int]]
    first: list[int]
    path: list[Node]
    num_reserved: int = 0  # Positions that are known to have table entries.


class Ledger:
    """A page may be released while a step that uses it is in flight: its next user runs after that step."""

    def __init__(self, pools: tuple[Pool, ...], sizes: CacheSizes, *, share_prefixes: bool) -> None:
        self.pools = pools
        self.page_tokens = pools[0].page_tokens
        self.free = FreePages(sizes.num_pages)
        self._token_pages = Pages(self.free, sizes.num_token_pages)
        self._window_pages = Pages(self.free, sizes.num_pages)
        self._sizes = sizes
        self._share_prefixes = share_prefixes
        self._num_held_window_pages = 0  # By running sequences. A page that two of them share counts twice.
        self._writes: TableWrites = {}
        self.tree = PrefixTree(
            self._token_pages,
            self._window_pages if pools[1:] else None,
            self.page_tokens,
            lookahead=max((stream.lookahead for pool in pools for stream in pool.streams), default=0),
            max_passed=int(sizes.num_pages * _PASSED_WINDOWS_SHARE) // max(saved_window_pages(pools), 1),
        )

    @property
    def num_available(self) -> int:
        """How many pages a new sequence could have for its tokens, with room left for its windows."""
        sizes = self._sizes
        beside_windows = sizes.num_pages - self._num_held_window_pages - sizes.request_window_pages
        num_held = self._token_pages.num_in_use - self.tree.num_idle
        return max(min(sizes.num_token_pages, beside_windows) - num_held, 0)

    @property
    def used_tokens(self) -> int:
        """Of running sequences. Pages that their windows have taken from the tokens count too."""
        return (self._sizes.num_token_pages - self.num_available) * self.page_tokens

    def take_writes(self) -> TableWrites:
        """The page-table entries that have changed since the last call."""
        writes = self._writes
        self._writes = {}
        return writes

    def open(self, slot: int, path: list[Node]) -> PageTable:
        """Start a sequence at the end of a path that `tree.match` returned."""
        self.tree.hold(path)
        length = len(path) * self.page_tokens
        first = [pool.first_page(length) for pool in self.pools]
        page_table = PageTable(slot, [[NO_PAGE] * count for count in first], first, path)
        if path:
            self.tree.mark(path[-1])
            self._append(page_table, 0, [node.page for node in path])
            for index, pages in enumerate(path[-1].windows or (), start=1):
                self._window_pages.hold(pages)
                self._num_held_window_pages += len(pages)
                self._append(page_table, index, pages)
        return page_table

    def reserve(self, page_table: PageTable, num_tokens: int) -> bool:
        """Make ready for a step whose rows lie below `num_tokens`. False if there are too few pages."""
        if num_tokens <= page_table.num_reserved:
            return True
        missing = [
            range(len(pages), pool.pages_for(num_tokens))
            for pool, pages in zip(self.pools, page_table.pages, strict=True)
        ]
        kept = [self._kept(pool, indices, num_tokens) for pool, indices in zip(self.pools, missing, strict=True)]
        num_new = sum(map(len, kept))
        if not self._make_room(len(kept[0]), num_new):
            return False
        self._num_held_window_pages += num_new - len(kept[0])
        for index, indices in enumerate(missing):
            if indices:
                pages = self._window_pages if index else self._token_pages
                self._append(page_table, index, [pages.allocate() if i in kept[index] else NO_PAGE for i in indices])
        page_table.num_reserved = min(pool.pages_for(num_tokens) * pool.page_tokens for pool in self.pools)
        return True

    def commit(self, page_table: PageTable, tokens: list[int], length: int) -> None:
        """The positions below `length` are final: publish their full pages, and let go of what no row will read."""
        while self._share_prefixes and len(page_table.path) < self.tree.num_complete(tokens, length):
            self._publish(page_table, tokens)
        for index in range(1, len(self.pools)):
            first = self.pools[index].first_page(length)
            if first > page_table.first[index]:
                self._release_windows(page_table.pages[index][page_table.first[index] : first])
                page_table.first[index] = first

    def mark(self, page_table: PageTable) -> None:
        """Note that a later sequence is likely to resume where this one now stands."""
        if page_table.path:
            self.tree.mark(page_table.path[-1])

    def close(self, page_table: PageTable) -> None:
        self.mark(page_table)
        self.tree.release(page_table.path)
        self._token_pages.release(page_table.pages[0][len(page_table.path) :])
        for index in range(1, len(self.pools)):
            self._release_windows(page_table.pages[index][page_table.first[index] :])

    def _kept(self, pool: Pool, indices: range, num_tokens: int) -> range | set[int]:
        """Which of these pages of a step that reaches `num_tokens` will ever be read."""
        if pool.retention is None or not pool.retention.only_later_steps:
            return indices
        shortest = num_tokens - self._sizes.overshoot_tokens  # The sequence's length if every draft is rejected.
        if pool.first_page(shortest) <= indices.start:
            return indices
        kept = set(range(pool.first_page(shortest), indices.stop))
        if self._share_prefixes:  # Another sequence may resume at the end of any page of tokens.
            start = indices.start * pool.page_tokens
            for boundary in range(start - start % self.page_tokens, num_tokens + 1, self.page_tokens):
                kept.update(range(max(pool.first_page(boundary), indices.start), pool.pages_for(boundary)))
        return kept

    def _make_room(self, num_token_pages: int, num_pages: int) -> bool:
        """Evict until `num_pages` can be allocated, `num_token_pages` of them for tokens."""
        while self._token_pages.num_in_use + num_token_pages > self._token_pages.num_pages:
            if not self.tree.evict_node():
                return False
        while len(self.free) < num_pages:
            if not self.tree.evict():
                return False
        return True

    def _release_windows(self, pages: Sequence[int]) -> None:
        held = [page for page in pages if page != NO_PAGE]
        self._window_pages.release(held)
        self._num_held_window_pages -= len(held)

    def _publish(self, page_table: PageTable, tokens: list[int]) -> None:
        index = len(page_table.path)
        end = (index + 1) * self.page_tokens
        windows = [
            pages[pool.first_page(end) : pool.pages_for(end)]
            for pool, pages in zip(self.pools[1:], page_table.pages[1:], strict=True)
        ]
        node = self.tree.extend(page_table.path, tokens, page_table.pages[0][index], windows)
        page_table.path.append(node)
        if node.page != page_table.pages[0][index]:
            page_table.pages[0][index] = node.page
            self._writes[0, page_table.slot, index] = node.page

    def _append(self, page_table: PageTable, pool: int, pages: list[int]) -> None:
        for page in pages:
            self._writes[pool, page_table.slot, len(page_table.pages[pool])] = page
            page_table.pages[pool].append(page)
