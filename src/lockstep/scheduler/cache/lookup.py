"""Finding how much of a waiting sequence the tiers hold between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from lockstep.protocol.streams import Pool, tail_tokens
from lockstep.scheduler.cache.keys import page_key, root_key, windows_key
from lockstep.scheduler.cache.prefix import Node, PrefixTree
from lockstep.scheduler.cache.resume import NUM_LAST_LANDMARKS
from lockstep.scheduler.cache.sizes import saved_window_pages, window_indices
from lockstep.scheduler.cache.storage import Search, Storage
from lockstep.scheduler.cache.tiers import Tiers


@dataclass(eq=False)
class Prefix:
    """What one sequence's look-ups have found out, so that the next is cheap. Its tokens may only grow."""

    salt: str = ""
    keys: list[bytes] = field(default_factory=list)  # By depth, from the root's, as far as they have been needed.
    search: Search | None = None
    epoch: int = 0  # The finder's, when the keys were made.

    def forget(self) -> None:
        self.keys = []
        self.search = None


@dataclass(frozen=True, kw_only=True)
class Match:
    """The longest prefix from whose end every stream can resume. Its depth is its number of pages."""

    path: list[Node]  # Its pages that are on the device.
    lower_keys: list[bytes]  # Those after them, which are in a lower tier.
    lower_windows: bytes | None  # The key of the windows at its end, if they are in a lower tier.
    is_partial: bool  # Of the windows at its end.
    branch_depth: int  # How far the pages of tokens match, whatever the windows.
    exact_from: int  # The windows from this position on must be complete.

    @property
    def depth(self) -> int:
        return len(self.path) + len(self.lower_keys)

    @property
    def keys_to_load(self) -> list[bytes]:
        return self.lower_keys + ([self.lower_windows] if self.lower_windows else [])


@dataclass(frozen=True, kw_only=True)
class Hit:
    """Valid until the ledger next changes."""

    prefix: Prefix
    match: Match
    length: int
    num_shared_pages: int  # That running sequences hold already.
    host_tokens: int  # Of `length`, those that would have been recomputed but for host memory,
    storage_tokens: int  # and but for the disk.


