"""The GPU back end: what to launch, on which grid. The kernels are in the modules beside this one."""

import logging
import math
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import AsyncCompileMode, next_power_of_2

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import BLOCK, INT8, InputFormat
from fp8spec.kernels.protocol import HeadSplit
from fp8spec.kernels.support import TRITON
from fp8spec.kernels.tensors import (
    MOST_SHARES,
    PLAIN_HEAD,
    Activations,
    Attention,
    Batch,
    DraftHead,
    Items,
    Router,
    Routes,
    State,
    Weight,
)
from fp8spec.kernels.triton import attention, experts, gemm, ledger, lookup, rowwise, selection
from fp8spec.kernels.triton import lm_head as head_kernels
from fp8spec.kernels.triton.tiles import TARGETS, Table, Tile, table_path, tuned_path
from fp8spec.layout import DraftPass, Item, Shape, Span
from fp8spec.utils.arithmetic import ceil_div

log = logging.getLogger(__name__)

_SEGMENT_BYTES = 1 << 30  # the most scratch that splitting attention may take
_PROGRAMS_PER_UNIT = 64  # of a split attention. Most are padding in a loose bucket, and even those take time to start.
_FEWEST_SPLITS = 4
_WAVES = 1024  # of a product for a few rows: about so many keep the 1,216 SIMDs of an MI300X streaming
# sm_90 copies far ahead, so fewer do unless they must also scale or widen. And parts slow its prompts by a third.
_STREAMING_WAVES_SM_90 = 256
_USUAL_RUN = 4  # tokens of a decoding row; beside a prompt, this chooses its tile
_ROPE_HEADS = 16
_FOLDED = 2048  # values that a program of `fold` takes
_SUMMARIZED = 32  # tiles that a program of `summarize` takes


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
    return kernel[grid](*args, **kwargs)


