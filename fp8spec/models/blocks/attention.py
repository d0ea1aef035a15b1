"""Grouped-query attention over the paged KV cache."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Activations, Attention, Items, Weight
from fp8spec.models.blocks.base import BlockLoader, MatrixSpec, Pass, own, rows_of, size_of
from fp8spec.models.rope import Rope


@dataclass(frozen=True)
class SelfAttention:
    norm_weight: Tensor
    eps: float
    update_scale: float
    qkv: Weight
    attention: Attention
    out: Weight
    norm_across_heads: bool
    keeps_window: bool

    @property
    def matrices(self) -> dict[str, Weight]:
        return {"qkv": self.qkv, "out": self.out}

    def run(self, run: Pass, residual: Tensor, update: Tensor | None) -> Tensor:
        if self.keeps_window and run.state.window_pages is not None:
            run = replace(run, state=replace(run.state, pages=run.state.window_pages))
        q, qkv = self.write_cache(run, residual, update)
        x = run.kernels.attend(q, self.attention, run.state, run.batch, self.out, qkv)
        return run.sum(run.kernels.linear(x, self.out, run.tokens))

    def write_cache(self, run: Pass, residual: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """Store the tokens' K and V. Returns their Q, and the product that all three came from."""
        kernels, squares = run.kernels, None
        qkv = kernels.linear(self.normed(kernels, residual, update, run.tokens), self.qkv, run.tokens)
        if self.norm_across_heads:
            squares = kernels.mean_squares(qkv, self.attention, run.tokens)
            squares = run.ranks.gather(squares[0]) if run.ranks else squares
        return kernels.rope(qkv, self.attention, run.state, run.batch, squares), qkv

    def normed(self, kernels: Kernels, residual: Tensor, update: Tensor | None, tokens: Items) -> Activations:
        return kernels.add_rms_norm(
            residual, update, self.norm_weight, self.eps, into=self.qkv, items=tokens, update_scale=self.update_scale
        )


