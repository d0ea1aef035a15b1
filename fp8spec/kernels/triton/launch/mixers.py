"""The launches of attention, of its latent form, and of the delta net."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from fp8spec.kernels.tensors import (
    DELTA_HEAD,
    Activations,
    Attention,
    Batch,
    DeltaRule,
    Items,
    State,
    Weight,
)
from fp8spec.kernels.triton import attention, cache, delta, latent
from fp8spec.kernels.triton.launch.base import Launcher, read_gates, read_product
from fp8spec.kernels.triton.tiles import Tile
from fp8spec.utils.arithmetic import ceil_div

_SEGMENT_BYTES = 1 << 30  # the most scratch that splitting attention may take
_PROGRAMS_PER_UNIT = 64  # of a split attention. Most are padding in a loose bucket, and even those take time to start.
_FEWEST_SPLITS = 4
_USUAL_RUN = 4  # tokens of a decoding row; beside a prompt, this chooses its tile
_ROPE_HEADS, _ROPE_VALUES = 16, 2048  # the most of each that a program takes
_MERGED_VALUES = 4096  # likewise, where no scale spans the heads
_CONVOLVED_HEADS = 8
_RECURRED_COLUMNS = 16
_REMEMBERED = 2048
# Of `by_head`, whose matrices are small and short: for a few rows, and for many.
_HEAD_TILES = Tile(32, rows=16, warps=4, stages=2, columns=64), Tile(None, rows=64, warps=4, stages=2, columns=64)


def attention_key(layer: Attention) -> str:
    """A layer's name in the tile tables. Wide heads are kinds of their own, with lower tiles."""
    stored = "bf16" if layer.cache.dtype == torch.bfloat16 else "fp8"
    products = "fp8" if layer.fp8_products else "bf16"
    if layer.head_size > 128:
        return f"heads of {layer.key_size} {stored},{products},{layer.heads}/{layer.kv_heads}"
    return f"{stored} cache, {products} products, {layer.heads}/{layer.kv_heads}x{layer.head_size}"


