# mypy: allow-untyped-defs
"""The LM head. Its epilogue draws a token from each tile of the vocabulary, so plain rows write no logits."""

import triton
import triton.language as tl

from fp8spec.kernels.triton.columns import Fault, Item, Noise, Row, Sampling, Slot
from fp8spec.kernels.triton.gemm import locate, multiply, round_up
from fp8spec.kernels.triton.numerics import INF, LOG2_E, NO_TOKEN, load_product, perturb, sigmoid, uniform, winner

COLUMNS = tl.constexpr(128)  # tokens in a tile
_UNIT = tl.constexpr(2.0**23)  # a tile's mass is summed in whole numbers, where order cannot matter


@triton.jit(do_not_specialize=["parts", "bound"])
def head(
    x,
    x_scales,
    w,
    w_scales,
    bias,
    items,
    count,
    slots,
    sampling_options,
    logits,
    tile_scores,
    tile_tokens,
    tile_peaks,
    tile_masses,
    first,
    token_ids,
    step_rows,
    product,
    parts,
    bound,
    MOST_PARTS: tl.constexpr,
    VOCAB: tl.constexpr,
    CAP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SHUFFLED: tl.constexpr,
    CACHE: tl.constexpr,
    XCDS: tl.constexpr,
):
    """`logits` is None unless a row may need them. Peaks and masses are for `select`, and a draft's confidence.

    The N outputs are the tokens from `first` on, of VOCAB in all, or else `token_ids`. `product` is a block's logits.
    """
    TILES: tl.constexpr = round_up(N, COLUMNS) // COLUMNS
    live = tl.load(count)
    row_tiles = (live + ROWS - 1) // ROWS
    if tl.program_id(0) >= row_tiles * TILES:
        return
    row_tile, tile, part = locate(row_tiles, TILES, 1, XCDS)
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    lines, inside = tl.minimum(rows, live - 1), rows < live
    raw = multiply(
        x,
        x_scales,
        w,
        w_scales,
        bias,
        lines,
        inside,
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

    if CAP > 0:  # a logit that is not finite must stay so
        raw = (2 * sigmoid(raw * (2 / CAP)) - 1) * CAP + 0 * raw
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tokens = first + columns
    if token_ids is not None:
        tokens = tl.load(token_ids + columns, mask=columns < N, other=NO_TOKEN)
    if product is not None:
        row = step_rows + tl.load(items + lines * Item.WIDTH + Item.ROW) * Row.WIDTH
        raw += load_product(product, parts, bound, next_line(row)[:, None], columns, columns < N, N + 1, MOST_PARTS)
    slot = tl.load(items + lines * Item.WIDTH + Item.SLOT)
    temperature = tl.load(sampling_options + slot * Sampling.WIDTH + Sampling.TEMPERATURE)
    if logits is not None:
        needs_logits = tl.load(slots + slot * Slot.WIDTH + Slot.NEEDS_LOGITS) != 0
        wanted = (inside & needs_logits)[:, None] & (columns < N)
        tl.store(logits + rows[:, None].to(tl.int64) * VOCAB + tokens, raw, mask=wanted)
    scores = _scores(raw, columns < N)
    place = rows * TILES + tile
    if tile_masses is not None:
        _keep_tiles(scores, temperature[:, None], tile_peaks + place, tile_masses + place, inside)
    if logits is not None:
        temperature = tl.where(needs_logits, 0.0, temperature)  # `select` draws for these
    if tl.max(temperature) > 0:
        seed_low = tl.load(slots + slot * Slot.WIDTH + Slot.SEED_LOW)[:, None]
        seed_high = tl.load(slots + slot * Slot.WIDTH + Slot.SEED_HIGH)[:, None]
        position = tl.load(items + lines * Item.WIDTH + Item.POSITION)[:, None] + 1
        scores = perturb(scores, temperature[:, None], uniform(seed_low, seed_high, tokens, position, Noise.SHARED))
    best, token = winner(scores, tokens, 1)
    tl.store(tile_scores + place, best, mask=inside)
    tl.store(tile_tokens + place, tl.where(best < INF, token, -Fault.NOT_FINITE), mask=inside)


@triton.jit
def _scores(raw, present):
    """A logit that is not finite becomes the one score that beats all others."""
    return tl.where(present, tl.where(tl.abs(raw) < INF, raw, INF), -INF)


@triton.jit
def _keep_tiles(scores, temperature, peaks, masses, inside):
    """Store the largest score of each line, and the line's probability as a multiple of that score's."""
    rate, peak = LOG2_E / tl.where(temperature > 0, temperature, 1.0), tl.max(scores, 1)
    weights = tl.where(scores < INF, tl.exp2((scores - peak[:, None]) * rate), 0.0)
    tl.store(peaks, peak, mask=inside)
    tl.store(masses, tl.sum((weights * _UNIT + 0.5).to(tl.int32), 1) / _UNIT, mask=inside)


@triton.jit
def summarize(logits, items, count, sampling_options, tile_peaks, tile_masses, N: tl.constexpr, BLOCK: tl.constexpr):
    """The peaks and masses that `head` keeps, from the logits that ranks have gathered. A program takes BLOCK tiles."""
    TILES: tl.constexpr = round_up(N, COLUMNS) // COLUMNS
    sample = tl.program_id(0)
    if sample >= tl.load(count):
        return
    tile = tl.minimum(tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), TILES - 1)
    columns = tile[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    raw = tl.load(logits + sample.to(tl.int64) * N + columns, mask=columns < N, other=0.0)
    slot = tl.load(items + sample * Item.WIDTH + Item.SLOT)
    temperature = tl.load(sampling_options + slot * Sampling.WIDTH + Sampling.TEMPERATURE)
    place, inside = sample * TILES + tile, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK) < TILES
    _keep_tiles(_scores(raw, columns < N), temperature, tile_peaks + place, tile_masses + place, inside)


