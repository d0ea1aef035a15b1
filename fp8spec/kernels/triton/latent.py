# mypy: allow-untyped-defs
"""What latent attention does before and after `attend`."""

import triton
import triton.language as tl

from fp8spec.kernels.triton.cache import for_cache
from fp8spec.kernels.triton.columns import Item, Slot
from fp8spec.kernels.triton.gemm import K_TILE_BYTES, STRIP, elements, multiply, round_up
from fp8spec.kernels.triton.numerics import load_product, store_input, unit_rms


@triton.jit(do_not_specialize=["parts", "bound"])
def split_latents(
    items,
    count,
    product,
    parts,
    bound,
    cache,
    pages,
    pages_stride,
    slots,
    rotary,
    q_norm_weight,
    k_norm_weight,
    eps,
    k_scale,
    v_scale,
    out,
    mean,
    MOST_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    ROTATE: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    PAGE: tl.constexpr,
    DRAFT: tl.constexpr,
):
    """A line of the product has the query's latent of WIDTH, a latent of D, and a rotary key of R."""
    LINE: tl.constexpr = WIDTH + D + R
    dtype: tl.constexpr = cache.dtype.element_ty
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    i = tl.arange(0, BLOCK)
    query = unit_rms(load_product(product, parts, bound, line, i, i < WIDTH, LINE, MOST_PARTS), eps, WIDTH)
    query *= tl.load(q_norm_weight + i, mask=i < WIDTH, other=0.0)
    store_input(query, i, i < WIDTH, line, out, mean, WIDTH, X_BLOCKS, ROTATE)

    slot = tl.load(items + line * Item.WIDTH + Item.SLOT)
    position = tl.load(items + line * Item.WIDTH + Item.POSITION)
    page = tl.load(pages + slot * pages_stride + position // PAGE)
    cache += (page.to(tl.int64) * PAGE + position % PAGE) * (D + R)
    counters = slots + slot * Slot.WIDTH

    d = tl.arange(0, D // 2)
    a = load_product(product + WIDTH, parts, bound, line, d, d < D, LINE, MOST_PARTS)
    b = load_product(product + (WIDTH + D // 2), parts, bound, line, d, d < D, LINE, MOST_PARTS)
    factor = tl.rsqrt(tl.sum(a * a + b * b) / D + eps)
    a, b = a * factor * tl.load(k_norm_weight + d), b * factor * tl.load(k_norm_weight + D // 2 + d)
    a, b = for_cache(a, b, v_scale, d < D, counters, dtype, DRAFT)
    tl.store(cache + d, a)
    tl.store(cache + D // 2 + d, b)

    r = tl.arange(0, R // 2)
    x = load_product(product + (WIDTH + D), parts, bound, line, r, r < R, LINE, MOST_PARTS)
    y = load_product(product + (WIDTH + D + R // 2), parts, bound, line, r, r < R, LINE, MOST_PARTS)
    cos, sin = tl.load(rotary + position * R + r), tl.load(rotary + position * R + R // 2 + r)
    x, y = for_cache(x * cos - y * sin, y * cos + x * sin, k_scale, r < R, counters, dtype, DRAFT)
    tl.store(cache + D + r, x)
    tl.store(cache + D + R // 2 + r, y)


@triton.jit(do_not_specialize=["parts", "bound"])
def rotate_queries(
    items,
    count,
    product,
    parts,
    bound,
    q,
    rotary,
    ratio,
    MOST_PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    PLAIN_BLOCK: tl.constexpr,
    R: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes BLOCK heads of one token. Each has PLAIN features, and then R that are rotated."""
    WIDTH: tl.constexpr = HEADS * (PLAIN + R)
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    position = tl.load(items + line * Item.WIDTH + Item.POSITION)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    q += line.to(tl.int64) * WIDTH
    i = tl.arange(0, PLAIN_BLOCK)[None, :]
    plain, inside = head * (PLAIN + R) + i, (head < HEADS) & (i < PLAIN)
    values = load_product(product, parts, bound, line, plain, inside, WIDTH, MOST_PARTS)
    tl.store(q + plain, values.to(tl.bfloat16), mask=inside)

    r = tl.arange(0, R // 2)[None, :]
    turned = head * (PLAIN + R) + PLAIN + r
    x = load_product(product, parts, bound, line, turned, head < HEADS, WIDTH, MOST_PARTS)
    y = load_product(product, parts, bound, line, turned + R // 2, head < HEADS, WIDTH, MOST_PARTS)
    cos, sin = tl.load(rotary + position * R + r), tl.load(rotary + position * R + R // 2 + r)
    tl.store(q + turned, ((x * cos - y * sin) * ratio).to(tl.bfloat16), mask=head < HEADS)
    tl.store(q + turned + R // 2, ((y * cos + x * sin) * ratio).to(tl.bfloat16), mask=head < HEADS)


@triton.jit
def by_head(
    x,
    w,
    out,
    count,
    N: tl.constexpr,
    K: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    CACHE: tl.constexpr,
):
    """A program takes a tile of one head's product."""
    COLUMN_TILES: tl.constexpr = round_up(N, COLUMNS) // COLUMNS
    SIZE: tl.constexpr = round_up(N, STRIP) * round_up(K, elements(K_TILE_BYTES, w.dtype.element_ty))
    first, tile, head = tl.program_id(0) // COLUMN_TILES * ROWS, tl.program_id(0) % COLUMN_TILES, tl.program_id(1)
    left = tl.load(count) - first
    if left <= 0:
        return
    rows = tl.arange(0, ROWS)
    start = first.to(tl.int64) * HEADS + head
    x, w, lines = x + start * K, w + head.to(tl.int64) * SIZE, tl.minimum(rows, left - 1) * HEADS
    total = multiply(
        x, None, w, None, None, lines, rows < left, tile, 0, N, K, 0, 0, 1, COLUMNS, 1, None, SHUFFLED, CACHE
    )
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < left)[:, None] & (columns < N)
    tl.store(out + start * N + (rows[:, None] * (HEADS * N) + columns), total.to(out.dtype.element_ty), mask=inside)