class MixerLaunches(Launcher):
    def view_cache(self, layer: Attention) -> tuple[Tensor, ...]:
        return tuple(layer.cache.unflatten(-1, (layer.page_size, layer.key_size)))

    def mean_squares(self, qkv: Tensor, layer: Attention, tokens: Items) -> Tensor:
        out = self._floats(1, len(tokens.table), 2)
        q, k = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
        options = read_product(qkv) | self._line(q + k) | {"WIDTH": qkv.shape[2], "Q": q, "K": k}
        self._launch(cache.mean_squares, (len(tokens.table),), out, tokens.count, **options)
        return out

    def rope(self, qkv: Tensor, layer: Attention, state: State, batch: Batch, squares: Tensor | None = None) -> Tensor:
        tokens, block = batch.tokens, min(_ROPE_HEADS, _ROPE_VALUES // layer.head_size)
        q = torch.empty(len(tokens.table), layer.heads * layer.head_size, dtype=torch.bfloat16, device=self.device)
        self._launch(
            cache.rope,
            (len(q), ceil_div(layer.heads + 2 * layer.kv_heads, block)),
            q=q,
            key_balance=layer.key_balance,
            squares=squares,
            BLOCK=block,
            WIDTH=qkv.shape[2],
            V_NORM=layer.v_norm,
            RANKS=0 if squares is None else len(squares),
            **_cache_writing(layer, state, batch),
            num_warps=4,
            **read_product(qkv),
            **_paged(layer, state, tokens),
        )
        return q

    def attend(
        self, q: Tensor, layer: Attention, state: State, batch: Batch, into: Weight, qkv: Tensor | None = None
    ) -> Activations:
        tokens = batch.tokens
        edge, launches = self._divide_attention(layer, batch)
        whole = -1 if all(split for _, _, split in launches) else edge * attention.SEGMENTS.value
        lines = len(q) * attention.SEGMENTS.value if whole < 0 else whole + len(q)
        peaks, masses = (self._floats(lines, layer.heads) for _ in range(2))
        sums = self._floats(lines, layer.heads, layer.head_size)
        reachable = ceil_div(state.pages.shape[1] * layer.page_size, attention.RUN.value)
        paged, group = _paged(layer, state, tokens), layer.heads // layer.kv_heads
        paged |= {name: self._cache_operand(paged[name]) for name in ("k_cache", "v_cache")}
        registers = {"maxnreg": 255} if self._registers and layer.head_size > 128 else {}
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
                R=layer.rotary_key,
                KEYS=attention.keys_in_tile(layer.head_size),
                WINDOW=layer.window,
                FP8_PRODUCTS=layer.fp8_products,
                SPLIT=split,
                CAUSAL=layer.causal,
                **paged,
                **self._tiled(tile),
                **registers,
            )
        out, destination = self._input(into, tokens)
        block, gates = next_power_of_2(layer.heads), qkv if layer.gated else None
        if layer.rotary_key:
            block = min(block, _MERGED_VALUES // layer.head_size)
        self._launch(
            attention.merge,
            (len(q), ceil_div(layer.heads, block)),
            *(peaks, masses, sums, float(layer.v_scale), tokens.table, tokens.count, batch.spans, edge, whole),
            sinks=layer.sinks,
            unit=attention.probability_unit(paged["k_cache"].dtype, layer.fp8_products),
            QKV=0 if gates is None else gates.shape[2],
            **read_product(gates),
            HEADS=layer.heads,
            D=layer.head_size,
            BLOCK=block,
            CAUSAL=layer.causal,
            num_warps=self._warps(block * layer.head_size),
            **destination,
            **self._registers,
        )
        return out

    def split_latents(self, product: Tensor, layer: Attention, state: State, batch: Batch, into: Weight) -> Activations:
        tokens = batch.tokens
        out, written = self._input(into, tokens)
        self._launch(
            latent.split_latents,
            (len(tokens.table),),
            items=tokens.table,
            count=tokens.count,
            cache=layer.cache[0],
            pages=state.pages,
            pages_stride=state.pages.stride(0),
            D=layer.head_size,
            R=layer.rotary_key,
            PAGE=layer.page_size,
            **_cache_writing(layer, state, batch),
            **read_product(product),
            **written,
            **self._line(into.inputs),
        )
        return out

    def rotate_queries(self, product: Tensor, layer: Attention, tokens: Items) -> Tensor:
        q = torch.empty(product.shape[1:], dtype=torch.bfloat16, device=self.device)
        plain = q.shape[1] // layer.heads - layer.rotary_key
        self._launch(
            latent.rotate_queries,
            (len(q), ceil_div(layer.heads, _ROPE_HEADS)),
            items=tokens.table,
            count=tokens.count,
            q=q,
            rotary=layer.rotary,
            ratio=float(layer.k_scale / layer.v_scale),
            HEADS=layer.heads,
            PLAIN=plain,
            PLAIN_BLOCK=next_power_of_2(plain),
            R=layer.rotary_key,
            BLOCK=_ROPE_HEADS,
            num_warps=4,
            **read_product(product),
        )
        return q

    def by_head(self, x: Tensor, weight: Weight, tokens: Items, rounded: bool) -> Tensor:
        dtype = torch.bfloat16 if rounded else torch.float32
        out = torch.empty(len(x), weight.experts * weight.outputs, dtype=dtype, device=self.device)
        tile = next(tile for tile in _HEAD_TILES if len(x) <= (tile.up_to or len(x)))
        grid = ceil_div(len(x), tile.rows) * ceil_div(weight.outputs, tile.columns), weight.experts
        sizes = {"N": weight.outputs, "K": weight.inputs, "HEADS": weight.experts, "COLUMNS": tile.columns}
        arguments = x, weight.values, out, tokens.count
        self._launch(latent.by_head, grid, *arguments, SHUFFLED=self.gpu.amd, **sizes, **self._tiled(tile))
        return out

    def convolve(self, qkvz: Tensor, gates: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
        tokens = batch.tokens
        lines = self._floats(len(tokens.table), layer.line)
        self._launch(
            delta.convolve,
            (len(lines), ceil_div(layer.channels, _CONVOLVED_HEADS * DELTA_HEAD)),
            *(tokens.table, tokens.count, batch.spans),
            taps=layer.taps,
            rates=layer.rates,
            time_bias=layer.time_bias,
            recent=layer.recent,
            lines=lines,
            BLOCK=_CONVOLVED_HEADS,
            num_warps=4,
            **_delta_sizes(layer),
            **read_product(qkvz),
            **read_gates(gates),
        )
        return lines

    def recur(self, lines: Tensor, qkvz: Tensor, layer: DeltaRule, state: State, batch: Batch) -> Tensor:
        out = self._floats(len(lines), layer.value_heads * DELTA_HEAD)
        self._launch(
            delta.recur,
            (out.shape[1] // _RECURRED_COLUMNS, batch.shape.rows),
            *(batch.spans, state.slots, lines, layer.states, layer.held, layer.pending, out),
            COLUMNS=_RECURRED_COLUMNS,
            num_warps=1,
            **_delta_sizes(layer),
        )
        self._launch(
            delta.remember,
            (len(lines), ceil_div(layer.line, _REMEMBERED)),
            *(batch.tokens.table, batch.tokens.count, batch.spans, state.slots),
            lines=lines,
            held=layer.held,
            pending=layer.pending,
            recent=layer.recent,
            WIDTH=qkvz.shape[2],
            CHANNELS=layer.channels,
            LINE=layer.line,
            BLOCK=_REMEMBERED,
            num_warps=4,
            **read_product(qkvz),
        )
        return out

    def gated_norm(self, x: Tensor, qkvz: Tensor, layer: DeltaRule, into: Weight, tokens: Items) -> Activations:
        out, written = self._input(into, tokens)
        block = next_power_of_2(layer.value_heads)
        self._launch(
            delta.gated_norm,
            (len(x),),
            *(tokens.count, x),
            norm_weight=layer.norm_weight,
            eps=float(layer.eps),
            CHANNELS=layer.channels,
            HEADS=layer.value_heads,
            BLOCK=block,
            num_warps=self._warps(block * DELTA_HEAD),
            **read_product(qkvz),
            **written,
            **self._registers,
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

    def _cache_operand(self, pool: Tensor) -> Tensor:
        """See `attention` for the pairs."""
        return pool.view(torch.int16) if pool.dtype == self.fp8.dtype and not self.gpu.amd else self._operand(pool)


def _paged(layer: Attention, state: State, tokens: Items) -> dict[str, Any]:
    """The arguments that the cache's writer and reader share."""
    return {
        "items": tokens.table,
        "count": tokens.count,
        "k_cache": layer.cache[0],
        "v_cache": layer.cache[-1],
        "pages": state.pages,
        "pages_stride": state.pages.stride(0),
        "HEADS": layer.heads,
        "KV_HEADS": layer.kv_heads,
        "D": layer.head_size,
        "PAGE": layer.page_size,
    }


def _cache_writing(layer: Attention, state: State, batch: Batch) -> dict[str, Any]:
    return {
        "slots": state.slots,
        "rotary": layer.rotary,
        "q_norm_weight": layer.q_norm_weight,
        "k_norm_weight": layer.k_norm_weight,
        "eps": float(layer.eps),
        "k_scale": float(layer.k_scale),
        "v_scale": float(layer.v_scale),
        "DRAFT": batch.draft,
    }


def _delta_sizes(layer: DeltaRule) -> dict[str, int]:
    return {"KEY_HEADS": layer.key_heads, "VALUE_HEADS": layer.value_heads, "LINE": layer.line}
