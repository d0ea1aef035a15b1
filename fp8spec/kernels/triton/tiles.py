"""The targets, and their tile tables.

A table holds only choices that leave every sum in the same order. What fixes the order is code: the matrix
instruction here, the K tile and parts in `gemm`, key tiles and segments in `attention`, and the width in `lm_head`.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import E4M3FN, E4M3FNUZ, Fp8Type
from fp8spec.utils.arithmetic import ceil_div
from fp8spec.utils.host import cache_folder

VERSION = 1
MOST_SPLIT_ROWS = 1024  # above this, the parts of a product would outgrow the memory plan's scratch
_MEMORY_BOUND_ROWS = 64  # a lower tile would read the weight again for work that reading it already hides


@dataclass(frozen=True)
class Target:
    name: str
    fp8: Fp8Type
    amd: bool
    units: int  # compute units or SMs: of the usual part, or after `with_units`, of the device at hand
    units_per_xcd: int | None  # None if all share one L2
    shared_bytes: int  # LDS or shared memory that a program may use
    matrix_options: dict[str, int] = field(default_factory=dict)  # these pick the matrix instruction and its operands
    multiplies_fp8: bool = True  # else the kernels widen it

    @property
    def xcds(self) -> int:
        return ceil_div(self.units, self.units_per_xcd or self.units)

    def with_units(self, units: int | None) -> "Target":
        """An MI300A has fewer than an MI300X, and a partition only those of its own XCDs."""
        return replace(self, units=units or self.units)


_MFMA_16 = {"matrix_instr_nonkdim": 16}
TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", E4M3FN, True, 110, None, 64 << 10, _MFMA_16 | {"kpack": 2}, multiplies_fp8=False),
        Target("gfx942", E4M3FNUZ, True, 304, 38, 64 << 10, _MFMA_16 | {"kpack": 2}),
        Target("gfx950", E4M3FN, True, 256, 32, 160 << 10, _MFMA_16),
        Target("sm_90", E4M3FN, False, 132, None, 227 << 10),
    )
}


@dataclass(frozen=True)
class Tile:
    up_to: int | None  # the most rows that it serves; None for any number
    rows: int
    warps: int
    stages: int
    stream: bool = False  # weights or KV are read once, and bypass the cache
    unroll: int = 1  # K tiles in flight in each stage
    columns: int = 0
    split: bool = False  # the parts of K go to separate programs

    @property
    def may_split(self) -> bool:
        return self.up_to is not None and self.up_to <= MOST_SPLIT_ROWS


_COMMON = ("up_to", "rows", "warps", "stages", "stream")
FIELDS = {"linear": (*_COMMON, "unroll", "columns", "split"), "head": (*_COMMON, "unroll"), "attend": _COMMON}
_COUNTS = tuple(range(1, 17))
_SIDES = 16, 32, 64, 128, 256, 512  # a smaller tile would get another matrix instruction, and so other bits
_SWITCH = False, True
_VALUES = {"rows": _SIDES, "columns": _SIDES, "warps": (1, 2, 4, 8, 16), "stages": _COUNTS, "unroll": _COUNTS}
_VALUES |= {"split": _SWITCH, "stream": _SWITCH}


@dataclass
class Table:
    """For each kernel, lists of tiles by rising `up_to`: by shape, by kind (a shape less its sizes) and "default"."""

    tuned_on: str | None
    kernels: dict[str, dict[str, list[Tile]]]

    def tiles(self, kernel: str, shape: str) -> list[Tile]:
        shapes, kind = self.kernels[kernel], shape.rpartition(" ")[0]
        return shapes.get(shape) or shapes.get(kind, shapes["default"])

    def pick(self, kernel: str, shape: str, rows: int) -> Tile:
        return next(tile for tile in self.tiles(kernel, shape) if tile.up_to is None or rows <= tile.up_to)

    def fill(self, shape: str, rows: int, programs: Callable[[Tile], int], units: int) -> Tile:
        """The tile of a product. Where it would leave the GPU short of programs, one for fewer rows stands in.

        A list for the shape itself was made for it, so it is taken as it is.
        """
        tiles, picked = self.tiles("linear", shape), self.pick("linear", shape, rows)
        if shape in self.kernels["linear"]:
            return picked
        lower = [tile for tile in reversed(tiles[: tiles.index(picked)]) if tile.rows >= _MEMORY_BOUND_ROWS]
        choices = [picked, *(tile for tile in lower if not tile.split or rows <= MOST_SPLIT_ROWS)]
        return next((tile for tile in choices if 4 * programs(tile) >= 3 * units), max(choices, key=programs))

    def overlaid(self, other: "Table") -> "Table":
        return Table(other.tuned_on, {name: shapes | other.kernels[name] for name, shapes in self.kernels.items()})

    @staticmethod
    def read(path: Path) -> "Table":
        try:
            data = json.loads(path.read_bytes())
            if data.get("version") != VERSION:
                raise ValueError(f"it has version {data.get('version')!r}, and this release reads version {VERSION}")
            kernels = {name: {key: _parse(name, tiles) for key, tiles in data[name].items()} for name in FIELDS}
            return Table(data["tuned_on"], kernels)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise Fp8SpecError(f"{path} is not a usable tile table: {cause}. Correct it, or move it away") from error

    def write(self, path: Path) -> None:
        """One tile a line, so that a change is easy to review."""
        data: dict[str, Any] = {"version": VERSION, "tuned_on": self.tuned_on}
        for kernel, shapes in self.kernels.items():
            data[kernel] = {
                shape: [json.dumps({name: getattr(tile, name) for name in FIELDS[kernel]}) for tile in tiles]
                for shape, tiles in shapes.items()
            }
        text = json.dumps(data, indent=2).replace('"{', "{").replace('}"', "}").replace('\\"', '"')
        partial = path.with_suffix(".partial")  # a server may be starting
        partial.write_text(text + "\n")
        partial.replace(path)


def table_path(target: str) -> Path:
    """Of the built-in table."""
    return Path(__file__).with_name("tables") / f"{target}.json"


def tuned_path(target: Target) -> Path:
    """Of the user's table. Cards and partitions of one target differ in their compute units, and so in their tiles."""
    return cache_folder() / "tiles" / f"{target.name}-{target.units}.json"


def _parse(kernel: str, entries: list[dict[str, Any]]) -> list[Tile]:
    for entry in entries:
        if set(entry) != set(FIELDS[kernel]):
            raise ValueError(f"a tile of {kernel} must set exactly {', '.join(FIELDS[kernel])}")
        for name, allowed in _VALUES.items():
            if name in entry and (entry[name] not in allowed or type(entry[name]) is not type(allowed[0])):
                raise ValueError(f"{name} is {json.dumps(entry[name])}, but must be one of {json.dumps(allowed)}")
    bounds = [entry["up_to"] for entry in entries]
    if bounds[-1:] != [None] or any(type(bound) is not int for bound in bounds[:-1]):
        raise ValueError("the last tile of each list must have up_to null, and the others a whole number")
    if bounds[:-1] != sorted(set(bounds[:-1])):
        raise ValueError(f"up_to must rise, but goes {bounds[:-1]}")
    tiles = [Tile(**entry) for entry in entries]
    if not all(tile.may_split for tile in tiles if tile.split):
        raise ValueError(f"a tile may split only up to {MOST_SPLIT_ROWS} rows")
    return tiles
