import torch
import triton
import triton.language as tl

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
