"""Which pages of one pool are in use. Sequences that begin alike share pages, so users are counted."""

from collections.abc import Iterable

PAGE = 64  # tokens


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.clear()

    def clear(self) -> None:
        self.users, self.free = [0] * self.size, list(reversed(range(self.size)))
        self.touched = 0  # no page from here on has been written

    def grow(self, size: int) -> None:
        if added := range(self.size, size):
            self.size, self.users, self.free = size, self.users + [0] * len(added), [*reversed(added), *self.free]

    def take(self) -> int:
        page = self.free.pop()
        self.users[page], self.touched = 1, max(self.touched, page + 1)
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] -= 1
            if not self.users[page]:
                self.free.append(page)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
