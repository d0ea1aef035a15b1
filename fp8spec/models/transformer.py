"""The forward pass that every supported architecture shares."""

from dataclasses import dataclass

from torch import Tensor

from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Attention, Batch, State, Weight


@dataclass(frozen=True)
class Layer:
    attention_gain: Tensor
    qkv: Weight
    attention: Attention
    out: Weight
    mlp_gain: Tensor
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class Model:
    kernels: Kernels
    embedding: Weight
    layers: list[Layer]
    final_gain: Tensor
    head: Weight
    eps: float

    def run(self, state: State, batch: Batch) -> Tensor:
        """One pass, from token ids to sampled tokens in `state`. Returns the residual stream, for drafters to read."""
        k, tokens = self.kernels, batch.tokens
        residual, product = k.embed(self.embedding, tokens), None
        for layer in self.layers:
            x = k.norm(residual, product, layer.attention_gain, self.eps, layer.qkv, tokens, False)
            q = k.rope(k.linear(x, layer.qkv, tokens), layer.attention, state, batch)
            x = k.attend(q, layer.attention, state, batch, layer.out)
            product = k.linear(x, layer.out, tokens)
            x = k.norm(residual, product, layer.mlp_gain, self.eps, layer.gate_up, tokens, False)
            x = k.gate(k.linear(x, layer.gate_up, tokens), layer.down, tokens)
            product = k.linear(x, layer.down, tokens)
        x = k.norm(residual, product, self.final_gain, self.eps, self.head, batch.samples, True)
        k.sample(x, self.head, state, batch)
        return residual
