"""What a pass costs on this machine, learned from the passes that ran."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fp8spec.layout import Row
from fp8spec.scheduler.sequence import StepPlan

PROBE_SHARE = 0.01  # of the time, spent on checking whether drafting pays again
PROMISING_ACCEPTANCE = 0.9  # if even this would not pay, the load is the obstacle, and nothing is probed

_TRIALS = 2  # measurements before a size's cost is believed: one hiccup must not rule it out
_LONG = 12  # tokens from which one measurement is believed: such sizes seldom recur, and cost too much to try twice
_LIFETIME = 300  # measurements after which a size that never came up again is forgotten, and so is tried anew
_SIZES_PER_DOUBLING = 4  # passes within about a fifth of each other's size share a point
# A busy host only ever adds time, so a slow measurement is trusted less than a fast one.
_LEAST_RATIO = 0.5
_MOST_RATIO = 1.3
_SHARED_GAIN = 0.35  # how far a measurement moves all sizes, as longer contexts and a busier machine do
_OWN_GAIN = 0.1  # how much further it moves its own size
_WORK_PER_TOKEN = 1 / 4096  # keeps an MoE's work rising once a pass reads every expert; its cost may stay flat
_LEAST_SLOPE = 0.25  # beyond the largest size, a token is guessed to cost at least this share of the mean
_MEMORY_BOUND = 4  # tokens; a smaller pass is bound by memory on any machine, so a further token is likely cheap
_DISTANT = 4  # times as many tokens
_FAR = 1e6  # tokens; more than any pass has
_OVERHEAD_GAIN = 0.05
_CAUTION = 0.15  # the least with which bursts did not lose, on the timings of tests/scheduler/test_bursts.py


@dataclass(frozen=True)
class Timing:
    """Seconds on the device."""

    draft_passes: list[float]  # one for each pass launched
    verify: float
    lookup: float | None = None  # if one ran

    @property
    def draft(self) -> float:
        """Of the model's passes."""
        return sum(self.draft_passes)


@dataclass
class _Point:
    tokens: float
    work: float
    seconds: float
    last_seen: int
    count: int = 1


class CostCurve:
    """Seconds by tokens in the pass. Where it knows nothing it guesses low, so that the size gets tried."""

    def __init__(self, sparsity: float = 1.0) -> None:
        """`sparsity` is the share of a layer's experts that one token uses."""
        self._sparsity = sparsity
        self._points: dict[int, _Point] = {}
        self._clock = 0
        self._tokens = np.zeros(1)
        self._seconds = np.zeros(1)

    def __bool__(self) -> bool:
        return bool(self._points)

    def __call__(self, tokens: float | np.ndarray) -> np.ndarray:
        # By tokens, not by work: an MoE's prefill reads few more experts than a short run does, and takes far longer.
        # A line to it by work would price one draft at many steps, and no draft would ever be tried.
        return np.asarray(np.interp(tokens, self._tokens, self._seconds))

    def least_slope(self, tokens: int) -> float:
        """What a further token costs at least. Noise can make neighbouring sizes look alike, but not distant ones.

        A far larger pass, such as a prompt's, shows what a token's arithmetic costs. The more of a pass that accounts
        for, the less of another token can hide behind the reading of weights.
        """
        largest = self._tokens[-2]
        if largest < _DISTANT * tokens:
            return 0.0
        arithmetic = self._seconds[-2] / largest
        return float(arithmetic * min(arithmetic * tokens / self(tokens), 1))

    def add(self, tokens: float, seconds: float) -> None:
        self._clock += 1
        size = _size(tokens)
        if size in self._points:
            self._update(self._points[size], tokens, seconds)
        else:
            self._points[size] = _Point(tokens, self._work(tokens), seconds, last_seen=self._clock)
        largest = max(self._points)  # kept, since it bounds what is guessed for all the sizes below it
        self._points = {
            size: point
            for size, point in self._points.items()
            if self._clock - point.last_seen < _LIFETIME or size == largest
        }
        self._fit()

    def _work(self, tokens: float) -> float:
        """The axis along which cost is convex.

        In an MoE, each further token brings fewer experts that no other has, so by tokens the first drafts would
        look like noise, and far too cheap. Its axis is the experts that a pass is expected to read.
        """
        if self._sparsity == 1:
            return tokens
        share_of_experts = 1 - (1 - self._sparsity) ** tokens
        return share_of_experts / self._sparsity + tokens * _WORK_PER_TOKEN

    def _update(self, point: _Point, tokens: float, seconds: float) -> None:
        seconds_at_point = seconds * float(self(point.tokens) / self(tokens))
        point.count += 1
        point.last_seen = self._clock
        if point.count <= _TRIALS:
            point.seconds = min(point.seconds, seconds_at_point)
            return
        ratio = min(max(seconds_at_point / point.seconds, _LEAST_RATIO), _MOST_RATIO)
        for other in self._points.values():
            other.seconds *= ratio**_SHARED_GAIN
        point.seconds *= ratio**_OWN_GAIN

    def _fit(self) -> None:
        """A pass is bound by memory, then by compute, so what lies above the lower convex hull is noise."""
        points = [point for _, point in sorted(self._points.items())]
        believed = [point for point in points if point.count >= _TRIALS or point.tokens >= _LONG] or points
        hull = _lower_hull(believed)
        floor = [point.seconds for point in hull]
        for index in reversed(range(len(floor) - 1)):  # no pass costs more than a larger one
            floor[index] = min(floor[index], floor[index + 1])
        tokens = [point.tokens for point in believed]
        seconds = np.interp([point.work for point in believed], [point.work for point in hull], floor).tolist()

        # No token costs more in a larger pass. Else one slow measurement could price its size out of ever recurring.
        cheapest = accumulate((point.seconds / point.tokens for point in points), min)
        per_token = {point.tokens: least for point, least in zip(points, cheapest, strict=True)}
        seconds = [min(each, size * per_token[size]) for size, each in zip(tokens, seconds, strict=True)]
        _guess_low_before_runs(tokens, seconds)
        _guess_low_after_small_passes(tokens, seconds)
        slope = _LEAST_SLOPE * seconds[-1] / tokens[-1]
        if len(tokens) > 1:
            slope = max(slope, (seconds[-1] - seconds[-2]) / (tokens[-1] - tokens[-2]))
        self._tokens = np.array([0, *tokens, tokens[-1] + _FAR])
        self._seconds = np.array([0, *seconds, seconds[-1] + _FAR * slope])


