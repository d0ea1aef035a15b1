"""Every kernel variant that serving a model would launch, found by running its passes on `meta` tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.conformance.split_head import Rank
from fp8spec.drafters.select import select_drafter
from fp8spec.executor.step import Step
from fp8spec.kernels import formats
from fp8spec.kernels.formats import WeightFormat
from fp8spec.kernels.tensors import Router, State, Weight
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.layout import MAX_DRAFTS, DraftPass, Limits, Shape, StepShape
from fp8spec.models.blocks.attention import SelfAttention
from fp8spec.models.blocks.delta import DeltaNet
from fp8spec.models.blocks.moe import Moe
from fp8spec.models.heads.loading import HeadSetup
from fp8spec.models.heads.spec import METHODS, HeadSpec, named_head
from fp8spec.models.layer import Layer
from fp8spec.models.loading import load
from fp8spec.models.quantization import Quantization
from fp8spec.models.setup import ModelSetup
from fp8spec.models.shapes import NAMED
from fp8spec.models.spec import ModelSpec
from fp8spec.models.transformer import Model
from fp8spec.parallel.group import Group
from fp8spec.startup.checks import check_runs, divided

PAGE_SIZE = 64
_PAGES = 1 << 17  # a pool above 4 GiB, which rules out buffer loads as a real one does
# Experts, those that a token uses, and their width.
_MIXTRAL = 8, 2, 14336
_QWEN3_30B = 128, 8, 768
_QWEN3_235B = 128, 8, 1536
FAMILY_SHAPES = {"deepseek-r1": 8, "glm-4.5": 8, "minimax-m2": 8, "qwen3.5-397b-a17b": 8, "qwen3.5-27b": 1}  # and ranks
FAMILY_SHAPES |= {"gpt-oss-120b": 1, "gemma-4-26b-a4b": 1, "gemma-4-31b": 1}
_FAMILY_BOUNDS = Shape(1, 1, 1, 1), Shape(128, 1024, 1024, 8), Shape(256, 16384, 256, 16384)


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # the kernel's and the compiler's, all by name

    @staticmethod
    def bind(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> "Launch":
        return Launch(kernel, grid, dict(zip(kernel.arg_names, args, strict=False)) | kwargs)

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__


class Recorder(list[Launch]):
    """A launcher for `TritonKernels` that keeps the launches and runs none."""

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        self.append(Launch.bind(kernel, grid, *args, **kwargs))


class Unlinked(Group):
    """A rank whose collectives do nothing."""

    def _run(self, *collective: Any) -> None:
        pass


def one_layer(
    config: dict[str, Any],
    kernels: TritonKernels,
    pages: int,
    *,
    weights: WeightFormat | None = formats.FP8,
    centred: bool = False,
    fp8_head: bool = False,
    fp8_products: bool = True,
    ranks: int = 1,
    max_len: int | None = None,
) -> Model:
    """A model with dummy weights, cut to one layer of each kind. If they are quantized, its cache is FP8. It is rank 0.

    Without `weights`, the config's own quantization holds, with the cache that `serve` would give it.
    """
    spec = ModelSpec.parse(config, "config", Quantization.uniform(weights) if weights else None)
    spec = replace(spec, layers=tuple(spec.layers[index] for index in spec.distinct_layers))
    if centred:
        spec = spec.centred(
            [module for layer in spec.layers for each in layer.matrices.values() for module in each.modules]
        )
    kv_dtype = "fp8" if (weights.quantized if weights else spec.quantization.kv_scales) else "bfloat16"
    source = ModelSetup(spec, None, spec.vocab, max_len or spec.max_len, False, fp8_head, kv_dtype, ranks)
    check_runs("the model", source, kernels.support)
    source = divided(source, kernels.support)
    group = Unlinked(kernels, source, 0) if ranks > 1 else None
    return load(source, kernels, pages, PAGE_SIZE, fp8_products, group)


def allocate_state(model: Model, slots: int, samples: int, standard: bool = False) -> State:
    return State.allocate(
        model.kernels.device,
        slots=slots,
        max_len=len(model.attentions[0].rotary),
        page_size=PAGE_SIZE,
        vocab=model.lm_head.outputs,
        samples=samples,
        drafts=MAX_DRAFTS,
        top_logprobs=20,
        standard=standard,
    )


def shapes() -> Iterator[Shape]:
    """Plain decoding, verification and prompts, at sizes that reach every tile both split and whole."""
    for rows in (1, 32, 64, 128, 1024):
        yield Shape(rows, rows, rows, 1)
    for run in (4, 8, 16):
        yield from (Shape(rows, rows * run, rows * run, run) for rows in (2, 128))
    yield from (Shape(rows, tokens, rows, tokens) for rows, tokens in ((16, 256), (128, 1024), (256, 16384)))


def launches(target: str) -> list[Launch]:
    """Llama 8B and 70B, their draft, and mixtures. With repeats: only the compiler knows which are the same variant."""
    recorder = Recorder()
    kernels = TritonKernels(target, "meta", recorder)

    def build(name: str, weights: WeightFormat = formats.FP8, **options: bool) -> Model:
        return one_layer(NAMED[name], kernels, _PAGES, weights=weights, **options)

    draft, small, default = build("llama-3.2-1b", fp8_head=True), build("llama-3.1-8b"), build("llama-3.1-70b")
    # Each mixture borrows the attention of the Llama that is as wide.
    models = [_with_experts(small, *_MIXTRAL, formats.FP8), _with_experts(draft, *_QWEN3_30B, formats.FP8)]
    models.append(_with_experts(small, *_QWEN3_235B, formats.BF16))
    for format in kernels.support.formats:
        if format not in (formats.BF16, formats.FP8):  # the other models have these
            models += [_with_experts(draft, *_QWEN3_30B, format), build("llama-3.1-8b", format)]
    models += [build("llama-3.1-70b", format, centred=True) for format in (formats.INT8_ROTATED, formats.FP8)]
    models.append(_with_default_attention(draft))
    models += [draft, small, default, build("llama-3.1-70b", formats.BF16)]
    models += [_with_default_attention(build(name, fp8_head=True)) for name in ("llama-3.1-8b", "llama-3.1-70b")]
    coupled, standard = (allocate_state(default, 1024, 2048, standard) for standard in (False, True))

    def run(model: Model, state: State, shape: Shape) -> None:
        model.run(state, kernels.arrange(state, shape, DraftPass() if model.lm_head is draft.lm_head else None))

    for shape in (Shape(1, 1, 1, 1), Shape(256, 16384, 256, 16384)):
        for model in (build("llama-3.1-70b", formats.INT8), _with_default_attention(default), default):
            run(_with_options(model), coupled, shape)
        _run_last_rank(default, coupled, replace(shape, needs_logits=shape.rows > 1))
    _run_divided(kernels, coupled)
    for model, shape, needs_logits in product(models, shapes(), (False, True)):
        run(model, coupled, replace(shape, needs_logits=needs_logits))
    for model in (default, draft):
        run(model, standard, Shape(1, 1, 1, 1, needs_logits=True))
    kernels.look_up(coupled, 1, 2, 5)
    return [*family_launches(target), *_head_launches(target), *recorder]


def family_launches(target: str, names: Iterable[str] = FAMILY_SHAPES) -> list[Launch]:
    """Each family that has blocks of its own, with an FP8 cache and with its checkpoint's, on its usual ranks."""
    recorder = Recorder()
    kernels = TritonKernels(target, "meta", recorder)
    for name in names:
        weights = None if "quantization_config" in NAMED[name] else formats.FP8
        model = one_layer(NAMED[name], kernels, _PAGES, weights=weights, fp8_products=False, ranks=FAMILY_SHAPES[name])
        state = allocate_state(model, 1024, 2048)
        for each, shape in product((model, _with_other_cache(model)), _FAMILY_BOUNDS):
            batch = kernels.arrange(state, shape)
            residual = each.embed(batch)
            update = each.run_layers(residual, state, batch)
            if each.head.cap:
                each.sample(residual, update, state, batch)
    return recorder


