# mypy: allow-untyped-defs
"""RoPE, and the writing of the KV cache. A program takes one token, or some of its heads."""

import triton
import triton.language as tl

from fp8spec.kernels.triton.columns import Item, Slot
from fp8spec.kernels.triton.numerics import INF, fp8_limit, hadamard, load_product, to_fp8


@triton.jit(do_not_specialize=["parts", "bound"])
def mean_squares(
    out,
    count,
    product,
    parts,
    bound,
    MOST_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    Q: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    i = tl.arange(0, BLOCK)
    x = load_product(product, parts, bound, line, i, i < Q + K, WIDTH, MOST_PARTS)
    tl.store(out + 2 * line, tl.sum(tl.where(i < Q, x * x, 0.0)) / Q)
    tl.store(out + 2 * line + 1, tl.sum(tl.where(i < Q, 0.0, x * x)) / K)


@triton.jit(do_not_specialize=["parts", "bound"])
def rope(
    items,
    count,
    product,
    parts,
    bound,
    q,
    k_cache,
    v_cache,
    pages,
    pages_stride,
    slots,
    rotary,
    q_norm_weight,
    k_norm_weight,
    key_balance,
    squares,
    eps,
    k_scale,
    v_scale,
    MOST_PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    DRAFT: tl.constexpr,
    WIDTH: tl.constexpr,
    V_NORM: tl.constexpr,
    RANKS: tl.constexpr,
):
    """A program takes BLOCK heads of one token, whether they are of Q, K or V. `squares` has a part for each rank."""
    HALF: tl.constexpr = D // 2
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    slot = tl.load(items + line * Item.WIDTH + Item.SLOT)
    position = tl.load(items + line * Item.WIDTH + Item.POSITION)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    i = tl.arange(0, HALF)[None, :]
    inside, is_q, is_v = head < HEADS + 2 * KV_HEADS, head < HEADS, head >= HEADS + KV_HEADS
    a = load_product(product, parts, bound, line, head * D + i, inside, WIDTH, MOST_PARTS)
    b = load_product(product, parts, bound, line, head * D + HALF + i, inside, WIDTH, MOST_PARTS)

    x, y = a, b
    if V_NORM or (q_norm_weight is not None and squares is None):
        factor = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / D + eps)
    if V_NORM:
        a, b = a * factor, b * factor
    if q_norm_weight is not None:
        q_gains, k_gains = q_norm_weight + i, k_norm_weight + i
        if squares is not None:
            total = tl.full((BLOCK, 1), 0.0, tl.float32)
            for rank in tl.static_range(RANKS):
                total += tl.load(squares + 2 * (rank * bound + line) + tl.where(is_q, 0, 1))
            factor = tl.rsqrt(total / RANKS + eps)
            q_gains += tl.minimum(head, HEADS - 1) * D
            k_gains += tl.minimum(tl.maximum(head - HEADS, 0), KV_HEADS - 1) * D
        x = x * factor * tl.where(is_q, tl.load(q_gains), tl.load(k_gains))
        y = y * factor * tl.where(is_q, tl.load(q_gains + HALF), tl.load(k_gains + HALF))
    cos, sin = tl.load(rotary + position * D + i), tl.load(rotary + position * D + HALF + i)
    x, y = x * cos - y * sin, y * cos + x * sin
    if key_balance is not None:
        factors = key_balance + tl.where(is_q, head // (HEADS // KV_HEADS), (head - HEADS) % KV_HEADS) * D + i
        x, y = _balance(x, tl.load(factors), is_q), _balance(y, tl.load(factors + HALF), is_q)
        x, y = hadamard(tl.join(x, y).permute(0, 2, 1)).permute(0, 2, 1).split()
    a, b = tl.where(is_v, a, x), tl.where(is_v, b, y)
    q += line.to(tl.int64) * (HEADS * D)
    tl.store(q + head * D + i, a.to(tl.bfloat16), mask=is_q)
    tl.store(q + head * D + HALF + i, b.to(tl.bfloat16), mask=is_q)
    if (tl.program_id(1) + 1) * BLOCK <= HEADS:
        return

    scale, cached = tl.where(is_v, v_scale, k_scale), inside & ~is_q
    a, b = for_cache(a, b, scale, cached, slots + slot * Slot.WIDTH, k_cache.dtype.element_ty, DRAFT)
    page = tl.load(pages + slot * pages_stride + position // PAGE)
    start = page.to(tl.int64) * (KV_HEADS * PAGE * D) + position % PAGE * D
    keys = k_cache + start + ((head - HEADS) * (PAGE * D) + i)
    values = v_cache + start + ((head - HEADS - KV_HEADS) * (PAGE * D) + i)
    tl.store(keys, a, mask=cached & ~is_v)
    tl.store(keys + HALF, b, mask=cached & ~is_v)
    tl.store(values, a, mask=cached & is_v)
    tl.store(values + HALF, b, mask=cached & is_v)


@triton.jit
def for_cache(a, b, scale, cached, counters, dtype: tl.constexpr, DRAFT: tl.constexpr):
    """Scale and round two halves. Among those that are `cached`, the target's faults and clipped values are counted."""
    a, b = tl.div_rn(a, scale), tl.div_rn(b, scale)
    if not DRAFT:
        _tally(counters + Slot.FAULTS, cached & ~(tl.abs(a) < INF), cached & ~(tl.abs(b) < INF))
        if dtype.is_fp8():
            limit: tl.constexpr = fp8_limit(dtype)
            _tally(counters + Slot.CLIPPED, cached & (tl.abs(a) > limit), cached & (tl.abs(b) > limit))
    if dtype.is_fp8():
        a, b = to_fp8(a, dtype), to_fp8(b, dtype)
    else:
        a, b = a.to(dtype), b.to(dtype)
    return a, b


@triton.jit
def _balance(x, factors, is_q):
    """Q loses what K gains, so their product stays."""
    return tl.where(is_q, tl.div_rn(x, factors), x * factors)


@triton.jit
def _tally(counter, a, b):
    """Many tokens share a slot's counter. Whole numbers add up alike in any order."""
    found = tl.sum(a.to(tl.int32) + b.to(tl.int32))
    if found > 0:
        tl.atomic_add(counter, found, sem="relaxed")
