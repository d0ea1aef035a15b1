"""Gemma 4: Gemma 3 with wider heads in its full layers, a norm of V, a scale for each layer, and maybe experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.base import only, size_of
from fp8spec.models.blocks.branches import BranchesSpec
from fp8spec.models.blocks.mlp import MlpSpec
from fp8spec.models.blocks.moe import MoeNames, checked_top_k
from fp8spec.models.families import gemma3
from fp8spec.models.families.family import Family
from fp8spec.models.layer import LayerSpec

NAMES = MoeNames(block="", router="router.proj")


def with_experts(config: Any, mlp: MlpSpec) -> BranchesSpec:
    width, experts = size_of(config, "moe_intermediate_size"), size_of(config, "num_experts")
    sizes = mlp.hidden, mlp.eps, width, experts, checked_top_k(config, "top_k_experts", experts)
    return BranchesSpec(mlp.prefix, NAMES, *sizes, glu=mlp.glu, norm="pre_feedforward_layernorm_2", shared=mlp)


def layer(config: Any, index: int) -> LayerSpec:
    only(config, use_bidirectional_attention=("vision",))
    for key, what in (
        ("hidden_size_per_layer_input", "per-layer embeddings"),
        ("num_kv_shared_layers", "shared KV layers"),
    ):
        if getattr(config, key):
            raise Fp8SpecError(f"{what} ({key}), as in Gemma 4 E2B and E4B, are not supported")
    attention = AttentionSpec.from_config(config.per_layer_config[index], index, rope_by_type=True)
    k_is_v = config.attention_k_eq_v and config.layer_types[index] == "full_attention"
    attention = replace(attention, qk_norm=True, v_norm=True, k_is_v=k_is_v, softmax_scale=1.0)
    mlp = gemma3.mlp(config, index)
    feed_forward = with_experts(config, mlp) if config.enable_moe_block else mlp
    return LayerSpec(attention, feed_forward, gemma3.OUTPUT_NORMS, scale="layer_scalar")


FAMILY = Family(layer, partial(gemma3.multipliers, gain_offset=0.0), NAMES)
