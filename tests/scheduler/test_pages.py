import itertools
import random

import pytest

from fp8spec.scheduler.pages import Pages


@pytest.mark.parametrize("cached", [False, True])
def test_pages_stay_contiguous_and_counted_under_churn(cached):
    """Sequences grow side by side, a page at a time. A plain free list would break at nearly every page."""
    rng, pages, live, breaks, joints = random.Random(0), Pages(2048), [], 0, 0
    for step in range(30_000):
        while len(live) < 32:
            live.append(([], rng.randint(4, 70)))
        held, length = live[index := rng.randrange(len(live))]
        held.append(pages.take(held[-1] if held else None))
        if cached:
            pages.publish(held[-1], str(step).encode())
        if len(held) == length:
            breaks, joints = breaks + sum(b != a + 1 for a, b in itertools.pairwise(held)), joints + length - 1
            pages.release(live.pop(index)[0])
    in_use = [page for held, _ in live for page in held]
    assert len(set(in_use)) == len(in_use) == pages.count - pages.available
    assert breaks / joints < 0.12


def test_the_oldest_tail_is_evicted_first_and_shared_pages_survive():
    pages = Pages(3)
    first = [pages.take(None), pages.take(0), pages.take(1)]
    for page, key in zip(first, (b"a", b"b", b"c"), strict=True):
        pages.publish(page, key)
    pages.hold(pages.find(b"a"))
    pages.release(first)
    assert pages.available == 2 and pages.take(None) == first[2]
    assert [pages.find(key) for key in (b"a", b"b", b"c")] == [first[0], first[1], None]
