"""MiniMax M2: partial RoPE, a QK norm across heads, and sigmoid routing. Its configs declare an MTP that is absent."""

from dataclasses import replace
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.base import only
from fp8spec.models.blocks.moe import MoeNames, MoeSpec, SigmoidRouting
from fp8spec.models.families.family import Family
from fp8spec.models.layer import LayerSpec

NAMES = MoeNames(block="block_sparse_moe", roles=("w1", "w3", "w2"), choice_bias="e_score_correction_bias")


def layer(config: Any, index: int) -> LayerSpec:
    only(config, use_qk_norm=(True,), qk_norm_type=("per_layer",), sliding_window=(), attention_bias=(False,))
    only(config, scoring_func=("sigmoid",), use_routing_bias=(True,), shared_intermediate_size=(0,))
    if set(getattr(config, "attn_type_list", None) or [1]) != {1}:
        raise Fp8SpecError("attn_type_list has a layer of lightning attention, which is not supported")
    attention = AttentionSpec.from_config(config, index, partial_rope=True)
    moe = replace(MoeSpec.from_config(config, index, NAMES), sigmoid=SigmoidRouting())
    return LayerSpec(replace(attention, qk_norm=True, norm_across_heads=True), moe)


FAMILY = Family(layer, moe_names=NAMES, published_with_code=True)
