# mypy: allow-untyped-defs
"""Arithmetic that several kernels share, and must do alike."""

import math

import triton
import triton.language as tl

from fp8spec.kernels import formats

INF = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))
NO_TOKEN = tl.constexpr(2**31 - 1)  # loses every tie
_FN_LIMIT = tl.constexpr(formats.E4M3FN.limit)
_FNUZ_LIMIT = tl.constexpr(formats.E4M3FNUZ.limit)
SCALE_BLOCK = tl.constexpr(formats.BLOCK)
_MIN_SCALE = tl.constexpr(formats.MIN_SCALE)
_INT8_LIMIT = tl.constexpr(formats.INT8_LIMIT)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # the float32 numbers near this are exactly the whole ones
_ROTATION_STAGES = tl.constexpr(formats.ROTATION.bit_length() - 1)
_ROTATION_SCALE = tl.constexpr(formats.ROTATION**-0.5)


@triton.constexpr_function
def fp8_limit(dtype):
    return _FNUZ_LIMIT.value if dtype == tl.float8e4b8 else _FN_LIMIT.value


@triton.jit
def to_fp8(x, dtype: tl.constexpr):
    return tl.clamp(x, -fp8_limit(dtype), fp8_limit(dtype), propagate_nan=tl.PropagateNan.ALL).to(dtype)


