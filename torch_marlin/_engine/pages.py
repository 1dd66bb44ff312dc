"""Hands out the page numbers of one window, and finds the pages that hold a known text."""

from collections import OrderedDict
from collections.abc import Hashable


class PagePool:
    """A page that no request holds keeps its names, and so can be found again, until its memory is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders = [0] * count
        self._empty = list(range(count - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # named pages that nobody holds, the oldest first
        self._by_name: dict[Hashable, int] = {}
        self._names: dict[int, list[Hashable]] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            for name in self._names.pop(page):
                del self._by_name[name]
        self._holders[page] = 1
        return page

    def find(self, name: Hashable) -> int | None:
        return self._by_name.get(name)

    def is_idle(self, page: int) -> bool:
        return not self._holders[page]

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def name(self, page: int, name: Hashable) -> None:
        """The first page of a name keeps it."""
        if name not in self._by_name:
            self._by_name[name] = page
            self._names.setdefault(page, []).append(name)

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._names:
            self._idle[page] = None
        else:
            self._empty.append(page)

    def forget_names(self) -> None:
        self._empty += self._idle
        self._idle.clear()
        self._by_name.clear()
        self._names.clear()
