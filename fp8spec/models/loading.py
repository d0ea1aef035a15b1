"""From a checkpoint's tensors to a `Model` on the device, one matrix at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fp8spec.kernels.allocate import allocate
from fp8spec.kernels.formats import FP8, WeightFormat
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.kernels.tensors import Weight
from fp8spec.layout import Limits
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.base import BlockSpec
from fp8spec.models.layer import Layer
from fp8spec.models.reader import DUMMY_SCALE, Reader
from fp8spec.models.rope import Rope
from fp8spec.models.spec import ModelSpec
from fp8spec.models.transformer import Model, Ranks
from fp8spec.models.weights import WeightLoader

KvScales = tuple[tuple[float, float], ...]  # for each layer's K and V, in terms of e4m3fn
_KV_VALUE_BYTES = {"fp8": 1, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True)
class ModelSetup:
    """A model, and the precision to serve it in."""

    spec: ModelSpec
    folder: Path | None  # None for dummy weights
    vocab: int  # ids from here on are padding, and are cut from the LM head
    max_len: int
    round_weights: bool  # round BF16 matrices to FP8 as they load
    fp8_head: bool
    kv_dtype: str  # fp8, bfloat16 or float32
    ranks: int = 1  # that share its matrices. Sizes in bytes are for one rank.
    dtype: torch.dtype = torch.bfloat16  # of the weights that are not quantized
    kv_scales: KvScales = ()  # of an FP8 cache, once the weights are at hand
    kv_measured: bool = False  # they were calibrated at load, in place of the checkpoint's
    mask_token: int = -1  # of a drafter that has one. It may lie in the padding, and still needs its embedding.

    @property
    def embedded(self) -> int:
        return max(self.vocab, self.mask_token + 1)

    @property
    def rank_spec(self) -> ModelSpec:
        return self.spec.shard(self.ranks)

    @property
    def balances_keys(self) -> bool:
        """Whether the stored key balances are used. They were fitted to the stored scales of an FP8 cache."""
        quantization = self.spec.quantization
        own_scales = self.kv_dtype == "fp8" and quantization.kv_scales and not self.kv_measured
        return own_scales and bool(quantization.balanced)

    def columns(self, rank: int) -> slice:
        """The tokens of one rank's part of the LM head."""
        return slice(self.vocab * rank // self.ranks, self.vocab * (rank + 1) // self.ranks)

    def format(self, module: str) -> WeightFormat:
        """The one that a layer's linear module is served in."""
        return FP8 if self.round_weights else self.spec.quantization.format(module)

    @property
    def embedding_bytes(self) -> int:
        return self.embedded * self.spec.hidden * self.dtype.itemsize

    @property
    def weight_bytes(self) -> int:
        spec = self.rank_spec
        total = self.embedding_bytes + self._lm_head_bytes()
        total += spec.hidden * torch.float32.itemsize  # the final norm
        total += sum(rope.table_bytes(self.max_len) for rope in {layer.mixer.rope for layer in spec.layers})
        if self.balances_keys:
            mixers = [layer.mixer for layer in spec.layers if layer.mixer.kv_modules[0] in spec.quantization.balanced]
            total += sum(mixer.kv_heads * mixer.head_size for mixer in mixers) * torch.float32.itemsize
        return total + sum(self._block_bytes(block) for layer in spec.layers for block in layer.blocks)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(layer.mixer.cached_values for layer in self.rank_spec.layers) * _KV_VALUE_BYTES[self.kv_dtype]

    def _lm_head_bytes(self) -> int:
        if self.spec.tied and self.may_share_head:
            return 0
        return self.lm_head_outputs * self.spec.hidden * (1 if self.fp8_head else self.dtype.itemsize) // self.ranks

    @property
    def lm_head_outputs(self) -> int:
        return self.vocab

    def state_bytes(self, limits: Limits) -> int:
        """Of what it keeps between passes, beside its KV."""
        return 0

    @property
    def may_share_head(self) -> bool:
        """Whether one packed matrix can be both a tied embedding and the LM head."""
        return not self.fp8_head and self.ranks == 1 and self.embedded == self.vocab

    def _block_bytes(self, block: BlockSpec) -> int:
        total = block.other_bytes(self.dtype)
        for matrix in block.matrices.values():
            for module, shape in matrix.experts[0].items():  # all experts share a format
                total += len(matrix.experts) * self.format(module).nbytes(*shape, self.dtype)
            centred = next(iter(matrix.experts[0])) in self.spec.quantization.mean_modules
            mean = matrix.inputs if centred else 0
            bias = matrix.outputs if centred or matrix.biased else 0
            total += (mean + bias) * torch.float32.itemsize
        return total


def load(
    setup: ModelSetup,
    kernels: Kernels,
    pages: int,
    page_size: int,
    fp8_products: bool = False,
    ranks: Ranks | None = None,
) -> Model:
    spec = setup.spec
    loader = Loader(setup, kernels, page_size, fp8_products, rank=ranks.rank if ranks else 0)
    caches = loader.allocate_caches(range(len(spec.layers)), pages)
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
        embedding_scale=spec.multipliers.embedding,
        update_scale=spec.multipliers.residual,
        ranks=ranks,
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
        self, setup: ModelSetup, kernels: Kernels, page_size: int, fp8_products: bool = False, rank: int = 0
    ) -> None:
        self.ranks = setup.ranks
        self.page_size = page_size
        self.fp8_products = fp8_products and setup.kv_dtype == "fp8"
        self.update_scale = setup.spec.multipliers.residual
        self.reader = Reader(setup.folder, setup.spec.quantization, kernels.device)
        self._setup = setup
        self._kernels = kernels
        self._rank = rank
        self.weights = WeightLoader(self.reader, kernels, setup.dtype, setup.round_weights, rank, setup.ranks)
        self._rotary_tables: dict[Rope, Tensor] = {}

    def allocate_caches(self, layers: Sequence[int], pages: int) -> Sequence[Tensor]:
        """One KV pool for these layers. Returns each layer's part of it."""
        kv_dtype = self._setup.kv_dtype
        dtype = self._kernels.fp8.dtype if kv_dtype == "fp8" else getattr(torch, kv_dtype)
        spec = self._setup.rank_spec
        sizes = [pages * self.page_size * spec.layers[index].mixer.cached_values for index in layers]
        caches = allocate(sum(sizes) * dtype.itemsize, self._kernels.device).view(dtype).split(sizes)
        if pages and self._kernels.device.type == "cpu":
            for cache in caches:  # first touches of K and V would make a draft's first pass look many times too dear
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
        return packed, self.weights.from_values(lm_head[setup.columns(self._rank)], fp8=setup.fp8_head)

    def final_norm_weight(self) -> Tensor:
        """The LM head is linear, so a multiplier of the logits can be applied to its input."""
        spec = self._setup.spec
        return self.vector("model.norm.weight", spec.hidden) * spec.multipliers.logits

    def layer(self, index: int, cache: Tensor) -> Layer:
        spec = self._setup.spec.layers[index]
        return Layer(spec.mixer.load(self, cache, self._kv_scales(index)), spec.feed_forward.load(self))

    def matrices(self, block: BlockSpec) -> dict[str, Weight]:
        shards = block.shard(self.ranks).matrices
        weights = {}
        for name, matrix in block.matrices.items():
            shard_shapes = list(shards[name].experts[0].values())
            weights[name] = self.weights.matrix(matrix.experts, shard_shapes, matrix.biased)
        return weights

    def unquantized(self, module: str, shape: tuple[int, int]) -> Weight:
        return self.weights.from_values(self.reader.dequantized(module, shape))

    def vector(self, name: str, size: int) -> Tensor:
        return self.reader.vector(name, size)

    def key_balance(self, attention: AttentionSpec) -> Tensor | None:
        whole = self.reader.key_balance(attention)  # a stored one must be sound, whether or not it is used
        if whole is None or not self._setup.balances_keys:
            return None
        shards = whole.split(attention.shard(self.ranks).kv_heads)
        return shards[self._rank * len(shards) // self.ranks].to(self._kernels.device, copy=True)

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
        self.reader.kv_scales(index)  # stored ones must be sound, whether or not they are used
        if self._setup.kv_dtype != "fp8":
            return 1.0, 1.0
        k_scale, v_scale = self._setup.kv_scales[index] if self._setup.folder else (DUMMY_SCALE, DUMMY_SCALE)
        factor = self._kernels.fp8.scale_factor
        return k_scale * factor, v_scale * factor
