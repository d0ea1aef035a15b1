"""The pages of layers that keep only a sliding window. A sequence gives them back as its window moves on.

They are offered to the prefix cache under the same keys as the other pages, and stay there until they are needed.
"""

from fp8spec.layout import Limits
from fp8spec.scheduler.pages import Pages
from fp8spec.scheduler.sequence import Sequence, StepPlan
from fp8spec.utils.arithmetic import ceil_div


class Windows:
    def __init__(self, limits: Limits) -> None:
        self.pages = Pages(limits.window_pages)
        self._limits = limits

    def usable_prefix(self, keys: list[bytes]) -> int:
        """The most of these pages that a sequence can start after: the window before its start must be cached."""
        usable = found = 0
        for count, key in enumerate(keys, 1):
            found = 0 if self.pages.find(key) is None else found + 1
            if found >= count - self._first_needed(count * self._limits.page_size):
                usable = count
        return usable

    def has_room(self, sequence: Sequence, keys: list[bytes], running: int) -> bool:
        """For a sequence that starts after `keys`, with a page for each running one to grow into."""
        pages = min(ceil_div(len(sequence.tokens), self._limits.page_size), self._limits.pages_per_window)
        return pages - sum(not self.pages.is_idle(page) for page in self._hits(keys)) + running <= self.pages.available

    def admit(self, sequence: Sequence, keys: list[bytes], plan: StepPlan) -> None:
        sequence.window_start = self._first_needed(len(keys) * self._limits.page_size)
        for page in self._hits(keys):
            self.pages.hold(page)
            self._append(sequence, page, plan)

    def reserve(self, sequence: Sequence, positions: int, plan: StepPlan) -> int:
        """Take pages for up to so many positions. Returns the position at which the sequence's pages end."""
        while self._end(sequence) * self._limits.page_size < positions and self.pages.available:
            last_page = sequence.window_pages[-1] if sequence.window_pages else None
            self._append(sequence, self.pages.take(after=last_page), plan)
        return self._end(sequence) * self._limits.page_size

    def publish(self, sequence: Sequence, index: int, key: bytes) -> None:
        if index >= sequence.window_start:
            self.pages.publish(sequence.window_pages[index - sequence.window_start], key)

    def slide(self, sequence: Sequence) -> None:
        """Steps in flight start at `kv_length` or later, and a rejected draft never takes it back."""
        while sequence.window_start < self._first_needed(sequence.kv_length):
            self.pages.release([sequence.window_pages.popleft()])
            sequence.window_start += 1

    def release(self, sequence: Sequence) -> None:
        self.pages.release(list(sequence.window_pages))
        sequence.window_pages.clear()

    def _first_needed(self, position: int) -> int:
        """The index of the first page that a token at this position reads."""
        return max(position + 1 - self._limits.window, 0) // self._limits.page_size

    def _hits(self, keys: list[bytes]) -> list[int]:
        needed = keys[self._first_needed(len(keys) * self._limits.page_size) :]
        return [page for key in needed if (page := self.pages.find(key)) is not None]

    def _end(self, sequence: Sequence) -> int:
        return sequence.window_start + len(sequence.window_pages)

    def _append(self, sequence: Sequence, page: int, plan: StepPlan) -> None:
        plan.new_window_pages.append((sequence.slot, self._end(sequence), page))
        sequence.window_pages.append(page)
