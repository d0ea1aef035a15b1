"""The dense feed-forward block: down(silu(gate(x)) * up(x)), or with another `Glu`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.tensors import Glu, Weight
from fp8spec.models.blocks.base import BlockLoader, MatrixSpec, Pass, size_of
from fp8spec.utils.arithmetic import ceil_div


@dataclass(frozen=True)
class Mlp:
    norm_weight: Tensor
    eps: float
    update_scale: float
    gate_up: Weight
    down: Weight
    glu: Glu

    @property
    def matrices(self) -> dict[str, Weight]:
        return {"gate_up": self.gate_up, "down": self.down}

    def run(self, run: Pass, residual: Tensor, update: Tensor | None) -> Tensor:
        return run.sum(self.own_share(run, residual, update))

    def own_share(self, run: Pass, residual: Tensor, update: Tensor | None) -> Tensor:
        """This rank's share of the output."""
        kernels, tokens = run.kernels, run.tokens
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
        x = kernels.glu(gate_up, self.down, tokens, self.glu)
        return kernels.linear(x, self.down, tokens)


@dataclass(frozen=True)
class MlpSpec:
    prefix: str  # of the layer's tensors
    hidden: int
    eps: float
    intermediate: int
    mlp_bias: bool = False
    glu: Glu = Glu.SILU
    module: str = "mlp"  # in the layer
    norm: str = "post_attention_layernorm"
    padded_to: int = field(default=0, compare=False)  # if set, a rank's width is rounded up to a multiple of this

    @staticmethod
    def from_config(config: Any, index: int) -> "MlpSpec":
        """Llama's MLP in layer `index`."""
        require_silu(config)
        return MlpSpec(
            prefix=f"model.layers.{index}",
            hidden=config.hidden_size,
            eps=config.rms_norm_eps,
            intermediate=size_of(config, "intermediate_size"),
            mlp_bias=bool(getattr(config, "mlp_bias", False)),
        )

    @property
    def norm_module(self) -> str:
        return f"{self.prefix}.{self.norm}"

    @property
    def matrices(self) -> dict[str, MatrixSpec]:
        mlp, padded = f"{self.prefix}.{self.module}", self.padded_to > 0
        gate_up = dict.fromkeys([f"{mlp}.gate_proj", f"{mlp}.up_proj"], (self.intermediate, self.hidden))
        down = {f"{mlp}.down_proj": (self.hidden, self.intermediate)}
        return {
            "gate_up": MatrixSpec((gate_up,), "outputs", self.mlp_bias, padded=padded),
            "down": MatrixSpec((down,), "inputs", self.mlp_bias, padded=padded),
        }

    def fitted(self, ranks: int, unit: Callable[[str], int], expert_parallel: bool | None = None) -> Self:
        """A gate and an up of zero give zero, so padding lets any width divide."""
        multiple = unit(f"{self.prefix}.{self.module}.down_proj")
        return replace(self, padded_to=multiple if self.intermediate % (ranks * multiple) else 0)

    def shard(self, ranks: int) -> Self:
        unit = self.padded_to if self.padded_to and ranks > 1 else 1
        return replace(self, intermediate=ceil_div(self.intermediate, ranks * unit) * unit)

    def indivisible(self, ranks: int) -> str | None:
        return None

    def other_bytes(self, dtype: torch.dtype) -> int:
        return self.hidden * torch.float32.itemsize

    def load(self, loader: BlockLoader) -> Mlp:
        return Mlp(
            norm_weight=loader.norm_weight(self.norm_module, self.hidden),
            eps=self.eps,
            update_scale=loader.update_scale,
            glu=self.glu,
            **loader.matrices(self),
        )


def require_silu(config: Any) -> None:
    if config.hidden_act != "silu":
        raise Fp8SpecError(f"activation {config.hidden_act!r} is not supported")
