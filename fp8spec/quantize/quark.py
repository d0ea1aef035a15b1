"""Everything that touches AMD Quark: its config, its observers and quantizers, and its export format."""

import os
import sys
from dataclasses import asdict
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from fp8spec.models.layer import LayerSpec
from fp8spec.models.quantization.quark import declare_rotated
from fp8spec.quantize.recipe import Recipe

# Quark reads these on import. Without them it logs 18 KB and spends a minute in torch.compile.
os.environ.setdefault("QUARK_LOG_LEVEL", "error")
os.environ.setdefault("QUARK_DISABLE_COMPILE", "1")
# Importing this module of Quark's builds a C++ extension, which needs a compiler and ninja. Nothing that we use
# calls it, so an empty one stands in. The name is private, which is one reason why pyproject.toml pins Quark's series.
_extensions = ModuleType("quark.torch.kernel.hw_emulation.extensions")
vars(_extensions)["kernel_ext"] = None
sys.modules.setdefault(_extensions.__name__, _extensions)

# On a ROCm host the import runs `rocminfo`, and fails without it. The answer steers only code that we never call.
with patch.object(torch.cuda, "is_available", lambda: False):
    import quark.torch.export.constants  # noqa: F401

from quark.torch import LLMTemplate  # noqa: E402
from quark.torch.export.config.config import JsonExporterConfig  # noqa: E402
from quark.torch.export.nn.modules.qparamslinear import QParamsLinear  # noqa: E402
from quark.torch.export.utils import _fix_state_dict_key_on_save  # noqa: E402
from quark.torch.quantization.config.config import Int8PerChannelSpec, QConfig, QLayerConfig  # noqa: E402
from quark.torch.quantization.config.type import ScaleType  # noqa: E402
from quark.torch.quantization.nn.modules import QuantLinear  # noqa: E402
from quark.torch.quantization.tensor_quantize import FakeQuantizeBase  # noqa: E402

_SCHEMES = {"ptpc": "ptpc_fp8", "static": "fp8", "int8": "fp8spec_int8"}  # Quark's name for each of ours
LLMTemplate.register_scheme(
    _SCHEMES["int8"],
    config=QLayerConfig(
        weight=Int8PerChannelSpec(symmetric=True, ch_axis=0, is_dynamic=False).to_quantization_spec(),
        input_tensors=Int8PerChannelSpec(symmetric=True, ch_axis=1, is_dynamic=True).to_quantization_spec(),
    ),
)


def _config(recipe: Recipe, fp8_cache: bool = True) -> QConfig:
    """Quark has templates for only some families. All that it needs from one is which modules give K and V."""
    template = LLMTemplate(model_type="fp8spec", kv_layers_name=["*k_proj", "*v_proj"])
    config = template.get_config(_SCHEMES[recipe.scheme], kv_cache_scheme="fp8" if fp8_cache else None)
    config.kv_cache_post_rope = fp8_cache
    for layer in [
        config.global_quant_config,
        *config.layer_quant_config.values(),
        *config.kv_cache_quant_config.values(),
    ]:
        for tensors in filter(None, [layer.weight, layer.input_tensors, layer.output_tensors]):
            tensors.scale_type = ScaleType.float32
    return config


def quantization_config(recipe: Recipe, unquantized: list[str], fp8_cache: bool = True) -> dict[str, Any]:
    """What Quark's exporter adds to config.json. It lists exact names, since vLLM reads no globs there."""
    config = _config(recipe, fp8_cache)
    config.exclude = unquantized
    export = JsonExporterConfig(
        kv_cache_group=config.kv_cache_group if fp8_cache else [], min_kv_scale=config.min_kv_scale
    )
    raw = config.to_dict() | {"export": asdict(export)}
    return declare_rotated(raw) if recipe.scheme == "int8" else raw


class QuarkLayer:
    """Quark's observers and exporter for one decoder layer."""

    def __init__(self, spec: LayerSpec, recipe: Recipe, linears: dict[str, nn.Linear], device: torch.device) -> None:
        config = _config(recipe)
        self._spec = spec
        self._headroom = recipe.kv_headroom
        kv_spec = config.kv_cache_quant_config[config.kv_cache_group[0]].output_tensors
        self._keys, self._values = (FakeQuantizeBase.get_fake_quantize(kv_spec, device) for _ in "kv")
        self._linears = {name: QuantLinear.from_float(old, config.global_quant_config) for name, old in linears.items()}
        if recipe.scheme == "static":
            self._share_scales()

    def _share_scales(self) -> None:
        """Give linears that are fused at serving one scale, so that no server has to round their weights again.

        All experts share their input scales too, so one that calibration seldom or never reaches gets a safe one.
        """
        for matrix in self._spec.matrices.values():
            if not matrix.modules.keys() <= self._linears.keys():  # excluded, which goes for a whole matrix
                continue
            experts = [[self._linears[module] for module in expert] for expert in matrix.experts]
            input_quantizer = experts[0][0].input_quantizer
            for linears in experts:
                weight_quantizer = linears[0].weight_quantizer
                for linear in linears:
                    linear._weight_quantizer = weight_quantizer
                    linear._input_quantizer = input_quantizer

    def observe_input(self, module: str, inputs: Tensor) -> None:
        self._linears[module].input_quantizer.observe(inputs * self._headroom)

    def observe_keys(self, keys: Tensor) -> None:
        self._keys.observe(keys * self._headroom)

    def observe_values(self, values: Tensor) -> None:
        self._values.observe(values * self._headroom)

    def fit_weight_scales(self) -> None:
        for linear in self._linears.values():
            linear.weight_quantizer.observe(linear.weight)

    def weight_scales(self, module: str) -> Tensor:
        """A view of those that will be exported: [outputs, 1], or [1, 1]."""
        return self._linears[module].weight_quantizer.scale.view(-1, 1)

    def export(self) -> dict[str, Tensor]:
        """The weights as they are now, rounded to nearest, and all scales, under their names in the checkpoint."""
        if self._spec.attention is None:
            return self.export_weights()
        k_module, v_module = self._spec.attention.kv_modules
        scales = {f"{k_module}.output_scale": self._keys.scale, f"{v_module}.output_scale": self._values.scale}
        return {name: scale.to("cpu", copy=True) for name, scale in scales.items()} | self.export_weights()

    def export_weights(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, linear in self._linears.items():
            exported = QParamsLinear.from_module(linear, "quark", "reorder").state_dict(prefix=f"{name}.")
            exported.pop(f"{name}.bias", None)  # not rounded, so the source's own is kept
            exported.pop(f"{name}.weight_zero_point", None)  # all zero
            tensors |= {_fix_state_dict_key_on_save(key)[0]: tensor for key, tensor in exported.items()}
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}  # shared scales become copies