@triton.jit
def next_line(row):
    """That of the row's next draft, in a block's logits."""
    return tl.load(row + Row.SAMPLE_START) + tl.load(row + Row.PROPOSED)


@triton.jit
def drawn_tokens(tile_scores, tile_tokens, samples, present, TILES: tl.constexpr, BLOCK: tl.constexpr):
    """The token, or minus a fault, of each of some samples."""
    AT_ONCE: tl.constexpr = BLOCK if BLOCK <= 1024 else 512  # a whole run's tiles would spill
    tile = tl.arange(0, AT_ONCE)[None, :]
    place, inside = samples[:, None] * TILES + tile, present[:, None] & (tile < TILES)
    scores = tl.load(tile_scores + place, mask=inside, other=-INF)
    tokens = tl.load(tile_tokens + place, mask=inside, other=NO_TOKEN)
    for start in range(AT_ONCE, TILES, AT_ONCE):
        inside = present[:, None] & (start + tile < TILES)
        score = tl.load(tile_scores + place + start, mask=inside, other=-INF)
        token = tl.load(tile_tokens + place + start, mask=inside, other=NO_TOKEN)
        better = (score > scores) | ((score == scores) & (token < tokens))
        scores, tokens = tl.where(better, score, scores), tl.where(better, token, tokens)
    _, tokens = winner(scores, tokens, 1)
    return tokens


@triton.jit
def top_probability(tile_peaks, tile_masses, sample, temperature, TILES: tl.constexpr, BLOCK: tl.constexpr):
    tile = tl.arange(0, BLOCK)
    peaks = tl.load(tile_peaks + sample * TILES + tile, mask=tile < TILES, other=-INF)
    masses = tl.load(tile_masses + sample * TILES + tile, mask=tile < TILES, other=0.0)
    rate = LOG2_E / tl.where(temperature > 0, temperature, 1.0)
    return 1 / tl.sum(masses * tl.exp2((peaks - tl.max(peaks)) * rate))
