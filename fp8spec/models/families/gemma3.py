"""Gemma 3: windowed and full layers with a RoPE each, GELU, and a norm of each block's output."""

from dataclasses import replace
from typing import Any

from fp8spec.kernels.tensors import Glu
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.base import only, size_of
from fp8spec.models.blocks.mlp import MlpSpec
from fp8spec.models.families.family import Family, Multipliers, positive
from fp8spec.models.layer import LayerSpec

OUTPUT_NORMS = "post_attention_layernorm", "post_feedforward_layernorm"


def mlp(config: Any, index: int) -> MlpSpec:
    only(config, hidden_activation=("gelu_pytorch_tanh",))
    sizes = config.hidden_size, config.rms_norm_eps, size_of(config, "intermediate_size")
    return MlpSpec(f"model.layers.{index}", *sizes, glu=Glu.GELU, norm="pre_feedforward_layernorm")


def layer(config: Any, index: int) -> LayerSpec:
    only(config, attn_logit_softcapping=(), use_bidirectional_attention=(False,))
    attention = AttentionSpec.from_config(config, index, rope_by_type=True)
    attention = replace(attention, qk_norm=True, softmax_scale=positive(config, "query_pre_attn_scalar") ** -0.5)
    return LayerSpec(attention, mlp(config, index), OUTPUT_NORMS)


def multipliers(config: Any, gain_offset: float = 1.0) -> Multipliers:
    cap = 0.0 if config.final_logit_softcapping is None else positive(config, "final_logit_softcapping")
    return Multipliers(config.hidden_size**0.5, logit_cap=cap, rounded_embedding=True, gain_offset=gain_offset)


FAMILY = Family(layer, multipliers)
