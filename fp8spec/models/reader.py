"""Reading a checkpoint's tensors by name, checked against its config."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import BF16, BLOCK, E4M3FN, INT8_LIMIT, ROTATION, WeightFormat, hadamard, spread_blocks
from fp8spec.kernels.tensors import Weight
from fp8spec.models import mxfp4
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.checkpoint import STATISTICS, Checkpoint
from fp8spec.models.layer import CachingSpec
from fp8spec.models.quantization import Quantization, spellings
from fp8spec.models.quantization.schemes import Scheme
from fp8spec.models.statistics import INPUT_FACTOR, INPUT_MEAN, KEY_BALANCE, modules_with, read_statistics
from fp8spec.utils.arithmetic import ceil_div

DUMMY_SCALE = 0.05  # of the inputs and the KV cache of a model with dummy weights
_ROWS_PER_WIDENING = 512  # a whole head in float32 takes 4 GB
_KV_SCALES = ("{x}_scale", "{x}_proj.output_scale", "{x}_proj.{x}_scale", "kv_scale")
# Old checkpoints store RoPE's frequencies. Q and the probabilities are scaled as they are computed.
_HARMLESS = ("rotary_emb.inv_freq", "q_proj.output_scale", "self_attn.q_scale", "prob_output_scale")

Share = tuple[slice, slice]  # of a module's outputs, and of its inputs. What lies beyond their end is zero.
_WHOLE = slice(None), slice(None)


class Reader:
    """Keeps track of which tensors were used. Without a folder it makes dummies. FP8 scales are for e4m3fn."""

    def __init__(
        self,
        folder: Path | None,
        quantization: Quantization,
        device: torch.device,
        keep: Callable[[str], bool] = lambda name: True,
    ) -> None:
        """`keep` picks the tensors that are this model's, in a checkpoint that holds its drafter too."""
        self.folder, self.quantization, self.device = folder, quantization, device
        self.checkpoint = Checkpoint(folder) if folder else None
        self.names = frozenset(filter(keep, self.checkpoint.files) if self.checkpoint else ())
        self.unused = set(self.names)
        self.elsewhere: set[str] = set()  # modules that other ranks read

    def tensor(self, name: str, *shapes: tuple[int, ...], format: WeightFormat = BF16) -> Tensor:
        if self.checkpoint is None:
            return _dummy(name, shapes[0], format, self.device)
        tensor = self.checkpoint.read(name)
        self.unused.discard(name)
        if format.fp8:
            wanted, fits = "FP8 (e4m3fn)", tensor.dtype == E4M3FN.dtype
        elif format.int8:
            wanted, fits = "INT8", tensor.dtype == torch.int8
        else:
            wanted, fits = "unquantized", tensor.is_floating_point() and tensor.itemsize > 1
        if tensor.shape not in shapes or not fits:
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise self.error(f"{name} is {found}, but config.json calls for {wanted} {list(shapes[0])}")
        return tensor

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.tensor(name, shape).to(self.device, torch.float32, copy=True)

    def matrix(
        self, parts: dict[str, tuple[int, int]], biased: bool = False, shares: Mapping[str, Share] | None = None
    ) -> Weight:
        """The modules, one below the other, on the device. Each keeps its own scales, so no weight is rounded twice.

        The files are mapped, and each module is cut to its share first. So the host touches no other byte of it.
        """
        schemes = {self.quantization.scheme(module) for module in parts}
        if len(schemes) > 1:
            rule = "all or none of them must be quantized" if None in schemes else "they must share a scheme"
            raise self.error(f"{', '.join(parts)} run as one matrix, so {rule}")
        scheme = schemes.pop()
        format = scheme.format if scheme else BF16
        stored = [(self._stored_name(m), shape, shares[m] if shares else _WHOLE) for m, shape in parts.items()]
        widened = [self._widened(*each) for each in stored if f"{each[0]}.{mxfp4.BLOCKS}" in self.names]
        if widened:
            values = torch.cat([values for values, _ in widened])
        else:
            tensors = (_cut(self.tensor(f"{m}.weight", shape, format=format), share) for m, shape, share in stored)
            values = torch.cat([tensor.to(self.device) for tensor in tensors])
        weight = Weight(values, *values.shape)
        if biased:
            bias = torch.cat([_cut(self.vector(f"{m}.bias", shape[0]), share[:1]) for m, shape, share in stored])
            weight = replace(weight, bias=bias)
        if widened:
            return replace(weight, scales=torch.cat([scales for _, scales in widened]), format=format)
        if scheme is None:
            return weight
        names = [module for module, _, _ in stored]
        if self.checkpoint and format.fp8 and (values.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise self.error(f"{' or '.join(names)} holds NaN; the checkpoint is damaged, or not e4m3fn")
        if format.rotated and weight.inputs % ROTATION:
            raise self.error(f"{names[0]} has {weight.inputs} inputs, but its rotation needs a multiple of {ROTATION}")
        scales = torch.cat([self._weight_scales(m, scheme, shape, share) for m, shape, share in stored], -1)
        input_scale = max(self.input_scale(module) or 0 for module in parts) or None
        return replace(weight, scales=scales.to(self.device), input_scale=input_scale, format=format)

    def dequantized(self, module: str, shape: tuple[int, int], dtype: torch.dtype = torch.float32) -> Tensor:
        """A module's real, unrotated weights: in `dtype` if they are quantized, and else as they are stored.

        The tensor decides, because configs often fail to list an unquantized head or router.
        """
        name = f"{self._stored_name(module)}.weight"
        if f"{module}.{mxfp4.BLOCKS}" in self.names:
            values, scales = self._widened(module, shape, _WHOLE)
            return (values.float() * scales[:, None]).to(dtype)
        if self.checkpoint is None or self.checkpoint.read(name).dtype not in (E4M3FN.dtype, torch.int8):
            return self.tensor(name, shape)
        weight = self.matrix({module: shape})
        assert weight.scales is not None
        result, scales = torch.empty(shape, dtype=dtype), weight.scales.view(-1, shape[0]).T
        for start in range(0, shape[0], _ROWS_PER_WIDENING):
            rows = slice(start, start + _ROWS_PER_WIDENING)
            factors = spread_blocks(scales[rows], shape[1]) if weight.format.blocked else scales[rows]
            values = weight.values[rows].float()
            result[rows] = (hadamard(values) if weight.format.rotated else values) * factors
        return result

    def format(self, module: str) -> WeightFormat:
        return self.quantization.format(module)

    def input_mean(self, module: str, inputs: int, share: slice = _WHOLE[1]) -> Tensor | None:
        """What is taken off the module's inputs before they are rotated and rounded, if anything. It is unrotated."""
        first = self.quantization.mean_modules.get(module)
        return _cut(self._statistic(first + INPUT_MEAN, (inputs,), dummy=0.0), (share,)) if first else None

    def key_balance(self, attention: AttentionSpec) -> Tensor | None:
        """As stored, for all KV heads. `ModelSetup.balances_keys` says whether it is used."""
        module, _ = attention.kv_modules
        if module not in self.quantization.balanced:
            return None
        return self._statistic(module + KEY_BALANCE, (attention.kv_heads, attention.head_size), dummy=1.0)

    def input_scale(self, module: str) -> float | None:
        """None unless the module is quantized with a calibrated input."""
        if not ((scheme := self.quantization.scheme(module)) and scheme.static):
            return None
        stored = self._stored_name(module)
        return self._scale(self._first(f"{stored}.input_scale", f"{stored}.activation_scale"))

    def kv_scales(self, attention: CachingSpec) -> tuple[float, float] | None:
        """As stored, even if the config does not declare them."""
        if self._kv_form is None:
            return None
        k, v = (self._scale(f"{attention.prefix}.self_attn.{self._kv_form.format(x=x)}") for x in "kv")
        # Other tools measure a latent layer's expanded heads, or name its two parts the other way round.
        return (k, v) if isinstance(attention, AttentionSpec) or self._kv_form == _KV_SCALES[1] else None

    def check_tensors_used(self) -> None:
        if unused := sorted(name for name in self.unused if not self._is_harmless(name)):
            raise self.error(f"{unused[0]} has no place in the model that config.json describes ({len(unused)} in all)")

    def check_all_used(self) -> None:
        """The statistics too."""
        self.check_tensors_used()
        placed = {module + INPUT_MEAN for module in self.quantization.mean_modules.values()}
        placed |= {module + KEY_BALANCE for module in self.quantization.balanced}
        for module in modules_with(INPUT_FACTOR, self._statistics) & modules_with(INPUT_MEAN, self._statistics):
            self._statistic(module + INPUT_FACTOR, self._statistics[module + INPUT_MEAN].shape, dummy=1.0)
            placed.add(module + INPUT_FACTOR)
        if stray := sorted(self._statistics.keys() - placed):
            raise self.error(
                f"{STATISTICS}: {stray[0]} has no place. A mean goes with the first module of a dense matrix whose "
                "8-bit inputs are scaled by token, a factor with a mean, and a balance with keys whose head size is a "
                f"multiple of {ROTATION}"
            )

    def error(self, message: str) -> Fp8SpecError:
        return Fp8SpecError(f"{self.folder}: {message}")

    def _is_harmless(self, name: str) -> bool:
        if self.checkpoint and name.endswith("_zero_point"):
            return not self.checkpoint.read(name).float().any()
        return name.endswith(_HARMLESS) or name.rpartition(".")[0] in self.elsewhere

    def _statistic(self, name: str, shape: tuple[int, ...], dummy: float) -> Tensor:
        if self.checkpoint is None:
            return torch.full(shape, dummy, device=self.device)
        tensor = self._statistics.get(name, torch.empty(0))
        if tensor.shape != shape:
            raise self.error(f"{STATISTICS}: {name} is {list(tensor.shape)}, but config.json calls for {list(shape)}")
        return tensor

    @cached_property
    def _statistics(self) -> dict[str, Tensor]:
        return read_statistics(self.folder) if self.folder else {}

    @cached_property
    def _kv_form(self) -> str | None:
        """The one of _KV_SCALES that the checkpoint uses. If some layer has scales, all must."""
        tails = {name.partition(".self_attn.")[2] for name in self.names}
        form = next((form for form in _KV_SCALES if tails & {form.format(x=x) for x in "kv"}), None)
        if self.quantization.kv_scales:
            return form or _KV_SCALES[self.quantization.method == "quark"]
        return form

    def _stored_name(self, module: str) -> str:
        """The one of the module's `spellings` that this checkpoint uses."""
        usual, *others = spellings(module)
        return next((name for name in others if f"{name}.weight" in self.names), usual)

    def _first(self, *names: str) -> str:
        """The first that is present, or else the one to ask for."""
        return next((name for name in names if name in self.names), names[0])

    def _weight_scales(self, module: str, scheme: Scheme, shape: tuple[int, int], share: Share) -> Tensor:
        (outputs, inputs), (own_outputs, own_inputs) = shape, share
        names = [f"{module}.weight_scale", f"{module}.weight_scale_inv"]  # despite its name, that too is a multiplier
        name = self._first(*(reversed(names) if scheme.format.blocked and self.quantization.method == "fp8" else names))
        if scheme.format.blocked:
            blocks = self._scales(name, (ceil_div(outputs, BLOCK), ceil_div(inputs, BLOCK)))
            first, end = own_inputs.start or 0, own_inputs.stop or inputs
            by_output = blocks.T.repeat_interleave(BLOCK, 1)[:, :outputs]
            return _cut(by_output, (slice(first // BLOCK, ceil_div(end, BLOCK)), own_outputs))
        scales = self._scales(name, (outputs,), (outputs, 1), (), (1,), (1, 1))
        return _cut(scales.flatten().expand(outputs), (own_outputs,))

    def _widened(self, module: str, shape: tuple[int, int], share: Share) -> tuple[Tensor, Tensor]:
        """The FP8 values and the scales of a module in MXFP4. The device does the work."""
        assert self.checkpoint
        groups = shape[0], shape[1] // mxfp4.GROUP
        parts = []
        for suffix, wanted in ((mxfp4.BLOCKS, (*groups, mxfp4.GROUP // 2)), (mxfp4.SCALES, groups)):
            part = self.checkpoint.read(name := f"{module}.{suffix}")
            if (part.shape, part.dtype, self.quantization.method) != (wanted, torch.uint8, "mxfp4"):
                stored = f"{self.checkpoint.stored_name(name)} gives an expert {part.dtype} {list(part.shape)}"
                raise self.error(f"{stored}, but config.json must then call for mxfp4, in bytes of {list(wanted)}")
            self.unused.discard(name)
            parts.append(part[share[0]].to(self.device))
        values, scales = mxfp4.widen(mxfp4.dequantize(*parts))
        if not scales.isfinite().all():
            raise self.error(f"{module} holds NaN or infinity; the checkpoint is damaged")
        return values[:, share[1]], scales

    def _scale(self, name: str) -> float:
        return float(self._scales(name, (), (1,), (1, 1))) if self.checkpoint else DUMMY_SCALE

    def _scales(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        scales = self.tensor(name, *shapes).float()
        if self.checkpoint and not (scales.isfinite() & (scales > 0)).all():
            raise self.error(f"{name} must be positive and finite")
        return scales


def _cut(tensor: Tensor, share: tuple[slice, ...]) -> Tensor:
    part = tensor[share]
    shape = [size if cut.stop is None else cut.stop - cut.start for size, cut in zip(part.shape, share, strict=True)]
    if list(part.shape) == shape:
        return part
    padded = part.new_zeros(shape)
    padded[tuple(map(slice, part.shape))] = part
    return padded


def _dummy(name: str, shape: tuple[int, ...], format: WeightFormat, device: torch.device) -> Tensor:
    """Values of a realistic size. A short random block is repeated, since drawing billions takes minutes."""
    if len(shape) != 2 or "scale" in name:
        return torch.full(shape, 2e-4 if "scale" in name else 1.0, device=device)
    if device.type == "meta":
        dtype = torch.int8 if format.int8 else E4M3FN.dtype if format.fp8 else torch.bfloat16
        return torch.empty(shape, dtype=dtype, device=device)
    seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()))  # every rank must get the same
    block = torch.randn(1_000_003 if shape[0] * shape[1] > 2**20 else shape[0] * shape[1], generator=seeded)
    if format.int8:
        block = (block * 40).clamp(-INT8_LIMIT, INT8_LIMIT).to(torch.int8)
    else:
        block = E4M3FN.round(block * 100) if format.fp8 else (block * 0.02).bfloat16()
    return block.to(device).repeat(ceil_div(shape[0] * shape[1], len(block)))[: shape[0] * shape[1]].view(shape)
