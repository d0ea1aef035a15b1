"""The forward pass that every model family shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fp8spec.kernels.protocol import HeadSplit, Kernels
from fp8spec.kernels.tensors import PLAIN_HEAD, Activations, Attention, Batch, HeadExtras, State, Weight
from fp8spec.models.blocks.base import Exchange, Pass
from fp8spec.models.blocks.delta import DeltaNet
from fp8spec.models.blocks.moe import Moe
from fp8spec.models.layer import Layer

# Is shown the residual stream as it enters each layer, and as it leaves the last: the index of that layer, the
# residual, and the output that has yet to be added to it.
Tap = Callable[[int, Tensor, Tensor | None, Batch], None]


class Ranks(HeadSplit, Exchange, Protocol):
    """The processes among which a model's matrices are divided."""

    rank: int

    def check(self) -> None:
        """Raise if another rank has failed."""

    def drain(self) -> None:
        """Wait until no collective is running or watched, so that graphs can be captured."""

    def agree(self, state: State, batch: Batch) -> None:
        """Tell each other of the faults and clipped values among each rank's own K and V."""


@dataclass(frozen=True)
class Model:
    kernels: Kernels
    embedding: Weight
    layers: list[Layer]
    final_norm_weight: Tensor
    lm_head: Weight
    eps: float
    embedding_scale: float = 1.0
    update_scale: float = 1.0  # multiplies the last block's output as it joins the residual
    ranks: Ranks | None = None
    head: HeadExtras = PLAIN_HEAD

    @property
    def moe_blocks(self) -> list[Moe]:
        return [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, Moe)]

    @property
    def attentions(self) -> list[Attention]:
        """Those of the layers that have a KV cache."""
        return [layer.mixer.attention for layer in self.layers if not isinstance(layer.mixer, DeltaNet)]

    def run(self, state: State, batch: Batch, tap: Tap | None = None) -> None:
        """One pass, from token ids to sampled tokens in `state`."""
        residual = self.embed(batch)
        self.sample(residual, self.run_layers(residual, state, batch, tap), state, batch)

    def embed(self, batch: Batch) -> Tensor:
        return self.kernels.embed(self.embedding, batch.tokens, scale=self.embedding_scale)

    def run_layers(self, residual: Tensor, state: State, batch: Batch, tap: Tap | None = None) -> Tensor | None:
        """Returns the last block's output, which the next norm adds to the residual."""
        run, update = Pass(self.kernels, state, batch, self.ranks), None
        for index, layer in enumerate(self.layers):
            if tap:
                tap(index, residual, update, batch)
            update = layer.run(run, residual, update)
        if tap:
            tap(len(self.layers), residual, update, batch)
        return update

    def final_norm(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Activations:
        return self.kernels.add_rms_norm(
            residual,
            update,
            self.final_norm_weight,
            self.eps,
            into=self.lm_head,
            items=batch.samples,
            final=True,
            update_scale=self.update_scale,
        )

    def sample(self, residual: Tensor, update: Tensor | None, state: State, batch: Batch) -> None:
        x = self.final_norm(residual, update, batch)
        if self.ranks:
            self.ranks.agree(state, batch)
        self.kernels.sample(x, self.lm_head, state, batch, self.ranks, self.head)
