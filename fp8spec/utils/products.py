"""Float32 matrix products on a CPU, for quantizing and for eval's baseline.

torch gives them to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch also has, is over twice as
fast on a Zen 5.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's function of this name, which still takes empty products and those that need a gradient."""
    suits = input.is_cpu and input.dtype == torch.float32 and input.dim() > 1 and input.numel() > 0
    needs_gradient = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
    if suits and not needs_gradient and torch.backends.mkldnn.is_available():
        bias = None if bias is None else bias.contiguous()  # oneDNN ignores its stride
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return torch.nn.functional.linear(input, weight, bias)


class FastLinears(TorchFunctionMode):
    """Within it, a model's linear layers use `linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return (linear if func is torch.nn.functional.linear else func)(*args, **kwargs or {})
