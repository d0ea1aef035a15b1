"""gpt-oss: attention sinks, a short window in every other layer, and clamped experts with biases."""

from dataclasses import replace
from typing import Any

from fp8spec.kernels.tensors import CLAMP, CLAMPED_SLOPE, Glu
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.base import only
from fp8spec.models.blocks.moe import MoeNames, MoeSpec
from fp8spec.models.families.family import Family
from fp8spec.models.layer import LayerSpec

NAMES = MoeNames(router="router", interleaved=True)


def layer(config: Any, index: int) -> LayerSpec:
    only(config, swiglu_limit=(CLAMP,), swiglu_alpha=(CLAMPED_SLOPE,))
    moe = replace(MoeSpec.from_config(config, index, NAMES), biased=True, glu=Glu.CLAMPED)
    return LayerSpec(replace(AttentionSpec.from_config(config, index), sinks=True), moe)


FAMILY = Family(layer, moe_names=NAMES)