@triton.jit
def cut_to_bf16(x):
    """For values of FP8: BF16 has bits to spare, so nothing needs rounding."""
    return (x.to(tl.float32).to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def widen(x, dtype: tl.constexpr):
    """As `x.to(dtype)`. Bytes stand for e4m3fn on a GPU that has no instruction for it. Their NaN becomes 480.

    Shifted into a float16, a byte is worth 1/256 of its value. Scaling that back leaves no subnormal, which gfx90a's
    matrix instructions would flush to zero.
    """
    if x.dtype == tl.uint8:
        bits = (x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000  # the exponent's top bit got the sign
        x = bits.to(tl.int16).to(tl.float16, bitcast=True) * 256
        if dtype == tl.bfloat16:
            x = cut_to_bf16(x)
    return x.to(dtype)


@triton.jit
def to_int8(x):
    """The addition rounds halves to even, and leaves the result in the low bits. NaN gives any value."""
    return (tl.clamp(x, -_INT8_LIMIT, _INT8_LIMIT) + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def largest_magnitude(x, axis: tl.constexpr):
    """Compares the bits, because a float maximum would hide NaN."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis).to(tl.float32, bitcast=True)


@triton.jit
def divide(x, scale):
    """`x / scale` for a scale that many values share: its reciprocal, and one correction (Markstein's).

    A quotient beyond float32's range gives NaN.
    """
    inverse = tl.div_rn(1.0, scale)
    guess = x * inverse
    return tl.fma(tl.fma(guess, -scale, x), inverse, guess)


@triton.jit
def dynamic_scale(peak, dtype: tl.constexpr):
    limit: tl.constexpr = _INT8_LIMIT if dtype == tl.int8 else fp8_limit(dtype)
    least: tl.constexpr = _MIN_SCALE if dtype == tl.int8 else _MIN_SCALE * _FN_LIMIT / limit
    scale = tl.div_rn(peak, limit)
    return tl.where(scale < least, least, scale)


@triton.jit
def hadamard(x):
    """Twin of `formats.hadamard`, as butterflies. Each sum has two terms, so the compiler has no order to choose."""
    for stage in tl.static_range(_ROTATION_STAGES):
        x = _butterflies(x, 1 << stage)
    return x * _ROTATION_SCALE


@triton.jit
def _butterflies(x, DISTANCE: tl.constexpr):
    """Turn each two features that are DISTANCE apart into their sum and their difference."""
    pairs = x.reshape(x.numel // (2 * DISTANCE), 2, DISTANCE)
    # Unlike `tl.split`, this leaves each value in its lane, so nothing goes through LDS.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (bits ^ tl.xor_sum(bits, 1, keep_dims=True)).to(tl.float32, bitcast=True)
    is_first = tl.arange(0, 2)[None, :, None] == 0
    return (partners + tl.where(is_first, pairs, -pairs)).reshape(x.shape)


@triton.jit
def store_input(x, offsets, inside, line, out, mean, WIDTH: tl.constexpr, X_BLOCKS: tl.constexpr, ROTATE: tl.constexpr):
    """Centre, rotate and round one line of `Activations`, which `out` gives as (values, scales, static scale).

    `x` holds the features in order, in any shape, and must be zero outside the line. `mean` may be None. X_BLOCKS is 0,
    or the number of block scales in a line.
    """
    dtype: tl.constexpr = out[0].dtype.element_ty
    if mean is not None:
        x -= tl.load(mean + offsets, mask=inside, other=0.0)
    if ROTATE:
        x = hadamard(x)
    if out[1] is None:
        values = x.to(dtype)
    elif X_BLOCKS:
        SIZE: tl.constexpr = SCALE_BLOCK if x.numel > SCALE_BLOCK else x.numel
        blocks = x.reshape(x.numel // SIZE, SIZE)
        scales = dynamic_scale(largest_magnitude(blocks, 1), dtype)
        block = tl.arange(0, x.numel // SIZE)
        tl.store(out[1] + line.to(tl.int64) * X_BLOCKS + block, scales, mask=block < X_BLOCKS)
        values = to_fp8(divide(blocks, scales[:, None]), dtype).reshape(x.shape)
    else:
        peak = largest_magnitude(x, None)
        scale = dynamic_scale(peak, dtype) if out[2] is None else peak * 0.0 + out[2]
        tl.store(out[1] + line, scale)
        steps = divide(x, scale)
        values = to_int8(steps) if dtype == tl.int8 else to_fp8(steps, dtype)
    tl.store(out[0] + line.to(tl.int64) * WIDTH + offsets, values, mask=inside)


@triton.jit
def sum_parts(product, parts, bound, line, offsets, inside, WIDTH: tl.constexpr, MOST_PARTS: tl.constexpr):
    """One line of a gating product's value. Absent parts are masked, so that all the loads are in flight at once."""
    start = product + line.to(tl.int64) * WIDTH
    total = tl.load(start + offsets, mask=inside, other=0.0).to(tl.float32)
    for part in tl.static_range(1, MOST_PARTS):
        start += bound.to(tl.int64) * WIDTH
        total += tl.load(start + offsets, mask=tl.where(part < parts, inside, False), other=0.0).to(tl.float32)
    return total


@triton.jit
def load_product(product, parts, bound, line, offsets, inside, WIDTH: tl.constexpr, MOST_PARTS: tl.constexpr):
    """The same of any other product, which is rounded."""
    return sum_parts(product, parts, bound, line, offsets, inside, WIDTH, MOST_PARTS).to(tl.bfloat16).to(tl.float32)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def silu(x):
    return x / (1 + tl.exp(-x))


@triton.jit
def unit_rms(x, eps, WIDTH: tl.constexpr):
    """Along the last axis, which holds zeros beyond WIDTH."""
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def uniform(seed_low, seed_high, token, position, stream):
    """Twin of `reference.sampling.uniform`."""
    word, _, _, _ = tl.philox_impl(
        tl.cast(token, tl.uint32),
        position.to(tl.uint32),
        tl.cast(stream, tl.uint32),
        tl.cast(0, tl.uint32),
        seed_low.to(tl.uint32),
        seed_high.to(tl.uint32),
    )
    return tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def perturb(scores, temperature, u):
    """Scores whose largest is a draw from softmax(scores / temperature). Scaling the noise instead cannot overflow."""
    # Small u decides the draw, and 1 - u would lose its digits. Below 1/16 the series is good to 1e-8.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return scores - temperature * tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def winner(scores, tokens, axis: tl.constexpr):
    """The best score along the last axis, and the lowest token that has it."""
    best = tl.max(scores, axis, keep_dims=True)
    return tl.max(best, axis), tl.min(tl.where(scores == best, tokens, NO_TOKEN), axis)
