"""The dense feed-forward block: down(silu(gate(x)) * up(x))."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Batch, State, Weight
from fp8spec.models.blocks.base import BlockLoader, MatrixSpec


@dataclass(frozen=True)
class Mlp:
    norm_weight: Tensor
    eps: float
    update_scale: float
    gate_up: Weight
    down: Weight

    def run(self, kernels: Kernels, residual: Tensor, update: Tensor, state: State, batch: Batch) -> Tensor:
        tokens = batch.tokens
        x = kernels.add_rms_norm(
            residual,
            update,
            self.norm_weight,
            self.eps,
            into=self.gate_up,
            items=tokens,
            update_scale=self.update_scale,
        )
        gate_up = kernels.linear(x, self.gate_up, tokens)
        x = kernels.silu_mul(gate_up, self.down, tokens)
        return kernels.linear(x, self.down, tokens)


@dataclass(frozen=True)
class MlpSpec:
    prefix: str  # of the layer's tensors
    hidden: int
    eps: float
    intermediate: int
    mlp_bias: bool

    @staticmethod
    def from_config(config: Any, index: int) -> "MlpSpec":
        """Llama's MLP in layer `index`."""
        require_silu(config)
        return MlpSpec(
            prefix=f"model.layers.{index}",
            hidden=config.hidden_size,
            eps=config.rms_norm_eps,
            intermediate=config.intermediate_size,
            mlp_bias=bool(getattr(config, "mlp_bias", False)),
        )

    @property
    def norm_tensor(self) -> str:
        return f"{self.prefix}.post_attention_layernorm.weight"

    @property
    def matrices(self) -> dict[str, MatrixSpec]:
        mlp = f"{self.prefix}.mlp"
        gate_up = dict.fromkeys([f"{mlp}.gate_proj", f"{mlp}.up_proj"], (self.intermediate, self.hidden))
        down = {f"{mlp}.down_proj": (self.hidden, self.intermediate)}
        return {
            "gate_up": MatrixSpec((gate_up,), divided="outputs", biased=self.mlp_bias),
            "down": MatrixSpec((down,), divided="inputs", biased=self.mlp_bias),
        }

    def shard(self, ranks: int) -> Self:
        return replace(self, intermediate=self.intermediate // ranks)

    def other_bytes(self, dtype: torch.dtype) -> int:
        return self.hidden * torch.float32.itemsize

    def load(self, loader: BlockLoader) -> Mlp:
        return Mlp(
            norm_weight=loader.vector(self.norm_tensor, self.hidden),
            eps=self.eps,
            update_scale=loader.update_scale,
            **loader.matrices(self),
        )


def require_silu(config: Any) -> None:
    if config.hidden_act != "silu":
        raise Fp8SpecError(f"activation {config.hidden_act!r} is not supported")
