# mypy: allow-untyped-defs
"""The kernels between the products. A program takes one token, and adds up the parts of the product before it.

No batch size reaches the compiler, so every batch runs the same code and sums in the same order.
"""

import math

import triton
import triton.language as tl

from fp8spec.kernels import tensors
from fp8spec.kernels.triton.columns import Item
from fp8spec.kernels.triton.gemm import K_TILE_BYTES, PIECE_BYTES, STRIP, elements, round_up
from fp8spec.kernels.triton.numerics import load_product, sigmoid, silu, store_input, sum_parts, unit_rms

_SILU, _GELU = tl.constexpr(int(tensors.Glu.SILU)), tl.constexpr(int(tensors.Glu.GELU))
_CLAMP, _CLAMPED_SLOPE = tl.constexpr(tensors.CLAMP), tl.constexpr(tensors.CLAMPED_SLOPE)
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))  # (1 + tanh(x)) / 2 is sigmoid(2x)


@triton.jit
def embed(table, out, items, count, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SHUFFLED: tl.constexpr):
    """The table is packed like any weight, because the head may share it."""
    PIECE: tl.constexpr = elements(PIECE_BYTES, table.dtype.element_ty)
    PADDED: tl.constexpr = round_up(WIDTH, elements(K_TILE_BYTES, table.dtype.element_ty))
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    token = tl.load(items + line * Item.WIDTH + Item.SOURCE).to(tl.int64)
    i = tl.arange(0, BLOCK)
    if SHUFFLED:
        source = table + token // STRIP * (STRIP * PADDED) + token % STRIP * PIECE
        source += i // PIECE * (STRIP * PIECE) + i % PIECE
    else:
        source = table + token * PADDED + i
    x = tl.load(source, mask=i < WIDTH).to(tl.float32) * scale
    tl.store(out + line.to(tl.int64) * WIDTH + i, x, mask=i < WIDTH)


@triton.jit(do_not_specialize=["parts", "bound"])
def norm(
    residual,
    norm_weight,
    eps,
    update_scale,
    items,
    count,
    product,
    parts,
    bound,
    out,
    mean,
    MOST_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    ROTATE: tl.constexpr,
    FINAL: tl.constexpr,
):
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    source = tl.load(items + line * Item.WIDTH + Item.SOURCE) if FINAL else line
    i = tl.arange(0, BLOCK)
    inside = i < WIDTH
    residual += source.to(tl.int64) * WIDTH
    x = tl.load(residual + i, mask=inside, other=0.0)
    if norm_weight is not None:
        weights = tl.load(norm_weight + i, mask=inside, other=0.0)
    if product is not None:
        x += load_product(product, parts, bound, source, i, inside, WIDTH, MOST_PARTS) * update_scale
        if not FINAL:
            tl.debug_barrier()  # several threads may read an element that one of them writes
            tl.store(residual + i, x, mask=inside)
    if norm_weight is not None:
        x = unit_rms(x, eps, WIDTH) * weights
    store_input(x, i, inside, line, out, mean, WIDTH, X_BLOCKS, ROTATE)


@triton.jit(do_not_specialize=["parts", "bound", "gate_parts", "gate_bound"])
def place(
    out,
    out_stride,
    source,
    norm_weight,
    eps,
    update_scale,
    items,
    count,
    product,
    parts,
    bound,
    gate_product,
    gate_parts,
    gate_bound,
    scale,
    MOST_PARTS: tl.constexpr,
    GATE_MOST_PARTS: tl.constexpr,
    GATES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    READ: tl.constexpr,
    WRITE: tl.constexpr,
):
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    taken = line if READ is None else tl.load(items + line * Item.WIDTH + READ)
    given = line if WRITE is None else tl.load(items + line * Item.WIDTH + WRITE)
    if gate_product is not None:
        logit = sum_parts(gate_product, gate_parts, gate_bound, taken, GATES - 1, line >= 0, GATES, GATE_MOST_PARTS)
        update_scale *= sigmoid(logit)
    i = tl.arange(0, BLOCK)
    inside = i < WIDTH
    x = tl.full((BLOCK,), 0.0, tl.float32)
    if source is not None:
        x = tl.load(source + taken.to(tl.int64) * WIDTH + i, mask=inside, other=0.0)
    if product is not None:
        x += load_product(product, parts, bound, taken, i, inside, WIDTH, MOST_PARTS) * update_scale
    if norm_weight is not None:
        x = unit_rms(x, eps, WIDTH) * tl.load(norm_weight + i, mask=inside, other=0.0)
    tl.debug_barrier()  # `out` may be `source`
    tl.store(out + given.to(tl.int64) * out_stride + i, x * scale, mask=inside)


@triton.jit(do_not_specialize=["parts", "bound"])
def fold(out, product, parts, bound, MOST_PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A product's value, padding included."""
    line, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = load_product(product, parts, bound, line, i, i < WIDTH, WIDTH, MOST_PARTS)
    tl.store(out + line.to(tl.int64) * WIDTH + i, x.to(tl.bfloat16), mask=i < WIDTH)


@triton.jit(do_not_specialize=["parts", "bound"])
def gate(
    count,
    product,
    parts,
    bound,
    out,
    mean,
    MOST_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    ROTATE: tl.constexpr,
    KIND: tl.constexpr,
):
    line = tl.program_id(0)
    if line >= tl.load(count):
        return
    i = tl.arange(0, BLOCK)
    inside = i < WIDTH
    x = load_product(product, parts, bound, line, i, inside, 2 * WIDTH, MOST_PARTS)
    up = load_product(product + WIDTH, parts, bound, line, i, inside, 2 * WIDTH, MOST_PARTS)
    if KIND == _SILU:
        x = silu(x) * up
    elif KIND == _GELU:
        x = x * sigmoid((x + 0.044715 * x * x * x) * _GELU_SLOPE) * up
    else:  # a minimum would hide NaN
        x = tl.where(x > _CLAMP, _CLAMP, x)
        x = x * sigmoid(x * _CLAMPED_SLOPE) * (tl.clamp(up, -_CLAMP, _CLAMP, propagate_nan=tl.PropagateNan.ALL) + 1)
    store_input(x, i, inside, line, out, mean, WIDTH, X_BLOCKS, ROTATE)
