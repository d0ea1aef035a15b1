"""A model's own layer for multi-token prediction, as a drafter to plan and load."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fp8spec.layout import Limits
from fp8spec.models.checkpoint import listed_tensors
from fp8spec.models.families.family import Mtp
from fp8spec.models.quantization import Quantization
from fp8spec.models.setup import ModelSetup
from fp8spec.models.spec import ModelSpec

# Copies of the target's own embedding and LM head, which are used in their place, and any later layer.
_UNUSED = re.compile(r"embed_tokens\.|shared_head\.head\.|layers\.[1-9]")


@dataclass(frozen=True, kw_only=True)
class MtpSetup(ModelSetup):
    """Every rank holds it whole, with an embedding and an LM head of its own, as it does any drafter."""

    mtp: Mtp

    @staticmethod
    def beside(target: ModelSetup, body: ModelSpec, round_weights: bool) -> "MtpSetup":
        assert body.mtp
        exact = target.dtype == torch.float32
        return MtpSetup(
            body,
            target.folder,
            vocab=target.vocab,
            max_len=target.max_len,
            round_weights=round_weights,
            fp8_head=target.fp8_head or not exact,
            kv_dtype="float32" if exact else "bfloat16",  # it is one layer, and has no calibrated scales
            dtype=target.dtype,
            mtp=body.mtp,
        )

    @property
    def weight_bytes(self) -> int:
        hidden = self.spec.hidden
        return super().weight_bytes + 2 * hidden * hidden * self.dtype.itemsize + 3 * hidden * torch.float32.itemsize

    def owns(self, tensor: str) -> bool:
        prefix = self.mtp.prefixes[0]
        return tensor.startswith(prefix) and not _UNUSED.match(tensor.removeprefix(prefix))

    def pass_tokens(self, limits: Limits) -> int:
        return limits.sequences

    def state_bytes(self, limits: Limits) -> int:
        return (4 * limits.tokens + limits.sequences) * self.spec.hidden * torch.float32.itemsize


def mtp_body(spec: ModelSpec, folder: Path | None) -> ModelSpec | None:
    """The layer as a model of its own, if the checkpoint has it. Fine-tuning and quantizing tools often drop it.

    They also often leave it unquantized without saying so. Where the tensors' names are known, those decide.
    """
    mtp, names = spec.mtp, listed_tensors(folder) if folder and spec.mtp else None
    if mtp is None or (names is not None and f"{mtp.projection}.weight" not in names):
        return None
    modules = [module for matrix in mtp.layer.matrices.values() for module in matrix.modules]
    plain = [] if names is None else [m for m in modules if not names & {f"{m}.weight_scale", f"{m}.weight_scale_inv"}]
    stored = spec.quantization
    quantization = Quantization(stored.rules, method=stored.method, exclude=(*stored.exclude, *plain))
    if not any(map(quantization.scheme, modules)):
        quantization = Quantization()
    return replace(spec, layers=(mtp.layer,), tied=False, quantization=quantization)
