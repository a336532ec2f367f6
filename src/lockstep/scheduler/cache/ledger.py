"""Which pages each sequence holds, in every pool."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.protocol.messages import TierStats
from lockstep.protocol.streams import Pool, tail_tokens
from lockstep.scheduler.cache.lookup import Finder, Hit, Match, Prefix
from lockstep.scheduler.cache.pages import FreePages, Pages
from lockstep.scheduler.cache.prefix import NO_TRANSFER, Node, PrefixTree, Windows
from lockstep.scheduler.cache.resume import NUM_LAST_LANDMARKS, WAYPOINT_SHARE, ResumePoints, Worth
from lockstep.scheduler.cache.sizes import CacheSizes, saved_window_pages, window_indices
from lockstep.scheduler.cache.tiers import Tiers

TableWrites = dict[tuple[int, int, int], int]  # (pool, slot, page index) -> page

NO_PAGE = -1  # In a page table, for positions that are not kept.


@dataclass(eq=False, kw_only=True)
class PageTable:
    """One running sequence's pages. In each pool it holds `pages[first:]`, the leading ones through `path`."""

    slot: int
    pages: list[list[int]]
    first: list[int]
    path: list[Node]
    root_key: bytes
    epoch: int  # The finder's, when the sequence started. Once that has passed, its new pages are never published.
    resume_points: ResumePoints
    arrival_id: int  # The transfer that brings the last of its cached pages.
    late_from: int  # The first position whose row must run the model's late layers.
    exact_from: int  # The windows that it leaves before this position are partial.
    num_reserved: int = 0  # Positions that are known to have table entries.


