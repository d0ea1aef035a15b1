"""Threads on which llguidance may run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# llguidance recurses once for each rule or $ref in a chain. A grammar of 100 kB overflows the usual 8 MiB and kills the
# process; the deepest one within the size limit needs a few hundred. Only pages that are touched take memory.
STACK_BYTES = 2**30


@contextmanager
def deep_stacks() -> Iterator[None]:
    """Threads started inside get a stack that no accepted grammar can overflow."""
    usual = threading.stack_size(STACK_BYTES)
    try:
        yield
    finally:
        threading.stack_size(usual)
