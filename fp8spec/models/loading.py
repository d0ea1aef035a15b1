"""From a checkpoint's tensors to a `Model` on the device, one matrix at a time."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fp8spec.fp8 import E4M3FN
from fp8spec.kernels.memory import allocate
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Attention, Router, Weight
from fp8spec.models.reader import Reader
from fp8spec.models.spec import MATRICES, ModelSpec
from fp8spec.models.transformer import Layer, Model


@dataclass(frozen=True)
class Source:
    """A model, and the precision to serve it in."""

    spec: ModelSpec
    folder: Path | None  # None for dummy weights
    vocab: int  # ids from here on are padding, and are cut from the head
    max_len: int
    round_weights: bool  # round BF16 matrices to FP8 as they load
    fp8_head: bool
    kv_dtype: str  # fp8, bfloat16 or float32

    def is_fp8(self, module: str) -> bool:
        return self.round_weights or self.spec.quantization.covers(module)

    @property
    def weight_bytes(self) -> int:
        spec, table = self.spec, self.vocab * self.spec.hidden
        total = 2 * table + (table if self.fp8_head else 0 if spec.tied else 2 * table)
        for index in range(spec.layers):
            for groups in (spec.modules(index, matrix) for matrix in MATRICES):
                for module, (rows, width) in groups[0].items():
                    total += len(groups) * rows * (width + 4 if self.is_fp8(module) else 2 * width)
            total += 2 * mixture.experts * spec.hidden if (mixture := spec.mixture_at(index)) else 0
        return total + 4 * ((2 * spec.layers + 1) * spec.hidden + self.max_len * spec.head_size)

    @property
    def kv_bytes_per_token(self) -> int:
        size = {"fp8": 1, "bfloat16": 2, "float32": 4}[self.kv_dtype]
        return 2 * self.spec.layers * self.spec.kv_heads * self.spec.head_size * size


def load(source: Source, kernels: Kernels, pages: int, page_size: int, fp8_products: bool = False) -> Model:
    spec = source.spec
    reader = Reader(source.folder, spec.quantization, kernels.device)
    pool = _allocate_pool(source, kernels, pages, page_size)
    rotary = spec.rotary(source.max_len).to(kernels.device)
    embedding, head = _embedding_and_head(source, reader, kernels)
    layers = []
    for index in range(spec.layers):
        at = f"model.layers.{index}."
        scales = reader.kv_scales(index)
        k_scale, v_scale = [s * kernels.fp8.scale_factor for s in scales] if pool.itemsize == 1 else (1, 1)
        attention = Attention(
            spec.heads,
            spec.kv_heads,
            spec.head_size,
            page_size,
            rotary,
            pool[index],
            float(k_scale),
            float(v_scale),
            window=spec.windows[index],
            q_gain=reader.vector(f"{at}self_attn.q_norm.weight", spec.head_size) if spec.qk_norm else None,
            k_gain=reader.vector(f"{at}self_attn.k_norm.weight", spec.head_size) if spec.qk_norm else None,
            eps=spec.eps,
            fp8_products=fp8_products and pool.itemsize == 1,
        )
        layers.append(
            Layer(
                attention=attention,
                attention_gain=reader.vector(f"{at}input_layernorm.weight", spec.hidden),
                mlp_gain=reader.vector(f"{at}post_attention_layernorm.weight", spec.hidden),
                router=_router(source, reader, kernels, index),
                **{matrix: _pack(kernels, _matrix(source, reader, index, matrix)) for matrix in MATRICES},
            )
        )
    model = Model(kernels, embedding, layers, reader.vector("model.norm.weight", spec.hidden), head, spec.eps)
    reader.check_all_used()
    return model


def _allocate_pool(source: Source, kernels: Kernels, pages: int, page_size: int) -> Tensor:
    spec, size = source.spec, source.kv_bytes_per_token * pages * page_size
    dtype = kernels.fp8.dtype if source.kv_dtype == "fp8" else getattr(torch, source.kv_dtype)
    return allocate(size, kernels.device).view(dtype).view(spec.layers, 2, pages, spec.kv_heads, -1)


def _matrix(source: Source, reader: Reader, layer: int, matrix: str) -> Weight:
    groups = source.spec.modules(layer, matrix)
    weights = [
        _in_precision(source, reader.matrix(g, matrix in source.spec.biased), source.round_weights) for g in groups
    ]
    if len(weights) == 1:
        return weights[0]
    if len({(weight.scales is None, weight.blocked) for weight in weights}) > 1:
        raise reader.error(f"the experts of layer {layer} run as one matrix, so all or none of them must be FP8")
    scales = [weight.scales for weight in weights if weight.scales is not None]
    return replace(
        weights[0],
        values=torch.cat([weight.values for weight in weights]),
        scales=torch.cat(scales, -1) if scales else None,
        input_scale=max(weight.input_scale or 0 for weight in weights) or None,  # a token is rounded once for them all
        experts=len(weights),
    )


def _router(source: Source, reader: Reader, kernels: Kernels, layer: int) -> Router | None:
    if (mixture := source.spec.mixture_at(layer)) is None:
        return None
    values = reader.tensor(f"model.layers.{layer}.{mixture.module}.gate.weight", (mixture.experts, source.spec.hidden))
    weight = _pack(kernels, _in_precision(source, Weight(values, *values.shape), False))
    return Router(weight, mixture.top_k, mixture.renormalize)


def _embedding_and_head(source: Source, reader: Reader, kernels: Kernels) -> tuple[Weight, Weight]:
    def table(name: str) -> Weight:
        values = reader.tensor(name, (source.spec.vocab, source.spec.hidden))[: source.vocab]
        return Weight(values, *values.shape)

    embedding = head = table("model.embed_tokens.weight")
    # Some exporters write a head of its own and leave the config tied.
    if not source.spec.tied or "lm_head.weight" in reader.unused:
        head = table("lm_head.weight")
    shared = source.spec.tied and (head is embedding or head.values.equal(embedding.values))
    packed = _pack(kernels, _in_precision(source, embedding, False))
    if shared and not source.fp8_head:
        return packed, packed
    return packed, _pack(kernels, _in_precision(source, head, source.fp8_head))


def _in_precision(source: Source, weight: Weight, round_to_fp8: bool) -> Weight:
    if weight.scales is not None:
        return weight
    if not round_to_fp8:
        return replace(weight, values=weight.values if source.kv_dtype == "float32" else weight.values.bfloat16())
    blocks = [E4M3FN.quantize(block) for block in weight.values.split(512)]  # so no whole float32 copy is made
    values, scales = (torch.cat(part) for part in zip(*blocks, strict=True))
    return replace(weight, values=values, scales=scales)


def _pack(kernels: Kernels, weight: Weight) -> Weight:
    """Into the back end's FP8 format and layout."""
    if weight.scales is not None:
        to = kernels.fp8
        values, scales = to.adopt(weight.values), weight.scales * to.scale_factor
        input_scale = weight.input_scale and weight.input_scale * to.scale_factor
        weight = replace(weight, values=values, scales=scales, input_scale=input_scale)
    return kernels.pack(weight)
