"""The gated delta net: a mixer that keeps a state of fixed size for each sequence, and no KV."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.tensors import DELTA_HEAD, TAPS, DeltaRule, Weight
from fp8spec.models.blocks.base import BlockLoader, MatrixSpec, Pass, only, own, rows_of, size_of


@dataclass(frozen=True)
class DeltaNet:
    norm_weight: Tensor
    eps: float
    qkvz: Weight
    gates: Weight  # gives b and a of each value head
    rule: DeltaRule
    out: Weight

    @property
    def matrices(self) -> dict[str, Weight]:
        return {"qkvz": self.qkvz, "out": self.out}

    def run(self, run: Pass, residual: Tensor, update: Tensor | None) -> Tensor:
        kernels, tokens = run.kernels, run.tokens
        x = kernels.add_rms_norm(residual, update, self.norm_weight, self.eps, into=self.gates, items=tokens)
        gates = kernels.linear(x, self.gates, tokens)
        x = kernels.add_rms_norm(residual, None, self.norm_weight, self.eps, into=self.qkvz, items=tokens)
        qkvz = kernels.linear(x, self.qkvz, tokens)
        lines = kernels.convolve(qkvz, gates, self.rule, run.batch)
        read = kernels.recur(lines, qkvz, self.rule, run.state, run.batch)
        x = kernels.gated_norm(read, qkvz, self.rule, self.out, tokens)
        return run.sum(kernels.linear(x, self.out, tokens))


@dataclass(frozen=True)
class DeltaSpec:
    prefix: str  # of the layer's tensors
    hidden: int
    eps: float
    key_heads: int
    value_heads: int

    cached_values = 0

    @staticmethod
    def from_config(config: Any, index: int) -> "DeltaSpec":
        only(config, linear_key_head_dim=(DELTA_HEAD,), linear_value_head_dim=(DELTA_HEAD,))
        only(config, linear_conv_kernel_dim=(TAPS,))
        key_heads, value_heads = size_of(config, "linear_num_key_heads"), size_of(config, "linear_num_value_heads")
        if value_heads % key_heads:
            raise Fp8SpecError(f"a delta net's {value_heads} value heads cannot share {key_heads} key heads equally")
        return DeltaSpec(f"model.layers.{index}", config.hidden_size, config.rms_norm_eps, key_heads, value_heads)

    @property
    def matrices(self) -> dict[str, MatrixSpec]:
        width = self.value_heads * DELTA_HEAD
        qkvz = {
            self._module("in_proj_qkv"): (self._channels, self.hidden),
            self._module("in_proj_z"): (width, self.hidden),
        }
        return {
            "qkvz": MatrixSpec((qkvz,), "outputs", rows=self._rows),
            "out": MatrixSpec(({self._module("out_proj"): (self.hidden, width)},), "inputs"),
        }

    @property
    def widest(self) -> int:
        return self.matrices["qkvz"].outputs + self._channels

    def slot_bytes(self, dtype: torch.dtype) -> int:
        return sum(
            part.nbytes for part in DeltaRule.memory("meta", 1, self.key_heads, self.value_heads, dtype).values()
        )

    def shard(self, ranks: int) -> Self:
        return replace(self, key_heads=self.key_heads // ranks, value_heads=self.value_heads // ranks)

    def indivisible(self, ranks: int) -> str | None:
        return f"the {self.key_heads} key heads of the model's delta nets" if self.key_heads % ranks else None

    def other_bytes(self, dtype: torch.dtype) -> int:
        floats = self.hidden + TAPS * self._channels + 2 * self.value_heads + DELTA_HEAD
        return floats * torch.float32.itemsize + 2 * self.value_heads * self.hidden * dtype.itemsize

    def load(self, loader: BlockLoader, cache: Tensor, kv_scales: tuple[float, float]) -> DeltaNet:
        shard, heads = self.shard(loader.ranks), own(self.value_heads, loader.rank, loader.ranks)
        channels = self._rows(loader.rank, loader.ranks)[: shard._channels]
        gates = [loader.values(self._module(f"in_proj_{x}"), (self.value_heads, self.hidden))[heads] for x in "ba"]
        rule = DeltaRule(
            shard.key_heads,
            shard.value_heads,
            taps=loader.vector(self._module("conv1d.weight"), self._channels, 1, TAPS)[channels, 0].T.contiguous(),
            rates=loader.vector(self._module("A_log"), self.value_heads)[heads].exp(),
            time_bias=loader.vector(self._module("dt_bias"), self.value_heads)[heads],
            norm_weight=loader.vector(self._module("norm.weight"), DELTA_HEAD),  # never stored as an excess over 1
            eps=self.eps,
            **DeltaRule.memory(loader.device, loader.slots, shard.key_heads, shard.value_heads, loader.dtype),
        )
        return DeltaNet(
            norm_weight=loader.norm_weight(f"{self.prefix}.input_layernorm", self.hidden),
            eps=self.eps,
            gates=loader.pack(torch.cat(gates), gating=True),
            rule=rule,
            **loader.matrices(self),
        )

    @property
    def _channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * DELTA_HEAD

    def _module(self, name: str) -> str:
        return f"{self.prefix}.linear_attn.{name}"

    def _rows(self, rank: int, ranks: int) -> Tensor:
        """q, k, v and z are each divided on their own."""
        counts = self.key_heads, self.key_heads, self.value_heads, self.value_heads
        heads = torch.cat([sum(counts[:index]) + own(count, rank, ranks) for index, count in enumerate(counts)])
        return rows_of(heads, DELTA_HEAD, torch.arange(DELTA_HEAD))
