"""Page numbers, and the prefix cache over them. One number names a page in the target's pool and in the draft's."""

import hashlib
from array import array
from collections import OrderedDict

EXTENT = 16  # a sequence that cannot grow in place starts an empty run of this many pages, if there is one


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a page by all the tokens up to its end. SHA-256, since a collision would give one user another's KV."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class Pages:
    """Each page is held (by sequences), idle (unheld, but in the prefix cache) or free."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.has_draft = [False] * count  # whether the draft's pool holds this page's KV too
        self._holders = [0] * count
        self._free = set(range(count))
        self._free_in = [len(self._extent(e)) for e in range(-(-count // EXTENT))]
        self._empty = list(reversed(range(len(self._free_in))))  # a stack of extents; entries may be out of date
        self._stacked = set(self._empty)
        self._idle: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._by_key and page not in self._key_of:
            self._by_key[key], self._key_of[page] = page, key

    def hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def take(self, after: int | None) -> int:
        """Hold an unused page: the one that follows `after`, if possible. One must be available."""
        page = -1 if after is None else after + 1
        if page not in self._free or (page % EXTENT == 0 and not self._is_empty(page // EXTENT)):
            page = self._start_run()
        self._free.remove(page)
        self._free_in[page // EXTENT] -= 1
        self._holders[page], self.has_draft[page] = 1, False
        return page

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuations
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._set_free(page)

    def _start_run(self) -> int:
        while True:
            while self._empty:
                self._stacked.remove(extent := self._empty.pop())
                if self._is_empty(extent):
                    return extent * EXTENT
            # Give up the oldest of the cache for contiguity, but never more than an eighth of the pool.
            if not self._idle or len(self._free) > self.count // 8:
                return self._longest_run()
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(page)]
            self._set_free(page)

    def _longest_run(self) -> int:
        extent = self._free_in.index(max(self._free_in))
        free = [page for page in self._extent(extent) if page in self._free]
        return free[len(free) // 2 if self._holders[free[0] - 1] else 0]  # leave a neighbour room to grow

    def _set_free(self, page: int) -> None:
        extent = page // EXTENT
        self._free.add(page)
        self._free_in[extent] += 1
        if self._is_empty(extent) and extent not in self._stacked:
            self._empty.append(extent)
            self._stacked.add(extent)

    def _extent(self, extent: int) -> range:
        return range(extent * EXTENT, min((extent + 1) * EXTENT, self.count))

    def _is_empty(self, extent: int) -> bool:
        return self._free_in[extent] == len(self._extent(extent))
