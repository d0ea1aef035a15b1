"""The search for one tile. Another wins only if it keeps the rules, gives the same bits, and is clearly faster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import triton

from fp8spec.doctor.targets import compile_all, violations
from fp8spec.doctor.variants import Launch
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.kernels.triton.offline import absent
from fp8spec.kernels.triton.tiles import FIELDS, Tile
from fp8spec.tune.problems import Problem, run

CHOICES: dict[str, tuple[int, ...]] = {
    "columns": (16, 32, 64, 128, 256),
    "warps": (1, 2, 4, 8),
    "rows": (16, 32, 64, 128, 256),
    "unroll": (1, 2, 4, 8),
    "stages": (1, 2, 3, 4, 6, 8, 12),
    "split": (False, True),
    "stream": (False, True),
}
GAIN = 0.98  # a smaller gain would be noise

Timer = Callable[[Callable[[], None]], float]
Vet = Callable[[list[Launch], list[Launch]], bool]  # of a tile's launches, beside those of the first tile
Compile = Callable[[Iterable[Launch]], None]


def search(problem: Problem, kernels: TritonKernels, start: Tile, timer: Timer, vet: Vet, compile: Compile) -> Tile:
    """Change one field at a time, until no change helps."""
    baseline = problem.launches(kernels, start)
    expected, best, seconds = problem.result(baseline), start, timer(partial(run, baseline))
    tried = {start}
    while untried := [tile for tile in neighbours(problem.kernel, best) if tile not in tried]:
        compile(launch for tile in untried for launch in problem.launches(kernels, tile))
        for tile in untried:
            tried.add(tile)
            launches = problem.launches(kernels, tile)
            if vet(launches, baseline) and problem.result(launches).equal(expected):
                taken = timer(partial(run, launches))
                if taken < GAIN * seconds:
                    best, seconds = tile, taken
    return best


def neighbours(kernel: str, tile: Tile) -> Iterator[Tile]:
    for name in (name for name in CHOICES if name in FIELDS[kernel]):
        for value in CHOICES[name]:
            other = replace(tile, **{name: value})  # type: ignore[arg-type]
            too_tall = other.rows > max(tile.rows, tile.up_to or other.rows)
            if (not other.split or other.may_split) and not too_tall:
                yield other


def compile_together(target: str, launches: Iterable[Launch]) -> None:
    """On several threads, since compiling takes far longer than timing. `keeps_rules` will meet the errors again."""
    with absent(target), ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
        for launch in launches:
            launch.kernel.warmup(grid=launch.grid, **launch.arguments)


def keeps_rules(target: str, launches: list[Launch], baseline: Sequence[Launch] = ()) -> bool:
    """They must also sum in the order of `baseline`, as far as the assembly shows it. Its own faults do not count."""
    try:
        known = violations(target, compile_all(target, baseline))
        return violations(target, compile_all(target, [*baseline, *launches])) == known
    except (triton.TritonError, RuntimeError):  # the compiler refuses some tiles
        return False
