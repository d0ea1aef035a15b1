"""What all launches share: the target and its tiles, graphs, and the arguments of products."""

import logging
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from triton import AsyncCompileMode, next_power_of_2

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import BLOCK, INT8, InputFormat
from fp8spec.kernels.tensors import (
    MOST_SHARES,
    Activations,
    Items,
    State,
    Weight,
)
from fp8spec.kernels.triton import gemm
from fp8spec.kernels.triton.tiles import TARGETS, Table, Tile, table_path, tuned_path
from fp8spec.utils.arithmetic import ceil_div

log = logging.getLogger(__name__)


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
    return kernel[grid](*args, **kwargs)


def _only_compile(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    kernel.warmup(*args, grid=grid, **kwargs)


def weight_key(weight: Weight) -> str:
    """A weight's name in the tile tables. Stacks and formats need different registers, so they share no tiles."""
    stack = f"{weight.experts}x" if weight.experts > 1 else ""
    format = INT8 if weight.format.int8 else weight.format  # a rotation does not show in the product
    return f"{format.name} {stack}{weight.outputs}x{weight.inputs}"


class Launcher:
    def __init__(
        self, target: str, device: torch.device | str, launch: Callable[..., Any] = run, units: int | None = None
    ) -> None:
        """Every launch goes through `launch(kernel, grid, *args, **kwargs)`, which tools may replace.

        It returns the binary that it ran. `units` are the device's compute units, by default those of the usual part.
        """
        if target not in TARGETS:
            raise Fp8SpecError(f"there are no Triton kernels for {target}; the targets are {', '.join(TARGETS)}")
        self.target = target
        self.device = torch.device(device)
        self.table = Table.read(table_path(target))
        self.gpu = TARGETS[target].with_units(units)
        self.fp8 = self.gpu.fp8
        self._registers = {} if self.gpu.amd else {"maxnreg": 128}  # left alone, ptxas spills to reach a round number
        self._launcher = launch
        self._binaries: set[Any] = set()
        self._pool: Any = None
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def variants(self) -> int:
        return len(self._binaries)

    def read_tuned_tiles(self) -> None:
        """Those that `fp8spec tune` has left, if any, take the place of the built-in ones."""
        if (path := tuned_path(self.gpu)).exists():
            self.table = self.table.overlaid(Table.read(path))
            log.info("tiles from %s, tuned on %s", path, self.table.tuned_on)

    def compile(self, works: list[Callable[[], None]]) -> None:
        launcher, self._launcher = self._launcher, _only_compile
        try:
            with ThreadPoolExecutor() as threads, AsyncCompileMode(threads):
                for work in works:
                    work()
        finally:
            self._launcher = launcher

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        if self.device.type != "cuda":
            return work
        # Graphs never run at once and leave their results in `State`, so they can share their scratch.
        if not self._graphs:  # torch will not use a pool again once it has no graph
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # When a capture fails, torch leaves its own stream current. The outer block puts ours back.
        ours = torch.cuda.stream(torch.cuda.current_stream())
        with ours, torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            work()
        self._graphs.add(graph)
        return graph.replay

    def enqueue(self, work: Callable[[], None]) -> None:
        if self._launcher is not _only_compile:
            work()  # torch's operations join the kernels' stream, and so any graph that it records

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        # The compiler would fuse a multiply and an add in one variant and not in another, and they would differ.
        if all(grid) and (binary := self._launcher(kernel, grid, *args, enable_fp_fusion=False, **kwargs)):
            self._binaries.add(binary)

    def _operand(self, values: Tensor) -> Tensor:
        """A GPU that cannot multiply FP8 is given its bytes, which `widen` reads."""
        as_bytes = values.dtype == self.fp8.dtype and not self.gpu.multiplies_fp8
        return values.view(torch.uint8) if as_bytes else values

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _ints(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self.device)

    def _input(self, into: Weight, items: Items) -> tuple[Activations, dict[str, Any]]:
        """Empty activations for a weight, and the arguments of the kernel that fills them."""
        bound = len(items.table)
        dtype = torch.bfloat16 if into.format.inputs is InputFormat.BF16 else into.values.dtype
        values = torch.empty(bound, into.inputs, dtype=dtype, device=self.device)
        shape = into.format.inputs.scales_shape(bound, into.inputs)
        scales = self._floats(*shape) if shape else None
        return Activations(values, scales), {
            "out": (values, scales, into.input_scale),
            "mean": into.input_mean,
            "X_BLOCKS": _input_blocks(into),
            "ROTATE": into.format.rotated,
        }

    def _warps(self, block: int) -> int:
        """Eight values a lane, while a program may have that many lanes."""
        return max(1, min(block // (512 if self.gpu.amd else 256), 16))

    def _line(self, width: int) -> dict[str, Any]:
        block = next_power_of_2(width)
        return {"WIDTH": width, "BLOCK": block, "num_warps": self._warps(block)}

    def _tiled(self, tile: Tile) -> dict[str, Any]:
        options = {"ROWS": tile.rows, "CACHE": ".cg" if tile.stream else ""}
        return options | {"num_warps": tile.warps, "num_stages": tile.stages} | self.gpu.matrix_options

    def _product(self, x: Activations, weight: Weight, tile: Tile) -> dict[str, Any]:
        operands = {"x": self._operand(x.values), "x_scales": x.scales}
        operands |= {"w": self._operand(weight.values), "w_scales": weight.scales}
        sizes = {"N": weight.outputs, "K": weight.inputs, "UNROLL": tile.unroll}
        return {
            **operands,
            "bias": weight.bias,
            **sizes,
            "BLOCKS": weight.experts * weight.outputs if weight.format.blocked else 0,
            "X_BLOCKS": _input_blocks(weight),
            "STAGES": tile.stages if weight.format.blocked and not self.gpu.amd else None,
            "SHUFFLED": self.gpu.amd,
            "XCDS": self.gpu.xcds,
        } | self._tiled(tile)


def _input_blocks(weight: Weight) -> int:
    """How many block scales each token of a weight's input has."""
    return ceil_div(weight.inputs, BLOCK) if weight.format.inputs is InputFormat.FP8_BLOCKS else 0


def books(state: State) -> tuple[Tensor, Tensor, Tensor, int]:
    return state.rows, state.slots, state.tokens, state.tokens.stride(0)


def read_product(product: Tensor | None, summed: bool = False) -> dict[str, Any]:
    """The arguments of `load_product`. The batch decides how many parts come, so it must not decide the binary.

    A product that ranks may have `summed` comes in BF16, whole or as a part from each.
    """
    if product is None:
        return {"product": None, "parts": 0, "bound": 0, "MOST_PARTS": 0}
    parts, bound, outputs = product.shape
    most = gemm.most_parts(outputs) if product.dtype == torch.float32 else MOST_SHARES if summed else 1
    return {"product": product, "parts": parts, "bound": bound, "MOST_PARTS": max(parts, most)}


def read_gates(product: Tensor | None) -> dict[str, Any]:
    """The same for a gating product, beside another."""
    return {("GATE_" if name.isupper() else "gate_") + name: value for name, value in read_product(product).items()}
