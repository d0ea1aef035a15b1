"""GLM-4.5 to 4.7: grouped-query attention with partial RoPE, and DeepSeek's experts and MTP."""

from dataclasses import replace
from functools import partial
from typing import Any

from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.families import deepseek_v3
from fp8spec.models.families.family import Family
from fp8spec.models.layer import LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    attention = AttentionSpec.from_config(config, index, partial_rope=True, full=True)
    attention = replace(attention, qk_norm=config.use_qk_norm, out_bias=False)
    return LayerSpec(attention, deepseek_v3.feed_forward(config, index))


FAMILY = Family(layer, moe_names=deepseek_v3.NAMES, mtp=partial(deepseek_v3.mtp, layer))
