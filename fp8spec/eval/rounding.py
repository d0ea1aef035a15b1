"""8-bit rounding applied to the transformers baseline. It uses nothing of our kernels, which are under test."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import scipy.linalg
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from fp8spec.eval.baseline import Baseline
from fp8spec.kernels.formats import BLOCK, ROTATION, InputFormat
from fp8spec.models import smoothing
from fp8spec.models.blocks.latent import LatentSpec
from fp8spec.models.hf import attend, on_disk, unstack_experts
from fp8spec.models.spec import ModelSpec

_FP8_LIMIT = 448.0
_INT8_LIMIT = 127.0
_LEAST_SCALE = 1e-12
_PROBABILITY_SCALE = 2.0**-7  # of attention's probabilities in FP8
_TOKENS_AT_ONCE = 128  # so that the steps of rounding make no copy of a whole passage's activations
_SCORES_AT_ONCE = 1 << 24  # of attention, so that its memory does not grow with the square of a passage
_ATTENTION = "fp8spec_simulated"  # transformers finds an attention function by its name
Change = Callable[[str, Tensor], Tensor]  # takes the name of a linear module, and a tensor of that module's
Balance = Callable[[str, Tensor, Tensor], Tensor | None]  # from K's module, Q and K to [kv_heads, head_size]


@dataclass(frozen=True)
class CacheRounding:
    """What happens to Q, K and V after RoPE, in this order."""

    balance: Balance  # where it gives one, K is multiplied by it and Q divided, and both are rotated
    change: Change  # of K and V, under the names of their projections
    fp8_attention: bool = False  # Q and the probabilities are rounded to FP8


def rounded(values: Tensor, format: InputFormat, scale: Tensor | float | None = None) -> Tensor:
    """The real values that `format` keeps. Without a scale, each vector along the last axis gets its own."""
    match format:
        case InputFormat.BF16:
            return values.bfloat16().to(values.dtype)
        case InputFormat.FP8_BLOCKS:
            return torch.cat([rounded(block, InputFormat.FP8) for block in values.split(BLOCK, -1)], -1)
        case InputFormat.INT8_ROTATED:
            return _rotated(rounded(_rotated(values), InputFormat.INT8, scale)).to(values.dtype)
    limit = _limit(format)
    if scale is None:
        scale = (values.abs().amax(-1, keepdim=True).float() / limit).clamp(min=_LEAST_SCALE)
    steps = (values.float() / scale).clamp_(-limit, limit)
    steps = steps.round_() if format is InputFormat.INT8 else steps.to(torch.float8_e4m3fn).float()
    return steps.mul_(scale).to(values.dtype)


def rounded_inputs(x: Tensor, format: InputFormat, scale: Tensor | float | None, mean: Tensor | None) -> Tensor:
    """What a matrix multiplies, in effect: a bias gives back the mean that is taken off."""
    shift = 0.0 if mean is None else mean.to(x.device, torch.float32)
    result = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    for tokens, out in zip(*(each.flatten(0, -2).split(_TOKENS_AT_ONCE) for each in (x, result)), strict=True):
        out.copy_(rounded(tokens - shift, format, scale).add_(shift))
    return result


def fitted_scale(values: Tensor, format: InputFormat) -> Tensor:
    """The least single scale that clips none of the values."""
    values = _rotated(values) if format is InputFormat.INT8_ROTATED else values
    return (values.abs().max().float() / _limit(format)).clamp(min=_LEAST_SCALE)


def linears(baseline: Baseline) -> dict[str, nn.Linear]:
    """The layers' matrices that may be quantized, by their names in a checkpoint. Stacked experts are taken apart."""
    unstack_experts(baseline.model)
    wanted = {name for layer in baseline.spec.layers for matrix in layer.matrices.values() for name in matrix.modules}
    modules = baseline.model.model.layers.named_modules(prefix="model.layers")
    return {stored: module for name, module in modules if (stored := on_disk(baseline.model.config, name)) in wanted}


def smooth(baseline: Baseline, statistics: Mapping[str, Tensor]) -> None:
    """Put any input factors into the weights, as `quantize` does. The baseline computes what it did."""
    offset = baseline.spec.multipliers.gain_offset
    for layer in baseline.spec.layers:
        for name, multiplier in smoothing.multipliers(layer, statistics).items():
            parameter = baseline.model.get_parameter(name)
            parameter.data = smoothing.smoothed(name, parameter.data, multiplier, offset)


