"""Qwen3-MoE: Qwen3's attention, and an MoE block in the layers that the config picks."""

from dataclasses import replace
from typing import Any

from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.mlp import MlpSpec
from fp8spec.models.blocks.moe import MoeNames, MoeSpec
from fp8spec.models.families.family import Family
from fp8spec.models.layer import LayerSpec

NAMES = MoeNames()


def layer(config: Any, index: int) -> LayerSpec:
    attention = replace(AttentionSpec.from_config(config, index), qk_norm=True)
    on_step = (index + 1) % max(config.decoder_sparse_step, 1) == 0
    if not on_step or index in (config.mlp_only_layers or ()):
        return LayerSpec(attention, MlpSpec.from_config(config, index))
    moe = MoeSpec.from_config(config, index, NAMES, width="moe_intermediate_size")
    return LayerSpec(attention, replace(moe, renormalize=config.norm_topk_prob))


FAMILY = Family(layer, moe_names=NAMES)
