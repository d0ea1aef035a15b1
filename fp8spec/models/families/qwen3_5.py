"""Qwen3.5, dense and MoE: gated delta nets, with gated attention in every fourth layer, and MTP."""

from dataclasses import replace
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.base import only, size_of
from fp8spec.models.blocks.delta import DeltaSpec
from fp8spec.models.blocks.mlp import MlpSpec
from fp8spec.models.blocks.moe import MoeNames, MoeSpec
from fp8spec.models.families.family import Family, Mtp, Multipliers
from fp8spec.models.layer import LayerSpec

NAMES = MoeNames()


def attention(config: Any, index: int) -> AttentionSpec:
    only(config, attn_output_gate=(True,), output_gate_type=("silu", "swish"))
    return replace(AttentionSpec.from_config(config, index, partial_rope=True, full=True), qk_norm=True, gated=True)


def feed_forward(config: Any, index: int, prefix: str) -> MlpSpec | MoeSpec:
    if config.model_type == "qwen3_5_text":
        return replace(MlpSpec.from_config(config, index), prefix=prefix)
    only(config, mlp_only_layers=([],), decoder_sparse_step=(1,), norm_topk_prob=(True,))
    moe = replace(MoeSpec.from_config(config, index, NAMES, width="moe_intermediate_size"), prefix=prefix)
    return moe.sharing("shared_expert", size_of(config, "shared_expert_intermediate_size"), gate="shared_expert_gate")


def layer(config: Any, index: int) -> LayerSpec:
    kind = config.layer_types[index]
    if kind not in ("linear_attention", "full_attention"):
        raise Fp8SpecError(f"layer {index} has the type {kind!r}, which is not supported for {config.model_type}")
    if "full_attention" not in config.layer_types:
        raise Fp8SpecError("layer_types has no full_attention, and a model of delta nets alone is not supported")
    mixer = attention(config, index) if kind == "full_attention" else DeltaSpec.from_config(config, index)
    return LayerSpec(mixer, feed_forward(config, index, mixer.prefix))


def mtp(config: Any) -> Mtp | None:
    if not getattr(config, "mtp_num_hidden_layers", 0):
        return None
    only(config, mtp_use_dedicated_embeddings=(False,))
    prefix = "mtp.layers.0"
    own = LayerSpec(replace(attention(config, 0), prefix=prefix), feed_forward(config, 0, prefix))
    return Mtp(own, ("mtp.",), "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


DENSE = Family(layer, lambda config: Multipliers(gain_offset=1.0), mtp=mtp)
MOE = replace(DENSE, moe_names=NAMES)
