"""SmoothQuant, for the MLPs of an INT8 checkpoint.

A few inputs can be thousands of times the size of the rest, most of all in a first token. A rotation hides only a
factor of 8, and the rest would round to zero. So each such input is divided where it is made, and the weights that
read it are multiplied. The factors are powers of two, so the model computes exactly what it did.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fp8spec.kernels.formats import MIN_SCALE
from fp8spec.models.blocks.mlp import MlpSpec
from fp8spec.models.layer import LayerSpec
from fp8spec.models.statistics import INPUT_FACTOR

# Nearly every input of `down_proj` has rare peaks, and scaling for those would only coarsen the weights.
_TOLERATED_IN_DOWN = 16.0


class Peaks:
    """The largest magnitude of each input of a module."""

    def __init__(self, module: str) -> None:
        self._tolerated = _TOLERATED_IN_DOWN if module.endswith("down_proj") else 1.0
        self._peaks = torch.tensor(0.0)

    def observe(self, inputs: Tensor) -> None:
        self._peaks = self._peaks.maximum(inputs.abs().flatten(0, -2).amax(0).float())

    def factors(self) -> Tensor:
        """The square root of each one's excess over the median, so that inputs and weights share it."""
        peaks, usual = self._peaks.cpu(), float(self._peaks.median()) * self._tolerated
        excess = (peaks / usual).clamp(min=1) if usual > MIN_SCALE else torch.ones_like(peaks)
        return (excess.log2() / 2).round().exp2()


def multipliers(layer: LayerSpec, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What each of the source's tensors is multiplied by. A layer that was not smoothed has none."""
    mlp = layer.feed_forward
    if not isinstance(mlp, MlpSpec):
        return {}
    gate, up, down = (module for matrix in mlp.matrices.values() for module in matrix.modules)
    found: dict[str, Tensor] = {}
    if (outer := statistics.get(gate + INPUT_FACTOR)) is not None:
        found |= {f"{mlp.norm_module}.weight": 1 / outer, f"{gate}.weight": outer, f"{up}.weight": outer}
    if (inner := statistics.get(down + INPUT_FACTOR)) is not None:
        found |= {f"{up}.weight": found.get(f"{up}.weight", 1) / inner[:, None], f"{down}.weight": inner}
        found |= {f"{up}.bias": 1 / inner} if mlp.mlp_bias else {}
    return found


def smoothed(name: str, tensor: Tensor, multiplier: Tensor, gain_offset: float) -> Tensor:
    """The tensor times its multiplier. A norm that is stored less an offset needs float32 to stay as it was."""
    if gain_offset and name.endswith("norm.weight"):
        return (tensor.float() + gain_offset) * multiplier.to(tensor.device) - gain_offset
    return tensor * multiplier.to(tensor)
