"""The memory that the baseline needs, worked out from its config before any weight is read."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from fp8spec.errors import Fp8SpecError
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.spec import ModelSpec
from fp8spec.startup.memory import Device

LINES = 256  # of logits at a time, whatever the length of a text
_MOST_ROWS = 32  # that decode together
# Float32 tensors that are alive at once in a pass, with those of simulated rounding.
_HIDDEN_COPIES, _INTERMEDIATE_COPIES, _LOGITS_COPIES = 10, 4, 6
_SCORES_COPIES = 4
_MASK_BYTES = 6  # for each pair of positions: booleans, and the floats that attention makes of them


@dataclass(frozen=True)
class Workload:
    longest_pass: int = 0  # tokens read at once
    longest_generation: int = 0  # a prompt's tokens and its reply's


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int
    activations: int
    kv_per_token: int
    workload: Workload

    @staticmethod
    def of(config: Any, spec: ModelSpec, dtype: torch.dtype, workload: Workload) -> "Footprint":
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        weights = sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize
        kv_per_token = sum(mixer.cached_values for mixer in spec.attentions) * dtype.itemsize
        return Footprint(weights, _activation_bytes(spec, workload.longest_pass), kv_per_token, workload)

    def kv_tokens(self, available: int) -> int:
        """What the cache for generation may hold: one row at least, and else up to half of the memory that is spare."""
        row = self.workload.longest_generation
        spare = (available - self.weights - self.activations) // 2 // self.kv_per_token
        return max(row, min(spare, _MOST_ROWS * row))

    def rows(self, columns: int, available: int) -> int:
        """How many decode together, if each takes that many tokens."""
        return min(max(self.kv_tokens(available) // columns, 1), _MOST_ROWS)

    def plan(self, available: int) -> str:
        """The need in words. It refuses one beyond `available`."""
        parts = {
            "weights": self.weights,
            f"a pass over {self.workload.longest_pass:,} tokens": self.activations,
            "KV for generation": self.kv_tokens(available) * self.kv_per_token,
        }
        total = sum(parts.values())
        terms = ", ".join(f"{_size(size)} for {name}" for name, size in parts.items() if size)
        need = f"the baseline needs {_size(total)} ({terms})"
        if total > available:
            remedy = "use a machine with more" if self.weights > available else "lower max_length in a suite"
            raise Fp8SpecError(f"{need}, but {_size(available)} is available; free some memory, or {remedy}")
        return need


def devices(device: torch.device) -> list[Device]:
    """Those that the baseline is spread over."""
    if device.type != "cuda":
        return [Device.measure(device)]
    return [Device.measure(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]


def _activation_bytes(spec: ModelSpec, tokens: int) -> int:
    """They grow in step with the tokens, except where transformers needs a mask, or has no SDPA for sinks."""
    matrices = [matrix for layer in spec.layers for matrix in layer.matrices.values() if matrix.divided == "inputs"]
    width = max(matrix.top_k * (matrix.inputs + spec.hidden) or matrix.inputs for matrix in matrices)
    floats = tokens * (_HIDDEN_COPIES * spec.hidden + _INTERMEDIATE_COPIES * width)
    floats += _LOGITS_COPIES * LINES * spec.vocab
    with_sinks = [mixer.heads for mixer in spec.attentions if isinstance(mixer, AttentionSpec) and mixer.sinks]
    floats += _SCORES_COPIES * max(with_sinks, default=0) * tokens**2
    masked = any(0 < mixer.window <= tokens for mixer in spec.attentions)
    return floats * torch.float32.itemsize + (_MASK_BYTES * tokens**2 if masked else 0)


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
