"""The pool of pages for windowed layers: what a sequence holds, what the prefix cache may reuse, and shortage."""

import random

import pytest

from fp8spec.layout import Limits
from fp8spec.scheduler.draft_length import FixedLength
from fp8spec.startup.pools import Pools
from tests.scheduler.device import LOOKUP, Device, build


def test_a_sequence_holds_only_its_window():
    device = Device(build(window=20, window_pages=40, tokens=32))
    sequence, held = device.add(list(range(100)), new_tokens=100), []
    while device.scheduler.running or device.scheduler.waiting:
        device.step()
        held.append(len(sequence.window_pages))
    assert max(held) == 3 and held[-1] == 0


def test_a_prompt_is_read_in_the_chunks_that_the_pool_has_room_for():
    device = Device(build(window=16, window_pages=3, tokens=128))
    device.add(list(range(100)), new_tokens=1)
    assert [plan.rows[0].feed for plan in device.finish()] == [48, 32, 20]


@pytest.mark.parametrize(("window_pages", "shared", "hit"), [(40, 100, 96), (40, 50, 48), (4, 100, 96), (4, 50, 0)])
def test_a_prefix_is_a_hit_only_while_its_last_window_is_cached(window_pages, shared, hit):
    device = Device(build(window=20, window_pages=window_pages, tokens=16))
    device.add(list(range(100)), new_tokens=1)
    device.finish()
    second = device.add([*range(shared), 7, 7], new_tokens=1)
    device.finish()
    assert second.prefix_hit_tokens == hit


@pytest.mark.parametrize("seed", range(10))
def test_all_requests_end_however_short_the_pool_is(seed):
    rng = random.Random(seed)
    window = rng.choice([5, 16, 17, 40])
    limits = dict(window=window, window_pages=-(-window // 16) + rng.choice([2, 3, 6]), tokens=rng.choice([16, 128]))
    device = Device(build(FixedLength(0, 8), lookup=LOOKUP, **limits), overlap=seed % 2)
    added = [device.add([rng.randrange(2)] * rng.randint(1, 120), rng.randint(1, 60)) for _ in range(12)]
    device.finish()
    assert all(len(sequence.tokens) == sequence.limit for sequence in added)


@pytest.mark.parametrize(("full", "windowed"), [(40, 400), (18, 18), (1, 100)])
def test_short_and_long_requests_each_get_half_of_what_their_own_split_would_hold(full, windowed):
    pools = Pools(full, windowed, Limits(131072, 1024, 8192, 2048, 15, 64, 0, window=1024))
    budget = 10**7
    one = pools.for_requests(1, 131072)
    counts = pools.within(budget, one)
    assert 0.999 * budget < pools.nbytes(counts) <= budget
    assert min(counts) >= 0.5 * budget / (full + windowed)
    assert min(counts.full / one.full, counts.window / one.window) >= 0.5 * budget / pools.nbytes(one)


@pytest.mark.parametrize("length", range(16, 300, 16))
def test_a_prompt_that_ends_where_the_pool_does_is_not_preempted_by_its_own_first_decode(length):
    device = Device(build(window=20, window_pages=4, tokens=128, prefix_caching=False), overlap=True)
    sequence = device.add(list(range(length)), new_tokens=5)
    for _ in range(30):
        device.step()
    assert len(sequence.tokens) == sequence.limit and not device.scheduler.stats.preemptions


def test_a_context_that_nobody_asked_for_is_cut_before_the_window_pool_is():
    pools = Pools(40, 400, Limits(131072, 1024, 8192, 2048, 15, 64, 0, window=1024))
    one, least = pools.for_requests(1, 131072), pools.for_requests(1, 512)
    budget = pools.nbytes(one)
    assert pools.within(budget, one) == one
    counts = pools.within(budget, least)
    assert counts.window >= 5 * one.window and one.full // 2 <= counts.full < one.full
