"""The prefix tree: the committed pages on the device, found again by their keys."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from lockstep.scheduler.cache.pages import Pages
from lockstep.scheduler.cache.resume import Worth

NO_TRANSFER = 0  # The ids of transfers start above it.


@dataclass(eq=False, slots=True)
class Windows:
    """What a sequence needs beside the pages of tokens to resume at the end of one."""

    pages: list[list[int]]  # For each windowed pool.
    is_partial: bool  # Prefill skipped the late layers here, so it serves only a prompt that goes on for long enough.
    transfer_id: int = NO_TRANSFER  # The last copy from or to these pages.

    @property
    def all_pages(self) -> list[int]:
        return list(chain(*self.pages))


@dataclass(eq=False, slots=True)
class Node:
    """One full page of the pool that keeps everything."""

    parent: "Node | None"
    key: bytes
    page: int
    num_children: int = 0
    windows: Windows | None = None
    worth: Worth = Worth.PASSED  # Of windows here, whether or not there are any.
    num_ending: int = 0  # The running sequences for which it would be a landmark if they ended now.
    transfer_id: int = NO_TRANSFER  # The last copy from or to `page`.
    arrival_id: int = NO_TRANSFER  # The last copy to `page` or to the windows, before whose end no step may read them.


class PrefixTree:
    """Holds one reference to each page in it. A sequence that holds a node's page holds its ancestors' too.

    A node's windows cost far more than its page, so they are evicted on their own. Those that a sequence merely passed
    go first, and then waypoints until only `max_waypoints` are left. Idle nodes go next, with their windows. Last go
    the other windows of the nodes that are in use.

    Before it lets go of a page, the tree calls `wait` with the id of that page's last copy.
    """

    def __init__(
        self, token_pages: Pages, window_pages: Pages, max_waypoints: int, wait: Callable[[int], None]
    ) -> None:
        self._token_pages = token_pages
        self._window_pages = window_pages
        self._max_waypoints = max_waypoints
        self._wait = wait
        self.nodes: dict[bytes, Node] = {}
        # Held by no sequence. The oldest come first, and children come before their parents.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._with_windows: dict[Worth, OrderedDict[Node, None]] = {worth: OrderedDict() for worth in Worth}

    @property
    def num_idle(self) -> int:
        return len(self._idle)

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

    def extend(self, parent: Node | None, key: bytes, page: int) -> Node:
        """The node for the page after `parent`, which the caller then holds in place of `page`.

        If another sequence got there first its page is used and `page` is released: both hold the same bits.
        """
        node = self.nodes.get(key)
        if node is not None:
            self._wait(node.arrival_id)
            self.hold([node])
            self._token_pages.release([page])
            return node
        node = Node(parent, key, page)
        self.nodes[key] = node
        self._token_pages.hold([page])
        if parent is not None:
            parent.num_children += 1
        return node

    def offer_windows(self, node: Node, windows: Windows) -> None:
        """The node takes them unless those that it has are as good."""
        if node.windows is not None and (windows.is_partial or not node.windows.is_partial):
            return
        self._drop_windows(node)
        node.windows = windows
        self._window_pages.hold(windows.all_pages)
        self._refile(node)

    def set_worth(self, node: Node, worth: Worth) -> None:
        """The node's windows also count as just used."""
        node.worth = worth
        self._refile(node)

    def count_ending(self, node: Node, change: int) -> None:
        node.num_ending += change
        self._refile(node)

    def evict_node(self) -> bool:
        """Drop the oldest idle node. False if there is none."""
        if not self._idle:
            return False
        self._drop(next(iter(self._idle)))
        return True

    def evict(self) -> bool:
        """Drop whatever is worth least, a node or a node's windows. False if nothing is left to drop."""
        passed, waypoints, landmarks = self._with_windows.values()
        if not passed and len(waypoints) <= self._max_waypoints and self.evict_node():
            return True
        victims = passed or waypoints or landmarks
        if not victims:
            return False
        self._drop_windows(next(iter(victims)))
        return True

    def clear(self) -> None:
        while self.evict_node():
            pass

    def _refile(self, node: Node) -> None:
        for nodes in self._with_windows.values():
            nodes.pop(node, None)
        if node.windows is not None:
            self._with_windows[Worth.LANDMARK if node.num_ending else node.worth][node] = None

    def _drop(self, node: Node) -> None:
        assert not node.num_children
        self._wait(node.transfer_id)
        del self._idle[node], self.nodes[node.key]
        if node.parent is not None:
            node.parent.num_children -= 1
        self._token_pages.release([node.page])
        self._drop_windows(node)

    def _drop_windows(self, node: Node) -> None:
        if node.windows is None:
            return
        self._wait(node.windows.transfer_id)
        self._window_pages.release(node.windows.all_pages)
        node.windows = None
        self._refile(node)
