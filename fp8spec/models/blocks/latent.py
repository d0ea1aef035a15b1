"""Latent attention (MLA), in its absorbed form.

The cache holds one latent and one rotary key for all heads. Each head's query is multiplied by its keys' matrix, so
that it meets the latent itself, and its result by its values' matrix. Prompts take the same path, so that their bits
are those of decoding.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fp8spec.kernels.tensors import Activations, Attention, Weight
from fp8spec.models.blocks.base import BlockLoader, MatrixSpec, Pass, own, rows_of, size_of
from fp8spec.models.rope import Rope

_INNER_EPS = 1e-6  # of the latents' norms, as in transformers


@dataclass(frozen=True)
class LatentAttention:
    norm_weight: Tensor
    eps: float
    latents: Weight  # gives the query's latent, the cached one, and the rotary key
    queries: Weight
    to_latent: Weight  # for each head. It passes the rotary features on as they are.
    attention: Attention
    from_latent: Weight
    out: Weight

    @property
    def matrices(self) -> dict[str, Weight]:
        return {"latents": self.latents, "queries": self.queries, "out": self.out}

    def run(self, run: Pass, residual: Tensor, update: Tensor | None) -> Tensor:
        kernels, tokens, layer = run.kernels, run.tokens, self.attention
        q = kernels.linear(self.write_cache(run, residual, update), self.queries, tokens)
        q = kernels.by_head(kernels.rotate_queries(q, layer, tokens), self.to_latent, tokens, rounded=True)
        mixed = kernels.attend(q, layer, run.state, run.batch, Weight.taking(layer.heads * layer.head_size))
        values = kernels.by_head(mixed.values, self.from_latent, tokens, rounded=False)
        x = kernels.add_rms_norm(values, None, None, 0.0, into=self.out, items=tokens)
        return run.sum(kernels.linear(x, self.out, tokens))

    def write_cache(self, run: Pass, residual: Tensor, update: Tensor | None) -> Activations:
        """Store the tokens' latents, and return those of their queries."""
        kernels = run.kernels
        x = kernels.add_rms_norm(residual, update, self.norm_weight, self.eps, into=self.latents, items=run.tokens)
        latents = kernels.linear(x, self.latents, run.tokens)
        return kernels.split_latents(latents, self.attention, run.state, run.batch, into=self.queries)


