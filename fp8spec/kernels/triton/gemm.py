# mypy: allow-untyped-defs
"""The weight layout and the matrix product, for one row or thousands."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8spec.kernels.triton.numerics import cut_to_bf16, widen

STRIP = tl.constexpr(16)  # outputs that one matrix instruction covers
PIECE_BYTES = tl.constexpr(16)  # one lane's load
K_TILE_BYTES = tl.constexpr(128)  # inputs that one `tl.dot` covers
_GROUP = tl.constexpr(8)  # row tiles that sweep the weight together, and so share it in L2


def lay_out(values: Tensor, experts: int, shuffled: bool) -> Tensor:
    """Pad each matrix of a stack to whole strips and K tiles. Shuffled: [strips, pieces, 16 outputs, 16 bytes].

    That is the order in which the lanes of a wave feed an MFMA: one load brings 1 KiB of consecutive memory straight
    to the registers that need it.
    """
    raw = values.contiguous().view(torch.uint8).unflatten(0, (experts, -1))
    padding = 0, -raw.shape[2] % K_TILE_BYTES.value, 0, -raw.shape[1] % STRIP.value
    raw = torch.nn.functional.pad(raw, padding).flatten(0, 1)
    if shuffled:
        pieces = raw.view(-1, STRIP.value, raw.shape[1] // PIECE_BYTES.value, PIECE_BYTES.value)
        raw = pieces.transpose(1, 2).reshape(raw.shape)
    return raw.view(values.dtype)


def most_parts(outputs: int) -> int:
    """A narrow weight has few strips, so it needs more parts to fill a GPU."""
    return 4 if outputs >= 4096 else 8


def count_parts(packed: Tensor, outputs: int, waves: int) -> int:
    """How many equal ranges of K are summed apart. No batch has a say in it, as invariance requires.

    A wave takes one strip of one part. These are the fewest parts that give `waves` of them.
    """
    strips, k_tiles = len(packed) // STRIP.value, packed.shape[1] * packed.element_size() // K_TILE_BYTES.value
    # With one K tile a part, the compiler may fold the sum of parts into the dot, which rounds differently.
    most = min(most_parts(outputs), k_tiles // 2)
    choices = [1] + [parts for parts in range(2, most + 1) if k_tiles % parts == 0]
    return next((parts for parts in choices if strips * parts >= waves), choices[-1])


@triton.constexpr_function
def elements(size, dtype):
    return size * 8 // dtype.primitive_bitwidth


@triton.constexpr_function
def round_up(size, step):
    return -(-size // step) * step


@triton.jit
def locate(row_tiles, COLUMN_TILES: tl.constexpr, PARTS: tl.constexpr, XCDS: tl.constexpr):
    """This program's row tile, column tile and part.

    The hardware deals programs to the XCDs in turn, and each has its own L2. Renumbering gives each a contiguous range.
    """
    total, xcd = row_tiles * (COLUMN_TILES * PARTS), tl.program_id(0) % XCDS
    index = xcd * (total // XCDS) + tl.minimum(xcd, total % XCDS) + tl.program_id(0) // XCDS
    part, index = index // (row_tiles * COLUMN_TILES), index % (row_tiles * COLUMN_TILES)
    first, index = index // (_GROUP * COLUMN_TILES) * _GROUP, index % (_GROUP * COLUMN_TILES)
    height = tl.minimum(row_tiles - first, _GROUP)
    return first + index % height, index // height, part


@triton.jit
def multiply(
    x,
    x_scales,
    w,
    w_scales,
    bias,
    lines,
    live,
    column_tile,
    part,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SHUFFLED: tl.constexpr,
    CACHE: tl.constexpr,
):
    """One part of one tile, scaled: float32 [lines, COLUMNS].

    Lines that are not `live`, and columns past N, repeat earlier ones, to save a mask. sm_90 masks such lines.
    BLOCKS is 0, or the stride of the weight's block scales, and X_BLOCKS the same for those of `x`. A block is exactly
    one K tile. FP8 weights that meet BF16 activations are widened, which is exact. INT8 is summed in int32.
    STAGES is None, or `num_stages` again: only a loop that states it has its scales fetched ahead too.
    """
    K_TILE: tl.constexpr = elements(K_TILE_BYTES, w.dtype.element_ty)
    PIECE: tl.constexpr = elements(PIECE_BYTES, w.dtype.element_ty)
    PADDED: tl.constexpr = round_up(K, K_TILE)
    SUM: tl.constexpr = tl.int32 if w.dtype.element_ty == tl.int8 else tl.float32
    span = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    # A needless clamp would make sm_90's largest tile spill.
    columns = tl.minimum(span, N - 1) if SHUFFLED or round_up(N, COLUMNS) > N else span
    k = tl.arange(0, K_TILE)
    x_offsets = lines[:, None] * K + k
    w += column_tile.to(tl.int64) * (COLUMNS * PADDED)
    if SHUFFLED:
        strips = tl.minimum(tl.arange(0, COLUMNS // STRIP), (N - 1 - column_tile * COLUMNS) // STRIP)
        w_offsets = strips[:, None] * (STRIP * PADDED) + tl.arange(0, STRIP * K_TILE)
        acc = tl.zeros((lines.shape[0], COLUMNS), SUM)
    else:
        w_offsets = (columns - column_tile * COLUMNS)[:, None] * PADDED + k
        acc = tl.zeros((COLUMNS, lines.shape[0]), SUM)

    for step in tl.range(PADDED // PARTS // K_TILE, loop_unroll_factor=UNROLL, num_stages=STAGES):
        start = part * (PADDED // PARTS) + step * K_TILE
        if not SHUFFLED:  # sm_90's copies skip L1, so the repeats of one line would queue for one slice of L2
            wanted = live[:, None] if PADDED == K else live[:, None] & (start + k < K)[None, :]
            a = tl.load(x + start + x_offsets, mask=wanted, other=0.0)
        elif PADDED == K:
            a = tl.load(x + start + x_offsets)
        else:
            a = tl.load(x + start + x_offsets, mask=(start + k < K)[None, :], other=0.0)
        if a.dtype == tl.uint8:
            a = widen(a, tl.float16)
        if BLOCKS:  # masked, because clamped columns would be loaded one by one
            scales = tl.load(w_scales + start // K_TILE * BLOCKS + span, mask=span < N, other=0.0)
        if X_BLOCKS:
            x_block_scales = tl.load(x_scales + start // K_TILE + lines * X_BLOCKS)
        if SHUFFLED:
            b = tl.load(w + start * STRIP + w_offsets, cache_modifier=CACHE)
            b = b.reshape(COLUMNS // STRIP, K_TILE // PIECE, STRIP, PIECE).permute(1, 3, 0, 2).reshape(K_TILE, COLUMNS)
            b = widen(b, a.dtype)
            if BLOCKS:
                block_sum = tl.dot(a, b)
                if X_BLOCKS:
                    block_sum *= x_block_scales[:, None]
                acc = tl.fma(block_sum, scales[None, :], acc)
            else:
                acc = tl.dot(a, b, acc, out_dtype=SUM)
        else:
            # wgmma wants 64 rows on its left, which only the weight has. Its FP8 sums are short of bits, so each
            # K tile is added in float32.
            b = tl.load(w + start + w_offsets, cache_modifier=CACHE)
            if b.dtype != a.dtype:  # sm_90's own cast to BF16 is slow
                b = cut_to_bf16(b)
            if BLOCKS:
                block_sum = tl.dot(b, a.T)
                if X_BLOCKS:
                    block_sum *= x_block_scales[None, :]
                acc = tl.fma(block_sum, scales[:, None], acc)
            else:
                acc = tl.dot(b, a.T, acc, max_num_imprecise_acc=K_TILE, out_dtype=SUM)

    acc = acc.to(tl.float32)
    if not SHUFFLED:
        acc = acc.T
    if x_scales is not None and not X_BLOCKS:
        acc *= tl.load(x_scales + lines)[:, None]
    if w_scales is not None and not BLOCKS:
        acc *= tl.load(w_scales + columns)[None, :]
    if bias is not None:
        acc += tl.where(part == 0, tl.load(bias + columns), 0.0)[None, :]
    return acc


@triton.jit(do_not_specialize=["bound"])
def linear(
    x,
    x_scales,
    w,
    w_scales,
    bias,
    out,
    count,
    bound,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SHUFFLED: tl.constexpr,
    CACHE: tl.constexpr,
    XCDS: tl.constexpr,
):
    """With SPLIT a program writes one part. Without, it adds the same parts in the order that their reader would."""
    COLUMN_TILES: tl.constexpr = round_up(N, COLUMNS) // COLUMNS
    WRITTEN: tl.constexpr = PARTS if SPLIT else 1
    live = tl.load(count)
    row_tiles = (live + ROWS - 1) // ROWS
    if tl.program_id(0) >= row_tiles * (COLUMN_TILES * WRITTEN):
        return
    row_tile, tile, part = locate(row_tiles, COLUMN_TILES, WRITTEN, XCDS)
    rows = tl.arange(0, ROWS)
    first = row_tile.to(tl.int64) * ROWS
    lines, present = tl.minimum(rows, live - 1 - row_tile * ROWS), rows < live - row_tile * ROWS
    x += first * K
    if x_scales is not None:
        x_scales += first * (X_BLOCKS if X_BLOCKS else 1)
    if WRITTEN == PARTS:
        total = multiply(
            x,
            x_scales,
            w,
            w_scales,
            bias,
            lines,
            present,
            tile,
            part,
            N,
            K,
            BLOCKS,
            X_BLOCKS,
            PARTS,
            COLUMNS,
            UNROLL,
            STAGES,
            SHUFFLED,
            CACHE,
        )
    else:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for i in tl.range(PARTS, disable_licm=True):  # hoisting the scales would spill
            total += multiply(
                x,
                x_scales,
                w,
                w_scales,
                bias,
                lines,
                present,
                tile,
                i,
                N,
                K,
                BLOCKS,
                X_BLOCKS,
                PARTS,
                COLUMNS,
                UNROLL,
                STAGES,
                SHUFFLED,
                CACHE,
            )
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    out += (part * bound + first) * N
    inside = present[:, None] & (columns < N)[None, :]
    tl.store(out + rows[:, None] * N + columns[None, :], total.to(out.dtype.element_ty), mask=inside)
