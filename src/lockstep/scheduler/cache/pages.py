"""Reference counts for the pages of one pool."""

from collections.abc import Iterable


class Pages:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders: dict[int, int] = {}
        self._returned: list[int] = []  # Reused before fresh pages, so that untouched memory stays untouched.

    @property
    def num_free(self) -> int:
        return self.num_pages - len(self._holders)

    def num_holders(self, page: int) -> int:
        return self._holders.get(page, 0)

    def allocate(self) -> int:
        assert self.num_free
        page = self._returned.pop() if self._returned else len(self._holders)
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
                self._returned.append(page)
