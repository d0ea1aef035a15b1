"""The scales of an FP8 KV cache: the checkpoint's if they can be trusted, and else measured on the model itself."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import E4M3FN, MIN_SCALE
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Attention, Batch, State
from fp8spec.layout import Row, Shape, Slot
from fp8spec.models.blocks.base import Pass
from fp8spec.models.blocks.delta import DeltaNet
from fp8spec.models.checkpoint import RECORD
from fp8spec.models.hashing import checkpoint_stamps
from fp8spec.models.loading import Loader
from fp8spec.models.reader import Reader
from fp8spec.models.setup import KvScales, ModelSetup
from fp8spec.utils.arithmetic import ceil_div
from fp8spec.utils.progress import progress

# Calibration sees short texts, and some tools watch keys before RoPE, which can raise one by sqrt(2). Doubling a scale
# changes the rounding of no normal FP8 value, so the margin costs next to nothing. It is also the default recipe's.
HEADROOM = 2.0
_UNUSED = 0.0, 0.0  # the scales of a layer that has no cache
_PAGE_SIZE = 64  # any size gives the same scales
# By all that decides them. `fp8spec eval` starts several engines on one model, and each would read it all again.
_calibrated: dict[Hashable, KvScales] = {}


def stored_scales(setup: ModelSetup) -> KvScales | None:
    """The checkpoint's scales with their margin, or None if it has none that fit."""
    spec = setup.spec
    if setup.folder is None or spec.quantization.kv_before_norm:
        return None
    reader = Reader(setup.folder, spec.quantization, torch.device("cpu"), setup.owns)
    scales = []
    for layer in spec.layers:
        pair = reader.kv_scales(layer.attention) if layer.attention else _UNUSED
        if pair is None or 1.0 in pair:  # exactly 1 is a tool's default or floor, not a measurement
            return None
        scales.append(pair)
    margin = 1.0 if (setup.folder / RECORD).exists() else HEADROOM  # ours already have their recipe's
    return tuple((margin * k, margin * v) for k, v in scales)


def calibrate(setup: ModelSetup, kernels: Kernels, samples: Sequence[Sequence[int]]) -> KvScales:
    """Run the samples through the model with an unquantized cache, and fit the scales to what it then holds.

    The model is undivided, and one layer is in memory at a time. So this works before any rank has loaded.
    """
    spec = setup.spec
    samples = [[token for token in sample if token < spec.vocab][: spec.max_len] for sample in samples]
    longest = max(map(len, samples))
    kv_dtype = "float32" if setup.dtype == torch.float32 else "bfloat16"
    whole = replace(setup, ranks=1, max_len=longest, round_weights=False, kv_dtype=kv_dtype, window=0)
    stamps = checkpoint_stamps(setup.folder) if setup.folder else {}
    key = whole, frozenset(stamps.items()), kernels.name, tuple(map(tuple, samples))
    if key not in _calibrated:
        _calibrated[key] = _measure(whole, kernels, samples)
    return _calibrated[key]


def _measure(setup: ModelSetup, kernels: Kernels, samples: Sequence[Sequence[int]]) -> KvScales:
    spec = setup.spec
    loader = Loader(setup, kernels, _PAGE_SIZE, slots=len(samples))
    state, batch = _prefill(kernels, samples)

    table = loader.reader.dequantized("model.embed_tokens", (spec.vocab, spec.hidden))
    embedded = table[[token for sample in samples for token in sample]].to(kernels.device, torch.float32)
    residual = embedded * setup.embedding_scale
    update = None
    scales = []
    with progress("calibrating the KV cache", len(spec.layers), "layers") as advance:
        for index in range(len(spec.layers)):
            (cache,) = loader.allocate_caches([index], state.pages.numel())
            layer = loader.layer(index, cache.zero_())
            update = layer.run(Pass(kernels, state, batch), residual, update)
            if not cache.isfinite().all():
                raise Fp8SpecError(f"{setup.folder}: layer {index} gives NaN or infinity on ordinary text")
            scales.append(_UNUSED if isinstance(layer.mixer, DeltaNet) else _scales_for(layer.mixer.attention, kernels))
            del layer  # or it would stay in memory while the next one loads
            advance(1)
    return tuple(scales)


def _scales_for(attention: Attention, kernels: Kernels) -> tuple[float, float]:
    keys, values = attention.cache[0], attention.cache[-1]
    if attention.rotary_key:
        values, keys = kernels.view_cache(attention)[0].reshape(-1, attention.key_size).split(attention.head_size, 1)
    return _scale_for(keys), _scale_for(values)


def _scale_for(values: Tensor) -> float:
    """Rounded up to a power of two, so that small differences between back ends seldom change it."""
    least = max(HEADROOM * float(values.abs().max()) / E4M3FN.limit, MIN_SCALE)
    return 2.0 ** math.ceil(math.log2(least))


def _prefill(kernels: Kernels, samples: Sequence[Sequence[int]]) -> tuple[State, Batch]:
    """One prefill pass over all the samples, in which no token is drawn."""
    lengths = [len(sample) for sample in samples]
    longest = max(lengths)
    state = State.allocate(
        kernels.device,
        slots=len(samples),
        max_len=ceil_div(longest, _PAGE_SIZE) * _PAGE_SIZE,
        page_size=_PAGE_SIZE,
        vocab=1,
        samples=1,
        drafts=0,
        top_logprobs=0,
        standard=False,
    )
    state.pages.copy_(torch.arange(state.pages.numel()).view_as(state.pages))
    for slot, sample in enumerate(samples):
        state.tokens[slot, : len(sample)] = torch.tensor(sample)
        state.slots[slot, Slot.LENGTH] = len(sample)
        state.slots[slot, Slot.LIMIT] = len(sample) + 1
        state.rows[slot, Row.SLOT] = slot
        state.rows[slot, Row.FEED] = len(sample)
    shape = Shape(rows=len(samples), tokens=sum(lengths), samples=1, longest=longest)
    return state, kernels.arrange(state, shape)