def _with_other_cache(model: Model) -> Model:
    def changed(layer: Layer) -> Layer:
        if isinstance(layer.mixer, DeltaNet):
            return layer
        cache = layer.mixer.attention.cache
        dtype = model.kernels.fp8.dtype if cache.dtype == torch.bfloat16 else torch.bfloat16
        attention = replace(layer.mixer.attention, cache=torch.empty_like(cache, dtype=dtype))
        return replace(layer, mixer=replace(layer.mixer, attention=attention))

    return replace(model, layers=[changed(layer) for layer in model.layers])


def _head_launches(target: str) -> list[Launch]:
    """Each kind of head on Llama 70B, whose taps are the widest."""
    recorder = Recorder()
    kernels = TritonKernels(target, "meta", recorder)
    for method in METHODS:
        step = with_head("llama-3.1-70b", method, kernels)
        for rows, needs_logits in product((1, 128), (False, True)):
            verified = Shape(rows, 8 * rows, 8 * rows, 8, needs_logits)
            step.draft(StepShape(verified, Shape(rows, rows, rows, 1, needs_logits), drafts=1))
            step.verify(verified)
            step.write_context(verified)
    return recorder


def with_head(name: str, method: str, kernels: TritonKernels) -> Step:
    """A built-in shape, cut to one layer that is tapped at both ends, and a head of the published proportions."""
    target = one_layer(NAMED[name], kernels, _PAGES, fp8_products=False)
    spec = ModelSpec.named(name, {"num_hidden_layers": 1})
    config = named_head(NAMED[name], method)
    head = HeadSpec.parse(config, spec, taps=(0, 1, 1) if method == "eagle3" else (0, 1, 1, 1, 1))
    source = ModelSetup(spec, None, spec.vocab, spec.max_len, False, False, "fp8")
    options = EngineConfig(name, speculative=SpeculativeConfig(num_speculative_tokens=7))
    drafter = select_drafter(options, HeadSetup.beside(source, head, None, round_weights=True))
    limits = Limits(spec.max_len, 1024, 16384, 2048, MAX_DRAFTS, PAGE_SIZE, _PAGES)
    return Step(target, drafter.build(kernels, limits, source), None, allocate_state(target, 1024, 2048))


