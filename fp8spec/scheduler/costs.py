"""What a pass costs on this machine, learned from the passes that ran."""

import math
from dataclasses import dataclass

import numpy as np

_TRIALS = 2  # measurements before a size's cost is believed: one hiccup must not rule it out
_LONG = 12  # tokens from which one measurement is believed: such sizes seldom recur, and cost too much to try twice
_LIFETIME = 300  # measurements after which a size that never came up again is forgotten, and so is tried anew


@dataclass
class _Point:
    tokens: float
    seconds: float
    seen: int
    count: int = 1


class CostCurve:
    """Seconds by tokens in the pass. Where it knows nothing it guesses low, so that the size gets tried."""

    def __init__(self, sparsity: float = 1.0) -> None:
        """`sparsity` is the share of a layer's experts that one token uses."""
        self._sparsity = sparsity
        self._points: dict[int, _Point] = {}
        self._clock = 0
        self._x, self._y = [0.0], [0.0]

    def __bool__(self) -> bool:
        return bool(self._points)

    def __call__(self, tokens: float | np.ndarray) -> np.ndarray:
        return np.asarray(np.interp(self._work(tokens), self._x, self._y))

    def _work(self, tokens: float | np.ndarray) -> np.ndarray:
        """The axis along which cost is convex.

        In a mixture, each further token brings fewer experts that no other has, so by tokens the first drafts would
        look like noise, and far too cheap. Its axis is the experts that a pass is expected to read.
        """
        if self._sparsity == 1:
            return np.asarray(tokens)
        return np.asarray((1 - (1 - self._sparsity) ** tokens) / self._sparsity + tokens / 256)

    def add(self, tokens: float, seconds: float) -> None:
        self._clock += 1
        key = round(4 * math.log2(tokens))  # about a fifth apart
        point = self._points.get(key)
        if point is None:
            self._points[key] = _Point(tokens, seconds, self._clock)
        else:
            # A busy host only ever adds time, so a slow measurement counts for less than a fast one.
            ratio = seconds * float(self(point.tokens) / self(tokens)) / point.seconds
            point.count, point.seen = point.count + 1, self._clock
            if point.count <= _TRIALS:
                point.seconds *= min(ratio, 1)
            else:
                ratio = min(max(ratio, 0.5), 1.3)
                for other in self._points.values():  # longer contexts and a busier machine move every size alike
                    other.seconds *= ratio**0.35
                point.seconds *= ratio**0.1
        largest = max(self._points)  # kept, since it bounds what is guessed for all the sizes below it
        self._points = {k: p for k, p in self._points.items() if self._clock - p.seen < _LIFETIME or k == largest}
        self._fit()

    def _fit(self) -> None:
        """The lower convex hull. A pass is bound by memory, then by compute, so what lies above the hull is noise."""
        x: list[float] = []
        y: list[float] = []
        points = [point for _, point in sorted(self._points.items())]
        for point in [point for point in points if point.count >= _TRIALS or point.tokens >= _LONG] or points:
            work = float(self._work(point.tokens))
            while len(x) > 1 and (y[-1] - y[-2]) * (work - x[-1]) > (point.seconds - y[-1]) * (x[-1] - x[-2]):
                del x[-1], y[-1]
            x.append(work)
            y.append(point.seconds)
        y = [min(y[i:]) for i in range(len(y))]
        slope = max((y[-1] - y[-2]) / (x[-1] - x[-2]) if len(x) > 1 else 0, y[-1] / x[-1] / 4)
        self._x, self._y = [0, *x, x[-1] + 1e6], [0, *y, y[-1] + 1e6 * slope]
