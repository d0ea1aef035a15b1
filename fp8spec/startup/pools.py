"""Dividing memory between the two kinds of KV page: those that keep every token, and those that keep a window."""

from dataclasses import dataclass
from typing import NamedTuple

from fp8spec.layout import Limits
from fp8spec.utils.arithmetic import ceil_div


class PageCounts(NamedTuple):
    full: int
    window: int


@dataclass(frozen=True)
class Pools:
    full_bytes: int  # of one page, over all the layers and models that have that kind
    window_bytes: int
    limits: Limits

    def nbytes(self, counts: PageCounts) -> int:
        return counts.full * self.full_bytes + counts.window * self.window_bytes

    def for_requests(self, requests: int, tokens: int) -> PageCounts:
        """The least that lets so many requests of this length run at once."""
        pages = ceil_div(tokens, self.limits.page_size)
        return PageCounts(requests * pages, requests * self.limits.pages_per_window if self.window_bytes else 0)

    def within(self, budget: int, needed: PageCounts) -> PageCounts:
        """Short requests want most of the memory in the window pool, and long ones in the other.

        Each extreme gets the same part of what it would like, which is half at least. The `needed` pages come first.
        If the full context still fits then, the window pool also gets room to read a prompt a whole step at a time.
        """
        if not self.window_bytes:
            return PageCounts(budget // self.full_bytes, 0)
        limits, one = self.limits, self.for_requests(1, self.limits.max_len)
        short = self.window_bytes / (self.full_bytes + self.window_bytes)
        long = one.full * self.full_bytes / self.nbytes(one)
        window = int(budget * short / (short + long)) // self.window_bytes
        reading = min(one.window + 2 * ceil_div(limits.tokens, limits.page_size), one.full)
        beside_one, most = ((budget - each.full * self.full_bytes) // self.window_bytes for each in (one, needed))
        window = max(min(max(window, min(reading, beside_one)), most), needed.window)
        if not self.full_bytes:  # those pages are then only counted
            return PageCounts(window * ceil_div(one.full, one.window), window)
        return PageCounts(max(budget - window * self.window_bytes, 0) // self.full_bytes, window)
