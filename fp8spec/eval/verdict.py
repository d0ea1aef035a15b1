"""From intervals and tolerances to PASS, FAIL or INCONCLUSIVE."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fp8spec.eval.stats import Interval
from fp8spec.eval.suite import Tolerance

PASS, FAIL, INCONCLUSIVE, UNGATED = "PASS", "FAIL", "INCONCLUSIVE", "UNGATED"
EXIT_STATUS = {PASS: 0, FAIL: 1, INCONCLUSIVE: 3}


@dataclass(frozen=True)
class Measure:
    """One line of the report."""

    name: str
    section: str  # text, tasks or speculation
    interval: Interval
    unit: str  # what its items are
    tolerance: Tolerance | None
    baseline: float | None = None
    candidate: float | None = None
    note: str = ""
    at_chance: bool = False
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        if self.tolerance is None or self.at_chance:
            return UNGATED
        least, most = self.tolerance.bounds
        if self.interval.high < least or self.interval.low > most:
            return FAIL
        return PASS if least <= self.interval.low and self.interval.high <= most else INCONCLUSIVE

    @property
    def more_items(self) -> int | None:
        """How many more would move the interval off the limit, if the estimate stayed where it is."""
        if self.status != INCONCLUSIVE or self.tolerance is None:
            return None
        value, low, high = self.interval.value, self.interval.low, self.interval.high
        if math.isinf(high) and self.interval.items < 2:
            return 2 - self.interval.items  # before any spread can be seen
        crossed = [limit for limit in self.tolerance.bounds if low <= limit <= high and math.isfinite(limit)]
        if not crossed or value in crossed:
            return None
        shrink = max(((high if limit > value else low) - value) / (limit - value) for limit in crossed)
        return max(math.ceil(self.interval.items * (shrink**2 - 1)), 1) if math.isfinite(shrink) else None


@dataclass(frozen=True)
class Contrast:
    """One item on which two runs differ, to be shown side by side."""

    source: str
    prompt: str
    left: tuple[str, str]  # a heading and a text
    right: tuple[str, str]


@dataclass
class Findings:
    measures: list[Measure] = field(default_factory=list)
    items: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # numbers only
    worst: list[Contrast] = field(default_factory=list)

    def extend(self, other: "Findings") -> None:
        self.measures += other.measures
        self.items |= other.items
        self.worst += other.worst


def decide(measures: Iterable[Measure]) -> str:
    """A run in which nothing was gated has shown nothing."""
    statuses = {measure.status for measure in measures} - {UNGATED}
    return FAIL if FAIL in statuses else PASS if statuses == {PASS} else INCONCLUSIVE
