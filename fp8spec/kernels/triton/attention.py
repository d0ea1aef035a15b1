# mypy: allow-untyped-defs
"""Paged attention for prefill, decoding and verification alike.

Keys come in tiles at fixed positions. Runs of tiles are dealt in turn to a fixed number of segments, which keeps the
segments even and their scratch bounded at any length. Each segment has its own softmax, and they merge in order.

A *short* row, such as a decoding one, has at most SHORT tokens, all before the pass's token `edge`. One launch takes
the short rows, and deals their segments to several programs. Another takes the rest, in tiles that suit them.

On sm_90 an FP8 cache comes as int16, each a *pair* of features, because its loads from shared memory cannot transpose
bytes. Even and odd features are multiplied apart, in float16, to which it widens FP8 in one instruction.

A latent is both key and value. Its R rotary features follow it in the cache and in Q, and are multiplied apart.
"""

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from fp8spec.kernels.formats import E4M3FNUZ
from fp8spec.kernels.reference.backend import PROBABILITY_SCALE
from fp8spec.kernels.triton.columns import Item, Span
from fp8spec.kernels.triton.numerics import (
    INF,
    LOG2_E,
    divide,
    dynamic_scale,
    fp8_limit,
    largest_magnitude,
    load_product,
    sigmoid,
    store_input,
    to_fp8,
    widen,
)

RUN = tl.constexpr(256)  # keys in a run
SEGMENTS = tl.constexpr(32)
SHORT = tl.constexpr(32)
_EMPTY = tl.constexpr(-1e30)  # the maximum of no scores; finite, so that differences are never NaN
_FN_PROBABILITY_SCALE = tl.constexpr(PROBABILITY_SCALE)
_SLICE = tl.constexpr(128)  # features
_HALF_PEAK = tl.constexpr(2.0**14)  # scaled to this peak, BF16 values down to 2**-31 of it are exact in float16


def keys_in_tile(head_size: int) -> int:
    """Wide heads would outgrow the registers, and gfx942's LDS."""
    return 64 if head_size <= 128 else 32


def probability_unit(cache: torch.dtype, fp8_products: bool) -> float:
    """What `_round_probabilities` makes of 1, by the type in which `attend` is given the cache."""
    if fp8_products:
        return PROBABILITY_SCALE / (E4M3FNUZ.scale_factor if cache == E4M3FNUZ.dtype else 1)
    return _HALF_PEAK.value if cache == torch.int16 else 1.0


@triton.jit
def _tiles_before(tile, segment, TILES: tl.constexpr):
    """How many of the tiles below `tile` belong to a segment. A run has TILES."""
    within = tile % (TILES * SEGMENTS) - segment * TILES
    return tile // (TILES * SEGMENTS) * TILES + tl.minimum(tl.maximum(within, 0), TILES)


@triton.jit
def _is_short(span, edge):
    count = tl.load(span + Span.COUNT)
    return (count <= SHORT) & (tl.load(span + Span.START) + count <= edge)


@triton.jit
def _merge(peak, mass, acc, other_peak, other_mass, other_acc):
    """An empty segment changes no bit, so it does not matter whether a token's neighbours bring one along."""
    both = tl.maximum(peak, other_peak)
    mine, theirs = tl.exp2(peak - both), tl.exp2(other_peak - both)
    return both, mass * mine + other_mass * theirs, acc * mine[:, None] + other_acc * theirs[:, None]


@triton.jit
def _through_fp8(x):
    """FP8 products, where the cache is widened all the same: the same rounding, and no gain."""
    return widen(to_fp8(x, tl.float8e4nv).to(tl.uint8, bitcast=True), tl.float16)


