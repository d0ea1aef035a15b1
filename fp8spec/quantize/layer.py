"""Quantizing one decoder layer: watch it run unrounded, then round its matrices."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor, nn

from fp8spec.kernels.formats import E4M3FN, INT8_LIMIT, hadamard
from fp8spec.models import mxfp4, smoothing
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.latent import LatentSpec
from fp8spec.models.blocks.mlp import MlpSpec
from fp8spec.models.layer import LayerSpec
from fp8spec.models.statistics import INPUT_FACTOR, INPUT_MEAN, KEY_BALANCE
from fp8spec.quantize.gptq import Gptq
from fp8spec.quantize.moments import Hessian, KeyBalance, Mean
from fp8spec.quantize.quark import QuarkLayer
from fp8spec.quantize.recipe import Recipe

# FP8's grid repeats at each doubling, so any scale up to twice Quark's is as fine, and clips nothing.
_SCALE_FACTORS = 2 ** (torch.arange(16) / 16)


class LayerQuantizer:
    def __init__(
        self,
        spec: LayerSpec,
        recipe: Recipe,
        linears: dict[str, nn.Linear],
        device: torch.device,
        exact: Collection[str] = (),
    ) -> None:
        """`linears` are those to quantize: of each matrix, all modules or none. The `exact` ones fit FP8 already."""
        self._spec = spec
        self._scheme = recipe.scheme
        self._linears = linears
        self._quark = QuarkLayer(spec, recipe, linears, device)
        self._exact = [] if recipe.scheme == "int8" else [module for module in linears if module in exact]
        self._balance = KeyBalance()
        self._means: dict[str, Mean] = {}
        self._hessians: dict[tuple[str, ...], Hessian] = {}  # by the modules that share their inputs
        for matrix in spec.matrices.values():
            dense = not matrix.top_k
            for modules in (tuple(expert) for expert in matrix.experts if expert.keys() <= linears.keys()):
                first = modules[0]
                if recipe.scheme == "static":
                    _watch(linears[first], partial(self._quark.observe_input, first))
                elif dense:
                    self._means[first] = Mean(matrix.inputs, device)
                    _watch(linears[first], self._means[first].observe)
                if recipe.rounding == "gptq" and first not in self._exact:
                    self._hessians[modules] = Hessian(matrix.inputs, device, whole_samples=dense)
                    _watch(linears[first], self._hessians[modules].observe)
        self._peaks: dict[str, smoothing.Peaks] = {}  # of the matrices to smooth
        if recipe.scheme == "int8" and isinstance(spec.feed_forward, MlpSpec):
            for first, *_ in (matrix.modules for matrix in spec.feed_forward.matrices.values()):
                if first in linears:
                    self._peaks[first] = smoothing.Peaks(first)
                    _watch(linears[first], self._peaks[first].observe)

    def observe_attention(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        mixer = self._spec.mixer
        if isinstance(mixer, LatentSpec):
            self._quark.observe_keys(k[..., mixer.plain_key :])
        elif isinstance(mixer, AttentionSpec):
            self._quark.observe_keys(k)
            self._quark.observe_values(v)
            order = mixer.rope.order()
            self._balance.observe(q[0][..., order], k[0][..., order])

    def watch_latents(self, reader: nn.Linear) -> None:
        _watch(reader, self._quark.observe_values)

    def statistics(self) -> dict[str, Tensor]:
        """The input means and factors and the key balance, under their names in our own file."""
        factors = self._factors()
        found = {module + INPUT_MEAN: mean.value() / factors.get(module, 1) for module, mean in self._means.items()}
        found |= {module + INPUT_FACTOR: factor for module, factor in factors.items()}
        if isinstance(self._spec.mixer, AttentionSpec):
            found[self._spec.mixer.kv_modules[0] + KEY_BALANCE] = self._balance.value()
        return found

    def export(self, read: Callable[[str], Tensor], gain_offset: float = 0.0) -> dict[str, Tensor]:
        """All that differs from the source, whose tensors `read` gives, by name. It spoils the layer's weights."""
        multipliers = smoothing.multipliers(self._spec, self.statistics())
        if self._scheme == "int8":
            for module, linear in self._linears.items():
                if (multiplier := multipliers.pop(f"{module}.weight", None)) is not None:
                    linear.weight.mul_(multiplier.to(linear.weight))
                linear.weight.copy_(hadamard(linear.weight))
        self._quark.fit_weight_scales()
        for scales in map(self._quark.weight_scales, self._exact):
            scales.copy_(mxfp4.exact_scales(scales))
        for modules, hessian in self._hessians.items():
            self._round(modules, self._gptq(hessian.take(), self._factors().get(modules[0])))
        unrounded = {name: smoothing.smoothed(name, read(name), by, gain_offset) for name, by in multipliers.items()}
        return self._quark.export() | unrounded

    def _factors(self) -> dict[str, Tensor]:
        return {module: peaks.factors() for module, peaks in self._peaks.items()}

    def _gptq(self, hessian: Tensor, factors: Tensor | None) -> Gptq:
        if self._scheme != "int8":
            return Gptq(hessian, _nearest_fp8)
        if factors is not None:
            hessian.div_(factors.to(hessian)).div_(factors.to(hessian)[:, None])
        # Damping came first, since after the rotation an outlier would damp its neighbours too.
        hessian = hadamard(hessian)
        return Gptq(hadamard(hessian.T), _nearest_int8)

    def _round(self, modules: tuple[str, ...], gptq: Gptq) -> None:
        """Put the modules' weights on their scales' grid, so that exporting rounds nothing further."""
        weights = [self._linears[module].weight for module in modules]
        scales = [self._quark.weight_scales(module) for module in modules]
        if self._scheme == "ptpc":
            for weight, scale in zip(weights, scales, strict=True):
                scale *= gptq.best_factors(weight / scale, _SCALE_FACTORS.to(scale.device))[:, None]
        rounded = gptq.round(torch.cat([weight / scale for weight, scale in zip(weights, scales, strict=True)]))
        parts = rounded.split([len(weight) for weight in weights])
        for weight, part, scale in zip(weights, parts, scales, strict=True):
            torch.mul(part, scale, out=weight)


def _watch(linear: nn.Linear, observe: Callable[[Tensor], None]) -> None:
    def hook(_: nn.Module, arguments: tuple[Tensor]) -> None:
        observe(arguments[0].flatten(0, -2))

    linear.register_forward_pre_hook(hook)


def _nearest_fp8(values: Tensor) -> Tensor:
    return E4M3FN.round(values).float()


def _nearest_int8(values: Tensor) -> Tensor:
    return values.round().clamp_(-INT8_LIMIT, INT8_LIMIT)