@dataclass(frozen=True)
class LatentSpec:
    prefix: str  # of the layer's tensors
    hidden: int
    eps: float
    heads: int
    query_latent: int
    latent: int
    plain_key: int  # features of a head's key that come from the latent
    rotary_key: int
    value_size: int
    rope: Rope
    softmax_scale: float
    biased: bool

    kv_heads = 1
    window = 0

    @staticmethod
    def from_config(config: Any, index: int) -> "LatentSpec":
        plain_key, rotary_key = size_of(config, "qk_nope_head_dim"), size_of(config, "qk_rope_head_dim")
        rope = replace(Rope.from_config(config, rotary_key), adjacent=bool(config.rope_interleave))
        scaling, softmax_scale = config.rope_parameters, (plain_key + rotary_key) ** -0.5
        if scaling["rope_type"] != "default" and scaling.get("mscale_all_dim"):
            softmax_scale *= (1 + 0.1 * scaling["mscale_all_dim"] * math.log(scaling["factor"] or 1)) ** 2
        return LatentSpec(
            prefix=f"model.layers.{index}",
            hidden=config.hidden_size,
            eps=config.rms_norm_eps,
            heads=size_of(config, "num_attention_heads"),
            query_latent=size_of(config, "q_lora_rank"),
            latent=size_of(config, "kv_lora_rank"),
            plain_key=plain_key,
            rotary_key=rotary_key,
            value_size=size_of(config, "v_head_dim"),
            rope=rope,
            softmax_scale=softmax_scale,
            biased=bool(config.attention_bias),
        )

    @property
    def kv_modules(self) -> tuple[str, str]:
        """No such modules exist. `quantize` stores the rotary key's scale under the first, and the latent's next."""
        return self._module("k_proj"), self._module("v_proj")

    @property
    def expanding_module(self) -> str:
        """The one that reads the latent, and gives each head's key and value."""
        return self._module("kv_b_proj")

    @property
    def matrices(self) -> dict[str, MatrixSpec]:
        latents = {self._module("q_a_proj"): (self.query_latent, self.hidden)}
        latents |= {self._module("kv_a_proj_with_mqa"): (self.cached_values, self.hidden)}
        queries = {self._module("q_b_proj"): (self.heads * self._query_size, self.query_latent)}
        out = {self._module("o_proj"): (self.hidden, self.heads * self.value_size)}
        return {
            "latents": MatrixSpec((latents,), "nothing", self.biased, rows=self._latent_rows),
            "queries": MatrixSpec((queries,), "outputs", rows=self._query_rows),
            "out": MatrixSpec((out,), "inputs", self.biased),
        }

    @property
    def cached_values(self) -> int:
        return self.latent + self.rotary_key

    @property
    def widest(self) -> int:
        return self.heads * (self.cached_values + self._query_size)

    def slot_bytes(self, dtype: torch.dtype) -> int:
        return 0

    def shard(self, ranks: int) -> Self:
        """Every rank holds the whole cache."""
        return replace(self, heads=self.heads // ranks)

    def indivisible(self, ranks: int) -> str | None:
        return f"the model's {self.heads} attention heads" if self.heads % ranks else None

    def other_bytes(self, dtype: torch.dtype) -> int:
        absorbed = self.heads * (self.cached_values * self._query_size + self.value_size * self.latent)
        return absorbed * dtype.itemsize + (self.hidden + self.query_latent + self.latent) * torch.float32.itemsize

    def load(self, loader: BlockLoader, cache: Tensor, kv_scales: tuple[float, float]) -> LatentAttention:
        heads = own(self.heads, loader.rank, loader.ranks)
        # Absorbing sums over this matrix's outputs, where any scales of it vary. So it runs unquantized.
        both = loader.values(self.expanding_module, (self.heads * (self.plain_key + self.value_size), self.latent))
        keys, values = both.unflatten(0, (self.heads, -1))[heads].split([self.plain_key, self.value_size], 1)
        passed = torch.eye(self.rotary_key, dtype=keys.dtype, device=keys.device)
        to_latent = keys.new_zeros(len(heads), self.cached_values, self._query_size)
        to_latent[:, : self.latent, : self.plain_key], to_latent[:, self.latent :, self.plain_key :] = keys.mT, passed
        attention = Attention(
            heads=len(heads),
            kv_heads=1,
            head_size=self.latent,
            page_size=loader.page_size,
            rotary=loader.rotary(self.rope),
            cache=cache.view(1, -1, 1, loader.page_size * self.cached_values),
            k_scale=kv_scales[0],
            v_scale=kv_scales[1],
            q_norm_weight=loader.norm_weight(self._module("q_a_layernorm"), self.query_latent),
            k_norm_weight=loader.norm_weight(self._module("kv_a_layernorm"), self.latent),
            eps=_INNER_EPS,
            softmax_scale=self.softmax_scale,
            rotary_key=self.rotary_key,
        )
        return LatentAttention(
            norm_weight=loader.norm_weight(f"{self.prefix}.input_layernorm", self.hidden),
            eps=self.eps,
            to_latent=loader.pack(to_latent.flatten(0, 1), experts=len(heads)),
            attention=attention,
            from_latent=loader.pack(values.flatten(0, 1), experts=len(heads)),
            **loader.matrices(self),
        )

    @property
    def _query_size(self) -> int:
        return self.plain_key + self.rotary_key

    def _module(self, name: str) -> str:
        return f"{self.prefix}.self_attn.{name}"

    def _latent_rows(self, rank: int, ranks: int) -> Tensor:
        return self._ending_in_rope(self.query_latent + self.latent)

    def _query_rows(self, rank: int, ranks: int) -> Tensor:
        return rows_of(own(self.heads, rank, ranks), self._query_size, self._ending_in_rope(self.plain_key))

    def _ending_in_rope(self, plain: int) -> Tensor:
        return torch.cat([torch.arange(plain), plain + self.rope.order()])
