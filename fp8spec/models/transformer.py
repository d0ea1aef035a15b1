"""The forward pass that every supported architecture shares."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fp8spec.kernels.protocol import HeadSplit, Kernels
from fp8spec.kernels.tensors import Attention, Batch, Items, Router, State, Weight


class Ranks(HeadSplit, Protocol):
    """The processes among which a model's matrices are divided."""

    rank: int

    def check(self) -> None:
        """Raise if another rank has failed."""

    def sum(self, product: Tensor) -> Tensor:
        """The product of a matrix whose inputs are divided, from each rank's own. Every rank gets the same bits."""

    def agree(self, state: State, batch: Batch) -> None:
        """Tell each other of the faults and clipped values among each rank's own K and V."""


@dataclass(frozen=True)
class Layer:
    attention_gain: Tensor
    qkv: Weight
    attention: Attention
    out: Weight
    mlp_gain: Tensor
    gate_up: Weight
    down: Weight
    router: Router | None = None  # with one, gate_up and down are stacks of experts


@dataclass(frozen=True)
class Model:
    kernels: Kernels
    embedding: Weight
    layers: list[Layer]
    final_gain: Tensor
    head: Weight
    eps: float
    ranks: Ranks | None = None

    def run(self, state: State, batch: Batch) -> Tensor:
        """One pass, from token ids to sampled tokens in `state`. Returns the residual stream, for drafters to read."""
        k, tokens = self.kernels, batch.tokens
        residual, product = k.embed(self.embedding, tokens), None
        for layer in self.layers:
            x = k.norm(residual, product, layer.attention_gain, self.eps, layer.qkv, tokens, False)
            q = k.rope(k.linear(x, layer.qkv, tokens), layer.attention, state, batch)
            x = k.attend(q, layer.attention, state, batch, layer.out)
            product = self._whole(k.linear(x, layer.out, tokens))
            product = self._whole(self._mlp(layer, residual, product, tokens))
        x = k.norm(residual, product, self.final_gain, self.eps, self.head, batch.samples, True)
        if self.ranks:
            self.ranks.agree(state, batch)
        k.sample(x, self.head, state, batch, self.ranks)
        return residual

    def _mlp(self, layer: Layer, residual: Tensor, product: Tensor, tokens: Items) -> Tensor:
        k, router = self.kernels, layer.router
        x = k.norm(
            residual, product, layer.mlp_gain, self.eps, router.weight if router else layer.gate_up, tokens, False
        )
        if router is None:
            return k.linear(k.gate(k.linear(x, layer.gate_up, tokens), layer.down, tokens), layer.down, tokens)
        routes = k.route(k.linear(x, router.weight, tokens), router, tokens)
        x = k.norm(residual, None, layer.mlp_gain, self.eps, layer.gate_up, tokens, False)  # the router's was BF16
        return k.contract(k.gate(k.expand(x, layer.gate_up, routes), layer.down, routes.pairs), layer.down, routes)

    def _whole(self, product: Tensor) -> Tensor:
        return self.ranks.sum(product) if self.ranks else product
