"""When two results count as the same."""

import torch
from torch import Tensor


class Mismatch(AssertionError):
    """A kernel broke its contract. The message names the result and the first place that is wrong."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Mismatch(message)


def same(what: str, got: Tensor, want: Tensor) -> None:
    """Equal values, with NaN equal to NaN."""
    require(got.shape == want.shape, f"{what}: shape {list(got.shape)}, expected {list(want.shape)}")
    if got.is_floating_point():
        got, want = got.float(), want.float()
    _refuse(what, (got != want) & ~(got.isnan() & want.isnan()), got, want)


def near(what: str, got: Tensor, want: Tensor, relative: float, absolute: float = 0.0) -> None:
    """Close wherever `want` is finite."""
    _refuse(what, want.isfinite() & ~((got - want).abs() <= absolute + relative * want.abs()), got, want)


def near_in_line(what: str, got: Tensor, want: Tensor, share: float = 2e-5) -> None:
    """For float32 sums, whose errors go with the size of their terms: within a share of each line's peak."""
    require(got.shape == want.shape, f"{what}: shape {list(got.shape)}, expected {list(want.shape)}")
    finite = want.isfinite().all(-1, keepdim=True)
    require((finite | ~got.isfinite().all(-1, keepdim=True)).all(), f"{what}: a value that is not finite was hidden")
    _refuse(what, finite & ~((got - want).abs() <= share * want.abs().amax(-1, keepdim=True)), got, want)


def rounded_alike(what: str, got: Tensor, want: Tensor, slack: float = 1e-5, share: float = 0.02) -> None:
    """Both sides rounded nearly the same lines of numbers to `want.dtype`.

    A sum in another order can tip a value over a rounding boundary. So at most `share` of the values may differ, by one
    step plus `slack` times their line's peak. A bound on size alone would pass truncation, which moves half of them.
    """
    require(got.shape == want.shape, f"{what}: shape {list(got.shape)}, expected {list(want.shape)}")
    step, got, want = _step(want), got.float(), want.float()
    finite = want.isfinite().all(-1, keepdim=True)
    require((finite | ~got.isfinite().all(-1, keepdim=True)).all(), f"{what}: a value that is not finite was hidden")
    error, peak = (got - want).abs(), want.abs().amax(-1, keepdim=True)
    _refuse(what, finite & ~(error <= 1.01 * step + slack * peak), got, want)
    moved = finite & (error > step / 4 + 1e-5 * peak)
    if moved.sum() > 2 + share * moved.numel():
        _refuse(f"{what} is rounded differently", moved, got, want)


def _step(values: Tensor) -> Tensor:
    """At least the distance from each value to its neighbours in the same type."""
    if not values.is_floating_point():
        return torch.ones(values.shape)
    kind = torch.finfo(values.dtype)
    return kind.eps * values.float().abs().clamp(min=kind.smallest_normal)


def _refuse(what: str, wrong: Tensor, got: Tensor, want: Tensor) -> None:
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{what}: {int(wrong.sum())} of {wrong.numel()} values differ, "
            f"first at {list(at)}: {got[at].item():.9g}, expected {want[at].item():.9g}"
        )
