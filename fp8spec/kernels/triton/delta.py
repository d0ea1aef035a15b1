# mypy: allow-untyped-defs
"""The gated delta net. `DeltaRule` says what it remembers.

Only `recur` writes the states, and only `remember`, which follows it, the rest. So no program reads what another of the
same launch writes.
"""

import triton
import triton.language as tl

from fp8spec.kernels import tensors
from fp8spec.kernels.reference.delta import UNIT_EPS
from fp8spec.kernels.triton.columns import Item, Slot, Span
from fp8spec.kernels.triton.numerics import load_product, sigmoid, silu, store_input, sum_parts, unit_rms

D = tl.constexpr(tensors.DELTA_HEAD)
_TAPS = tl.constexpr(tensors.TAPS)
_PENDING = tl.constexpr(tensors.PENDING)
_RECENT = tl.constexpr(tensors.RECENT)
_UNIT_EPS = tl.constexpr(UNIT_EPS)
_Q_SCALE = tl.constexpr(tensors.DELTA_HEAD**-0.5)


@triton.jit(do_not_specialize=["parts", "bound", "gate_parts", "gate_bound"])
def convolve(
    items,
    count,
    spans,
    product,
    parts,
    bound,
    gate_product,
    gate_parts,
    gate_bound,
    taps,
    rates,
    time_bias,
    recent,
    lines,
    MOST_PARTS: tl.constexpr,
    GATE_MOST_PARTS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    LINE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes BLOCK heads of one token, whether they are of q, k or v."""
    HEADS: tl.constexpr = 2 * KEY_HEADS + VALUE_HEADS
    CHANNELS: tl.constexpr = HEADS * D
    WIDTH: tl.constexpr = CHANNELS + VALUE_HEADS * D
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    item = items + line * Item.WIDTH
    position = tl.load(item + Item.POSITION)
    first = tl.load(spans + tl.load(item + Item.ROW) * Span.WIDTH + Span.FIRST)
    recent += tl.load(item + Item.SLOT).to(tl.int64) * (_RECENT * CHANNELS)
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head = heads[:, None]
    channel = head * D + tl.arange(0, D)[None, :]
    x = tl.full((BLOCK, D), 0.0, tl.float32)
    for tap in tl.static_range(_TAPS):
        earlier = position - (_TAPS - 1 - tap)
        in_pass = head < tl.where(earlier >= first, HEADS, 0)
        in_memory = head < tl.where((earlier >= 0) & (earlier < first), HEADS, 0)
        value = load_product(product, parts, bound, line - (_TAPS - 1 - tap), channel, in_pass, WIDTH, MOST_PARTS)
        value += tl.load(recent + earlier % _RECENT * CHANNELS + channel, mask=in_memory, other=0.0).to(tl.float32)
        x += value * tl.load(taps + tap * CHANNELS + channel, mask=head < HEADS, other=0.0)
    x = silu(x)
    factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _UNIT_EPS) * tl.where(head < KEY_HEADS, _Q_SCALE, 1.0)
    lines += line.to(tl.int64) * LINE
    tl.store(lines + channel, tl.where(head < 2 * KEY_HEADS, x * factor, x), mask=head < HEADS)

    own = heads - 2 * KEY_HEADS
    is_v = (own >= 0) & (own < VALUE_HEADS)
    GATES: tl.constexpr = 2 * VALUE_HEADS
    b = sum_parts(gate_product, gate_parts, gate_bound, line, own, is_v, GATES, GATE_MOST_PARTS)
    a = sum_parts(gate_product, gate_parts, gate_bound, line, own + VALUE_HEADS, is_v, GATES, GATE_MOST_PARTS)
    a += tl.load(time_bias + own, mask=is_v, other=0.0)
    softplus = tl.where(a < 20, tl.log(1 + tl.exp(a)), a)
    decay = tl.exp(-tl.load(rates + own, mask=is_v, other=0.0) * softplus)
    tl.store(lines + CHANNELS + own, sigmoid(b), mask=is_v)
    tl.store(lines + CHANNELS + VALUE_HEADS + own, decay, mask=is_v)


@triton.jit
def _read_line(
    sources, position, head, columns, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, LINE: tl.constexpr
):
    """One head's q, k, v, beta and decay. A position before the pass's first is that of an accepted draft."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * D
    pending, lines, first = sources
    if position < first:  # noqa: SIM108 (Triton's conditional expression takes no pointers)
        line = pending + position % _PENDING * LINE
    else:
        line = lines + (position - first).to(tl.int64) * LINE
    q = line + head // (VALUE_HEADS // KEY_HEADS) * D + tl.arange(0, D)[:, None]
    v = tl.load(line + (2 * KEY_HEADS + head) * D + columns)
    gates = line + CHANNELS + head
    return tl.load(q), tl.load(q + KEY_HEADS * D), v, tl.load(gates), tl.load(gates + VALUE_HEADS)


@triton.jit
def recur(
    spans,
    slots,
    lines,
    states,
    held,
    pending,
    out,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    LINE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program takes COLUMNS value features of one head of one row. Replayed and new tokens run the same code."""
    span = spans + tl.program_id(1) * Span.WIDTH
    if tl.load(span + Span.COUNT) == 0:
        return
    slot, first = tl.load(span + Span.SLOT), tl.load(span + Span.FIRST)
    start, end = tl.load(span + Span.START).to(tl.int64), first + tl.load(span + Span.COUNT)
    certain = tl.minimum(tl.load(slots + slot * Slot.WIDTH + Slot.LENGTH), end)
    begin = tl.minimum(tl.load(held + slot), first)
    head = tl.program_id(0) // (D // COLUMNS)
    columns = tl.program_id(0) % (D // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    states += (slot.to(tl.int64) * VALUE_HEADS + head) * (D * D)
    entries = tl.arange(0, D)[:, None] * D + columns
    memory = tl.load(states + entries, mask=first > 0, other=0.0)
    sources = pending + slot.to(tl.int64) * (_PENDING * LINE), lines + start * LINE, first
    q, k, v, beta, decay = _read_line(sources, begin, head, columns, KEY_HEADS, VALUE_HEADS, LINE)
    for position in range(begin, end):
        ahead = _read_line(sources, tl.minimum(position + 1, end - 1), head, columns, KEY_HEADS, VALUE_HEADS, LINE)
        memory *= decay
        memory = tl.fma(k, beta * (v - tl.sum(memory * k, 0, keep_dims=True)), memory)
        read = tl.sum(memory * q, 0, keep_dims=True)
        tl.store(out + ((start + position - first) * VALUE_HEADS + head) * D + columns, read, mask=position >= first)
        if position == certain - 1:
            tl.store(states + entries, memory)
        q, k, v, beta, decay = ahead


@triton.jit(do_not_specialize=["parts", "bound"])
def remember(
    items,
    count,
    spans,
    slots,
    product,
    parts,
    bound,
    lines,
    held,
    pending,
    recent,
    MOST_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    LINE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes BLOCK values of one token, if that is among its row's last."""
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    item = items + line * Item.WIDTH
    slot, position = tl.load(item + Item.SLOT), tl.load(item + Item.POSITION)
    span = spans + tl.load(item + Item.ROW) * Span.WIDTH
    end = tl.load(span + Span.FIRST) + tl.load(span + Span.COUNT)
    if position < end - _RECENT:
        return
    length = tl.load(slots + slot * Slot.WIDTH + Slot.LENGTH)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inputs = load_product(product, parts, bound, line, i, i < CHANNELS, WIDTH, MOST_PARTS).to(tl.bfloat16)
    tl.store(recent + (slot.to(tl.int64) * _RECENT + position % _RECENT) * CHANNELS + i, inputs, mask=i < CHANNELS)
    if position >= length:
        values = tl.load(lines + line.to(tl.int64) * LINE + i, mask=i < LINE)
        tl.store(pending + (slot.to(tl.int64) * _PENDING + position % _PENDING) * LINE + i, values, mask=i < LINE)
    if (position == end - 1) & (tl.program_id(1) == 0):
        tl.store(held + slot, tl.minimum(length, end))


@triton.jit(do_not_specialize=["parts", "bound"])
def gated_norm(
    count,
    x,
    product,
    parts,
    bound,
    norm_weight,
    eps,
    out,
    mean,
    MOST_PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    ROTATE: tl.constexpr,
):
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    head, i = tl.arange(0, BLOCK)[:, None], tl.arange(0, D)[None, :]
    offsets, inside = head * D + i, head < HEADS
    read = tl.load(x + line.to(tl.int64) * (HEADS * D) + offsets, mask=inside, other=0.0)
    z = load_product(product + CHANNELS, parts, bound, line, offsets, inside, CHANNELS + HEADS * D, MOST_PARTS)
    gated = unit_rms(read, eps, D) * tl.load(norm_weight + i) * silu(z)
    store_input(gated, offsets, inside, line, out, mean, HEADS * D, X_BLOCKS, ROTATE)