def _only_compile(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    kernel.warmup(*args, grid=grid, **kwargs)


def weight_key(weight: Weight) -> str:
    """A weight's name in the tile tables. Stacks and formats need different registers, so they share no tiles."""
    stack = f"{weight.experts}x" if weight.experts > 1 else ""
    format = INT8 if weight.format.int8 else weight.format  # a rotation does not show in the product
    return f"{format.name} {stack}{weight.outputs}x{weight.inputs}"


def attention_key(layer: Attention) -> str:
    cache = "bf16" if layer.cache.dtype == torch.bfloat16 else "fp8"
    products = "fp8" if layer.fp8_products else "bf16"
    return f"{cache} cache, {products} products, {layer.heads}/{layer.kv_heads}x{layer.head_size}"


class TritonKernels:
    name = "triton"
    support = TRITON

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

    def pack(self, weight: Weight) -> Weight:
        vectors = weight.scales, weight.bias, weight.input_mean
        scales, bias, mean = (v if v is None else v.to(self.device).contiguous() for v in vectors)
        values = gemm.lay_out(weight.values.to(self.device), weight.experts, shuffled=self.gpu.amd)
        return replace(weight, values=values, scales=scales, bias=bias, input_mean=mean)

    def view_cache(self, layer: Attention) -> tuple[Tensor, Tensor]:
        k, v = layer.cache.unflatten(-1, (layer.page_size, layer.head_size))
        return k, v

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

    def arrange(self, state: State, shape: Shape, draft: DraftPass | None = None) -> Batch:
        spans = self._ints(shape.rows, Span.WIDTH)
        fed, samples = (Items(self._ints(bound, Item.WIDTH), self._ints(1)) for bound in (shape.tokens, shape.samples))
        tables = spans, fed.table, fed.count, samples.table, samples.count
        numbers = dict(vars(draft or DraftPass()), READS=None if draft is None else int(draft.reads))
        del numbers["reads"]
        self._launch(ledger.arrange, (shape.rows,), *_books(state), *tables, num_warps=4, **numbers)
        return Batch(shape, draft is not None, spans, fed, samples)

    def embed(self, table: Weight, tokens: Items, scale: float = 1.0) -> Tensor:
        out = self._floats(len(tokens.table), table.inputs)
        arguments = table.values, out, tokens.table, tokens.count, float(scale)
        self._launch(rowwise.embed, (len(out),), *arguments, SHUFFLED=self.gpu.amd, **self._line(table.inputs))
        return out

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
        out, written = self._input(into, items)
        arguments = residual, norm_weight, eps, float(update_scale), items.table, items.count
        options = _read(product, summed=True) | written | self._line(into.inputs) | self._registers
        self._launch(rowwise.norm, (len(items.table),), *arguments, FINAL=final, **options)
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
        read: Item | None = None,
        write: Item | None = None,
    ) -> None:
        width = next(given.shape[-1] for given in (source, product) if given is not None)
        arguments = out[:, column:], out.shape[1], source, norm_weight, float(eps), float(update_scale)
        lines = {name: None if index is None else int(index) for name, index in (("READ", read), ("WRITE", write))}
        options = _read(product, summed=True) | lines | self._line(width)
        self._launch(rowwise.place, (len(items.table),), *arguments, items.table, items.count, **options)

    def linear(self, x: Activations, weight: Weight, tokens: Items) -> Tensor:
        bound, parts = len(tokens.table), self._parts(weight)
        tile = self.linear_tile(weight, bound)
        # The type follows the weight and not the tile, so that one compiled reader serves every batch.
        dtype = torch.float32 if parts > 1 else torch.bfloat16
        out = torch.empty(parts if tile.split else 1, bound, weight.outputs, dtype=dtype, device=self.device)
        self._launch(
            gemm.linear,
            (self._programs(weight, bound, tile),),
            out=out,
            count=tokens.count,
            bound=bound,
            PARTS=parts,
            SPLIT=len(out) > 1,
            COLUMNS=tile.columns,
            **self._product(x, weight, tile),
        )
        return out

    def linear_tile(self, weight: Weight, bound: int) -> Tile:
        return self.table.fill(weight_key(weight), bound, partial(self._programs, weight, bound), self.gpu.units)

    def add_parts(self, product: Tensor) -> Tensor:
        parts, bound, width = product.shape
        if parts == 1 and product.dtype == torch.bfloat16:
            return product[0]
        out = torch.empty(bound, width, dtype=torch.bfloat16, device=self.device)
        sizes = {"WIDTH": width, "BLOCK": _FOLDED, "num_warps": self._warps(_FOLDED)}
        self._launch(rowwise.fold, (bound, ceil_div(width, _FOLDED)), out, **_read(product), **sizes)
        return out

    def rope(self, qkv: Tensor, layer: Attention, state: State, batch: Batch) -> Tensor:
        tokens = batch.tokens
        q = torch.empty(len(tokens.table), layer.heads * layer.head_size, dtype=torch.bfloat16, device=self.device)
        self._launch(
            rowwise.rope,
            (len(q), ceil_div(layer.heads + 2 * layer.kv_heads, _ROPE_HEADS)),
            q=q,
            slots=state.slots,
            rotary=layer.rotary,
            q_norm_weight=layer.q_norm_weight,
            k_norm_weight=layer.k_norm_weight,
            key_balance=layer.key_balance,
            eps=float(layer.eps),
            k_scale=float(layer.k_scale),
            v_scale=float(layer.v_scale),
            BLOCK=_ROPE_HEADS,
            DRAFT=batch.draft,
            num_warps=4,
            **_read(qkv),
            **_paged(layer, state, tokens),
        )
        return q

    def attend(self, q: Tensor, layer: Attention, state: State, batch: Batch, into: Weight) -> Activations:
        tokens = batch.tokens
        edge, launches = self._divide_attention(layer, batch)
        whole = -1 if all(split for _, _, split in launches) else edge * attention.SEGMENTS.value
        lines = len(q) * attention.SEGMENTS.value if whole < 0 else whole + len(q)
        peaks, masses = (self._floats(lines, layer.heads) for _ in range(2))
        sums = self._floats(lines, layer.heads, layer.head_size)
        reachable = ceil_div(state.pages.shape[1] * layer.page_size, attention.RUN.value * attention.KEYS.value)
        paged, group = _paged(layer, state, tokens), layer.heads // layer.kv_heads
        paged |= {name: self._cache_operand(paged[name]) for name in ("k_cache", "v_cache")}
        for short, tile, split in launches:
            further = (
                ceil_div((edge if short else len(q)) * group, tile.rows)
                if batch.shape.longest * group > tile.rows
                else 0
            )
            programs = (batch.shape.rows + further) * layer.kv_heads
            most = max(_PROGRAMS_PER_UNIT * self.gpu.units // programs, _FEWEST_SPLITS)
            self._launch(
                attention.attend,
                (programs, min(attention.SEGMENTS.value, reachable, most) if split else 1),
                q=q,
                spans=batch.spans,
                rows=batch.shape.rows,
                edge=edge,
                takes_short=int(short),
                whole=whole,
                peaks=peaks,
                masses=masses,
                sums=sums,
                scale=layer.score_scale / math.log(2),
                WINDOW=layer.window,
                FP8_PRODUCTS=layer.fp8_products,
                SPLIT=split,
                CAUSAL=layer.causal,
                **paged,
                **self._tiled(tile),
            )
        out, destination = self._input(into, tokens)
        block = next_power_of_2(layer.heads)
        self._launch(
            attention.merge,
            (len(q),),
            *(peaks, masses, sums, float(layer.v_scale), tokens.table, tokens.count, batch.spans, edge, whole),
            HEADS=layer.heads,
            D=layer.head_size,
            BLOCK=block,
            CAUSAL=layer.causal,
            num_warps=self._warps(block * layer.head_size),
            **destination,
            **self._registers,
        )
        return out

    def silu_mul(self, product: Tensor, into: Weight, tokens: Items) -> Activations:
        out, written = self._input(into, tokens)
        options = _read(product) | written | self._line(into.inputs)
        self._launch(rowwise.gate, (len(tokens.table),), tokens.count, **options)
        return out

    def route(self, logits: Tensor, router: Router, tokens: Items) -> Routes:
        bound, top_k, width = len(tokens.table), router.top_k, router.weight.outputs
        pairs = Items(self._ints(bound * top_k, 1), self._ints(1))
        routes = Routes(self._floats(bound, top_k), pairs, self._ints(width + 1))
        chosen = torch.empty(16 * ceil_div(bound * top_k, 16), dtype=torch.uint8, device=self.device)
        self._launch(
            experts.choose,
            (bound,),
            items=tokens.table,
            count=tokens.count,
            shares=routes.shares,
            chosen=chosen,
            recent=router.recent,
            EXPERTS=width,
            BLOCK=next_power_of_2(width),
            TOP_K=top_k,
            RENORMALIZE=router.renormalize,
            num_warps=1,
            **_read(logits),
        )
        arguments = chosen, tokens.count, pairs.table, pairs.count, routes.starts
        self._launch(experts.sort_pairs, (width,), *arguments, TOP_K=top_k, num_warps=8)
        return routes

    def experts_up(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        out = torch.empty(1, routes.shares.numel(), weight.outputs, dtype=torch.bfloat16, device=self.device)
        return self._grouped(x, weight, routes, None, out)

    def experts_down(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        out = self._floats(*reversed(routes.shares.shape), weight.outputs)
        return self._grouped(x, weight, routes, routes.shares, out)

    def sample(
        self,
        x: Activations,
        lm_head: Weight,
        state: State,
        batch: Batch,
        split: HeadSplit | None = None,
        head: DraftHead = PLAIN_HEAD,
    ) -> None:
        samples, bound, tiles = (
            batch.samples,
            batch.shape.samples,
            ceil_div(lm_head.outputs, head_kernels.COLUMNS.value),
        )
        tile = self.table.pick("head", weight_key(lm_head), bound)
        scores, tokens, vocab = self._floats(bound, tiles), self._ints(bound, tiles), state.logits.shape[1]
        kept = batch.draft or (batch.shape.needs_logits and not split)
        masses = {name: self._floats(bound, tiles) if kept else None for name in ("tile_peaks", "tile_masses")}
        if head.token_ids is not None and batch.shape.needs_logits:
            self.enqueue(partial(state.blank_logits, batch.shape.samples))
        self._launch(
            head_kernels.head,
            (ceil_div(bound, tile.rows) * tiles,),
            items=samples.table,
            count=samples.count,
            slots=state.slots,
            sampling_options=state.sampling_options,
            logits=state.logits if batch.shape.needs_logits else None,
            tile_scores=scores,
            tile_tokens=tokens,
            first=split.first if split else 0,
            token_ids=head.token_ids,
            step_rows=None if head.block_logits is None else state.rows,
            VOCAB=vocab,
            **_read(head.block_logits),
            **masses,
            **self._product(x, lm_head, tile),
        )
        if split:
            scores, tokens = split.winners(scores, tokens)
            if batch.shape.needs_logits:
                split.complete(state.logits[:bound])
                masses = self._summarize(state, batch)
        picks, confidences = self._select(state, batch, head, masses) if batch.shape.needs_logits else (None, None)
        arguments = *_books(state), batch.spans, picks, scores, tokens
        options: dict[str, Any] = {"TILES": scores.shape[1], "BLOCK": next_power_of_2(scores.shape[1])}
        if batch.draft:
            options |= masses | {
                "confidences": confidences,
                "sampling_options": state.sampling_options,
                "policy": state.policy,
                "confidence_bias": head.confidence_bias,
                "WIDTH": 0 if head.confidence_bias is None else lm_head.outputs + 1,
            }
            options |= _read(None if head.confidence_bias is None else head.block_logits)
        finish = ledger.extend_drafts if batch.draft else ledger.verify
        self._launch(finish, (batch.shape.rows,), *arguments, num_warps=4 if batch.draft else 8, **options)

    def look_up(self, state: State, rows: int, shortest: int, longest: int) -> None:
        arguments = *_books(state), state.excerpts, state.policy, shortest, longest
        self._launch(lookup.look_up, (rows,), *arguments, num_warps=8)

    def _grouped(self, x: Activations, weight: Weight, routes: Routes, shares: Tensor | None, out: Tensor) -> Tensor:
        (bound, top_k), pairs = routes.shares.shape, routes.shares.numel()
        # Room for twice the mean load, so that few experts need a second row tile, which reads them again.
        tile = self.table.pick("linear", weight_key(weight), min(bound, ceil_div(2 * pairs, weight.experts)))
        used = min(pairs, weight.experts)  # one pair can open an expert's first tile; each further one takes a tileful
        self._launch(
            experts.grouped,
            ((used + (pairs - used) // tile.rows) * ceil_div(weight.outputs, tile.columns),),
            out=out,
            table=routes.pairs.table,
            starts=routes.starts,
            shares=shares,
            bound=bound,
            EXPERTS=weight.experts,
            BLOCK=next_power_of_2(weight.experts),
            TOP_K=top_k,
            COLUMNS=tile.columns,
            **self._product(x, weight, tile),
        )
        return out

    def _divide_attention(self, layer: Attention, batch: Batch) -> tuple[int, list[tuple[bool, Tile, bool]]]:
        """The `edge` of the short rows, and for each launch whether it takes those, its tile, and whether it splits.

        Segments get their own programs when the batch alone might leave SIMDs idle, and their scratch fits.
        On sm_90 a low tile has no registers for merging segments, so it always splits, or gives way to a prompt's.
        """
        shape, key, group = batch.shape, attention_key(layer), layer.heads // layer.kv_heads
        fitting = _SEGMENT_BYTES // (4 * attention.SEGMENTS.value * layer.heads * layer.head_size)  # tokens
        tile = self.table.pick("attend", key, shape.longest * group)
        only_short = shape.longest <= attention.SHORT.value
        # The tiles with work. A bucket is over half full.
        live = shape.rows if only_short else ceil_div(shape.tokens * group, tile.rows)
        idle = live * layer.kv_heads * tile.warps < 8 * self.gpu.units
        split = (idle or (only_short and not self.gpu.amd)) and shape.tokens <= fitting
        if not (split or self.gpu.amd):
            tile = self.table.tiles("attend", key)[-1]
        if only_short:
            return shape.tokens if split else 0, [(split, tile, split)]
        # The target's decoding rows come first, and each of their tokens is a sample.
        edge = min(shape.tokens if batch.draft else shape.samples, fitting)
        return edge, [(True, self.table.pick("attend", key, _USUAL_RUN * group), True), (False, tile, split)]

    def _summarize(self, state: State, batch: Batch) -> dict[str, Any]:
        samples, vocab = batch.samples, state.logits.shape[1]
        bound, tiles = batch.shape.samples, ceil_div(vocab, head_kernels.COLUMNS.value)
        masses = {name: self._floats(bound, tiles) for name in ("tile_peaks", "tile_masses")}
        arguments = state.logits, samples.table, samples.count, state.sampling_options
        grid = bound, ceil_div(tiles, _SUMMARIZED)
        self._launch(head_kernels.summarize, grid, *arguments, **masses, N=vocab, BLOCK=_SUMMARIZED, num_warps=4)
        return masses

    def _select(self, state: State, batch: Batch, head: DraftHead, masses: dict[str, Any]) -> tuple[Tensor, Tensor]:
        bound, vocab, tiles = batch.shape.samples, state.logits.shape[1], masses["tile_peaks"].shape[1]
        picks, confidences = self._ints(bound), self._floats(bound)
        programs = min(bound, self.gpu.units)
        block = min(next_power_of_2(vocab), 4096 if self.gpu.amd else 2048)  # eight waves; more would spill
        line = gemm.round_up(vocab, head_kernels.COLUMNS.value)
        self._launch(
            selection.select,
            (programs,),
            *(batch.samples.table, batch.samples.count, *_books(state), state.sampling_options),
            *(state.bias_ids, state.bias_values, state.bans, state.masks, state.masks.stride(0)),
            *(state.logits, state.logprobs, state.logprob_ids, state.logprobs.stride(0), state.proposals),
            *(masses["tile_peaks"], masses["tile_masses"], head.token_ids),
            *(self._floats(programs, line), self._ints(programs, line), self._ints(programs, tiles)),
            *(picks, confidences),
            N=vocab,
            OUTPUTS=vocab if head.token_ids is None else len(head.token_ids),
            TILE_BLOCK=next_power_of_2(tiles),
            BLOCK=block,
            DRAFT=batch.draft,
            num_warps=self._warps(block),
        )
        return picks, confidences

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        # The compiler would fuse a multiply and an add in one variant and not in another, and they would differ.
        if all(grid) and (binary := self._launcher(kernel, grid, *args, enable_fp_fusion=False, **kwargs)):
            self._binaries.add(binary)

    def _parts(self, weight: Weight) -> int:
        format = weight.format
        only_streams = not (format.blocked or (format.fp8 and format.inputs is InputFormat.BF16))
        waves = _STREAMING_WAVES_SM_90 if only_streams and not self.gpu.amd else _WAVES
        return gemm.count_parts(weight.values, weight.outputs, waves)

    def _programs(self, weight: Weight, bound: int, tile: Tile) -> int:
        parts = self._parts(weight) if tile.split else 1
        return parts * ceil_div(bound, tile.rows) * ceil_div(weight.outputs, tile.columns)

    def _operand(self, values: Tensor) -> Tensor:
        """A GPU that cannot multiply FP8 is given its bytes, which `widen` reads."""
        as_bytes = values.dtype == self.fp8.dtype and not self.gpu.multiplies_fp8
        return values.view(torch.uint8) if as_bytes else values

    def _cache_operand(self, cache: Tensor) -> Tensor:
        """See `attention` for the pairs."""
        return cache.view(torch.int16) if cache.dtype == self.fp8.dtype and not self.gpu.amd else self._operand(cache)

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


def _books(state: State) -> tuple[Tensor, Tensor, Tensor, int]:
    return state.rows, state.slots, state.tokens, state.tokens.stride(0)


def _read(product: Tensor | None, summed: bool = False) -> dict[str, Any]:
    """The arguments of `load_product`. The batch decides how many parts come, so it must not decide the binary.

    A product that ranks may have `summed` comes in BF16, whole or as a part from each.
    """
    if product is None:
        return {"product": None, "parts": 0, "bound": 0, "MOST_PARTS": 0}
    parts, bound, outputs = product.shape
    most = gemm.most_parts(outputs) if product.dtype == torch.float32 else MOST_SHARES if summed else 1
    return {"product": product, "parts": parts, "bound": bound, "MOST_PARTS": max(parts, most)}


def _paged(layer: Attention, state: State, tokens: Items) -> dict[str, Any]:
    """The arguments that the cache's writer and reader share."""
    return {
        "items": tokens.table,
        "count": tokens.count,
        "k_cache": layer.cache[0],
        "v_cache": layer.cache[1],
        "pages": state.pages,
        "pages_stride": state.pages.stride(0),
        "HEADS": layer.heads,
        "KV_HEADS": layer.kv_heads,
        "D": layer.head_size,
        "PAGE": layer.page_size,
    }
