"""The CPU back end. The kernels are the C++ in the repository's kernels/cpu; this only gives them their memory."""

import ctypes
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.allocate import allocate
from fp8spec.kernels.cpu.calls import Calls, available_isas, library_path
from fp8spec.kernels.formats import E4M3FN
from fp8spec.kernels.protocol import HeadSplit
from fp8spec.kernels.support import CPU, LATENT
from fp8spec.kernels.tensors import (
    DELTA_HEAD,
    PLAIN_HEAD,
    Activations,
    Attention,
    Batch,
    DeltaRule,
    Glu,
    HeadExtras,
    Items,
    Router,
    Routes,
    State,
    Weight,
)
from fp8spec.layout import DraftPass, Item, Shape, Span
from fp8spec.utils.arithmetic import ceil_div

__all__ = ["NOT_BUILT", "CpuKernels", "available_isas"]

NOT_BUILT = "the CPU kernels are not built; install a C++ compiler, then fp8spec again"
ISA_VARIABLE = "FP8SPEC_CPU_KERNELS"
_STALE = "the compiled CPU kernels do not match this version of fp8spec; install it again"
_ARENA_BYTES = 256 * 2**20
_GUARD = 64  # the GEMM's loads start a few bytes before a matrix


class CpuKernels:
    device = torch.device("cpu")
    fp8 = E4M3FN
    support = CPU
    variants = 0

    def __init__(self, isa: str | None = None, path: str | None = None) -> None:
        """`isa` is one of `available_isas()`, by default the best. `path` names another build of the library."""
        if path is None:
            if not available_isas():
                raise Fp8SpecError(NOT_BUILT)
            isa = isa or os.environ.get(ISA_VARIABLE, "").strip().lower() or available_isas()[0]
            if isa not in available_isas():
                raise Fp8SpecError(
                    f"this CPU has no {isa} kernels; {ISA_VARIABLE} may be {', '.join(available_isas())}"
                )
        self.name = f"cpu ({isa}, {torch.get_num_threads()} threads; FP8 is widened in registers)"
        self._library = ctypes.CDLL(path or library_path(str(isa)))
        self._panel = self._constant("panel")
        self._tile = self._constant("tile")
        self._check_limits()
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._buffers: dict[str, Tensor] = {}
        self._recording: list[Callable[[], None]] | None = None

    def pack(self, weight: Weight) -> Weight:
        outputs = weight.experts * ceil_div(weight.outputs, self._panel) * self._panel
        size = outputs * weight.inputs * weight.values.itemsize
        if len(self._arena) < size:  # small matrices share huge pages
            self._arena = allocate(max(size, _ARENA_BYTES) + _GUARD, self.device)[_GUARD:]
        packed, self._arena = self._arena[:size], self._arena[size:]
        scales = None if weight.scales is None else weight.scales.contiguous()
        mean = None if weight.input_mean is None else weight.input_mean.contiguous()
        weight = replace(weight, values=weight.values.contiguous(), scales=scales, input_mean=mean)
        self._call("pack", weight, packed)
        return replace(weight, values=packed.view(weight.values.dtype))

    def view_cache(self, layer: Attention) -> tuple[Tensor, ...]:
        """This is `place_in_run` of kernels/cpu/cache.h."""
        run, word = self._constant("run_length"), 4 // layer.cache.itemsize
        mixed = 4 if word == 4 and self._constant("pairs") else 1  # outputs whose pairs of inputs lie side by side

        def split(cache: Tensor, outputs: int, inputs: int) -> Tensor:
            return cache.unflatten(-1, (-1, inputs // word, outputs // mixed, word // 2, mixed, 2))

        k = torch.einsum("phrabcde->phrbdace", split(layer.cache[0], run, layer.key_size))
        return k, *(torch.einsum("phrabcde->phracebd", split(v, layer.head_size, run)) for v in layer.cache[1:])

    def scratch(self, name: str, *shape: int) -> Tensor:
        return self._buffer(f"scratch for {name}", torch.float32, *shape)

    def compile(self, works: list[Callable[[], None]]) -> None:
        pass

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        stages: list[Callable[[], None]] = []
        self._recording = stages
        try:
            work()
        finally:
            self._recording = None

        def replay() -> None:
            for stage in stages:
                stage()

        return replay

    def enqueue(self, work: Callable[[], None]) -> None:
        if self._recording is None:
            work()
        else:
            self._recording.append(work)

    def arrange(self, state: State, shape: Shape, draft: DraftPass | None = None) -> Batch:
        def items(name: str, bound: int) -> Items:
            return Items(
                self._buffer(name, torch.int32, bound, Item.WIDTH), self._buffer(f"{name} count", torch.int32, 1)
            )

        spans = self._buffer("spans", torch.int32, shape.rows, Span.WIDTH)
        batch = Batch(shape, draft is not None, spans, items("tokens", shape.tokens), items("samples", shape.samples))
        self._call("arrange", state, batch, draft or DraftPass())
        return batch

    def embed(self, table: Weight, tokens: Items, scale: float = 1.0) -> Tensor:
        residual = self._buffer("residual", torch.float32, len(tokens.table), table.inputs)
        self._call("embed", table, tokens, float(scale), residual)
        return residual

    def add_rms_norm(
        self,
        residual: Tensor,
        product: Tensor | None,
        norm_weight: Tensor | None,
        eps: float,
        into: Weight,
        items: Items,
        final: bool = False,
        update_scale: float = 1.0,
    ) -> Activations:
        out = self._activations(into, items)
        self._call(
            "norm", residual, *_parts(product), float(update_scale), norm_weight, float(eps), into, items, final, out
        )
        return out

    def place(
        self,
        out: Tensor,
        column: int,
        source: Tensor | None,
        product: Tensor | None,
        items: Items,
        *,
        norm_weight: Tensor | None = None,
        eps: float = 0.0,
        update_scale: float = 1.0,
        gate: Tensor | None = None,
        scale: float = 1.0,
        read: Item | None = None,
        write: Item | None = None,
    ) -> None:
        width = next(given.shape[-1] for given in (source, product) if given is not None)
        lines = (-1 if index is None else index for index in (read, write))
        states = source, *_parts(product), float(update_scale), norm_weight, float(eps)
        factors = gate, 0 if gate is None else gate.shape[2], float(scale)
        self._call("place", out, out.shape[1], column, width, *states, *factors, items, *lines)

    def linear(self, x: Activations, weight: Weight, tokens: Items) -> Tensor:
        name = "gating product" if weight.gating else "product"
        product = self._buffer(name, torch.float32, 1, len(tokens.table), weight.outputs)
        self._call("linear", x, weight, tokens, product)
        return product

    def add_parts(self, product: Tensor) -> Tensor:
        total = self._buffer("total", torch.float32, *product.shape[1:])

        def add() -> None:
            total.copy_(sum(product[1:], product[0]).bfloat16())  # in order, which `Tensor.sum` does not promise

        self.enqueue(add)
        return total

    def mean_squares(self, qkv: Tensor, layer: Attention, tokens: Items) -> Tensor:
        squares = self._buffer("mean squares", torch.float32, 1, len(tokens.table), 2)
        self._call("mean_squares", qkv, layer, tokens, squares)
        return squares

    def rope(self, qkv: Tensor, layer: Attention, state: State, batch: Batch, squares: Tensor | None = None) -> Tensor:
        q = self._buffer("q", torch.bfloat16, batch.shape.tokens, layer.heads * layer.head_size)
        self._call("rope", qkv, layer, state, batch, *_parts(squares), q)
        return q

    def attend(
        self, q: Tensor, layer: Attention, state: State, batch: Batch, into: Weight, qkv: Tensor | None = None
    ) -> Activations:
        out = self._activations(into, batch.tokens)
        self._call("attend", q, layer, state, batch, into, qkv, out)
        return out

    def split_latents(self, product: Tensor, layer: Attention, state: State, batch: Batch, into: Weight) -> Activations:
        out = self._activations(into, batch.tokens)
        self._call("split_latents", product, layer, state, batch, into, out)
        return out

    def rotate_queries(self, product: Tensor, layer: Attention, tokens: Items) -> Tensor:
        q = self._buffer("rotated queries", torch.bfloat16, *product.shape[1:])
        self._call("rotate_queries", product, product.shape[2], layer, tokens, q)
        return q

    def by_head(self, x: Tensor, weight: Weight, tokens: Items, rounded: bool) -> Tensor:
        name, dtype = ("q", torch.bfloat16) if rounded else ("heads", torch.float32)
        out = self._buffer(name, dtype, len(x), weight.experts * weight.outputs)
        self._call("by_head", Activations(x), weight, tokens, rounded, out)
        return out

    def convolve(self, qkvz: Tensor, gates: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
        lines = self._buffer("lines", torch.float32, batch.shape.tokens, layer.line)
        self._call("convolve", qkvz, gates, layer, batch, lines)
        return lines

    def recur(self, lines: Tensor, qkvz: Tensor, layer: DeltaRule, state: State, batch: Batch) -> Tensor:
        out = self._buffer("heads", torch.float32, len(lines), layer.value_heads * DELTA_HEAD)
        self._call("recur", lines, qkvz, layer, state, batch, out)
        return out

    def gated_norm(self, x: Tensor, qkvz: Tensor, layer: DeltaRule, into: Weight, tokens: Items) -> Activations:
        out = self._activations(into, tokens)
        self._call("gated_norm", x, qkvz, layer, into, tokens, out)
        return out

    def glu(self, product: Tensor, into: Weight, tokens: Items, kind: Glu = Glu.SILU) -> Activations:
        out = self._activations(into, tokens)
        self._call("glu", product, into, tokens, kind, out)
        return out

    def route(self, logits: Tensor, router: Router, tokens: Items) -> Routes:
        bound, top_k = len(tokens.table), router.top_k
        pairs = Items(self._buffer("pairs", torch.int32, bound * top_k, 1), self._buffer("pairs count", torch.int32, 1))
        starts = self._buffer("starts", torch.int32, router.experts + 1)
        routes = Routes(self._buffer("shares", torch.float32, bound, top_k), pairs, starts)
        self._call("route", logits, router, tokens, routes)
        return routes

    def experts_up(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        product = self._buffer("product", torch.float32, 1, len(routes.pairs.table), weight.outputs)
        self._call("grouped", x, weight, routes, False, product)
        return product

    def experts_down(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        product = self._buffer("product", torch.float32, *reversed(routes.shares.shape), weight.outputs)
        if routes.others:
            self.enqueue(partial(_clear, product))
        self._call("grouped", x, weight, routes, True, product)
        return product

    def sample(
        self,
        x: Activations,
        lm_head: Weight,
        state: State,
        batch: Batch,
        split: HeadSplit | None = None,
        head: HeadExtras = PLAIN_HEAD,
    ) -> None:
        shape, vocab = (batch.shape.samples, ceil_div(lm_head.outputs, self._tile)), state.logits.shape[1]
        scores, tops, totals = (self._buffer(name, torch.float32, *shape) for name in ("scores", "tops", "totals"))
        tokens = self._buffer("winners", torch.int32, *shape)
        first = split.first if split else 0
        if head.token_ids is not None and batch.shape.needs_logits:
            self.enqueue(partial(state.blank_logits, batch.shape.samples))
        self._call("lm_head", x, lm_head, first, vocab, state, batch, head, scores, tokens, tops, totals, shape[1])
        if split:
            scores, tokens = split.winners(scores, tokens)
            if batch.shape.needs_logits:
                split.complete(state.logits[: shape[0]])
        self._call("finish", scores, tokens, tops, totals, scores.shape[1], vocab, state, batch, head)

    def look_up(self, state: State, rows: int, shortest: int, longest: int) -> None:
        self._call("look_up", state, rows, shortest, longest)

    def read(self, tensor: Tensor) -> None:
        """Stream a tensor through the kernels' own threads, to measure the memory's bandwidth."""
        self._call("read", tensor, tensor.nbytes, self._buffer("checksum", torch.int32, 1))

    def spin(self, multiplications: int, int8: bool) -> None:
        """Multiply and add as a product does, but within the registers, to measure the processor's peak."""
        self._call("spin", multiplications, int8)

    def _constant(self, name: str) -> int:
        try:
            return ctypes.c_int64.in_dll(self._library, f"fp8spec_{name}").value
        except ValueError:
            raise Fp8SpecError(_STALE) from None

    def _check_limits(self) -> None:
        """The library's fixed arrays and vector steps must cover all that `support` promises."""
        support = self.support
        head_sizes = support.head_sizes
        fits = (
            head_sizes is not None
            and max(*head_sizes, sum(LATENT)) <= self._constant("max_head_size")
            and math.gcd(*head_sizes) % self._constant("head_size_multiple") == 0
            and support.max_experts <= self._constant("max_experts")
            and support.width_multiple % self._constant("width_multiple") == 0
            and max(format.code for format in support.formats) < self._constant("formats")
        )
        if not fits:
            raise Fp8SpecError(_STALE)

    def _call(self, kernel: str, *arguments: Any) -> None:
        if self._recording and isinstance(last := self._recording[-1], Calls):
            last.add(kernel, *arguments)
        else:
            calls = Calls(self._library)
            calls.add(kernel, *arguments)
            self.enqueue(calls)

    def _buffer(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """Every layer reuses the same few buffers, so they stay in the cache. Recorded calls keep outgrown ones."""
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].numel() < size:
            self._buffers[name] = allocate(2 ** size.bit_length() * dtype.itemsize, self.device).view(dtype)
        return self._buffers[name][:size].view(shape)

    def _activations(self, into: Weight, items: Items) -> Activations:
        bound = len(items.table)
        shape = into.format.inputs.scales_shape(bound, into.inputs)
        scales = self._buffer("scales", torch.float32, *shape) if shape else None
        if into.format.int8:
            return Activations(self._buffer("INT8 activations", torch.int8, bound, into.inputs), scales)
        return Activations(self._buffer("activations", torch.bfloat16, bound, into.inputs), scales)


def _clear(tensor: Tensor) -> None:
    tensor.zero_()


def _parts(product: Tensor | None) -> tuple[Tensor | None, int, int]:
    """A product, its parts and their stride."""
    return (None, 0, 0) if product is None else (product, len(product), product[0].numel())
