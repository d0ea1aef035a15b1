"""Which 8-bit scheme is faster on a device. docs/performance.md has the measurements."""

import torch

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.gpu import gpu_target, why_no_gpu

_INT8_IS_FASTER = {
    "cpu": "a CPU has no FP8 arithmetic. An x86 one multiplies INT8 about twice as fast as widened FP8, which "
    "counts for prompts, drafts and many clients",
    "gfx90a": "an MI250X or MI210 has no FP8 arithmetic, and widens each weight first (expected, not measured)",
}


def why_int8_is_faster(device: str) -> str | None:
    """`device` is "cpu" or a GPU's target. None where the hardware multiplies FP8 as fast."""
    return _INT8_IS_FASTER.get(device)


def serving_device() -> str | None:
    """What `serve` would run on here by default, or None if it would refuse this host."""
    if not torch.cuda.is_available():
        return None if why_no_gpu() else "cpu"
    try:
        return gpu_target()
    except Fp8SpecError:
        return None
