# mypy: allow-untyped-defs
"""Paged attention for prefill, decoding and verification alike.

Keys come in tiles at fixed positions. Runs of tiles are dealt in turn to a fixed number of segments, which keeps the
segments even and their scratch bounded at any length. Each segment has its own softmax, and they merge in order.

A *short* row, such as a decoding one, has at most SHORT tokens, all before the pass's token `edge`. One launch takes
the short rows, and deals their segments to several programs. Another takes the rest, in tiles that suit them.

On sm_90 an FP8 cache comes as int16, each a *pair* of features, because its loads from shared memory cannot transpose
bytes. Even and odd features are multiplied apart, in float16, to which it widens FP8 in one instruction.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from fp8spec.kernels.reference.backend import PROBABILITY_SCALE
from fp8spec.kernels.triton.columns import Item, Span
from fp8spec.kernels.triton.numerics import (
    INF,
    divide,
    dynamic_scale,
    fp8_limit,
    largest_magnitude,
    store_input,
    to_fp8,
    widen,
)

KEYS = tl.constexpr(64)  # in a tile
RUN = tl.constexpr(4)  # tiles in a run
SEGMENTS = tl.constexpr(32)
SHORT = tl.constexpr(32)
_EMPTY = tl.constexpr(-1e30)  # the maximum of no scores; finite, so that differences are never NaN
_FN_PROBABILITY_SCALE = tl.constexpr(PROBABILITY_SCALE)
_HALF_PEAK = tl.constexpr(2.0**14)  # scaled to this peak, BF16 values down to 2**-31 of it are exact in float16


@triton.jit
def _tiles_before(tile, segment):
    """How many of the tiles below `tile` belong to a segment."""
    return tile // (RUN * SEGMENTS) * RUN + tl.minimum(tl.maximum(tile % (RUN * SEGMENTS) - segment * RUN, 0), RUN)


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
def _round_queries(q, scale, cache: tl.constexpr, FP8_PRODUCTS: tl.constexpr):
    """Q in the type of the products, and what turns those into scores."""
    wide = q.to(tl.float32)
    peaks = largest_magnitude(wide, 1)[:, None]
    if FP8_PRODUCTS:
        q_scales = dynamic_scale(peaks, cache)
        q = to_fp8(divide(wide, q_scales), cache) if cache.is_fp8() else _through_fp8(divide(wide, q_scales))
        scale *= q_scales
    elif cache == tl.int16:  # a power of two brings Q into float16's range, and rounds nothing
        powers = (peaks.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        q_scales = tl.maximum(powers, 2.0**-64) * (1 / _HALF_PEAK)
        q = (wide * tl.div_rn(1.0, q_scales)).to(tl.float16)
        scale *= q_scales
    return q, scale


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
def _segment(
    queries,
    scale,
    positions,
    cache,
    lowest,
    last,
    segment,
    PAGE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    FP8_PRODUCTS: tl.constexpr,
    CACHE: tl.constexpr,
):
    """Softmax over one segment's keys from `lowest` to `last`: its maximum, its mass and its weighted values."""
    k_cache, v_cache, pages = cache
    q, odd_q = queries
    ROWS: tl.constexpr = q.shape[0]
    D: tl.constexpr = q.shape[1]  # elements of a cached key
    PAIRS: tl.constexpr = k_cache.dtype.element_ty == tl.int16
    peak = tl.full((ROWS,), _EMPTY, tl.float32)
    acc = tl.full((ROWS, D), 0.0, tl.float32)
    odd_acc = acc
    # The order of `tl.sum` would follow the tile's height. That of a product with ones is the instruction's own.
    NARROWEST: tl.constexpr = 8 if is_cuda() else 16
    mass = tl.full((ROWS, NARROWEST), 0.0, tl.float32)
    ones = tl.full((KEYS, NARROWEST), 1.0, tl.float32).to(q.dtype)
    begin, end = _tiles_before(lowest // KEYS, segment), _tiles_before(last // KEYS + 1, segment)
    for index in tl.range(begin, end, disable_licm=is_cuda()):  # on sm_90, hoisted addresses would spill
        start = (index + (index // RUN * (SEGMENTS - 1) + segment) * RUN) * KEYS
        keys = start + tl.arange(0, KEYS)
        # Past the end lie garbage page numbers and NaN, which no zero weight would hide: read the last key again.
        read = tl.minimum(tl.arange(0, KEYS), last - start)
        if PAGE >= KEYS:
            page = tl.load(pages + start // PAGE).to(tl.int64) * PAGE_STRIDE + start % PAGE * D
        else:
            page = tl.load(pages + start // PAGE + read // PAGE).to(tl.int64)[:, None] * PAGE_STRIDE
            read &= PAGE - 1
        offsets = read[:, None] * D + tl.arange(0, D)[None, :]
        k = tl.load(k_cache + page + offsets, cache_modifier=CACHE)
        if not PAIRS:
            v = tl.load(v_cache + page + offsets, cache_modifier=CACHE)

        seen = keys[None, :] <= (positions if CAUSAL else tl.maximum(positions, last))[:, None]
        if WINDOW:
            seen &= keys[None, :] > positions[:, None] - WINDOW
        if PAIRS:
            k, odd_k = _widen_pairs(k.T)
            products = tl.dot(odd_q, odd_k, tl.dot(q, k))
        else:
            products = tl.dot(q, widen(k.T, q.dtype))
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
    if (offset >= pairs) | ((block >= 0) & (offset == 0)) | (tl.program_id(1) * (RUN * KEYS) > last):
        return
    if _is_short(span, edge) != (takes_short != 0):
        return

    pair = tl.minimum(offset + tl.arange(0, ROWS), pairs - 1)
    token, head, d = pair // GROUP, kv_head * GROUP + pair % GROUP, tl.arange(0, D)[None, :]
    own_q = tl.load(q + start.to(tl.int64) * (HEADS * D) + ((token * HEADS + head)[:, None] * D + d))
    own_q, scale = _round_queries(own_q, scale, k_cache.dtype.element_ty, FP8_PRODUCTS)
    queries = own_q.reshape(ROWS, D // 2, 2).split() if PAIRS else (own_q, own_q)  # even features, and odd ones
    HEAD_STRIDE: tl.constexpr = PAGE * D // 2 if PAIRS else PAGE * D
    k_cache += kv_head * HEAD_STRIDE
    v_cache += kv_head * HEAD_STRIDE
    pages += tl.load(span + Span.SLOT) * pages_stride
    lowest = tl.maximum(first + offset // GROUP - WINDOW + 1, 0) if WINDOW else 0
    STRIDE: tl.constexpr = KV_HEADS * HEAD_STRIDE
    at = first + token
    cache = k_cache, v_cache, pages
    segments, inside = tl.minimum(last // (RUN * KEYS) + 1, SEGMENTS), offset + tl.arange(0, ROWS) < pairs
    if SPLIT:
        for own in tl.range(tl.program_id(1), segments, tl.num_programs(1), disable_licm=True):
            peak, mass, acc = _segment(
                queries, scale, at, cache, lowest, last, own, STRIDE, PAGE, WINDOW, CAUSAL, FP8_PRODUCTS, CACHE
            )
            base = (start.to(tl.int64) * SEGMENTS + own) * HEADS
            _store(peaks, masses, sums, base, token * (SEGMENTS * HEADS) + head, inside, peak, mass, acc)
    else:
        peak = tl.full((ROWS,), _EMPTY, tl.float32)
        mass, acc = tl.full((ROWS,), 0.0, tl.float32), tl.full((ROWS, D), 0.0, tl.float32)
        for segment in range(segments):
            other_peak, other_mass, other_acc = _segment(
                queries, scale, at, cache, lowest, last, segment, STRIDE, PAGE, WINDOW, CAUSAL, FP8_PRODUCTS, CACHE
            )
            peak, mass, acc = _merge(peak, mass, acc, other_peak, other_mass, other_acc)
        _store(peaks, masses, sums, (start.to(tl.int64) + whole) * HEADS, token * HEADS + head, inside, peak, mass, acc)


@triton.jit
def _store(peaks, masses, sums, base, place, inside, peak, mass, acc):
    D: tl.constexpr = acc.shape[1]
    tl.store(peaks + base + place, peak, mask=inside)
    tl.store(masses + base + place, mass, mask=inside)
    tl.store(sums + base * D + (place[:, None] * D + tl.arange(0, D)[None, :]), acc, mask=inside[:, None])


@triton.jit(do_not_specialize=["edge", "whole"])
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
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    ROTATE: tl.constexpr,
):
    """Merge one token's segments and round it for the next product, whose scale may span all the heads.

    `whole` is -1 if every token was split.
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
    live = tl.where(split, tl.minimum(last // (RUN * KEYS) + 1, SEGMENTS), 1)
    start = tl.where(split, line * SEGMENTS, whole + line).to(tl.int64)
    head = tl.arange(0, BLOCK)
    offsets = head[:, None] * D + tl.arange(0, D)[None, :]
    peak = tl.full((BLOCK,), _EMPTY, tl.float32)
    mass, acc = tl.full((BLOCK,), 0.0, tl.float32), tl.full((BLOCK, D), 0.0, tl.float32)
    AT_ONCE: tl.constexpr = 4  # segments whose loads are in flight together
    for first in range(0, live, AT_ONCE):
        for i in tl.static_range(AT_ONCE):
            base = (start + first + i) * HEADS
            present = head < tl.where(first + i < live, HEADS, 0)
            other_peak = tl.load(peaks + base + head, mask=present, other=_EMPTY)
            other_mass = tl.load(masses + base + head, mask=present, other=0.0)
            other_acc = tl.load(sums + base * D + offsets, mask=present[:, None], other=0.0)
            peak, mass, acc = _merge(peak, mass, acc, other_peak, other_mass, other_acc)
    x = acc * (v_scale / tl.where(head < HEADS, mass, 1.0))[:, None]
    store_input(x, offsets, (head < HEADS)[:, None], line, out, mean, HEADS * D, X_BLOCKS, ROTATE)
