"""The prefix tree: committed pages, found again by the tokens that produced them."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import chain

from lockstep.scheduler.cache.pages import Pages


@dataclass(eq=False, slots=True)
class Node:
    """One full page of the pool that keeps everything."""

    parent: "Node | None"
    key: tuple[int, ...]
    page: int
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    windows: list[list[int]] | None = None  # Per windowed pool, the pages needed to resume at this node's end.


class PrefixTree:
    """Holds one reference to each page in it. A sequence that holds a node's page holds its ancestors' too.

    A node's windows cost far more than its page, so they are evicted on their own. Those that a sequence merely passed
    go first, until only `max_passed` are left. Idle nodes go next, with their windows. Last go the windows at
    *landmarks*, the places where sequences have ended, branched or resumed.
    """

    def __init__(
        self, token_pages: Pages, window_pages: Pages | None, page_tokens: int, lookahead: int, max_passed: int
    ) -> None:
        self._token_pages = token_pages
        self._window_pages = window_pages
        self._page_tokens = page_tokens
        self._lookahead = lookahead
        self._max_passed = max_passed
        self._root = Node(None, (), -1)
        # Held by no sequence. The oldest come first, and children come before their parents.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._passed: OrderedDict[Node, None] = OrderedDict()
        self._landmarks: OrderedDict[Node, None] = OrderedDict()

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def num_complete(self, tokens: list[int], length: int) -> int:
        """How many pages lie within `length` and depend on `tokens` alone."""
        return min(length, len(tokens) - self._lookahead) // self._page_tokens

    def match(self, tokens: list[int], limit: int) -> list[Node]:
        """The longest path within `limit` positions from whose end every stream can resume."""
        path = []
        node = self._root
        for index in range(self.num_complete(tokens, limit)):
            child = node.children.get(self._key(tokens, index))
            if child is None:
                break
            path.append(child)
            node = child
        while path and self._window_pages and path[-1].windows is None:
            path.pop()
        return path

    def count_idle(self, path: list[Node]) -> int:
        return sum(node in self._idle for node in path)

    def hold(self, path: list[Node]) -> None:
        for node in path:
            self._idle.pop(node, None)
            self._token_pages.hold([node.page])

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            self._token_pages.release([node.page])
            if self._token_pages.num_holders(node.page) == 1:
                self._idle[node] = None

    def extend(self, path: list[Node], tokens: list[int], page: int, windows: list[list[int]]) -> Node:
        """The node for the page after `path`, which the caller then holds in place of `page`.

        If another sequence got there first its page is used and `page` is released: both hold the same bits.
        """
        parent = path[-1] if path else self._root
        key = self._key(tokens, len(path))
        node = parent.children.get(key)
        if node is None:
            node = parent.children[key] = Node(parent, key, page)
            self._token_pages.hold([page])
            if len(parent.children) > 1:
                self.mark(parent)
        else:
            self.hold([node])
            self._token_pages.release([page])
        if self._window_pages and node.windows is None:
            node.windows = windows
            self._passed[node] = None
            self._window_pages.hold(chain(*windows))
        return node

    def mark(self, node: Node) -> None:
        """Note that a later sequence is likely to resume at the end of `node`."""
        if node.windows is not None:
            self._passed.pop(node, None)
            self._landmarks[node] = None
            self._landmarks.move_to_end(node)

    def evict_node(self) -> bool:
        """Drop the oldest idle node. False if there is none."""
        if not self._idle:
            return False
        self._drop(next(iter(self._idle)))
        return True

    def evict(self) -> bool:
        """Drop whatever is worth least, a node or a node's windows. False if nothing is left to drop."""
        if len(self._passed) <= self._max_passed and self.evict_node():
            return True
        victims = self._passed or self._landmarks
        if victims:
            self._drop_windows(next(iter(victims)))
            return True
        return False

    def clear(self) -> None:
        while self.evict_node():
            pass

    def _key(self, tokens: list[int], index: int) -> tuple[int, ...]:
        return tuple(tokens[index * self._page_tokens : (index + 1) * self._page_tokens + self._lookahead])

    def _drop(self, node: Node) -> None:
        assert node.parent is not None and not node.children
        del self._idle[node], node.parent.children[node.key]
        self._token_pages.release([node.page])
        self._drop_windows(node)

    def _drop_windows(self, node: Node) -> None:
        if self._window_pages and node.windows is not None:
            self._window_pages.release(chain(*node.windows))
            node.windows = None
            self._passed.pop(node, None)
            self._landmarks.pop(node, None)
