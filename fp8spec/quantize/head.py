"""Quantizing a head: EAGLE-3, DFlash or DSpark. It can change only speed, so it is rounded to nearest, uncalibrated."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fp8spec.config import EngineConfig
from fp8spec.drafters.select import select_drafter
from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import INT8_ROTATED, hadamard
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.kernels.support import REFERENCE, TRITON
from fp8spec.layout import Limits
from fp8spec.models.checkpoint import Checkpoint
from fp8spec.models.heads.loading import HeadSetup
from fp8spec.models.heads.spec import HeadSpec
from fp8spec.models.hf import as_linear
from fp8spec.models.layer import LayerSpec
from fp8spec.models.setup import ModelSetup
from fp8spec.quantize.network import is_finite
from fp8spec.quantize.recipe import Recipe
from fp8spec.quantize.source import SourceModel
from fp8spec.quantize.staging import Stage
from fp8spec.startup.checks import check_sizes

log = logging.getLogger(__name__)


class HeadJob:
    """A head is small, so it is written whole, under its format's own names, and again after an interruption."""

    def __init__(self, source: SourceModel, target: SourceModel, recipe: Recipe) -> None:
        """This reads only configs."""
        self.source, self._target = source, target
        self._head = HeadSpec.read(source.folder, target.spec)
        # Static scales would need calibration.
        self._recipe = replace(recipe, scheme="int8" if recipe.scheme == "int8" else "ptpc", rounding="nearest")
        matrices = [matrix for layer in self._head.body.layers for matrix in layer.matrices.values()]
        self._modules = {module: shape for matrix in matrices for module, shape in matrix.modules.items()}
        check_sizes(source.name, self._head.body, TRITON)
        if recipe.scheme == "int8":
            REFERENCE.check(source.name, matrices=[(INT8_ROTATED, matrix.inputs) for matrix in matrices])

    def fetch_weights(self) -> None:
        """Whatever would stop the server stops the job now, before the target takes its hours."""
        self.source.fetch_weights()
        with self.source.unchanged():
            self.check_loads(self.source.folder)

    def check_loads(self, folder: Path) -> None:
        spec = self._target.spec
        target = ModelSetup(spec, self._target.folder, spec.vocab, 1, False, False, "bfloat16")
        head = HeadSetup.beside(target, HeadSpec.read(folder, spec), folder, round_weights=False)
        limits = Limits(max_len=1, sequences=1, tokens=1, samples=1, max_drafts=1, page_size=16, pages=1)
        select_drafter(EngineConfig(self._target.name), head).build(ReferenceKernels(), limits, target)

    def sizes(self) -> tuple[int, int]:
        checkpoint = Checkpoint(self.source.folder)
        before = {name: checkpoint.read(name).nbytes for name in checkpoint.files}
        rounded = {f"{module}.weight": outputs * inputs for module, (outputs, inputs) in self._modules.items()}
        return sum(before.values()), sum((before | rounded).values())

    @torch.no_grad()
    def run(self, stage: Stage) -> dict[str, object]:
        """Write the weights, and return the head's config."""
        from fp8spec.quantize.quark import quantization_config

        log.info("%s: a head for %s, %s, nearest rounding", self.source.name, self._head.method, self._recipe.scheme)
        checkpoint = Checkpoint(self.source.folder)
        tensors = {checkpoint.stored_name(name): checkpoint.read(name).clone() for name in checkpoint.files}
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not is_finite(tensor):
                raise Fp8SpecError(f"{name} in {self.source.folder} holds NaN or infinity")
        kept = [name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.dim() == 2]
        for layer in self._head.body.layers:
            for name, tensor in self._round(layer, checkpoint).items():
                module, _, part = name.rpartition(".")
                stored = checkpoint.stored_name(f"{module}.weight").removesuffix(".weight")
                tensors[f"{stored}.{part}"] = tensor
                kept = [other for other in kept if other != stored]
        stage.write_tensors("model.safetensors", tensors)
        unquantized = sorted({"lm_head", *kept})
        quantization = quantization_config(self._recipe, unquantized, fp8_cache=False)
        return self.source.config | {"quantization_config": quantization}

    def _round(self, layer: LayerSpec, checkpoint: Checkpoint) -> dict[str, Tensor]:
        from fp8spec.quantize.quark import QuarkLayer

        modules = [module for matrix in layer.matrices.values() for module in matrix.modules]
        weights = {module: checkpoint.read(f"{module}.weight").float() for module in modules}
        rotated = self._recipe.scheme == "int8"
        linears = {module: as_linear(hadamard(weight) if rotated else weight) for module, weight in weights.items()}
        quark = QuarkLayer(layer, self._recipe, linears, torch.device("cpu"))
        quark.fit_weight_scales()
        return quark.export_weights()
