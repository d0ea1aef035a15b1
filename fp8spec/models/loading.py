"""From a checkpoint's tensors to a `Model` on the device, one matrix at a time."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.fp8 import E4M3FN
from fp8spec.kernels.memory import allocate
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Attention, Weight
from fp8spec.models.checkpoint import Checkpoint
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
            for matrix, modules in MATRICES.items():
                for module, (rows, width) in zip(modules, spec.shapes(matrix), strict=True):
                    total += rows * (width + 4 if self.is_fp8(f"model.layers.{index}.{module}") else 2 * width)
        return total + 4 * ((2 * spec.layers + 1) * spec.hidden + self.max_len * spec.head_size)

    @property
    def kv_bytes_per_token(self) -> int:
        size = {"fp8": 1, "bfloat16": 2, "float32": 4}[self.kv_dtype]
        return 2 * self.spec.layers * self.spec.kv_heads * self.spec.head_size * size


def load(source: Source, kernels: Kernels, pages: int, page_size: int, fp8_products: bool = False) -> Model:
    spec = source.spec
    reader = _Reader(source, kernels)
    pool = _allocate_pool(source, kernels, pages, page_size)
    rotary = spec.rotary(source.max_len).to(kernels.device)
    embedding, head = reader.embedding_and_head()
    layers = []
    for index in range(spec.layers):
        at = f"model.layers.{index}."
        scales = [reader.scale(f"{at}self_attn.{x}_proj.output_scale") for x in "kv" if spec.quantization.kv_scales]
        k_scale, v_scale = [s * kernels.fp8.scale_factor for s in scales or (1, 1)] if pool.itemsize == 1 else (1, 1)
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
                **{matrix: reader.matrix(at, matrix) for matrix in MATRICES},
            )
        )
    model = Model(kernels, embedding, layers, reader.vector("model.norm.weight", spec.hidden), head, spec.eps)
    reader.check_all_used()
    return model


def _allocate_pool(source: Source, kernels: Kernels, pages: int, page_size: int) -> Tensor:
    spec, size = source.spec, source.kv_bytes_per_token * pages * page_size
    dtype = kernels.fp8.dtype if source.kv_dtype == "fp8" else getattr(torch, source.kv_dtype)
    return allocate(size, kernels.device).view(dtype).view(spec.layers, 2, pages, spec.kv_heads, -1)


class _Reader:
    """Reads tensors by name, checks them against the config, and keeps track of which were used."""

    def __init__(self, source: Source, kernels: Kernels) -> None:
        self.source, self.spec, self.kernels = source, source.spec, kernels
        self.checkpoint = Checkpoint(source.folder) if source.folder else None
        self.unused = set(self.checkpoint.files) if self.checkpoint else set()

    def tensor(self, name: str, *shapes: tuple[int, ...], fp8: bool = False) -> Tensor:
        if self.checkpoint is None:
            return _dummy(name, shapes[0], fp8, self.kernels.device)
        tensor = self.checkpoint.read(name)
        self.unused.discard(name)
        if tensor.shape not in shapes or not (tensor.dtype == E4M3FN.dtype if fp8 else tensor.itemsize > 1):
            wanted = f"{'FP8' if fp8 else 'unquantized'} {list(shapes[0])}"
            raise self.error(f"{name} is {tensor.dtype} {list(tensor.shape)}, but config.json calls for {wanted}")
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensor(name, (size,)).to(self.kernels.device, torch.float32, copy=True)

    def scales(self, name: str, size: int) -> Tensor:
        scales = self.tensor(name, (size,), (size, 1), (), (1,)).float().flatten()
        if self.checkpoint and not (scales.isfinite() & (scales > 0)).all():
            raise self.error(f"{name} must be positive and finite")
        return scales.expand(size)

    def scale(self, name: str) -> float:
        return float(self.scales(name, 1)) if self.checkpoint else 0.05

    def matrix(self, at: str, matrix: str) -> Weight:
        parts = dict(zip((at + module for module in MATRICES[matrix]), self.spec.shapes(matrix), strict=True))
        quantization, first = self.spec.quantization, at + MATRICES[matrix][0]
        fp8 = quantization.covers(first)
        if any(quantization.covers(module) != fp8 for module in parts):
            raise self.error(f"{', '.join(parts)} run as one matrix, so all or none of them must be FP8")
        values = torch.cat([self.tensor(f"{module}.weight", shape, fp8=fp8) for module, shape in parts.items()])
        weight = Weight(values, *values.shape)
        if matrix in self.spec.biased:
            weight = replace(weight, bias=torch.cat([self.vector(f"{m}.bias", s[0]) for m, s in parts.items()]))
        if fp8:
            if self.checkpoint and (values.view(torch.uint8) & 0x7F).max() == 0x7F:
                raise self.error(f"{' or '.join(parts)} holds NaN; the checkpoint is damaged, or not e4m3fn")
            weight = replace(
                weight, scales=torch.cat([self.scales(f"{m}.weight_scale", s[0]) for m, s in parts.items()])
            )
            if quantization.static:
                weight = replace(weight, input_scale=max(self.scale(f"{module}.input_scale") for module in parts))
        return self.pack(weight, self.source.is_fp8(first))

    def embedding_and_head(self) -> tuple[Weight, Weight]:
        def table(name: str) -> Weight:
            values = self.tensor(name, (self.spec.vocab, self.spec.hidden))[: self.source.vocab]
            return Weight(values, *values.shape)

        embedding = head = table("model.embed_tokens.weight")
        # Some exporters write a head of its own and leave the config tied.
        if not self.spec.tied or "lm_head.weight" in self.unused:
            head = table("lm_head.weight")
        shared = self.spec.tied and (head is embedding or head.values.equal(embedding.values))
        packed = self.pack(embedding, False)
        return packed, packed if shared and not self.source.fp8_head else self.pack(head, self.source.fp8_head)

    def pack(self, weight: Weight, fp8: bool) -> Weight:
        if not fp8:
            values = weight.values if self.source.kv_dtype == "float32" else weight.values.bfloat16()
            return self.kernels.pack(replace(weight, values=values))
        if weight.scales is None:  # in blocks, so that no float32 copy of a whole matrix is made
            blocks = [E4M3FN.quantize(block) for block in weight.values.split(512)]
            values, scales = (torch.cat(part) for part in zip(*blocks, strict=True))
        else:
            values, scales = weight.values, weight.scales
        to = self.kernels.fp8
        input_scale = weight.input_scale and weight.input_scale * to.scale_factor
        weight = replace(weight, values=to.adopt(values), scales=scales * to.scale_factor, input_scale=input_scale)
        return self.kernels.pack(weight)

    def check_all_used(self) -> None:
        # Old checkpoints store RoPE's frequencies. Q and the probabilities are scaled as they are computed.
        harmless = ("rotary_emb.inv_freq", "q_proj.output_scale", "prob_output_scale")
        if unused := sorted(name for name in self.unused if not name.endswith(harmless)):
            raise self.error(f"{unused[0]} has no place in the model that config.json describes ({len(unused)} in all)")

    def error(self, message: str) -> Fp8SpecError:
        return Fp8SpecError(f"{self.source.folder}: {message}")


def _dummy(name: str, shape: tuple[int, ...], fp8: bool, device: torch.device) -> Tensor:
    """Values of a realistic size. A short random block is repeated, since drawing billions takes minutes."""
    if len(shape) < 2:
        return torch.full(shape, 2e-4 if "scale" in name else 1.0, device=device)
    block = torch.randn(1_000_003 if shape[0] * shape[1] > 2**20 else shape[0] * shape[1])
    block = (E4M3FN.round(block * 100) if fp8 else (block * 0.02).bfloat16()).to(device)
    return block.repeat(-(-shape[0] * shape[1] // len(block)))[: shape[0] * shape[1]].view(shape)
