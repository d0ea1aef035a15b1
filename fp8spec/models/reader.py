"""Reading a checkpoint's tensors by name, checked against its config."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.fp8 import E4M3FN
from fp8spec.kernels.tensors import Weight
from fp8spec.models.checkpoint import Checkpoint
from fp8spec.models.quantization import Quantization


class Reader:
    """Keeps track of which tensors were used. Without a folder it makes dummies. Scales are in terms of e4m3fn."""

    def __init__(self, folder: Path | None, quantization: Quantization, device: torch.device) -> None:
        self.folder, self.quantization, self.device = folder, quantization, device
        self.checkpoint = Checkpoint(folder) if folder else None
        self.unused = set(self.checkpoint.files) if self.checkpoint else set()

    def tensor(self, name: str, *shapes: tuple[int, ...], fp8: bool = False) -> Tensor:
        if self.checkpoint is None:
            return _dummy(name, shapes[0], fp8, self.device)
        tensor = self.checkpoint.read(name)
        self.unused.discard(name)
        if tensor.shape not in shapes or not (tensor.dtype == E4M3FN.dtype if fp8 else tensor.itemsize > 1):
            wanted = f"{'FP8' if fp8 else 'unquantized'} {list(shapes[0])}"
            raise self.error(f"{name} is {tensor.dtype} {list(tensor.shape)}, but config.json calls for {wanted}")
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensor(name, (size,)).to(self.device, torch.float32, copy=True)

    def scales(self, name: str, size: int) -> Tensor:
        scales = self.tensor(name, (size,), (size, 1), (), (1,)).float().flatten()
        if self.checkpoint and not (scales.isfinite() & (scales > 0)).all():
            raise self.error(f"{name} must be positive and finite")
        return scales.expand(size)

    def scale(self, name: str) -> float:
        return float(self.scales(name, 1)) if self.checkpoint else 0.05

    def kv_scales(self, layer: int) -> tuple[float, float]:
        if not self.quantization.kv_scales:
            return 1.0, 1.0
        k, v = (self.scale(f"model.layers.{layer}.self_attn.{x}_proj.output_scale") for x in "kv")
        return k, v

    def matrix(self, parts: dict[str, tuple[int, int]], biased: bool = False) -> Weight:
        """The modules, one below the other."""
        quantization = self.quantization
        fp8 = quantization.covers(next(iter(parts)))
        if any(quantization.covers(module) != fp8 for module in parts):
            raise self.error(f"{', '.join(parts)} run as one matrix, so all or none of them must be FP8")
        values = torch.cat([self.tensor(f"{module}.weight", shape, fp8=fp8) for module, shape in parts.items()])
        weight = Weight(values, *values.shape)
        if biased:
            weight = replace(weight, bias=torch.cat([self.vector(f"{m}.bias", s[0]) for m, s in parts.items()]))
        if fp8:
            if self.checkpoint and (values.view(torch.uint8) & 0x7F).max() == 0x7F:
                raise self.error(f"{' or '.join(parts)} holds NaN; the checkpoint is damaged, or not e4m3fn")
            weight = replace(
                weight, scales=torch.cat([self.scales(f"{m}.weight_scale", s[0]) for m, s in parts.items()])
            )
            if quantization.static:
                weight = replace(weight, input_scale=max(self.scale(f"{module}.input_scale") for module in parts))
        return weight

    def check_all_used(self) -> None:
        # Old checkpoints store RoPE's frequencies. Q and the probabilities are scaled as they are computed.
        harmless = ("rotary_emb.inv_freq", "q_proj.output_scale", "prob_output_scale")
        if unused := sorted(name for name in self.unused if not name.endswith(harmless)):
            raise self.error(f"{unused[0]} has no place in the model that config.json describes ({len(unused)} in all)")

    def error(self, message: str) -> Fp8SpecError:
        return Fp8SpecError(f"{self.folder}: {message}")


def _dummy(name: str, shape: tuple[int, ...], fp8: bool, device: torch.device) -> Tensor:
    """Values of a realistic size. A short random block is repeated, since drawing billions takes minutes."""
    if len(shape) < 2:
        return torch.full(shape, 2e-4 if "scale" in name else 1.0, device=device)
    block = torch.randn(1_000_003 if shape[0] * shape[1] > 2**20 else shape[0] * shape[1])
    block = (E4M3FN.round(block * 100) if fp8 else (block * 0.02).bfloat16()).to(device)
    return block.repeat(-(-shape[0] * shape[1] // len(block)))[: shape[0] * shape[1]].view(shape)
