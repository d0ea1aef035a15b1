"""From a checkpoint's tensors to a `Model` on the device, one matrix at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fp8spec.kernels.allocate import allocate
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.kernels.tensors import HeadExtras, Weight
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.base import BlockSpec
from fp8spec.models.layer import Layer
from fp8spec.models.reader import DUMMY_SCALE, Reader
from fp8spec.models.rope import Rope
from fp8spec.models.setup import ModelSetup
from fp8spec.models.spec import ModelSpec
from fp8spec.models.transformer import Model, Ranks
from fp8spec.models.weights import WeightLoader


def load(
    setup: ModelSetup,
    kernels: Kernels,
    pages: int,
    page_size: int,
    fp8_products: bool = False,
    ranks: Ranks | None = None,
    slots: int = 1,
    window_pages: int = 0,
) -> Model:
    spec = setup.spec
    loader = Loader(setup, kernels, page_size, fp8_products, ranks.rank if ranks else 0, slots)
    caches = loader.allocate_caches(range(len(spec.layers)), pages, window_pages)
    embedding, lm_head = loader.embedding_and_lm_head()
    layers = []
    for index, cache in enumerate(caches):
        if ranks:
            ranks.check()  # a load can take minutes
        layers.append(loader.layer(index, cache))
    final_norm_weight = loader.final_norm_weight()
    loader.reader.check_all_used()
    return Model(
        kernels=kernels,
        embedding=embedding,
        layers=layers,
        final_norm_weight=final_norm_weight,
        lm_head=lm_head,
        eps=spec.eps,
        embedding_scale=setup.embedding_scale,
        update_scale=spec.multipliers.residual,
        ranks=ranks,
        head=HeadExtras(cap=spec.multipliers.logit_cap),
    )


def check_loads(folder: Path) -> None:
    """Raise what serving the folder's model would raise of its config and tensors. It holds one layer at a time."""
    spec = ModelSpec.read(folder)
    setup = ModelSetup(spec, folder, spec.vocab, max_len=1, round_weights=False, fp8_head=False, kv_dtype="bfloat16")
    loader = Loader(setup, ReferenceKernels(), page_size=16)
    loader.embedding_and_lm_head()
    for index in range(len(spec.layers)):
        loader.layer(index, cache=torch.empty(0))
    loader.final_norm_weight()
    loader.reader.check_all_used()