@contextmanager
def simulated(
    baseline: Baseline, activations: Change | None = None, cache: CacheRounding | None = None
) -> Iterator[None]:
    """Within it, the baseline rounds as an engine does. With `activations`, products are rounded to BF16 too."""
    config = baseline.model.config
    with ExitStack() as undo:
        if activations:
            for name, module in linears(baseline).items():
                undo.enter_context(module.register_forward_pre_hook(partial(_change_input, activations, name)))
                undo.enter_context(module.register_forward_hook(_round_output))
        if cache:
            AttentionInterface.register(_ATTENTION, partial(_attend, cache, baseline.spec))
            for mixer in baseline.spec.attentions:
                if isinstance(mixer, LatentSpec):
                    change = partial(_change_input, cache.change, mixer.kv_modules[1])
                    reader = baseline.model.get_submodule(mixer.expanding_module)
                    undo.enter_context(reader.register_forward_pre_hook(change))
            AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
            undo.callback(AttentionInterface.register, _ATTENTION, attend)  # or `cache` would live on
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _ATTENTION
        yield


def _limit(format: InputFormat) -> float:
    return _INT8_LIMIT if format in (InputFormat.INT8, InputFormat.INT8_ROTATED) else _FP8_LIMIT


@cache
def _hadamard(device: torch.device) -> Tensor:
    return torch.tensor(scipy.linalg.hadamard(ROTATION) / math.sqrt(ROTATION), dtype=torch.float32, device=device)


def _rotated(values: Tensor) -> Tensor:
    """In float32. The rotation is its own inverse."""
    return (values.float().unflatten(-1, (-1, ROTATION)) @ _hadamard(values.device)).flatten(-2)


def _change_input(change: Change, name: str, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return change(name, inputs[0])


def _round_output(_: nn.Module, __: tuple[Tensor], output: Tensor) -> Tensor:
    return output.copy_(output.bfloat16())


def _attend(
    cache: CacheRounding,
    spec: ModelSpec,
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    mixer = spec.layers[module.layer_idx].attention
    assert mixer
    k_module, v_module = mixer.kv_modules
    if isinstance(mixer, LatentSpec):  # its latent was changed before it was expanded
        k = torch.cat([k[..., : mixer.plain_key], cache.change(k_module, k[..., mixer.plain_key :])], -1)
        return attend(module, q, k, v, mask, **options)
    if mixer.rope.reorders:
        q, k = q[..., mixer.rope.order()], k[..., mixer.rope.order()]
    if (balance := cache.balance(k_module, q, k)) is not None:
        balance = balance.to(k.device)[:, None]
        k = _rotated(k * balance).to(k.dtype)
        q = _rotated(q / balance.repeat_interleave(q.shape[1] // k.shape[1], 0)).to(q.dtype)
    k, v = cache.change(k_module, k), cache.change(v_module, v)
    if cache.fp8_attention:
        return _attend_in_fp8(q, k, v, mask, options["scaling"], options.get("s_aux")).to(q.dtype), None
    return attend(module, q, k, v, mask, **options)


def _attend_in_fp8(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scaling: float, sinks: Tensor | None = None
) -> Tensor:
    """From [batch, heads, positions, head_size] to [batch, positions, heads, head_size]. No mask means a causal one."""
    _, heads, length, _ = q.shape
    q = rounded(q.float(), InputFormat.FP8) * scaling
    k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    keys = torch.arange(k.shape[2], device=q.device)
    cached = len(keys) - length
    step = max(_SCORES_AT_ONCE // (heads * len(keys)), 1)
    outputs = []
    for start in range(0, length, step):
        queries, seen = slice(start, start + step), slice(cached + start + step)
        sees = keys[cached:][queries, None] >= keys[seen] if mask is None else mask[:, :, queries, seen]
        scores = (q[:, :, queries] @ k[:, :, seen].mT).masked_fill_(~sees, -torch.inf)
        largest = (scores.amax(-1, keepdim=True) / math.log(2)).ceil() * math.log(2)  # a whole power of two
        weights = rounded(scores.sub_(largest).exp_(), InputFormat.FP8, _PROBABILITY_SCALE)
        sunk = 0 if sinks is None else (sinks[:, None, None] - largest).exp()
        outputs.append(weights @ v[:, :, seen] / (weights.sum(-1, keepdim=True) + sunk))
    return torch.cat(outputs, 2).transpose(1, 2).contiguous()
