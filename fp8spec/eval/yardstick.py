"""The yardstick of `kl_ratio`: the baseline, rounded correctly in the scheme that the candidate declares.

It takes no number from the candidate's tensors, so damage to those cannot excuse itself. Scales, means and balances
are fitted to the text as it is read, and smoothing to a little of the built-in calibration text.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from fp8spec.eval.baseline import Baseline
from fp8spec.eval.rounding import CacheRounding, fitted_scale, linears, rounded, rounded_inputs, simulated, smooth
from fp8spec.kernels.formats import FP8, InputFormat, WeightFormat
from fp8spec.models.checkpoint import read_record
from fp8spec.models.setup import ModelSetup
from fp8spec.models.smoothing import Peaks
from fp8spec.models.statistics import INPUT_FACTOR, modules_with, read_statistics
from fp8spec.text.calibration import built_in_prompts
from fp8spec.utils.arithmetic import ceil_div

# The share of the KL of weights rounded to nearest that GPTQ is expected to leave. Where such weights cause 60% of all
# KL, any true share from 0.2 to 0.8 gives a ratio from 0.8 to 1.4, which passes, and which fails when it is doubled.
_GPTQ_SHARE = 0.4
_ROWS_AT_ONCE = 64  # of a weight, so that no second copy of it is made
_TOKENS_FOR_CENTRE = 128
_PROMPTS_FOR_SMOOTHING, _TOKENS_FOR_SMOOTHING = 8, 128
_LEAST_SQUARE = 1e-12  # so that a feature which is always 0 divides nothing by it


@dataclass(frozen=True)
class _Rounding:
    """Of one linear module."""

    format: WeightFormat
    centred: bool = False
    one_scale: bool = False  # for all tokens


@dataclass(frozen=True)
class Yardstick:
    """Its fields are all that its results depend on, apart from the baseline and the text."""

    modules: Mapping[str, _Rounding]
    fp8_cache: bool
    gptq: bool = False
    balanced: tuple[str, ...] = ()  # the modules whose keys are
    fp8_attention: bool = False
    smoothed: tuple[str, ...] = ()  # the modules whose inputs are

    @staticmethod
    def of(setup: ModelSetup, fp8_attention: bool) -> "Yardstick":
        names = [name for layer in setup.spec.layers for matrix in layer.matrices.values() for name in matrix.modules]
        modules = {name: _declared(setup, name) for name in names}
        fp8_cache = setup.kv_dtype == "fp8"
        if not fp8_cache and not any(each.format.quantized for each in modules.values()):
            # With nothing to round, its KL could be 0, which measures nothing. So a 16-bit model is held to plain FP8.
            return Yardstick(dict.fromkeys(names, _Rounding(FP8)), fp8_cache=True)
        balanced = tuple(sorted(setup.spec.quantization.balanced)) if setup.balances_keys else ()
        smoothed = tuple(sorted(modules_with(INPUT_FACTOR, read_statistics(setup.folder)))) if setup.folder else ()
        return Yardstick(modules, fp8_cache, _declares_gptq(setup.folder), balanced, fp8_attention, smoothed)

    @property
    def precision(self) -> str:
        return "INT8" if any(each.format.int8 for each in self.modules.values()) else "FP8"

    @contextmanager
    def applied(self, baseline: Baseline) -> Iterator[None]:
        """The weights are rounded in place, since a second copy may not fit: the baseline is spoiled from here on."""
        if self.smoothed:
            smooth(baseline, self._fit_factors(baseline))
        error_kept = math.sqrt(_GPTQ_SHARE) if self.gptq else 1.0  # KL grows with the square of an error
        for name, module in linears(baseline).items():
            format = self.modules[name].format
            if format.quantized:
                for rows in module.weight.split(_ROWS_AT_ONCE):
                    rows.lerp_(rounded(rows, format.inputs if format.int8 else InputFormat.FP8), error_kept)
        cache = CacheRounding(self._balance, _cached, self.fp8_attention) if self.fp8_cache else None
        with simulated(baseline, self._activations, cache):
            yield

    def _fit_factors(self, baseline: Baseline) -> dict[str, Tensor]:
        modules = linears(baseline)
        peaks = {name: Peaks(name) for name in self.smoothed if name in modules}  # a wrong baseline may lack some
        with ExitStack() as hooks:
            for name, own in peaks.items():
                hooks.enter_context(modules[name].register_forward_pre_hook(partial(_observe, own)))
            for prompt in built_in_prompts(baseline.tokenizer)[:_PROMPTS_FOR_SMOOTHING]:
                baseline.hidden(prompt[:_TOKENS_FOR_SMOOTHING])
        return {name + INPUT_FACTOR: own.factors() for name, own in peaks.items()}

    def _activations(self, name: str, x: Tensor) -> Tensor:
        module = self.modules[name]
        scale = fitted_scale(x, module.format.inputs) if module.one_scale else None
        return rounded_inputs(x, module.format.inputs, scale, _centre(x) if module.centred else None)

    def _balance(self, name: str, q: Tensor, k: Tensor) -> Tensor | None:
        """The one that makes each feature as large in Q as in K."""
        if name not in self.balanced:
            return None
        kv_heads, head_size = k.shape[1], k.shape[3]
        q_size, k_size = (_root_mean_square(x.reshape(kv_heads, -1, head_size)) for x in (q, k))
        return (q_size / k_size).sqrt()


def _observe(peaks: Peaks, _: object, inputs: tuple[Tensor]) -> None:
    peaks.observe(inputs[0])


def _declared(setup: ModelSetup, module: str) -> _Rounding:
    quantization, format = setup.spec.quantization, setup.format(module)
    scheme = quantization.scheme(module)
    # FP8's error is relative, so a static scale that suits the text should cost it nothing. INT8's is not.
    one_scale = bool(scheme and scheme.static and format.int8)
    return _Rounding(format, module in quantization.mean_modules, one_scale)


def _declares_gptq(folder: Path | None) -> bool:
    recipe = read_record(folder).get("recipe")
    return isinstance(recipe, dict) and recipe.get("rounding") == "gptq"


def _centre(x: Tensor) -> Tensor:
    """Each feature's median over some of the tokens. A mean would follow the huge activations of the first."""
    tokens = x.flatten(0, -2)
    return tokens[:: ceil_div(len(tokens), _TOKENS_FOR_CENTRE)].median(0).values


def _root_mean_square(vectors: Tensor) -> Tensor:
    """Of each feature of each head, together with the one that RoPE turns it into."""
    squares = vectors.float().square().mean(1)
    return ((squares + squares.roll(squares.shape[1] // 2, 1)) / 2).clamp(min=_LEAST_SQUARE).sqrt()


def _cached(_: str, x: Tensor) -> Tensor:
    return rounded(x, InputFormat.FP8, fitted_scale(x, InputFormat.FP8))