def _size(tokens: float) -> int:
    return round(_SIZES_PER_DOUBLING * math.log2(tokens))


def _guess_low_before_runs(tokens: list[float], seconds: list[float]) -> None:
    """A line across untried sizes would hide the bend where compute takes over, which is often the best size.

    So the size just below a known run is guessed to save as much as a token costs beyond that run.
    """
    for index in reversed(range(1, min(bisect_left(tokens, _LONG), len(tokens) - 1))):
        untried = tokens[index] - 1
        if untried > tokens[index - 1] and _size(tokens[index - 1]) < _size(untried) < _size(tokens[index]):
            slope = (seconds[index + 1] - seconds[index]) / (tokens[index + 1] - tokens[index])
            low_guess = max(seconds[index] - slope, seconds[index - 1])
            if low_guess < np.interp(untried, tokens, seconds):
                tokens.insert(index, untried)
                seconds.insert(index, low_guess)


def _guess_low_after_small_passes(tokens: list[float], seconds: list[float]) -> None:
    """If only small passes and prefills are known, one slow prefill must not keep a draft from ever being tried."""
    small = bisect_left(tokens, _MEMORY_BOUND)
    if not 0 < small < len(tokens) or tokens[small] < _LONG:
        return
    untried = tokens[small - 1] + 1
    low_guess = seconds[small - 1] * (1 + _LEAST_SLOPE / tokens[small - 1])
    if low_guess < np.interp(untried, tokens, seconds):
        tokens.insert(small, untried)
        seconds.insert(small, low_guess)


def _lower_hull(points: list[_Point]) -> list[_Point]:
    hull: list[_Point] = []
    for point in points:
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) > _slope(hull[-1], point):
            hull.pop()
        hull.append(point)
    return hull


def _slope(left: _Point, right: _Point) -> float:
    return (right.seconds - left.seconds) / (right.work - left.work)


class VerifyCost:
    """The cost of the target's pass."""

    def __init__(self, sparsity: float) -> None:
        self.curve = CostCurve(sparsity)
        self.overhead = 0.0  # what recent decode steps took beyond the curve: attention, which drafts hardly add to

    def observe(self, plan: StepPlan, results: list[list[int]], seconds: float) -> None:
        tokens = sum(row.feed for row in plan.rows) + sum(result[Row.SUBMITTED] for result in results)
        self.curve.add(tokens, seconds)
        if all(row.decodes for row in plan.rows):
            excess = max(seconds - float(self.curve(tokens)), 0)
            self.overhead += _OVERHEAD_GAIN * (excess - self.overhead)

    def per_draft(self, tokens: int, live_rows: np.ndarray) -> np.ndarray:
        """Seconds that one draft adds to a pass of `tokens`, by its index in the run. `live_rows` reach each index."""
        sizes = tokens + np.concatenate([[0], live_rows.cumsum()])
        return np.maximum(np.diff(self.curve(sizes)) / live_rows, self.curve.least_slope(tokens))


def caution(rows: int) -> float:
    """What the price of time is multiplied by, so that a batch drafts only for a clear gain.

    A token is valued at its share of a step. But drafts speed up the easiest rows, and a burst of requests takes as
    many steps as its hardest, so there a token saves less. Under load, that decides between a gain and a loss.
    """
    return 1 + _CAUTION * (1 - 1 / rows)