class Finder:
    def __init__(self, pools: tuple[Pool, ...], tree: PrefixTree, tiers: Tiers | None, namespace: str) -> None:
        self.namespace = namespace
        self.epoch = 0  # Rises whenever what look-ups have found so far stops being true.
        self._pools = pools
        self._tree = tree
        self._tiers = tiers
        self._page_tokens = pools[0].page_tokens
        self._lookahead = max((stream.lookahead for pool in pools for stream in pool.streams), default=0)
        self._tail = tail_tokens(pools)

    def num_complete(self, num_tokens: int, length: int) -> int:
        """How many pages lie within `length` and depend on the first `num_tokens` tokens alone."""
        return max(min(length, num_tokens - self._lookahead), 0) // self._page_tokens

    def key_after(self, previous: bytes, tokens: Sequence[int], index: int) -> bytes:
        """The key of the page at `index`, from that of the page before it."""
        start = index * self._page_tokens
        return page_key(previous, tokens[start : start + self._page_tokens + self._lookahead])

    def look_up(self, prefix: Prefix, tokens: Sequence[int], limit: int) -> Hit | None:
        """As `peek`, but None while the disk may still add to the hit."""
        storage = self._tiers.storage if self._tiers else None
        if storage is None or not storage.answers():
            return self.peek(prefix, tokens, limit)
        if prefix.search and storage.is_waiting(prefix.search):
            return None
        hit = self.peek(prefix, tokens, limit)
        return None if self._asks_disk(storage, hit, tokens, limit) else hit

    def peek(self, prefix: Prefix, tokens: Sequence[int], limit: int) -> Hit:
        """The longest hit within `limit` positions on the device and in host memory."""
        if prefix.epoch != self.epoch:
            prefix.forget()
            prefix.epoch = self.epoch
        if not prefix.keys:
            prefix.keys.append(root_key(self.namespace, prefix.salt))
        max_depth = self.num_complete(len(tokens), limit)
        match_with = partial(self._match, prefix, tokens, limit, self._walk(prefix, tokens, max_depth), max_depth)
        on_device = match_with(lambda key: False)
        match = on_device
        if self._tiers and on_device.depth < max_depth:
            match = match_with(self._tiers.host.has)

        num_lower = max(match.depth - on_device.depth, 0)
        read = prefix.search.read if prefix.search else set()
        num_read = min(sum(key in read for key in match.lower_keys), num_lower)
        return Hit(
            prefix=prefix,
            match=match,
            length=match.depth * self._page_tokens,
            num_shared_pages=len(match.path) - self._tree.count_idle(match.path),
            host_tokens=(num_lower - num_read) * self._page_tokens,
            storage_tokens=num_read * self._page_tokens,
        )

    def _key(self, prefix: Prefix, tokens: Sequence[int], depth: int) -> bytes:
        """Of the page that ends at `depth`."""
        keys = prefix.keys
        while len(keys) <= depth:
            keys.append(self.key_after(keys[-1], tokens, len(keys) - 1))
        return keys[depth]

    def _walk(self, prefix: Prefix, tokens: Sequence[int], max_depth: int) -> list[Node]:
        """The pages that are on the device."""
        path: list[Node] = []
        while len(path) < max_depth and (node := self._tree.nodes.get(self._key(prefix, tokens, len(path) + 1))):
            path.append(node)
        return path

    def _match(
        self,
        prefix: Prefix,
        tokens: Sequence[int],
        limit: int,
        path: list[Node],
        max_depth: int,
        is_lower: Callable[[bytes], bool],
    ) -> Match:
        """`is_lower` tells the keys that can be had from a lower tier."""
        branch_depth = len(path)
        while branch_depth < max_depth and is_lower(self._key(prefix, tokens, branch_depth + 1)):
            branch_depth += 1
        exact_from = self._exact_from(limit, branch_depth)

        def ending_at(depth: int, lower_windows: bytes | None = None, *, is_partial: bool = False) -> Match:
            return Match(
                path=path[:depth],
                lower_keys=prefix.keys[len(path) + 1 : depth + 1],
                lower_windows=lower_windows,
                is_partial=is_partial,
                branch_depth=branch_depth,
                exact_from=exact_from,
            )

        if len(self._pools) == 1:
            return ending_at(branch_depth)
        for depth in range(branch_depth, 0, -1):
            takes_partial = self._tail > 0 and depth * self._page_tokens + self._tail <= exact_from
            windows = path[depth - 1].windows if depth <= len(path) else None
            if windows is not None and (takes_partial or not windows.is_partial):
                return ending_at(depth, is_partial=windows.is_partial)
            for is_partial in (False, True) if takes_partial else (False,):
                key = windows_key(prefix.keys[depth], is_partial=is_partial)
                if is_lower(key):
                    return ending_at(depth, key, is_partial=is_partial)
        return ending_at(0)

    def _exact_from(self, limit: int, branch_depth: int) -> int:
        """A prompt's landmarks get complete windows: those at its end, and a branch near enough to need them."""
        if not self._tail:
            return 0
        end = max(limit // self._page_tokens - (NUM_LAST_LANDMARKS - 1), 0) * self._page_tokens
        branch = branch_depth * self._page_tokens
        return min(branch, end) if end - branch < self._tail else end

    def _asks_disk(self, storage: Storage, hit: Hit, tokens: Sequence[int], limit: int) -> bool:
        """Take the next step in bringing a longer prefix than `hit` into host memory. False if there is none."""
        assert self._tiers is not None
        host = self._tiers.host
        prefix = hit.prefix
        match = hit.match
        max_depth = self.num_complete(len(tokens), limit)
        path = self._walk(prefix, tokens, max_depth)
        max_depth = min(max_depth, len(path) + storage.max_read_pages - saved_window_pages(self._pools))
        if max_depth <= match.depth:
            return False
        if prefix.search is None or match.depth < prefix.search.from_depth:  # Then pages were evicted meanwhile.
            prefix.search = Search(match.depth)
        found = prefix.search.found
        if found is None:
            storage.probe(prefix.search, partial(self._keys_to_probe, prefix, tokens, match, max_depth))
            return True
        if not found:
            return False
        best = self._match(prefix, tokens, limit, path, max_depth, lambda key: key in found or key in host.entries)
        if best.depth <= match.depth:
            return False
        sizes = dict.fromkeys(best.lower_keys, 1)
        if best.lower_windows:
            sizes[best.lower_windows] = sum(map(len, window_indices(self._pools, best.depth * self._page_tokens)))
        return storage.fetch(prefix.search, sizes)

    def _keys_to_probe(
        self, prefix: Prefix, tokens: Sequence[int], match: Match, max_depth: int
    ) -> list[tuple[bytes, bool]]:
        """Those that could make the match longer, as a `Probe` takes them."""
        assert prefix.search is not None
        keys = []
        for depth in range(prefix.search.from_depth + 1, max_depth + 1):
            key = self._key(prefix, tokens, depth)
            keys.append((key, depth > match.branch_depth))
            if len(self._pools) > 1:
                keys.append((windows_key(key, is_partial=False), False))
            if self._tail:
                keys.append((windows_key(key, is_partial=True), False))
        return keys