@triton.jit
def _round_queries(q, peaks, scale, cache: tl.constexpr, FP8_PRODUCTS: tl.constexpr):
    """Q in the type of the products, as its even features and its odd ones, and what turns products into scores."""
    wide = q.to(tl.float32)
    if FP8_PRODUCTS:
        q_scales = dynamic_scale(peaks, cache)
        q = to_fp8(divide(wide, q_scales), cache) if cache.is_fp8() else _through_fp8(divide(wide, q_scales))
        scale *= q_scales
    elif cache == tl.int16:  # a power of two brings Q into float16's range, and rounds nothing
        powers = (peaks.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        q_scales = tl.maximum(powers, 2.0**-64) * (1 / _HALF_PEAK)
        q = (wide * tl.div_rn(1.0, q_scales)).to(tl.float16)
        scale *= q_scales
    return (q.reshape(q.shape[0], q.shape[1] // 2, 2).split() if cache == tl.int16 else (q, q)), scale


@triton.jit
def _score(queries, k, products):
    q, odd_q = queries
    if k.dtype == tl.int16:
        k, odd_k = _widen_pairs(k.T)
        return tl.dot(odd_q, odd_k, tl.dot(q, k, products))
    else:
        return tl.dot(q, widen(k.T, q.dtype), products)


@triton.jit
def _round_probabilities(weights, dtype: tl.constexpr, FP8_PRODUCTS: tl.constexpr):
    """To FP8 or BF16, held in `dtype`. Their scale is the mass's too, so it cancels."""
    if dtype.is_fp8():
        weights *= _FN_PROBABILITY_SCALE * fp8_limit(dtype) / fp8_limit(tl.float8e4nv)
    elif FP8_PRODUCTS:
        weights = _through_fp8(weights * _FN_PROBABILITY_SCALE)
    elif dtype == tl.float16:  # Veltkamp's split, since a cast to BF16 and back is slow
        coarse = weights * (_HALF_PEAK * (2**16 + 1))
        weights = coarse + (weights * _HALF_PEAK - coarse)
    return weights.to(dtype)


@triton.jit
def _widen_pairs(pairs):
    """The even features, and the odd ones. Written with casts, this takes four times the instructions."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 sorted;
        .reg .b16 even, odd;
        prmt.b32 sorted, $2, 0, 0x3120;
        mov.b32 {even, odd}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, even;
        cvt.rn.f16x2.e4m3x2 $1, odd;
        }""",
        "=r,=r,r",
        [pairs],
        dtype=(tl.float16, tl.float16),
        is_pure=True,
        pack=2,
    )


@triton.jit
def _score_in_slices(unrounded, keys, products, D: tl.constexpr, FP8_PRODUCTS: tl.constexpr):
    """On sm_90 every warp holds all of Q, which wide heads would spill. So it is read again for each tile."""
    q_lines, q_peaks = unrounded
    cache: tl.constexpr = keys.dtype.element_ty
    ELEMENTS: tl.constexpr = _SLICE // 2 if cache == tl.int16 else _SLICE
    for part in tl.range(D // ELEMENTS, num_stages=1):
        q = tl.load(q_lines + part * _SLICE + tl.arange(0, _SLICE)[None, :])
        queries, _ = _round_queries(q, q_peaks, 1.0, cache, FP8_PRODUCTS)
        products = _score(queries, tl.load(keys + part * ELEMENTS + tl.arange(0, ELEMENTS)[None, :]), products)
    return products


@triton.jit
def _segment(
    queries,
    unrounded,
    rotary_queries,
    scale,
    positions,
    cache,
    lowest,
    last,
    segment,
    PAGE_STRIDE: tl.constexpr,
    LINE: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    FP8_PRODUCTS: tl.constexpr,
    CACHE: tl.constexpr,
):
    """Softmax over one segment's keys from `lowest` to `last`: its maximum, its mass and its weighted values."""
    k_cache, v_cache, pages = cache
    q, _ = queries
    TILES: tl.constexpr = RUN // KEYS
    ROWS: tl.constexpr = q.shape[0]
    D: tl.constexpr = q.shape[1]  # elements of a cached value; a key has LINE
    PAIRS: tl.constexpr = k_cache.dtype.element_ty == tl.int16
    SLICED: tl.constexpr = is_cuda() and D * (2 if PAIRS else 1) > _SLICE
    peak = tl.full((ROWS,), _EMPTY, tl.float32)
    acc = tl.full((ROWS, D), 0.0, tl.float32)
    odd_acc = acc
    # The order of `tl.sum` would follow the tile's height. That of a product with ones is the instruction's own.
    # On sm_90 its shape also decides whether warps divide the rows or the features, and wide heads need the latter.
    NARROWEST: tl.constexpr = 2 * ROWS if SLICED else 8 if is_cuda() else 16
    mass = tl.full((ROWS, NARROWEST), 0.0, tl.float32)
    ones = tl.full((KEYS, NARROWEST), 1.0, tl.float32).to(q.dtype)
    begin, end = _tiles_before(lowest // KEYS, segment, TILES), _tiles_before(last // KEYS + 1, segment, TILES)
    for index in tl.range(begin, end, disable_licm=is_cuda()):  # on sm_90, hoisted addresses would spill
        start = (index + (index // TILES * (SEGMENTS - 1) + segment) * TILES) * KEYS
        keys = start + tl.arange(0, KEYS)
        # Past the end lie garbage page numbers and NaN, which no zero weight would hide: read the last key again.
        read = tl.minimum(tl.arange(0, KEYS), last - start)
        if WINDOW:  # and so they do before the window
            read = tl.maximum(read, lowest - start)
        if PAGE >= KEYS:
            page = tl.load(pages + start // PAGE).to(tl.int64) * PAGE_STRIDE + start % PAGE * LINE
        else:
            page = tl.load(pages + start // PAGE + read // PAGE).to(tl.int64)[:, None] * PAGE_STRIDE
            read &= PAGE - 1
        offsets = read[:, None] * LINE + tl.arange(0, D)[None, :]
        k = tl.load(k_cache + page + offsets, cache_modifier=CACHE)
        if not PAIRS:
            v = k if LINE > D else tl.load(v_cache + page + offsets, cache_modifier=CACHE)

        seen = keys[None, :] <= (positions if CAUSAL else tl.maximum(positions, last))[:, None]
        if WINDOW:
            seen &= keys[None, :] > positions[:, None] - WINDOW
        products = tl.full((ROWS, KEYS), 0.0, tl.float32)
        if SLICED:
            products = _score_in_slices(unrounded, k_cache + page + read[:, None] * LINE, products, D, FP8_PRODUCTS)
        else:
            products = _score(queries, k, products)
        if LINE > D:
            rotary = read[:, None] * LINE + D + tl.arange(0, LINE - D)[None, :]
            products = _score(rotary_queries, tl.load(k_cache + page + rotary, cache_modifier=CACHE), products)
        scores = tl.where(seen, products * scale, -INF)
        # A whole-number maximum makes every rescaling a power of two.
        higher = tl.maximum(peak, tl.ceil(tl.max(scores, 1)))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)[:, None]
        peak = higher
        rounded = _round_probabilities(weights, q.dtype, FP8_PRODUCTS)
        if PAIRS:  # loaded any earlier, they would spill
            v, odd_v = _widen_pairs(tl.load(v_cache + page + offsets, cache_modifier=CACHE))
            odd_acc = tl.dot(rounded, odd_v, odd_acc * decay)
        acc = tl.dot(rounded, widen(v, q.dtype), acc * decay)
        mass = tl.dot(rounded, ones, mass * decay)
    if PAIRS:
        acc = tl.interleave(acc, odd_acc)
    if FP8_PRODUCTS and q.dtype == tl.float16:
        mass += scale * 0  # `_through_fp8` hides NaN, but Q's scale has kept it
    return peak, tl.max(mass, 1), acc


@triton.jit(do_not_specialize=["rows", "edge", "takes_short", "whole"])
def attend(
    q,
    k_cache,
    v_cache,
    pages,
    pages_stride,
    spans,
    rows,
    edge,
    takes_short,
    whole,
    items,
    count,
    peaks,
    masses,
    sums,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    FP8_PRODUCTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    CACHE: tl.constexpr,
):
    """A program takes ROWS (token, head) pairs of one sequence and one KV head: if SPLIT, its turns of the segments.

    In the scratch, a split token has a line for each segment. The other tokens have one each, from line `whole` on.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PAIRS: tl.constexpr = k_cache.dtype.element_ty == tl.int16
    kv_head, tile = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS  # with 8 KV heads, an XCD has one each
    # Each row's first tile has a program. Cut the pass's pairs into blocks of ROWS: at most one further tile starts
    # in each, and it belongs to the row that holds the block's first pair. So no program searches for its row.
    # The blocks go from the last to the first, so that those with the most keys do not finish alone.
    row, block = tile, tl.where(tile < rows, -1, tl.num_programs(0) // KV_HEADS - 1 - tile) * ROWS
    if block >= 0:
        if block >= tl.load(count) * GROUP:
            return
        row = tl.load(items + block // GROUP * Item.WIDTH + Item.ROW)
    span = spans + row * Span.WIDTH
    first, start, pairs = tl.load(span + Span.FIRST), tl.load(span + Span.START), tl.load(span + Span.COUNT) * GROUP
    offset = tl.where(block < 0, 0, (block - start * GROUP + ROWS - 1) // ROWS * ROWS)
    last = first + ((tl.minimum(offset + ROWS, pairs) if CAUSAL else pairs) - 1) // GROUP
    if (offset >= pairs) | ((block >= 0) & (offset == 0)) | (tl.program_id(1) * RUN > last):
        return
    if _is_short(span, edge) != (takes_short != 0):
        return

    pair = tl.minimum(offset + tl.arange(0, ROWS), pairs - 1)
    token, head, d = pair // GROUP, kv_head * GROUP + pair % GROUP, tl.arange(0, D)[None, :]
    q += start.to(tl.int64) * (HEADS * (D + R))
    lines = (token * HEADS + head)[:, None] * (D + R)
    own_q = tl.load(q + (lines + d))
    rotary_q = tl.load(q + (lines + D + tl.arange(0, R)[None, :])) if R else own_q
    q_peaks = largest_magnitude(own_q.to(tl.float32), 1)[:, None]
    if R:
        q_peaks = tl.maximum(q_peaks, largest_magnitude(rotary_q.to(tl.float32), 1)[:, None])
    rotary, _ = _round_queries(rotary_q, q_peaks, scale, k_cache.dtype.element_ty, FP8_PRODUCTS)
    queries, scale = _round_queries(own_q, q_peaks, scale, k_cache.dtype.element_ty, FP8_PRODUCTS)
    unrounded = q + lines, q_peaks
    LINE: tl.constexpr = (D + R) // 2 if PAIRS else D + R
    HEAD_STRIDE: tl.constexpr = PAGE * LINE
    k_cache += kv_head * HEAD_STRIDE
    v_cache += kv_head * HEAD_STRIDE
    pages += tl.load(span + Span.SLOT) * pages_stride
    lowest = tl.maximum(first + offset // GROUP - WINDOW + 1, 0) if WINDOW else 0
    STRIDE: tl.constexpr = KV_HEADS * HEAD_STRIDE
    at = first + token
    cache = k_cache, v_cache, pages
    segments, inside = tl.minimum(last // RUN + 1, SEGMENTS), offset + tl.arange(0, ROWS) < pairs
    if SPLIT:
        for own in tl.range(tl.program_id(1), segments, tl.num_programs(1), disable_licm=True):
            peak, mass, acc = _segment(
                queries,
                unrounded,
                rotary,
                scale,
                at,
                cache,
                lowest,
                last,
                own,
                STRIDE,
                LINE,
                KEYS,
                PAGE,
                WINDOW,
                CAUSAL,
                FP8_PRODUCTS,
                CACHE,
            )
            base = (start.to(tl.int64) * SEGMENTS + own) * HEADS
            _store(peaks, masses, sums, base, token * (SEGMENTS * HEADS) + head, inside, peak, mass, acc)
    else:
        peak = tl.full((ROWS,), _EMPTY, tl.float32)
        mass, acc = tl.full((ROWS,), 0.0, tl.float32), tl.full((ROWS, D), 0.0, tl.float32)
        for segment in range(segments):
            other_peak, other_mass, other_acc = _segment(
                queries,
                unrounded,
                rotary,
                scale,
                at,
                cache,
                lowest,
                last,
                segment,
                STRIDE,
                LINE,
                KEYS,
                PAGE,
                WINDOW,
                CAUSAL,
                FP8_PRODUCTS,
                CACHE,
            )
            peak, mass, acc = _merge(peak, mass, acc, other_peak, other_mass, other_acc)
        _store(peaks, masses, sums, (start.to(tl.int64) + whole) * HEADS, token * HEADS + head, inside, peak, mass, acc)


@triton.jit
def _store(peaks, masses, sums, base, place, inside, peak, mass, acc):
    D: tl.constexpr = acc.shape[1]
    tl.store(peaks + base + place, peak, mask=inside)
    tl.store(masses + base + place, mass, mask=inside)
    tl.store(sums + base * D + (place[:, None] * D + tl.arange(0, D)[None, :]), acc, mask=inside[:, None])


@triton.jit(do_not_specialize=["edge", "whole", "parts", "bound"])
def merge(
    peaks,
    masses,
    sums,
    v_scale,
    items,
    count,
    spans,
    edge,
    whole,
    out,
    mean,
    sinks,
    unit,
    product,
    parts,
    bound,
    MOST_PARTS: tl.constexpr,
    QKV: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    ROTATE: tl.constexpr,
):
    """Merge one token's segments and round it for the next product, whose scale may span all the heads.

    A program takes BLOCK heads, which is all of them if there is a scale. `whole` is -1 if every token was split.
    `unit` is what a probability of 1 counts for in the masses. The gates are the end of a `product` that is QKV wide.
    """
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    span = spans + tl.load(items + line * Item.WIDTH + Item.ROW) * Span.WIDTH
    if CAUSAL:
        last = tl.load(items + line * Item.WIDTH + Item.POSITION)
    else:
        last = tl.load(span + Span.FIRST) + tl.load(span + Span.COUNT) - 1
    split = (whole < 0) | _is_short(span, edge)
    live = tl.where(split, tl.minimum(last // RUN + 1, SEGMENTS), 1)
    start = tl.where(split, line * SEGMENTS, whole + line).to(tl.int64)
    head = tl.arange(0, BLOCK) if BLOCK >= HEADS else tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = head[:, None] * D + tl.arange(0, D)[None, :]
    peak = tl.full((BLOCK,), _EMPTY, tl.float32)
    mass, acc = tl.full((BLOCK,), 0.0, tl.float32), tl.full((BLOCK, D), 0.0, tl.float32)
    AT_ONCE: tl.constexpr = 4 if BLOCK * D <= 8192 else 1  # segments whose loads are in flight together
    for first in range(0, live, AT_ONCE):
        for i in tl.static_range(AT_ONCE):
            base = (start + first + i) * HEADS
            present = head < tl.where(first + i < live, HEADS, 0)
            other_peak = tl.load(peaks + base + head, mask=present, other=_EMPTY)
            other_mass = tl.load(masses + base + head, mask=present, other=0.0)
            other_acc = tl.load(sums + base * D + offsets, mask=present[:, None], other=0.0)
            peak, mass, acc = _merge(peak, mass, acc, other_peak, other_mass, other_acc)
    if sinks is not None:
        mass += unit * tl.exp2(tl.load(sinks + head, mask=head < HEADS, other=0.0) * LOG2_E - peak)
    x = acc * (v_scale / tl.where(head < HEADS, mass, 1.0))[:, None]
    if product is not None:
        gates = product + (QKV - HEADS * D)
        x *= sigmoid(load_product(gates, parts, bound, line, offsets, (head < HEADS)[:, None], QKV, MOST_PARTS))
    store_input(x, offsets, (head < HEADS)[:, None], line, out, mean, HEADS * D, X_BLOCKS, ROTATE)
