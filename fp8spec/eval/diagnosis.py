"""Where a failed model loses its accuracy. The checkpoint is replayed in transformers, one part at a time."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from fp8spec.eval import divergence
from fp8spec.eval.baseline import Baseline
from fp8spec.eval.rounding import CacheRounding, Change, linears, rounded, rounded_inputs, simulated, smooth
from fp8spec.kernels.formats import InputFormat
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.checkpoint import read_record, weight_files
from fp8spec.models.hashing import file_sha256
from fp8spec.models.hf import on_disk
from fp8spec.models.quantization import spellings
from fp8spec.models.reader import Reader
from fp8spec.models.setup import ModelSetup
from fp8spec.models.statistics import read_statistics
from fp8spec.startup.resolve import Setup

TOKENS = 384  # that are replayed. There are six passes and one backward.
_UNEXPLAINED = 1.5  # the engine's KL over the replay's; two correct roundings of one text differ by less
_RANKED, _EXCLUDED = 8, 4
_FIELD_WORDS = {
    "frequencies": "RoPE frequencies",
    "embedding": "the embedding multiplier",
    "residual": "the residual multiplier",
    "logits": "the logits' multiplier",
}
_ADVICE = {
    "weights": "The stored weights carry the most loss. If one matrix stands far above the rest, its bytes or scale "
    "may be damaged: quantize again. Otherwise keep the worst in BF16.",
    "activations": "Rounding the activations carries the most loss. If one matrix stands far above the rest, its "
    "static scale or its mean may not suit this text: quantize again. Otherwise keep the worst in BF16.",
    "KV cache": "The FP8 KV cache carries the most loss. Calibrate on text like yours, raise kv_headroom in the "
    "recipe, or serve with --kv-cache-dtype bfloat16. This part includes --fp8-attention, if that is on.",
    "engine": "The checkpoint's numbers do not explain the loss: in transformers they do better than on the engine. "
    "Look at the suite's engine options, and run `fp8spec doctor`.",
}


@dataclass(frozen=True)
class Diagnosis:
    cause: str  # weights, activations, KV cache, engine, config, baseline or speculation
    advice: str
    kl: dict[str, float] = field(default_factory=dict)
    layers: list[dict[str, Any]] = field(default_factory=list)  # worst first
    recipe: list[str] = field(default_factory=list)


SPECULATION = Diagnosis(
    "speculation",
    "Only checks of drafting and sampling failed, so rounding is not the cause. If acceptance alone is low, "
    "choose another draft; otherwise run `fp8spec doctor`.",
)
_WRONG_BASELINE = (
    "The weights differ most, and the baseline's files are not those that the checkpoint was made from. "
    "Give that model as --baseline: fp8spec.json names it."
)


class _Stored:
    """The candidate's numbers, before any back end has converted or packed them."""

    def __init__(self, setup: ModelSetup) -> None:
        spec, self.setup = setup.spec, setup
        self.reader = Reader(setup.folder, spec.quantization, torch.device("cpu"))
        self.input_scale = cache(self.reader.input_scale)
        self.matrix_of = {  # the layer and the matrix that each linear module is part of
            module: (index, name)
            for index, layer in enumerate(spec.layers)
            for name, matrix in layer.matrices.items()
            for module in matrix.modules
        }
        layers = [(index, layer.attention) for index, layer in enumerate(spec.layers)]
        self.cache_of = {module: index for index, mixer in layers if mixer for module in mixer.kv_modules}

    def weight(self, name: str, like: Tensor) -> Tensor:
        if like.dim() != 2:
            return self.reader.tensor(name, like.shape).to(like)
        values = self.reader.dequantized(module := name.removesuffix(".weight"), (len(like), like.shape[1])).float()
        if self.setup.round_weights and module in self.matrix_of:
            values = rounded(values, InputFormat.FP8)
        return values.to(like)

    def activations(self, module: str, x: Tensor) -> Tensor:
        mean = self.reader.input_mean(module, x.shape[-1])
        return rounded_inputs(x, self.setup.format(module).inputs, self.input_scale(module), mean)

    def balance(self, module: str, _q: Tensor, _k: Tensor) -> Tensor | None:
        mixer = self.setup.spec.layers[self.cache_of[module]].mixer
        return self.reader.key_balance(mixer) if self.setup.balances_keys and isinstance(mixer, AttentionSpec) else None

    def cached(self, module: str, x: Tensor) -> Tensor:
        if self.setup.kv_dtype != "fp8":
            return x
        k_scale, v_scale = self.setup.kv_scales[self.cache_of[module]]
        return rounded(x, InputFormat.FP8, v_scale if module.endswith("v_proj") else k_scale)


