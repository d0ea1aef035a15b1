"""A model's architecture, read from its config.json."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import FP8, ROTATION
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.base import size_of
from fp8spec.models.blocks.moe import MoeSpec
from fp8spec.models.config import override, read_config, transformers_config
from fp8spec.models.families import FAMILIES, REFUSED
from fp8spec.models.families.family import Mtp, Multipliers
from fp8spec.models.heads.detect import head_method
from fp8spec.models.layer import CachingSpec, LayerSpec
from fp8spec.models.quantization import Quantization
from fp8spec.models.rope import context_length
from fp8spec.models.shapes import NAMED
from fp8spec.models.statistics import INPUT_MEAN, KEY_BALANCE, modules_with, read_statistics

_SIZE_KEYS = "num_hidden_layers", "hidden_size", "vocab_size", "max_position_embeddings"


@dataclass(frozen=True)
class ModelSpec:
    layers: tuple[LayerSpec, ...]
    hidden: int
    vocab: int  # rows of the embedding, padding included
    max_len: int
    eps: float  # of the final norm
    tied: bool  # the LM head is the embedding
    multipliers: Multipliers
    quantization: Quantization
    mtp: Mtp | None = None  # as the config declares it; the checkpoint may lack it

    @staticmethod
    def read(folder: Path, overrides: Mapping[str, Any] | None = None) -> "ModelSpec":
        origin = f"{folder / 'config.json'}{' with hf_overrides' if overrides else ''}"
        config = read_config(folder, overrides)
        if method := head_method(config):
            raise Fp8SpecError(
                f"{folder} holds a head that drafts for another model ({method}), and cannot run alone. "
                "Name its target, and give the head to --spec-model, or to quantize's --draft"
            )
        spec = ModelSpec.parse(config, origin)
        stored = read_statistics(folder)
        return spec.centred(modules_with(INPUT_MEAN, stored)).balanced(modules_with(KEY_BALANCE, stored))

    @staticmethod
    def named(name: str, overrides: Mapping[str, Any] | None = None) -> "ModelSpec":
        """One of NAMED, in FP8 unless `overrides` give a `quantization_config`."""
        config = override(NAMED[name], overrides or {}, name)
        return ModelSpec.parse(config, name, None if "quantization_config" in config else Quantization.uniform(FP8))

    @staticmethod
    def parse(raw: dict[str, Any], origin: str, quantization: Quantization | None = None) -> "ModelSpec":
        """`origin` names the config in errors."""
        model_type = raw.get("model_type")
        if model_type in REFUSED:
            raise Fp8SpecError(f"{origin}: architecture {model_type!r} is not supported, for {REFUSED[model_type]}")
        if model_type not in FAMILIES:
            raise Fp8SpecError(f"{origin}: architecture {model_type!r} is not supported; use {', '.join(FAMILIES)}")
        family = FAMILIES[model_type]
        config = transformers_config(raw, origin)
        try:
            for key in _SIZE_KEYS:
                size_of(config, key)
            layers = tuple(family.layer(config, index) for index in range(config.num_hidden_layers))
            multipliers, mtp = family.multipliers(config), family.mtp(config)
        except Fp8SpecError as error:
            raise Fp8SpecError(f"{origin}: {error}") from None
        if quantization is None:
            qk_norm = any(isinstance(layer.mixer, AttentionSpec) and layer.mixer.qk_norm for layer in layers)
            quantization = Quantization.parse(raw.get("quantization_config"), origin, qk_norm)
        return ModelSpec(
            layers=layers,
            hidden=config.hidden_size,
            vocab=config.vocab_size,
            max_len=context_length(config),
            eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            multipliers=multipliers,
            quantization=quantization,
            mtp=mtp,
        )

    @property
    def attentions(self) -> list[CachingSpec]:
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def recurrent(self) -> bool:
        return len(self.attentions) < len(self.layers)

    @property
    def distinct_layers(self) -> list[int]:
        """The first layer of each kind. The others launch the same kernels."""

        def kind(layer: LayerSpec) -> tuple[object, ...]:
            window = layer.attention and layer.attention.window
            return type(layer.mixer), layer.mixer.widest, window, type(layer.feed_forward)

        kinds = [kind(layer) for layer in self.layers]
        return [kinds.index(each) for each in dict.fromkeys(kinds)]

    def is_mtp(self, tensor: str) -> bool:
        return self.mtp is not None and tensor.startswith(self.mtp.prefixes)

    @property
    def moe_blocks(self) -> list[MoeSpec]:
        return [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoeSpec)]

    @property
    def sparsity(self) -> float:
        """The share of the experts that one token uses; 1 for a dense model."""
        return max((moe.top_k / moe.experts for moe in self.moe_blocks), default=1.0)

    def centred(self, modules: Collection[str]) -> "ModelSpec":
        """With a mean taken off the inputs of each matrix that starts with one of `modules`, if it can take one."""
        centred = []
        for matrix in (matrix for layer in self.layers for matrix in layer.matrices.values() if not matrix.top_k):
            first, *others = matrix.modules
            if first in modules and (scheme := self.quantization.scheme(first)) and scheme.takes_mean:
                centred.append((first, *others))
        return replace(self, quantization=replace(self.quantization, centred=tuple(centred)))

    def balanced(self, modules: Collection[str]) -> "ModelSpec":
        """With a balance for the keys that each of `modules` gives, if their heads can be rotated."""
        mixers = [mixer for mixer in self.attentions if isinstance(mixer, AttentionSpec)]
        able = frozenset(mixer.kv_modules[0] for mixer in mixers if mixer.head_size % ROTATION == 0)
        return replace(self, quantization=replace(self.quantization, balanced=able.intersection(modules)))

    def shard(self, ranks: int) -> "ModelSpec":
        """With the heads and widths that one of so many ranks holds."""
        return replace(self, layers=tuple(layer.shard(ranks) for layer in self.layers))
