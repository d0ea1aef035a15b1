"""DeepSeek V3 and R1, and Kimi K2: latent attention, sigmoid routing by groups, a shared expert, and MTP."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.models.blocks.base import only, size_of
from fp8spec.models.blocks.latent import LatentSpec
from fp8spec.models.blocks.mlp import MlpSpec
from fp8spec.models.blocks.moe import MoeNames, MoeSpec, SigmoidRouting
from fp8spec.models.families.family import Family, Mtp, positive
from fp8spec.models.layer import LayerSpec

NAMES = MoeNames()


def feed_forward(config: Any, index: int) -> MlpSpec | MoeSpec:
    only(config, scoring_func=("sigmoid",), topk_method=("noaux_tc",), moe_layer_freq=(1,))
    if index < (config.first_k_dense_replace or 0):
        return MlpSpec.from_config(config, index)
    moe = MoeSpec.from_config(config, index, NAMES, width="moe_intermediate_size")
    groups, top_groups = size_of(config, "n_group"), size_of(config, "topk_group")
    size = moe.experts // groups
    if moe.experts % groups or size < 2 or top_groups > groups or top_groups * size < moe.top_k:
        raise Fp8SpecError(
            f"n_group is {groups} and topk_group {top_groups}, which cannot choose {moe.top_k} of {moe.experts} experts"
        )
    routing = SigmoidRouting(groups, top_groups, positive(config, "routed_scaling_factor"))
    moe = replace(moe, sigmoid=routing, renormalize=bool(config.norm_topk_prob))
    return moe.sharing("shared_experts", size_of(config, "n_shared_experts") * moe.intermediate)


def layer(config: Any, index: int) -> LayerSpec:
    if getattr(config, "index_topk", None):
        raise Fp8SpecError("the sparse indexer (index_topk) is not supported")
    return LayerSpec(LatentSpec.from_config(config, index), feed_forward(config, index))


def mtp(describe: Callable[[Any, int], LayerSpec], config: Any) -> Mtp | None:
    """Its layers are numbered on from the model's own."""
    depth, count = config.num_hidden_layers, config.num_mtp_layers
    if not count:
        return None
    prefixes = tuple(f"model.layers.{depth + index}." for index in range(size_of(config, "num_mtp_layers")))
    modules = (prefixes[0] + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return Mtp(describe(config, depth), prefixes, *modules)


FAMILY = Family(layer, moe_names=NAMES, mtp=partial(mtp, layer), published_with_code=True)