def _with_options(model: Model) -> Model:
    """What other checkpoints and flags bring: a bias, static scales, QK norm, a window and the smallest pages."""
    (layer,), (attention,) = model.layers, model.attentions
    assert isinstance(layer.mixer, SelfAttention)
    norm_weight = model.final_norm_weight[: attention.head_size]
    cache = attention.cache.view(2, -1, attention.kv_heads, 16 * attention.head_size)
    attention = replace(
        attention, q_norm_weight=norm_weight, k_norm_weight=norm_weight, window=4096, page_size=16, cache=cache
    )
    static = {name: replace(weight, input_scale=0.1) for name, weight in layer.matrices.items()}
    static["qkv"] = replace(static["qkv"], bias=layer.mixer.qkv.scales)
    layer = replace(layer, mixer=replace(layer.mixer, attention=attention))
    return replace(model, layers=[_with_matrices(layer, static)])


def _with_default_attention(model: Model) -> Model:
    """As a checkpoint from `quantize` is served: balanced keys, and BF16 products."""
    (layer,), (attention,) = model.layers, model.attentions
    assert isinstance(layer.mixer, SelfAttention)
    balance = torch.empty(attention.kv_heads, attention.head_size, device="meta")
    mixer = replace(layer.mixer, attention=replace(attention, key_balance=balance, fp8_products=False))
    return replace(model, layers=[replace(layer, mixer=mixer)])


def _with_experts(model: Model, experts: int, top_k: int, width: int, format: WeightFormat) -> Model:
    (layer,), hidden = model.layers, model.embedding.inputs
    recent = torch.empty(model.lm_head.outputs, top_k, dtype=torch.int16, device="meta")
    router = Router(replace(_empty(model, experts, hidden), gating=True), top_k, True, recent)
    up, down = _empty(model, 2 * width, hidden, format, experts), _empty(model, hidden, width, format, experts)
    mlp = layer.feed_forward
    moe = Moe(mlp.norm_weight, mlp.eps, mlp.update_scale, router, gate_up=up, down=down)
    return replace(model, layers=[replace(layer, feed_forward=moe)])


def _with_matrices(layer: Layer, matrices: dict[str, Weight]) -> Layer:
    def changed(block: Any) -> Any:
        return replace(block, **{name: weight for name, weight in matrices.items() if hasattr(block, name)})

    return Layer(changed(layer.mixer), changed(layer.feed_forward))


def _run_divided(kernels: TritonKernels, state: State) -> None:
    """The layers of one of Llama 70B's eight ranks, with sums on both sides of `group.SMALL`."""
    model = one_layer(NAMED["llama-3.1-70b"], kernels, _PAGES, fp8_products=False, ranks=8)
    for shape in shapes():
        batch = kernels.arrange(state, shape)
        model.run_layers(model.embed(batch), state, batch)


def _run_last_rank(model: Model, state: State, shape: Shape) -> None:
    """The head of the last of eight ranks."""
    kernels, vocab = model.kernels, model.lm_head.outputs
    rank = Rank.divide(kernels, tuple(range(0, vocab, vocab // 8)), shape.samples, vocab)[-1]
    head, batch = _empty(model, vocab // 8, model.lm_head.inputs), kernels.arrange(state, shape)
    x = kernels.add_rms_norm(
        kernels.embed(model.embedding, batch.tokens), None, model.final_norm_weight, 0.0, head, batch.samples, True
    )
    kernels.sample(x, head, state, batch, rank)


def _empty(model: Model, outputs: int, inputs: int, format: WeightFormat = formats.BF16, experts: int = 1) -> Weight:
    """The loader would draw dummy values for each expert, which takes seconds."""
    dtype = model.kernels.fp8.dtype if format.fp8 else torch.int8 if format.int8 else torch.bfloat16
    values = torch.empty(experts * outputs, inputs, dtype=dtype, device="meta")
    shape = format.scales_shape(len(values), inputs)
    scales = torch.empty(shape, device="meta") if shape else None
    return model.kernels.pack(Weight(values, outputs, inputs, scales, experts=experts, format=format))