def diagnose(
    baseline: Baseline, candidate: Setup, ids: Sequence[int], scored: list[int], engine_kl: float | None
) -> Diagnosis:
    """`engine_kl` is the candidate's at the `scored` positions, if measured. This spoils the baseline's weights."""
    setup = candidate.target
    ours = setup.spec
    # These may differ.
    theirs = replace(baseline.spec, quantization=ours.quantization, max_len=ours.max_len, tied=ours.tied, mtp=ours.mtp)
    differing = dict.fromkeys(_differences(ours, theirs))
    if differing:
        names = ", ".join(_FIELD_WORDS.get(name, name) for name in differing)
        return Diagnosis("config", f"The two config.json files describe different models: they differ in {names}.")

    smooth(baseline, read_statistics(setup.folder) if setup.folder else {})  # so its matrices get the same inputs
    stored, targets = _Stored(setup), [ids[position + 1] for position in scored]
    reference = divergence.summarize(targets, baseline.logits(ids, scored))

    def kl(activations: Change | None = None, cache: CacheRounding | None = None) -> float:
        with simulated(baseline, activations, cache):
            logits = baseline.logits(ids, scored)
            return float(divergence.compare(targets, reference, logits)["kl"].nan_to_num(torch.inf).mean())

    damage = _damage(baseline, stored, ids[: TOKENS + 1])
    fp8_attention = candidate.config.fp8_attention and setup.kv_dtype == "fp8"
    kv_cache = CacheRounding(stored.balance, stored.cached, fp8_attention)
    parts = {"activations": kl(stored.activations), "KV cache": kl(cache=kv_cache)}
    for name, parameter in baseline.model.named_parameters():
        if stored.reader.names.intersection(spellings(name := on_disk(baseline.model.config, name))):
            parameter.data = stored.weight(name, parameter)
    parts = {"weights": kl()} | parts
    together = kl(stored.activations, kv_cache)
    totals = parts | {"together": together} | ({} if engine_kl is None else {"engine": engine_kl})
    unexplained = engine_kl is not None and engine_kl > _UNEXPLAINED * together
    cause = "engine" if unexplained else max(parts, key=parts.__getitem__)
    if cause == "weights" and is_other_source(setup.folder, baseline.folder):
        return Diagnosis("baseline", _WRONG_BASELINE, totals)

    whole = sum(damage.values()) or 1.0
    layers = [
        {"layer": layer, "part": part, "share": value / whole} for (layer, part), value in damage.most_common(_RANKED)
    ]
    matrices = [key for key, value in damage.most_common() if key[1] != "KV cache" and value][:_EXCLUDED]
    kept = [module for key in matrices for module, part in stored.matrix_of.items() if part == key]
    kept += [module for module in stored.matrix_of if not setup.format(module).quantized]
    kept = [re.sub(r"\.experts\.\d+\.", ".experts.*.", module) for module in kept]
    is_int8 = any(format.int8 for format in ours.quantization.formats)
    recipe = read_record(setup.folder).get("recipe") or {"version": 1, "scheme": "int8" if is_int8 else "ptpc"}
    lines = yaml.safe_dump(recipe | {"exclude": list(dict.fromkeys(kept))}, sort_keys=False).splitlines()
    helps = matrices and cause in ("weights", "activations")

    advice = _ADVICE[cause]
    if cause == "activations" and not is_int8:
        advice += " Or use --scheme int8, which loses least."
    if engine_kl is None:
        advice += " The engine itself was not examined: that needs a suite with text."
    return Diagnosis(cause, advice, totals, layers, lines if helps else [])


def is_other_source(checkpoint: Path | None, baseline: Path) -> bool:
    """Whether the checkpoint records that it was made from other files of weights than the baseline's."""
    recorded = read_record(checkpoint).get("source_sha256")
    return bool(recorded and set(recorded.values()) != set(map(file_sha256, weight_files(baseline))))


def _differences(ours: Any, theirs: Any, name: str = "") -> Iterator[str]:
    """The names of the innermost fields in which two specs differ. Each may come once for every layer."""
    if ours == theirs:
        return
    if is_dataclass(ours) and type(ours) is type(theirs):
        for each in fields(ours):
            yield from _differences(getattr(ours, each.name), getattr(theirs, each.name), each.name)
    elif name == "layers" and len(ours) == len(theirs):
        for our_layer, their_layer in zip(ours, theirs, strict=True):
            yield from _differences(our_layer, their_layer)
    else:
        yield name


def _damage(baseline: Baseline, stored: _Stored, ids: Sequence[int]) -> Counter[tuple[int, str]]:
    """Each matrix's and each cache's part in the KL, to second order, from one backward pass.

    An error e in a tensor adds about (g . e)^2 / 2, where g is the gradient of the logprob of tokens drawn from the
    model itself. Trying the layers one by one would take a pass for each.
    """
    damage: Any = Counter()

    def watch(part: tuple[int, str], clean: Tensor, changed: Tensor) -> None:
        error = (changed - clean).detach().float()

        def add(gradient: Tensor) -> None:
            effect = (gradient * error).sum(-1).square().sum().nan_to_num(1e30)
            damage[part] += float(effect) / 2

        clean.register_hook(add)

    def on_linear(name: str) -> Callable[..., None]:
        def hook(module: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
            x, weight = stored.activations(name, inputs[0].detach()), stored.weight(f"{name}.weight", module.weight)
            watch(stored.matrix_of[name], output, nn.functional.linear(x, weight, module.bias))

        return hook

    def on_cache(name: str, x: Tensor) -> Tensor:
        watch((stored.cache_of[name], "KV cache"), x, stored.cached(name, x.detach()))
        return x

    hooks = [module.register_forward_hook(on_linear(name)) for name, module in linears(baseline).items()]
    hooks.append(baseline.model.get_input_embeddings().register_forward_hook(lambda _, __, x: x.requires_grad_()))
    try:
        with simulated(baseline, cache=CacheRounding(stored.balance, on_cache)):
            logits = torch.cat(list(baseline.logits(ids)))
        drawn = torch.multinomial(logits.detach().softmax(1).cpu(), 1, generator=torch.Generator().manual_seed(0))
        logits.log_softmax(1).gather(1, drawn.to(logits.device)).sum().backward()
    finally:
        for hook in hooks:
            hook.remove()
    return damage
