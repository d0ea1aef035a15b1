"""A checkpoint's `quantization_config`, parsed once, whichever tool wrote it."""

import re
from dataclasses import dataclass
from fnmatch import translate
from functools import cache, cached_property
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import BF16, FP8_WEIGHT_ONLY, WeightFormat
from fp8spec.models.published import wrapped_names
from fp8spec.models.quantization import compressed_tensors, fp8, quark
from fp8spec.models.quantization.schemes import Parsed, Rule, Scheme


def _mxfp4(raw: dict[str, Any]) -> Parsed:
    """Only experts are stored so. They are widened to FP8 as they load, and their inputs stay BF16, as published."""
    return (), [(("*.experts.*",), Scheme(FP8_WEIGHT_ONLY))], False


_PARSERS = {"quark": quark.parse, "compressed-tensors": compressed_tensors.parse, "fp8": fp8.parse, "mxfp4": _mxfp4}
_EXPERT_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_FUSED_WITH = {"w1": "w3", "w3": "w1"}


@dataclass(frozen=True)
class Quantization:
    """A pattern is a glob over a module's name, or a regular expression after `re:`."""

    rules: tuple[Rule, ...] = ()  # the first match decides
    kv_scales: bool = False  # every layer has calibrated ones
    method: str | None = None  # `quant_method`
    exclude: tuple[str, ...] = ()
    kv_before_norm: bool = False  # any stored KV scales are from before the QK norm, and do not fit the cached keys
    centred: tuple[tuple[str, ...], ...] = ()  # the modules of each matrix whose inputs have a stored mean
    balanced: frozenset[str] = frozenset()  # the modules whose keys have a stored balance

    @staticmethod
    def uniform(format: WeightFormat) -> "Quantization":
        """Every matrix in one format, with dynamic inputs. A quantized one comes with KV scales."""
        return Quantization(((("*",), Scheme(format)),), kv_scales=True) if format.quantized else Quantization()

    @property
    def formats(self) -> set[WeightFormat]:
        """The quantized ones that it declares."""
        return {scheme.format for _, scheme in self.rules if scheme}

    @property
    def quantized(self) -> bool:
        return bool(self.formats)

    @cached_property
    def mean_modules(self) -> dict[str, str]:
        """For each centred module, the one under whose name its mean is stored: the first of its matrix."""
        return {module: modules[0] for modules in self.centred for module in modules}

    def scheme(self, module: str) -> Scheme | None:
        """None if the module is not quantized. It is decided by the config alone, since the plan has nothing else.

        A config may use any of a module's `spellings`. But gate and up run as one matrix, so spellings that part them
        are not the config's: `re:.*gate.*` may mean only the router of a Mixtral whose experts are w1, w2 and w3.
        """
        names = spellings(module)
        scheme = self._scheme_of(names)
        parent, _, role = module.rpartition(".")
        if role in _FUSED_WITH and scheme != self._scheme_of(spellings(f"{parent}.{_FUSED_WITH[role]}")):
            return self._scheme_of(names[:1])
        return scheme

    def format(self, module: str) -> WeightFormat:
        """What the checkpoint declares for a module."""
        scheme = self.scheme(module)
        return scheme.format if scheme else BF16

    @cached_property
    def _names_wrapper(self) -> bool:
        patterns = (*self.exclude, *(pattern for patterns, _ in self.rules for pattern in patterns))
        return any("language_model" in pattern for pattern in patterns)

    def _scheme_of(self, names: list[str]) -> Scheme | None:
        if self._names_wrapper:
            names = [spelt for name in names for spelt in (name, *wrapped_names(name))]
        if _matches(names, self.exclude):
            return None
        return next((scheme for patterns, scheme in self.rules if _matches(names, patterns)), None)

    @staticmethod
    def parse(raw: dict[str, Any] | None, source: str, qk_norm: bool = False) -> "Quantization":
        if not raw:
            return Quantization()
        try:
            method = raw.get("quant_method")
            if method not in _PARSERS:
                raise Fp8SpecError(f"quantization {method!r} is not supported, only {', '.join(_PARSERS)}")
            exclude, rules, kv_scales = _PARSERS[method](raw)
            for patterns in (exclude, *(patterns for patterns, _ in rules)):
                _compile(patterns)
        except Fp8SpecError as error:
            raise Fp8SpecError(f"{source}: {error}") from None
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise Fp8SpecError(f"{source}: quantization_config is malformed ({error!r})") from error
        # Only Quark writes `export`. Unless told otherwise it watches k_proj's output, which a QK norm then rescales.
        before_norm = qk_norm and "export" in raw and not raw.get("kv_cache_post_rope")
        return Quantization(tuple(rules), kv_scales and not before_norm, method, exclude, before_norm)


def spellings(name: str) -> list[str]:
    """A module's or tensor's name, then those that tools give it since transformers 5 renamed Mixtral's in memory."""
    if ".block_sparse_moe." not in name:
        return [name]
    renamed = ".".join(_EXPERT_PARTS.get(part, part) for part in name.split("."))
    return [name, renamed, renamed.replace(".block_sparse_moe.", ".mlp.")]


def _matches(names: list[str], patterns: tuple[str, ...]) -> bool:
    return any(pattern.match(name) for pattern in _compile(patterns) for name in names)


@cache
def _compile(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    """Globs become one expression, because a large MoE model tries hundreds of them on each of 36,000 modules."""
    globs = "|".join(translate(pattern) for pattern in patterns if not pattern.startswith("re:"))
    expressions = [pattern.removeprefix("re:") for pattern in patterns if pattern.startswith("re:")]
    return [re.compile(expression) for expression in expressions + ([globs] if globs else [])]
