"""From a checkpoint's modules to one rank's `Weight` on the device: divided, centred, rounded, stacked and packed."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8spec.kernels.formats import BF16, E4M3FN, FP8, hadamard
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Weight
from fp8spec.models.blocks.base import MatrixSpec
from fp8spec.models.quantization import spellings
from fp8spec.models.reader import Reader, Share

_ROWS_PER_ROUNDING = 512  # so that no float32 copy of a whole matrix is made
_VALUES_PER_FOLD = {"cpu": 1 << 18, "cuda": 1 << 24}  # widened at once: what a CPU's cache holds, or what fills a GPU
_FLOAT16_FACTOR = 2 ** (15 - 7)  # between the exponent biases of float16 and e4m3fn


@dataclass(frozen=True)
class WeightLoader:
    reader: Reader
    kernels: Kernels
    dtype: torch.dtype  # of the weights that are not quantized
    round_weights: bool  # round unquantized matrices to FP8 as they load
    rank: int = 0
    ranks: int = 1

    def matrix(self, matrix: MatrixSpec, shard: MatrixSpec) -> Weight:
        """This rank's part of a matrix. `shard` gives the shapes of such a part."""
        experts, held = matrix.experts, len(shard.experts)
        if held < len(experts):
            experts = experts[self.rank * held :][:held]
            others = matrix.modules.keys() - {module for modules in experts for module in modules}
            self.reader.elsewhere |= {name for module in others for name in spellings(module)}
        shapes = (matrix if matrix.rows else shard).experts[0].values()
        weights = []
        for modules in experts:
            pairs = zip(modules.items(), shapes, strict=True)
            shares = {module: self._share(whole, own, matrix) for (module, whole), own in pairs}
            part = self.reader.matrix(dict(modules), matrix.biased, shares)
            if matrix.rows:
                part = _take_rows(part, matrix.rows(self.rank, self.ranks))
            first = next(iter(modules))
            inputs = shares[first][1]
            if inputs.start:  # the ranks' products are added up, and the bias must count once
                part = replace(part, bias=None)
            if (mean := self.reader.input_mean(first, modules[first][1], inputs)) is not None:
                part = _fold_mean(part, mean.to(self.kernels.device, copy=True))
            weights.append(self._in_precision(part, self.round_weights))
        formats = {weight.format for weight in weights}
        static_inputs = {weight.input_scale is not None for weight in weights}
        if len(formats) > 1 or len(static_inputs) > 1:
            first = next(iter(experts[0]))
            rule = "all or none of them must be quantized" if BF16 in formats else "they must share a scheme"
            raise self.reader.error(f"{first} and the same of the other experts run as one matrix, so {rule}")
        return self._pack(_stack(weights))

    def from_values(self, values: Tensor, fp8: bool = False, experts: int = 1, **others: Any) -> Weight:
        """A matrix whose real values are at hand, such as an embedding, an LM head or a router."""
        plain = Weight(
            values.to(self.kernels.device), len(values) // experts, values.shape[1], experts=experts, **others
        )
        weight = self._pack(self._in_precision(plain, fp8))
        if weight.values.is_cpu and weight.values.data_ptr() == values.data_ptr():  # a mapped file can change
            return replace(weight, values=values.clone())
        return weight

    def _share(self, whole: tuple[int, int], own: tuple[int, int], matrix: MatrixSpec) -> Share:
        """With fewer pieces than ranks, as of KV heads, neighbouring ranks get the same one, unless it is padded."""
        pieces = [size // piece for size, piece in zip(whole, own, strict=True)]
        if matrix.padded:
            pieces[matrix.divided == "inputs"] = self.ranks
        starts = [self.rank * count // self.ranks * piece for count, piece in zip(pieces, own, strict=True)]
        return slice(starts[0], starts[0] + own[0]), slice(starts[1], starts[1] + own[1])

    def _in_precision(self, weight: Weight, round_to_fp8: bool) -> Weight:
        if weight.format != BF16:
            return weight
        if not round_to_fp8:
            return replace(weight, values=weight.values.to(self.dtype))
        blocks = [E4M3FN.quantize(block) for block in weight.values.split(_ROWS_PER_ROUNDING)]
        values, scales = (torch.cat(part) for part in zip(*blocks, strict=True))
        return replace(weight, values=values, scales=scales, format=FP8)

    def _pack(self, weight: Weight) -> Weight:
        """Into the back end's FP8 type and layout."""
        if weight.format.fp8:
            assert weight.scales is not None
            to = self.kernels.fp8
            values = to.adopt(weight.values)
            scales = weight.scales * to.scale_factor
            input_scale = weight.input_scale and weight.input_scale * to.scale_factor
            weight = replace(weight, values=values, scales=scales, input_scale=input_scale)
        return self.kernels.pack(weight)


def _take_rows(weight: Weight, rows: Tensor) -> Weight:
    """Scales are held for each output, so no weight is rounded again."""
    rows = rows.to(weight.values.device)
    return replace(
        weight,
        values=weight.values.view(torch.uint8)[rows].view(weight.values.dtype),
        outputs=len(rows),
        scales=None if weight.scales is None else weight.scales[..., rows],
        bias=None if weight.bias is None else weight.bias[rows],
    )


def _fold_mean(weight: Weight, mean: Tensor) -> Weight:
    """Add to the bias what the product loses when the mean is taken off its inputs. Each rank does so for its part."""
    assert weight.scales is not None
    rotated = hadamard(mean.double()).float() if weight.format.rotated else mean
    bias = _times_vector(weight.values, rotated) * weight.scales
    if weight.bias is not None:
        bias += weight.bias
    return replace(weight, bias=bias, input_mean=mean)


def _times_vector(values: Tensor, vector: Tensor) -> Tensor:
    """Of an INT8 or e4m3fn matrix, in float32. The order of a GEMV's sums would depend on the number of threads."""
    fp8 = values.is_floating_point()
    rows = max(_VALUES_PER_FOLD.get(values.device.type, values.numel()) // len(vector), 1)
    widened, sums = vector.new_empty(min(rows, len(values)), len(vector)), []
    for block in values.split(rows):
        terms = widened[: len(block)].copy_(_as_float16(block) if fp8 else block)
        sums.append(terms.mul_(vector).sum(1))
    return torch.cat(sums) * (_FLOAT16_FACTOR if fp8 else 1)


def _as_float16(values: Tensor) -> Tensor:
    """E4M3 values over _FLOAT16_FACTOR, exactly. On a CPU this is ten times as fast as torch's conversion."""
    bits = values.view(torch.int8).short() << 7
    return bits.bitwise_and_(~0x4000).view(torch.float16)  # the exponent's top bit got a copy of the sign


def _stack(weights: list[Weight]) -> Weight:
    if len(weights) == 1:
        return weights[0]
    scales = [weight.scales for weight in weights if weight.scales is not None]
    biases = [weight.bias for weight in weights if weight.bias is not None]
    return replace(
        weights[0],
        values=torch.cat([weight.values for weight in weights]),
        scales=torch.cat(scales, -1) if scales else None,
        bias=torch.cat(biases) if biases else None,
        input_scale=max(weight.input_scale or 0 for weight in weights) or None,  # a token is rounded once for them all
        experts=len(weights),
    )
