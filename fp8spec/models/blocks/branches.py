"""Experts beside a dense MLP, as in Gemma 4. Each branch, and the router, has its own norms."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8spec.models.blocks.base import BlockLoader, Pass
from fp8spec.models.blocks.moe import Moe, MoeSpec


@dataclass(frozen=True, kw_only=True)
class Branches(Moe):
    """The dense branch is `shared`."""

    router_norm_weight: Tensor
    dense_norm_weight: Tensor  # of that branch's output
    routed_norm_weight: Tensor

    def run(self, run: Pass, residual: Tensor, update: Tensor | None) -> Tensor:
        assert self.shared
        both, place = run.scratch("branches", residual.shape[1], parts=2), run.kernels.place
        dense = self.shared.run(run, residual, update)
        place(both[0], 0, None, dense, run.tokens, norm_weight=self.dense_norm_weight, eps=self.eps)
        routed = run.sum(self.routed(run, residual, self.logits(run, residual, None, self.router_norm_weight)))
        place(both[1], 0, None, routed, run.tokens, norm_weight=self.routed_norm_weight, eps=self.eps)
        return both


@dataclass(frozen=True)
class BranchesSpec(MoeSpec):
    def other_bytes(self, dtype: torch.dtype) -> int:
        return super().other_bytes(dtype) + (3 * self.hidden + self.experts) * torch.float32.itemsize

    def load(self, loader: BlockLoader) -> Branches:
        moe, prefix = super().load(loader), self.prefix
        router = replace(moe.router, share_scales=loader.vector(f"{prefix}.router.per_expert_scale", self.experts))
        return Branches(
            **vars(replace(moe, router=router)),
            router_norm_weight=loader.vector(f"{prefix}.router.scale", self.hidden) * self.hidden**-0.5,
            dense_norm_weight=loader.norm_weight(f"{prefix}.post_feedforward_layernorm_1", self.hidden),
            routed_norm_weight=loader.norm_weight(f"{prefix}.post_feedforward_layernorm_2", self.hidden),
        )
