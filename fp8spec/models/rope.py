"""Rotary position embeddings, as a config describes them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fp8spec.errors import Fp8SpecError

_TYPES = ("default", "linear", "llama3", "yarn", "proportional")  # the others change with the sequence's length


@dataclass(frozen=True)
class Rope:
    """The kernels pair feature i with i + head_size / 2. Any other pairing is an `order` of Q's and K's rows."""

    frequencies: tuple[float, ...]  # one for each pair of a head's features that is turned
    attention_factor: float = 1.0  # YaRN multiplies those features by it
    still: int = 0  # under partial RoPE, the pairs at the end of a head that are not turned
    adjacent: bool = False  # the checkpoint pairs each even feature with the next

    @staticmethod
    def from_config(config: Any, head_size: int, partial: bool = False, layer_type: str | None = None) -> "Rope":
        """`partial` says that the family reads `partial_rotary_factor`, and `layer_type` that each type has its own."""
        parameters = _parameters(config, layer_type)
        kind, share = parameters["rope_type"], parameters.get("partial_rotary_factor", 1)
        if share != 1 and not partial and kind != "proportional":
            raise Fp8SpecError(f"partial RoPE is not supported for {config.model_type}")
        if type(share) not in (int, float) or not 0 < share <= 1 or (share < 1 and int(head_size * share) % 2):
            raise Fp8SpecError(f"partial_rotary_factor is {share!r}; it must take an even number of a head's features")
        if kind == "default":
            turned, attention_factor = int(head_size * share), 1.0
            frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, turned, 2) / turned)
        else:
            frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        return Rope(tuple(frequencies.tolist()), attention_factor, still=max(head_size // 2 - len(frequencies), 0))

    @staticmethod
    def identity(head_size: int) -> "Rope":
        """For a layer without RoPE. A rotation by zero is exact, so the kernels need no other path."""
        return Rope((0.0,) * (head_size // 2))

    @property
    def reorders(self) -> bool:
        return self.adjacent or self.still > 0

    def order(self) -> Tensor:
        """The checkpoint's index of each feature of a head. Q and K get the same order, so no score changes."""
        pairs = len(self.frequencies)
        turned = torch.arange(2 * pairs)
        turned = turned.view(pairs, 2).T if self.adjacent else turned.view(2, pairs)
        return torch.cat([turned, 2 * pairs + torch.arange(2 * self.still).view(2, self.still)], 1).flatten()

    def table(self, positions: int) -> Tensor:
        """Float32 [positions, head_size]: cosines, then sines."""
        angles = torch.arange(positions).float()[:, None] * torch.tensor(self.frequencies)
        cos, sin, ones = angles.cos(), angles.sin(), torch.ones(positions, self.still)
        return torch.cat([cos * self.attention_factor, ones, sin * self.attention_factor, 0 * ones], 1)

    def table_bytes(self, positions: int) -> int:
        return positions * 2 * (len(self.frequencies) + self.still) * torch.float32.itemsize


def context_length(config: Any) -> int:
    """As vLLM derives it. Llama 3's and Gemma's configs state the length after scaling; the others, that before."""
    parameters = config.rope_parameters
    if parameters.get("rope_type") == "linear":
        return int(config.max_position_embeddings * parameters["factor"])
    if parameters.get("rope_type") == "yarn" and parameters["factor"] is not None:
        return int(parameters["original_max_position_embeddings"] * parameters["factor"])
    return config.max_position_embeddings


def _parameters(config: Any, layer_type: str | None) -> dict[str, Any]:
    """transformers only warns of a bad number, or says nothing."""
    parameters = config.rope_parameters
    by_layer_type = [key for key, value in parameters.items() if isinstance(value, dict)]
    if layer_type is None and by_layer_type:
        raise Fp8SpecError(f"rope_parameters for each layer type ({', '.join(by_layer_type)}) are not supported")
    if layer_type is not None:
        if layer_type not in by_layer_type or parameters.get("rope_type"):
            raise Fp8SpecError(f"rope_parameters must be given for each layer type, such as {layer_type}")
        parameters = parameters[layer_type]
    kind = parameters.get("rope_type")
    if kind not in _TYPES:
        raise Fp8SpecError(f"RoPE type {kind!r} is not supported")
    if kind == "default" and parameters.get("factor") not in (None, 1):
        raise Fp8SpecError("RoPE has a factor, but no rope_type to say how it scales, such as 'yarn'")
    numbers = {"rope_theta": parameters.get("rope_theta")}
    factor_is_derived = kind == "yarn" and parameters["factor"] is None  # from the two lengths
    if kind not in ("default", "proportional") and not factor_is_derived:
        numbers["factor"] = parameters["factor"]
    for key, value in numbers.items():
        if not isinstance(value, int | float) or isinstance(value, bool) or not value >= 1:
            raise Fp8SpecError(f"RoPE's {key} is {value!r}; it must be a number of at least 1")
    return parameters
