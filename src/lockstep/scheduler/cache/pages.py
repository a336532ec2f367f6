"""Page numbers: the free ones, and reference counts for those in use."""

from collections.abc import Iterable


class FreePages:
    """The pages that nobody holds. Every pool draws on them, so a page holds tokens or a window as the load needs."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._num_touched = 0
        self._returned: list[int] = []  # Reused before fresh pages, so that untouched memory stays untouched.

    def __len__(self) -> int:
        return self.num_pages - self._num_touched + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        assert self._num_touched < self.num_pages
        self._num_touched += 1
        return self._num_touched - 1

    def give_back(self, page: int) -> None:
        self._returned.append(page)


class Pages:
    """The pages in use for one purpose, of which there may be `num_pages` at most."""

    def __init__(self, free: FreePages, num_pages: int) -> None:
        self.num_pages = num_pages
        self._free = free
        self._holders: dict[int, int] = {}

    @property
    def num_in_use(self) -> int:
        return len(self._holders)

    def num_holders(self, page: int) -> int:
        return self._holders.get(page, 0)

    def allocate(self) -> int:
        assert len(self._holders) < self.num_pages
        page = self._free.take()
        self._holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._free.give_back(page)
