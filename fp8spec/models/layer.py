"""A decoder layer: a mixer and a feed-forward block. A new kind of block is added to the types here."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8spec.kernels.tensors import Weight
from fp8spec.models.blocks.attention import AttentionSpec, SelfAttention
from fp8spec.models.blocks.base import BlockLoader, FeedForwardSpec, MatrixSpec, MixerSpec, Pass
from fp8spec.models.blocks.delta import DeltaNet, DeltaSpec
from fp8spec.models.blocks.latent import LatentAttention, LatentSpec
from fp8spec.models.blocks.mlp import Mlp, MlpSpec
from fp8spec.models.blocks.moe import Moe, MoeSpec

CachingSpec = AttentionSpec | LatentSpec  # the mixers that have a KV cache


@dataclass(frozen=True)
class Layer:
    mixer: SelfAttention | LatentAttention | DeltaNet
    feed_forward: Mlp | Moe
    output_norm_weights: tuple[Tensor, Tensor] | None = None  # of each block's output, before it joins the residual
    scale: float | None = None  # multiplies the whole residual, last of all

    @property
    def matrices(self) -> dict[str, Weight]:
        """Under the same names as in the layer's spec."""
        return self.mixer.matrices | self.feed_forward.matrices

    def run(self, run: Pass, residual: Tensor, update: Tensor | None) -> Tensor | None:
        """Takes and returns an output that has yet to be added to the residual, if there is one."""
        for index, block in enumerate((self.mixer, self.feed_forward)):
            update = block.run(run, residual, update)
            if self.output_norm_weights:
                normed, gains = run.scratch("normed output", residual.shape[1]), self.output_norm_weights[index]
                run.kernels.place(normed[0], 0, None, update, run.tokens, norm_weight=gains, eps=block.eps)
                update = normed
        if self.scale is None:
            return update
        run.kernels.place(residual, 0, residual, update, run.tokens, scale=self.scale)
        return None


@dataclass(frozen=True)
class LayerSpec:
    mixer: CachingSpec | DeltaSpec
    feed_forward: MlpSpec | MoeSpec
    output_norms: tuple[str, ...] = ()  # in the layer: none, or the module for each block
    scale: str | None = None  # in the layer: the tensor that multiplies the residual

    @property
    def blocks(self) -> tuple[MixerSpec, FeedForwardSpec]:
        return self.mixer, self.feed_forward

    @property
    def attention(self) -> CachingSpec | None:
        return None if isinstance(self.mixer, DeltaSpec) else self.mixer

    @property
    def matrices(self) -> dict[str, MatrixSpec]:
        return self.mixer.matrices | self.feed_forward.matrices

    def shard(self, ranks: int) -> "LayerSpec":
        return replace(self, mixer=self.mixer.shard(ranks), feed_forward=self.feed_forward.shard(ranks))

    def other_bytes(self, dtype: torch.dtype) -> int:
        norms = len(self.output_norms) * self.mixer.hidden * torch.float32.itemsize
        return norms + sum(block.other_bytes(dtype) for block in self.blocks)

    def load(self, loader: BlockLoader, cache: Tensor, kv_scales: tuple[float, float]) -> Layer:
        prefix = self.mixer.prefix
        norms = [loader.norm_weight(f"{prefix}.{module}", self.mixer.hidden) for module in self.output_norms]
        return Layer(
            self.mixer.load(loader, cache, kv_scales),
            self.feed_forward.load(loader),
            output_norm_weights=(norms[0], norms[1]) if norms else None,
            scale=loader.scalar(f"{prefix}.{self.scale}") if self.scale else None,
        )