class Ledger:
    """A page may be released while a step that uses it is in flight: its next user runs after that step.

    Copies between the tiers take no page from the sequences. Rather than fail to reserve one, the ledger waits for
    the copy that uses it.
    """

    def __init__(
        self,
        pools: tuple[Pool, ...],
        sizes: CacheSizes,
        *,
        share_prefixes: bool,
        tiers: Tiers | None = None,
        namespace: str = "",
    ) -> None:
        """`namespace` names everything but the tokens and the salt that decides a page's bytes."""
        self.pools = pools
        self.page_tokens = pools[0].page_tokens
        self.free = FreePages(sizes.num_pages)
        self.tiers = tiers
        self._token_pages = Pages(self.free, sizes.num_token_pages)
        self._window_pages = Pages(self.free, sizes.num_pages)
        self._sizes = sizes
        self.shares_prefixes = share_prefixes
        self._has_windows = len(pools) > 1
        self._num_held_window_pages = 0  # By running sequences. A page that two of them share counts twice.
        self._writes: TableWrites = {}
        self._saved_window_pages = saved_window_pages(pools)
        self._tail_tokens = tail_tokens(pools)
        max_waypoints = int(sizes.num_pages * WAYPOINT_SHARE) // max(self._saved_window_pages, 1)
        self.tree = PrefixTree(self._token_pages, self._window_pages, max_waypoints, self._wait)
        self._finder = Finder(pools, self.tree, tiers, namespace)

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

    @property
    def evictable_tokens(self) -> int:
        return self.tree.num_idle * self.page_tokens

    def take_writes(self) -> TableWrites:
        """The page-table entries that have changed since the last call."""
        writes = self._writes
        self._writes = {}
        return writes

    # A sequence's life

    def num_complete(self, tokens: Sequence[int], length: int) -> int:
        """How many pages lie within `length` and depend on `tokens` alone."""
        return self._finder.num_complete(len(tokens), length)

    def peek(self, prefix: Prefix, tokens: Sequence[int], limit: int) -> Hit:
        """The longest prefix within `limit` positions that the device and the host hold now."""
        return self._finder.peek(prefix, tokens, limit)

    def look_up(self, prefix: Prefix, tokens: Sequence[int], limit: int) -> Hit | None:
        """As `peek`, once the disk has added what it can. None while it is being read: ask again later."""
        return self._finder.look_up(prefix, tokens, limit)

    def open(self, slot: int, hit: Hit, prompt_length: int) -> PageTable:
        """Start a sequence at the end of a hit, whose unshared pages must be available. See `is_ready`."""
        match = hit.match
        path = list(match.path)
        self.tree.hold(path)
        if match.keys_to_load:
            self._load(path, match)

        late_from = max(match.exact_from - self._tail_tokens, 0)
        skips_nothing = late_from <= hit.length and not match.is_partial
        first = [pool.first_page(hit.length) for pool in self.pools]
        page_table = PageTable(
            slot=slot,
            pages=[[NO_PAGE] * count for count in first],
            first=first,
            path=path,
            root_key=hit.prefix.keys[0],
            epoch=self._finder.epoch,
            resume_points=ResumePoints(
                prompt_depth=self._finder.num_complete(prompt_length, prompt_length),
                branch_depths={match.branch_depth},
                window_pages=self._saved_window_pages,
            ),
            arrival_id=max((node.arrival_id for node in path), default=NO_TRANSFER),
            late_from=0 if skips_nothing else late_from,
            exact_from=0 if skips_nothing else match.exact_from,
        )
        hit.prefix.forget()
        self._append(page_table, 0, [node.page for node in path])
        if path and self._has_windows:
            self._resume_windows(page_table)
        return page_table

    def is_ready(self, page_table: PageTable) -> bool:
        """False while its cached pages are on their way to the device, when no step may read them."""
        return self.tiers is None or not self.tiers.is_pending(page_table.arrival_id)

    def num_own_pages(self, page_table: PageTable) -> int:
        """Its pages of tokens that no other sequence holds, and that closing it would so make available."""

        def is_own(node: Node) -> bool:
            return self._token_pages.num_holders(node.page) == 2  # The tree is the other.

        return len(page_table.pages[0]) - bisect_left(page_table.path, True, key=is_own)

    def reserve(self, page_table: PageTable, num_tokens: int) -> bool:
        """Make ready for a step whose rows lie below `num_tokens`. False if there are too few pages."""
        if num_tokens <= page_table.num_reserved:
            return True
        growth = []  # For each pool that needs more entries: its index, their indices, and those that need a page.
        num_token_pages = 0
        num_new = 0
        num_reserved = math.inf
        for index, pool in enumerate(self.pools):
            num_pages = pool.pages_for(num_tokens)
            num_reserved = min(num_reserved, num_pages * pool.page_tokens)
            if missing := range(len(page_table.pages[index]), num_pages):
                kept = self._kept(pool, missing, num_tokens)
                growth.append((index, missing, kept))
                num_new += len(kept)
                if index == 0:
                    num_token_pages = len(kept)
        if not self._make_room(num_token_pages, num_new):
            return False
        self._num_held_window_pages += num_new - num_token_pages
        for index, missing, kept in growth:
            pages = self._window_pages if index else self._token_pages
            self._append(page_table, index, [pages.allocate() if i in kept else NO_PAGE for i in missing])
        page_table.num_reserved = int(num_reserved)
        return True

    def commit(self, page_table: PageTable, tokens: Sequence[int], length: int) -> None:
        """The positions below `length` are final: publish their full pages, and let go of what no row will read."""
        has_new_page = length // self.page_tokens > len(page_table.path)
        publishes = has_new_page and self.shares_prefixes and page_table.epoch == self._finder.epoch
        while publishes and len(page_table.path) < self.num_complete(tokens, length):
            self._publish(page_table, tokens)
        for index in range(1, len(self.pools)):
            first = self.pools[index].first_page(length)
            if first > page_table.first[index]:
                self._release_windows(page_table.pages[index][page_table.first[index] : first])
                page_table.first[index] = first

    def keep_resume_point(self, page_table: PageTable, position: int) -> None:
        """Another sequence is going to resume at this page boundary."""
        depth = position // self.page_tokens
        page_table.resume_points.branch_depths.add(depth)
        if self._has_windows and 0 < depth <= len(page_table.path):
            self._raise_worth(page_table.path[depth - 1], Worth.LANDMARK)

    def close(self, page_table: PageTable) -> None:
        path = page_table.path
        if self._has_windows:
            for node in path[-NUM_LAST_LANDMARKS:]:
                self.tree.set_worth(node, Worth.LANDMARK)
                self.tree.count_ending(node, -1)
        if self.tiers:
            self.tiers.refresh(path)
        self.tree.release(path)
        self._token_pages.release(page_table.pages[0][len(path) :])
        for index in range(1, len(self.pools)):
            self._release_windows(page_table.pages[index][page_table.first[index] :])

    # The tiers

    @property
    def is_copying(self) -> bool:
        """Whether `advance` must be called even though no sequence runs."""
        return self.tiers is not None and self.tiers.is_copying

    def advance(self, *, is_idle: bool) -> None:
        """Call this between steps. With `is_idle` it waits a moment for a transfer to end."""
        if self.tiers:
            self.tiers.advance(is_idle=is_idle)

    def flush(self, namespace: str | None = None) -> None:
        """Empty the device and the host, while no sequence runs. A new namespace retires the disk's pages too."""
        self.tree.clear()
        if self.tiers:
            self.tiers.drain()
            self.tiers.host.clear()
        self.rename(self._finder.namespace if namespace is None else namespace)

    def rename(self, namespace: str) -> None:
        """The weights have changed under running sequences. They keep their pages, but publish no more.

        What they compute from now on depends on both weights. Pages under the old namespace age out.
        """
        self._finder.namespace = namespace
        self._finder.epoch += 1

    def erase_storage(self) -> bool:
        """Remove the disk's pages. False without a disk tier."""
        if self.tiers is None or self.tiers.storage is None:
            return False
        self.tiers.storage.erase()
        self.tiers.drain()
        return True

    def tier_stats(self) -> TierStats | None:
        return self.tiers.stats(self.page_tokens) if self.tiers else None

    def _wait(self, transfer_id: int) -> None:
        if self.tiers:
            self.tiers.wait(transfer_id)

    def _load(self, path: list[Node], match: Match) -> None:
        """Extend `path` by the rest of the match, and start to copy that from the host."""
        assert self.tiers is not None
        indices = window_indices(self.pools, match.depth * self.page_tokens)
        has_room = self._make_room(len(match.lower_keys), len(match.lower_keys) + sum(map(len, indices)))
        assert has_room, "the hit's pages were available"
        for key in match.lower_keys:
            path.append(self.tree.extend(path[-1] if path else None, key, self._token_pages.allocate()))
        arriving = path[len(match.path) :]
        windows = Windows([[self._window_pages.allocate() for _ in pool] for pool in indices], match.is_partial)

        transfer_id = self.tiers.load(match.keys_to_load, [node.page for node in arriving] + windows.all_pages)
        for node in arriving:
            node.transfer_id = transfer_id
            node.arrival_id = transfer_id
        if self._has_windows:
            windows.transfer_id = transfer_id
            path[-1].arrival_id = transfer_id
            self.tree.offer_windows(path[-1], windows)
            self._window_pages.release(windows.all_pages)

    # Resume points

    def _resume_windows(self, page_table: PageTable) -> None:
        """Take the windows at the end of the path. This turn's landmarks then replace those of earlier turns."""
        *earlier, last = page_table.path
        assert last.windows is not None
        for index, pages in enumerate(last.windows.pages, start=1):
            self._window_pages.hold(pages)
            self._num_held_window_pages += len(pages)
            self._append(page_table, index, pages)
        for node in page_table.path[-NUM_LAST_LANDMARKS:]:
            self.tree.count_ending(node, 1)
        self._raise_worth(last, Worth.LANDMARK)
        for depth, node in enumerate(earlier, start=1):
            worth = page_table.resume_points.worth(depth)
            if node.num_children > 1:
                worth = Worth.LANDMARK
            elif node.worth == Worth.LANDMARK:  # For one more turn, since this one may be a fork of that conversation.
                worth = max(worth, Worth.WAYPOINT)
            self.tree.set_worth(node, worth)
            if self.tiers and node.worth == Worth.PASSED:
                self.tiers.demote_windows(node)

    def _leave_windows(self, page_table: PageTable) -> None:
        """Offer the tree the windows at the end of the page that has just been published."""
        path = page_table.path
        node = path[-1]
        end = len(path) * self.page_tokens
        pages = [
            own[indices.start : indices.stop]
            for own, indices in zip(page_table.pages[1:], window_indices(self.pools, end), strict=True)
        ]
        self.tree.offer_windows(node, Windows(pages, is_partial=end < page_table.exact_from))
        self._raise_worth(node, page_table.resume_points.worth(len(path)))
        if node.parent is not None and node.parent.num_children > 1:
            self._raise_worth(node.parent, Worth.LANDMARK)
        self.tree.count_ending(node, 1)
        if len(path) > NUM_LAST_LANDMARKS:
            self.tree.count_ending(path[-1 - NUM_LAST_LANDMARKS], -1)

    def _raise_worth(self, node: Node, worth: Worth) -> None:
        self.tree.set_worth(node, max(node.worth, worth))
        if self.tiers:
            self.tiers.save(node)

    # Pages

    def _kept(self, pool: Pool, indices: range, num_tokens: int) -> range | set[int]:
        """Which of these pages of a step that reaches `num_tokens` will ever be read."""
        if pool.retention is None or not pool.retention.only_later_steps:
            return indices
        shortest = num_tokens - self._sizes.overshoot_tokens  # The sequence's length if every draft is rejected.
        if pool.first_page(shortest) <= indices.start:
            return indices
        kept = set(range(pool.first_page(shortest), indices.stop))
        if self.shares_prefixes:  # Another sequence may resume at the end of any page of tokens.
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

    def _publish(self, page_table: PageTable, tokens: Sequence[int]) -> None:
        path = page_table.path
        index = len(path)
        parent = path[-1] if path else None
        key = self._finder.key_after(parent.key if parent else page_table.root_key, tokens, index)
        node = self.tree.extend(parent, key, page_table.pages[0][index])
        path.append(node)
        if node.page != page_table.pages[0][index]:
            page_table.pages[0][index] = node.page
            self._writes[0, page_table.slot, index] = node.page
        if self._has_windows:
            self._leave_windows(page_table)
        if self.tiers:
            self.tiers.save(node)

    def _append(self, page_table: PageTable, pool: int, pages: list[int]) -> None:
        for page in pages:
            self._writes[pool, page_table.slot, len(page_table.pages[pool])] = page
            page_table.pages[pool].append(page)
