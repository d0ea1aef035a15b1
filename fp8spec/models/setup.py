"""A model with the precision that it is served in, and the bytes that it then takes."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fp8spec.kernels.formats import FP8, WeightFormat
from fp8spec.layout import Limits
from fp8spec.models.layer import CachingSpec, LayerSpec
from fp8spec.models.spec import ModelSpec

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
    window: int = 0  # layers whose window is at most this keep only that, in a pool of their own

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
        total += sum(rope.table_bytes(self.max_len) for rope in {mixer.rope for mixer in spec.attentions})
        if self.balances_keys:
            mixers = [mixer for mixer in spec.attentions if mixer.kv_modules[0] in spec.quantization.balanced]
            total += sum(mixer.cached_values // 2 for mixer in mixers) * torch.float32.itemsize
        return total + sum(self._layer_bytes(layer) for layer in spec.layers)

    def keeps_window(self, attention: CachingSpec | None) -> bool:
        return attention is not None and 0 < attention.window <= self.window

    @property
    def kv_bytes_per_token(self) -> int:
        """In the pool that keeps every token."""
        return self._kv_bytes(windowed=False)

    @property
    def window_bytes_per_token(self) -> int:
        return self._kv_bytes(windowed=True)

    @property
    def slot_bytes(self) -> int:
        """Of one sequence's recurrent states."""
        return sum(layer.mixer.slot_bytes(self.dtype) for layer in self.rank_spec.layers)

    def owns(self, tensor: str) -> bool:
        """Of the tensors in its folder."""
        return not self.spec.is_mtp(tensor)

    def pass_tokens(self, limits: Limits) -> int:
        """The most that go through all of a layer at once."""
        return limits.draft_tokens

    def _kv_bytes(self, windowed: bool) -> int:
        layers = [layer for layer in self.rank_spec.layers if self.keeps_window(layer.attention) == windowed]
        return sum(layer.mixer.cached_values for layer in layers) * _KV_VALUE_BYTES[self.kv_dtype]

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

    def _layer_bytes(self, layer: LayerSpec) -> int:
        total = layer.other_bytes(self.dtype)
        for matrix in layer.matrices.values():
            first = next(iter(matrix.experts[0]))  # all modules share a format
            centred = first in self.spec.quantization.mean_modules
            floats = (matrix.inputs if centred else 0) + (matrix.outputs if centred or matrix.biased else 0)
            expert = self.format(first).nbytes(matrix.outputs, matrix.inputs, self.dtype)
            total += len(matrix.experts) * (expert + floats * torch.float32.itemsize)
        return total

    @property
    def embedding_scale(self) -> float:
        factors = self.spec.multipliers
        rounded = torch.tensor(factors.embedding, dtype=self.dtype).item()
        return rounded if factors.rounded_embedding else factors.embedding
