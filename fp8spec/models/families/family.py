"""What a model family states about itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.models.blocks.moe import MoeNames
from fp8spec.models.layer import LayerSpec


@dataclass(frozen=True)
class Multipliers:
    """Constants outside the blocks."""

    embedding: float = 1.0
    residual: float = 1.0  # of each block's output, as it joins the residual
    logits: float = 1.0
    logit_cap: float = 0.0  # see `HeadExtras.cap`
    rounded_embedding: bool = False  # that factor is first rounded to the weights' type
    gain_offset: float = 0.0  # added to the stored gains of its RMS norms


@dataclass(frozen=True)
class Mtp:
    """A layer for multi-token prediction that comes with a model, and the modules around it."""

    layer: LayerSpec
    prefixes: tuple[str, ...]  # of all such tensors. Only the first layer drafts.
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True)
class Family:
    """Its functions take transformers' config object, and raise `Fp8SpecError` for what they cannot describe."""

    layer: Callable[[Any, int], LayerSpec]  # also takes the layer's index
    multipliers: Callable[[Any], Multipliers] = lambda config: Multipliers()
    moe_names: MoeNames | None = None
    mtp: Callable[[Any], Mtp | None] = lambda config: None
    published_with_code: bool = False  # its configs name code of their own, which computes what is described here


def positive(config: Any, key: str) -> float:
    value = getattr(config, key)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise Fp8SpecError(f"{key} is {value!r}; it must be a number above 0")
    return float(value)
