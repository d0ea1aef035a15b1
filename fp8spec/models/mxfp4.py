"""MXFP4, in which gpt-oss's experts are published: 4-bit values, and a power of two for each 32 inputs."""

import torch
from torch import Tensor

from fp8spec.kernels.formats import E4M3FN, MIN_SCALE

BLOCKS, SCALES = "weight_blocks", "weight_scales"  # after a module: bytes, 16 for each GROUP of inputs, and one
GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def dequantize(blocks: Tensor, scales: Tensor) -> Tensor:
    """Float32 [outputs, inputs]. BF16 holds these exactly too."""
    magnitudes = torch.tensor(_MAGNITUDES, device=blocks.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)  # by byte, the low nibble first
    return (pairs[blocks.int()].flatten(-2) * (scales.float() - _EXPONENT_BIAS).exp2()[..., None]).flatten(-2)


def exact_scales(least: Tensor) -> Tensor:
    """The powers of two at or above these scales.

    Under one, a row is exact in FP8 unless its blocks' exponents differ by more than 14. Beyond that, only values below
    2**-17 of its largest are rounded.
    """
    return least.clamp(min=MIN_SCALE).log2().ceil().exp2()


def widen(values: Tensor) -> tuple[Tensor, Tensor]:
    """From `dequantize`'s result to e4m3fn, with a scale for each output."""
    scales = exact_scales(values.abs().amax(1) / E4M3FN.limit)
    return E4M3FN.round(values / scales[:, None]), scales