class Loader:
    """Reads one rank's share of a model, a part at a time. It is the `BlockLoader` that blocks load themselves with."""

    def __init__(
        self,
        setup: ModelSetup,
        kernels: Kernels,
        page_size: int,
        fp8_products: bool = False,
        rank: int = 0,
        slots: int = 1,
    ) -> None:
        self.device, self.dtype = kernels.device, setup.dtype
        self.rank, self.ranks = rank, setup.ranks
        self.slots = slots
        self.page_size = page_size
        self.fp8_products = fp8_products and setup.kv_dtype == "fp8"
        self.update_scale = setup.spec.multipliers.residual
        self.reader = Reader(setup.folder, setup.spec.quantization, kernels.device, setup.owns)
        self._setup = setup
        self._kernels = kernels
        self.weights = WeightLoader(self.reader, kernels, setup.dtype, setup.round_weights, rank, setup.ranks)
        self._rotary_tables: dict[Rope, Tensor] = {}

    def allocate_caches(self, layers: Sequence[int], pages: int, window_pages: int = 0) -> Sequence[Tensor]:
        """One KV pool for these layers. Returns each layer's part of it."""
        kv_dtype = self._setup.kv_dtype
        dtype = self._kernels.fp8.dtype if kv_dtype == "fp8" else getattr(torch, kv_dtype)
        own = self._setup.rank_spec.layers
        counts = [window_pages if self._setup.keeps_window(own[index].attention) else pages for index in layers]
        sizes = [count * self.page_size * own[i].mixer.cached_values for i, count in zip(layers, counts, strict=True)]
        caches = allocate(sum(sizes) * dtype.itemsize, self._kernels.device).view(dtype).split(sizes)
        if pages and self._kernels.device.type == "cpu":
            # First touches of K and V would make a draft's first pass look many times too dear.
            for cache in filter(len, caches):
                cache.view(torch.uint8).view(2, -1)[:, 0] = 0
        return caches

    def embedding_and_lm_head(self) -> tuple[Weight, Weight]:
        setup = self._setup
        embedding = lm_head = self.token_table()
        # Some exporters write an LM head of its own and leave the config tied.
        if not setup.spec.tied or "lm_head.weight" in self.reader.unused:
            lm_head = self.token_table("lm_head")
        tied = setup.spec.tied and (lm_head is embedding or lm_head.equal(embedding))
        packed = self.weights.from_values(embedding)
        if tied and setup.may_share_head:
            return packed, packed
        return packed, self.weights.from_values(lm_head[setup.columns(self.rank)], fp8=setup.fp8_head)

    def final_norm_weight(self) -> Tensor:
        """The LM head is linear, so a multiplier of the logits can be applied to its input."""
        spec = self._setup.spec
        return self.norm_weight("model.norm", spec.hidden) * spec.multipliers.logits

    def layer(self, index: int, cache: Tensor) -> Layer:
        return self._setup.spec.layers[index].load(self, cache, self._kv_scales(index))

    def matrices(self, block: BlockSpec) -> dict[str, Weight]:
        shards = block.shard(self.ranks).matrices
        return {name: self.weights.matrix(matrix, shards[name]) for name, matrix in block.matrices.items()}

    def values(self, module: str, shape: tuple[int, int]) -> Tensor:
        return self.reader.dequantized(module, shape).to(self.device)

    def pack(self, values: Tensor, experts: int = 1, bias: Tensor | None = None, gating: bool = False) -> Weight:
        return self.weights.from_values(values, experts=experts, bias=bias, gating=gating)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.reader.vector(name, *shape)

    def norm_weight(self, module: str, size: int) -> Tensor:
        return self.vector(f"{module}.weight", size) + self._setup.spec.multipliers.gain_offset

    def scalar(self, name: str) -> float:
        return float(self.reader.tensor(name, (1,), ())) if self.reader.checkpoint else 1.0

    def keeps_window(self, attention: AttentionSpec) -> bool:
        return self._setup.keeps_window(attention)

    def key_balance(self, attention: AttentionSpec) -> Tensor | None:
        whole = self.reader.key_balance(attention)  # a stored one must be sound, whether or not it is used
        if whole is None or not self._setup.balances_keys:
            return None
        shards = whole.split(attention.shard(self.ranks).kv_heads)
        return shards[self.rank * len(shards) // self.ranks].to(self._kernels.device, copy=True)

    def rotary(self, rope: Rope) -> Tensor:
        if rope not in self._rotary_tables:
            self._rotary_tables[rope] = rope.table(self._setup.max_len).to(self._kernels.device)
        return self._rotary_tables[rope]

    def token_table(self, module: str = "model.embed_tokens") -> Tensor:
        setup = self._setup
        values = self.reader.dequantized(module, (setup.spec.vocab, setup.spec.hidden), setup.dtype)[: setup.embedded]
        missing = setup.embedded - len(values)  # a draft lacks the tokens that its target's fine-tuning added
        return torch.nn.functional.pad(values, (0, 0, 0, missing)) if missing else values

    def _kv_scales(self, index: int) -> tuple[float, float]:
        """In terms of the back end's FP8 type."""
        if (attention := self._setup.spec.layers[index].attention) is None:
            return 1.0, 1.0
        self.reader.kv_scales(attention)  # stored ones must be sound, whether or not they are used
        if self._setup.kv_dtype != "fp8":
            return 1.0, 1.0
        k_scale, v_scale = self._setup.kv_scales[index] if self._setup.folder else (DUMMY_SCALE, DUMMY_SCALE)
        factor = self._kernels.fp8.scale_factor
        return k_scale * factor, v_scale * factor