@dataclass(frozen=True)
class AttentionSpec:
    prefix: str  # of the layer's tensors
    hidden: int
    eps: float
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int  # a token sees this many positions; 0 for all
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool = False  # an RMS norm of each head of Q and K, before RoPE
    softmax_scale: float | None = None  # None for head_size ** -0.5
    causal: bool = True
    paired: bool = False  # Q, K and V read two states side by side, as in EAGLE's first layer
    norm_across_heads: bool = False  # the QK norm takes all heads together, with a gain for each feature of each
    v_norm: bool = False
    k_is_v: bool = False  # there is no v_proj: V starts from what k_proj gives
    gated: bool = False  # each head of q_proj has a second half, which gates the head's result
    sinks: bool = False

    @staticmethod
    def from_config(
        config: Any, index: int, partial_rope: bool = False, rope_by_type: bool = False, full: bool = False
    ) -> "AttentionSpec":
        """Llama's attention in layer `index`. Unless `full`, it has any window that the config's class can state."""
        heads = size_of(config, "num_attention_heads")
        kv_heads = size_of(config, "num_key_value_heads")
        if heads % kv_heads:
            raise Fp8SpecError(f"{heads} attention heads cannot share {kv_heads} KV heads equally")
        stated = getattr(config, "head_dim", None) is not None
        head_size = size_of(config, "head_dim") if stated else config.hidden_size // heads
        biased = bool(getattr(config, "attention_bias", False))
        return AttentionSpec(
            prefix=f"model.layers.{index}",
            hidden=config.hidden_size,
            eps=config.rms_norm_eps,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rope=Rope.from_config(config, head_size, partial_rope, config.layer_types[index] if rope_by_type else None),
            window=0 if full else _window(config, index),
            qkv_bias=biased,
            out_bias=biased,
        )

    @property
    def kv_modules(self) -> tuple[str, str]:
        """Under whose names a checkpoint stores the scales of K and V."""
        return f"{self.prefix}.self_attn.k_proj", f"{self.prefix}.self_attn.v_proj"

    @property
    def matrices(self) -> dict[str, MatrixSpec]:
        q_width = self.heads * self.head_size
        kv_width = self.kv_heads * self.head_size
        inputs = 2 * self.hidden if self.paired else self.hidden
        qkv = {f"{self.prefix}.self_attn.q_proj": (q_width * (1 + self.gated), inputs)}
        qkv |= dict.fromkeys(self.kv_modules[: 2 - self.k_is_v], (kv_width, inputs))
        rows = self._rows if self.gated or self.k_is_v or self.rope.reorders else None
        out = {f"{self.prefix}.self_attn.o_proj": (self.hidden, q_width)}
        return {
            "qkv": MatrixSpec((qkv,), "outputs", self.qkv_bias, rows=rows, repeated=kv_width * self.k_is_v),
            "out": MatrixSpec((out,), "inputs", self.out_bias),
        }

    @property
    def cached_values(self) -> int:
        return 2 * self.kv_heads * self.head_size

    @property
    def widest(self) -> int:
        return self.matrices["qkv"].outputs

    def slot_bytes(self, dtype: torch.dtype) -> int:
        return 0

    def shard(self, ranks: int) -> Self:
        """With fewer KV heads than ranks, several ranks hold the same one."""
        return replace(self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))

    def indivisible(self, ranks: int) -> str | None:
        if self.heads % ranks:
            return f"the model's {self.heads} attention heads"
        if self.kv_heads % ranks and ranks % self.kv_heads:
            return f"the model's {self.kv_heads} KV heads, nor is it a multiple of them"
        return None

    def other_bytes(self, dtype: torch.dtype) -> int:
        gains = (self.heads + self.kv_heads if self.norm_across_heads else 2 * self.qk_norm) * self.head_size
        return (self.hidden + gains + self.heads * self.sinks) * torch.float32.itemsize

    def load(self, loader: BlockLoader, cache: Tensor, kv_scales: tuple[float, float]) -> SelfAttention:
        shard = self.shard(loader.ranks)
        q_norm_weight = k_norm_weight = sinks = None
        if self.qk_norm:
            q_norm_weight = self._norm_weight(loader, "q_norm", self.heads)
            k_norm_weight = self._norm_weight(loader, "k_norm", self.kv_heads)
        if self.sinks:
            sinks = loader.vector(f"{self.prefix}.self_attn.sinks", self.heads)
            sinks = sinks[own(self.heads, loader.rank, loader.ranks)]
        k_scale, v_scale = kv_scales
        attention = Attention(
            heads=shard.heads,
            kv_heads=shard.kv_heads,
            head_size=self.head_size,
            page_size=loader.page_size,
            rotary=loader.rotary(self.rope),
            cache=cache.view(2, -1, shard.kv_heads, loader.page_size * self.head_size),
            k_scale=k_scale,
            v_scale=v_scale,
            window=self.window,
            q_norm_weight=q_norm_weight,
            k_norm_weight=k_norm_weight,
            eps=self.eps,
            fp8_products=loader.fp8_products,
            softmax_scale=self.softmax_scale,
            key_balance=loader.key_balance(self),
            causal=self.causal,
            v_norm=self.v_norm,
            sinks=sinks,
            gated=self.gated,
        )
        return SelfAttention(
            norm_weight=loader.norm_weight(f"{self.prefix}.input_layernorm", self.hidden),
            eps=self.eps,
            update_scale=loader.update_scale,
            attention=attention,
            norm_across_heads=self.norm_across_heads,
            keeps_window=loader.keeps_window(self),
            **loader.matrices(self),
        )

    def _rows(self, rank: int, ranks: int) -> Tensor:
        """Q and K in RoPE's order, then V, then any gates."""
        size, turned, plain = self.head_size, self.rope.order(), torch.arange(self.head_size)
        heads, kv_heads, q_stride = (
            own(self.heads, rank, ranks),
            own(self.kv_heads, rank, ranks),
            size * (1 + self.gated),
        )
        k_start = self.heads * q_stride
        v_start = k_start if self.k_is_v else k_start + self.kv_heads * size
        q, gates = rows_of(heads, q_stride, turned), rows_of(heads, q_stride, torch.arange(size, q_stride))
        return torch.cat(
            [q, k_start + rows_of(kv_heads, size, turned), v_start + rows_of(kv_heads, size, plain), gates]
        )

    def _norm_weight(self, loader: BlockLoader, name: str, heads: int) -> Tensor:
        heads = heads if self.norm_across_heads else 1
        gains = loader.norm_weight(f"{self.prefix}.self_attn.{name}", heads * self.head_size)
        return gains[rows_of(own(heads, loader.rank, loader.ranks), self.head_size, self.rope.order())]


def _window(config: Any, index: int) -> int:
    # transformers keeps any key of config.json, but a model reads only those that its config class declares.
    has_windows = any(field.name == "sliding_window" for field in fields(config))
    supported = ["full_attention", "sliding_attention"] if has_windows else ["full_attention"]
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[index] not in supported:
        raise Fp8SpecError(
            f"layer {index} has the type {layer_types[index]!r}, which is not supported for {config.model_type}; "
            f"only {' and '.join(supported)}"
        )
    if not has_windows or (layer_types and layer_types[index] == "full_attention"):
        return 0
    if layer_types and config.sliding_window is not None:
        return size_of(config, "sliding_window")
    return config.sliding_window or 0  # without `layer_types`, every layer has it, as in Mistral
