# mypy: allow-untyped-defs
"""A mixture of experts: routing, and one product for all the experts that were chosen."""

import triton
import triton.language as tl

from fp8spec.kernels.reference.backend import LEAST_TOTAL
from fp8spec.kernels.support import MAX_EXPERTS
from fp8spec.kernels.triton.columns import Item
from fp8spec.kernels.triton.gemm import K_TILE_BYTES, STRIP, elements, locate, multiply, round_up
from fp8spec.kernels.triton.numerics import INF, sigmoid, sum_parts, winner

_TAKEN = tl.constexpr(-(2**31) + 1)  # below the key of any score
_LEAST_TOTAL = tl.constexpr(LEAST_TOTAL)
_BEYOND = tl.constexpr(MAX_EXPERTS)  # no expert has this number
_SWEEP = tl.constexpr(4096)  # pairs that `sort_pairs` looks at in one step


@triton.jit
def _best(values, inside, owners, COUNT: tl.constexpr):
    """The place, up to COUNT, of each value's owner among the owners of the largest. Ties go to the lower owner."""
    bits = values.to(tl.int32, bitcast=True)  # as whole numbers, even NaN has a place in their order
    keys = tl.where(inside, tl.maximum(tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN + 1), _TAKEN)
    places = tl.full(values.shape, COUNT, tl.int32)
    for place in range(COUNT):
        best = owners == winner(keys, owners, 0)[1]
        places, keys = tl.where(best, place, places), tl.where(best, _TAKEN, keys)
    return places


@triton.jit
def _in_best_groups(ranked, expert, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    group = expert // (EXPERTS // GROUPS)
    worth = tl.full(ranked.shape, 0.0, tl.float32)
    for each in range(GROUPS):
        own = tl.where(group == each, ranked, -INF)
        best, first = winner(own, expert, 0)
        worth = tl.where(group == each, best + tl.max(tl.where(expert == first, -INF, own)), worth)
    return _best(worth, expert < EXPERTS, group, TOP_GROUPS) < TOP_GROUPS


@triton.jit(do_not_specialize=["parts", "bound"])
def choose(
    items,
    count,
    product,
    parts,
    bound,
    shares,
    chosen,
    recent,
    choice_bias,
    share_scales,
    MOST_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
):
    """A program takes one token, and writes the expert and the share of each of its pairs."""
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    expert = tl.arange(0, BLOCK)
    inside = expert < EXPERTS
    logits = sum_parts(product, parts, bound, line, expert, inside, WIDTH, MOST_PARTS)
    if choice_bias is None:
        ranked = tl.where(inside, logits, -INF)
        scores = tl.exp(ranked - tl.max(ranked))
        total = tl.sum(scores)
    else:
        scores = sigmoid(logits)
        ranked = scores + tl.load(choice_bias + expert, mask=inside, other=0.0)
        total = 1 + 0 * tl.sum(logits)  # a NaN must show in the shares, whether or not its expert is chosen
    if GROUPS > 1:
        inside = _in_best_groups(ranked, expert, EXPERTS, GROUPS, TOP_GROUPS)
    places = _best(ranked, inside, expert, TOP_K)
    taken = places < TOP_K

    if RENORMALIZE:
        total = tl.sum(tl.where(taken, scores, 0.0)) + _LEAST_TOTAL + 0 * total
    scores /= total
    if share_scales is not None:
        scores *= tl.load(share_scales + expert, mask=inside, other=0.0)
    tl.store(shares + line * TOP_K + places, scores, mask=taken)
    tl.store(chosen + line * TOP_K + places, expert.to(tl.int16), mask=taken)
    if recent is not None:
        token = tl.load(items + line * Item.WIDTH + Item.SOURCE)
        tl.store(recent + token * TOP_K + places, expert.to(tl.int16), mask=taken)


@triton.jit
def _sweep(chosen, first, live):
    """Some pairs, and their experts. A dead pair's is beyond all others."""
    pairs = first + tl.arange(0, _SWEEP)
    experts = tl.load(chosen + pairs, mask=pairs < (live + 15) // 16 * 16)  # the host pads it, so that loads are wide
    return pairs, tl.where(pairs < live, experts.to(tl.int32), _BEYOND)


@triton.jit
def sort_pairs(chosen, count, table, pair_count, starts, TOP_K: tl.constexpr):
    """A program lists the pairs of one expert. It counts those of the experts before it, which saves a launch."""
    expert, live = tl.program_id(0), tl.load(count) * TOP_K
    earlier = tl.full((_SWEEP,), 0, tl.int32)
    for first in range(0, live, _SWEEP):
        _, experts = _sweep(chosen, first, live)
        earlier += (experts < expert).to(tl.int32)
    start = tl.sum(earlier)
    tl.store(starts + expert, start)
    for first in range(0, live, _SWEEP):
        pairs, experts = _sweep(chosen, first, live)
        own = (experts == expert).to(tl.int32)
        tl.store(table + start + tl.cumsum(own) - 1, pairs, mask=own != 0)
        start += tl.sum(own)
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, live)
        tl.store(pair_count, live)


@triton.jit(do_not_specialize=["bound"])
def grouped(
    x,
    x_scales,
    w,
    w_scales,
    bias,
    out,
    table,
    starts,
    shares,
    bound,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SHUFFLED: tl.constexpr,
    CACHE: tl.constexpr,
    XCDS: tl.constexpr,
):
    """`experts_down` with shares, else `experts_up`. Each expert's pairs fill their own row tiles, if it has any."""
    COLUMN_TILES: tl.constexpr = round_up(N, COLUMNS) // COLUMNS
    SIZE: tl.constexpr = round_up(N, STRIP) * round_up(K, elements(K_TILE_BYTES, w.dtype.element_ty))
    each = tl.arange(0, BLOCK)
    sizes = tl.load(starts + tl.minimum(each + 1, EXPERTS)) - tl.load(starts + tl.minimum(each, EXPERTS))
    tiles = (sizes + ROWS - 1) // ROWS
    row_tiles = tl.sum(tiles)
    if tl.program_id(0) >= row_tiles * COLUMN_TILES:
        return
    row_tile, tile, part = locate(row_tiles, COLUMN_TILES, 1, XCDS)
    # One sum counts the experts before this tile's own, in its low bits, and their tiles above.
    before = tl.sum(tl.where(tl.cumsum(tiles) <= row_tile, tiles * _BEYOND + 1, 0))
    expert = before % _BEYOND
    places = tl.load(starts + expert) + (row_tile - before // _BEYOND) * ROWS + tl.arange(0, ROWS)
    end = tl.load(starts + expert + 1)
    pairs = tl.load(table + tl.minimum(places, end - 1))

    w += expert.to(tl.int64) * SIZE
    if w_scales is not None:
        w_scales += expert * N
    if bias is not None:
        bias += expert * N
    lines = (pairs // TOP_K if shares is None else pairs).to(tl.int64)
    total = multiply(
        x,
        x_scales,
        w,
        w_scales,
        bias,
        lines,
        places < end,
        tile,
        part,
        N,
        K,
        BLOCKS,
        X_BLOCKS,
        1,
        COLUMNS,
        UNROLL,
        STAGES,
        SHUFFLED,
        CACHE,
    )
    if shares is not None:
        total *= tl.load(shares + pairs)[:, None]
        pairs = pairs % TOP_K * bound + pairs // TOP_K
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    inside = (places < end)[:, None] & (columns < N)[None, :]
    tl.store(out + pairs.to(tl.int64)[:, None] * N + columns[None, :], total.to(out.dtype.element_ty), mask=inside)
