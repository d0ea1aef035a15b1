import torch
import triton
import triton.language as tl

from fp8spec.kernels.triton.lm_head import drawn_tokens
from fp8spec.kernels.triton.numerics import divide
from tests.helpers.interpreter import interpreted


@triton.jit
def _divide(values, scales, result, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + at, divide(tl.load(values + at), tl.load(scales + tl.program_id(0))))


@interpreted
def test_divide_rounds_as_a_true_division_does_where_a_reciprocal_alone_would_not():
    random = torch.Generator().manual_seed(0)
    scales = (torch.rand(64, 1, generator=random) * 80 - 40).exp2()
    halfway = (torch.arange(-128, 128) + 0.5).expand(64, -1)  # a last bit tips the rounding of these
    values = torch.cat([halfway, torch.randn(64, 768, generator=random) * 100], 1) * scales
    _divide[(64,)](values, scales, result := torch.empty_like(values), 1024)
    assert torch.equal(result, values / scales)
    assert not torch.equal(result, values * (1 / scales))


@triton.jit
def _drawn(scores, tokens, result, TILES: tl.constexpr):
    samples = tl.arange(0, 16)
    tl.store(result + samples, drawn_tokens(scores, tokens, samples, samples >= 0, TILES, 2048))


@interpreted
def test_the_lowest_best_token_wins_among_more_tiles_than_are_read_at_once():
    random, tiles = torch.Generator().manual_seed(0), 1940  # of Qwen3.5's vocabulary
    scores = torch.randint(400, (16, tiles), generator=random).float()
    scores[0, -1] = scores[1, 3] = scores[1, 1027] = 400
    tokens = torch.stack([torch.randperm(tiles, generator=random) for _ in scores]).int()
    _drawn[(1,)](scores, tokens, result := torch.empty(16, dtype=torch.int32), tiles)
    assert torch.equal(result, tokens.masked_fill(scores < scores.amax(1, keepdim=True), tiles).amin(1))
