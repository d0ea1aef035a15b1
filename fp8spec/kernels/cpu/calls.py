"""The native library: finding the builds that this CPU can run, and writing calls as it reads them."""

import ctypes
import struct
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fp8spec.kernels.tensors import (
    Activations,
    Attention,
    Batch,
    DeltaRule,
    HeadExtras,
    Items,
    Router,
    Routes,
    State,
    Weight,
)
from fp8spec.layout import DraftPass

_X86_ISAS = ("avx512", "avx_vnni", "avx512_vnni", "avx2")
_RECORD_BYTES = 768  # sizeof(Call)
_Bundle = (
    Weight | Activations | Attention | DeltaRule | Items | Router | Routes | DraftPass | HeadExtras | Batch | State
)


def library_path(isa: str) -> str | None:
    found = find_spec(f"fp8spec.kernels.cpu._{isa}")
    return found.origin if found else None


@cache
def available_isas() -> list[str]:
    """The best first; none if the package was installed without a compiler."""
    if (portable := library_path("portable")) is None:
        return []
    probe = ctypes.CDLL(portable)
    return [isa for isa in _X86_ISAS if library_path(isa) and probe[f"fp8spec_has_{isa}"]()] + ["portable"]


class Calls:
    """A list of native calls. Running it costs one trip from Python, and releases the GIL."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._records = library, bytearray()
        self._arguments: list[Any] = []  # keeps their memory alive

    def add(self, kernel: str, *arguments: Any) -> None:
        fields = _flatten(arguments)
        entry, expected = _describe(self._library, kernel)
        if len(fields) != expected:
            raise RuntimeError(f"the compiled {kernel} kernel does not match this version of fp8spec; install it again")
        layout = "q" + "".join("d" if isinstance(field, float) else "q" for field in fields)
        self._records += struct.pack(layout, entry, *fields).ljust(_RECORD_BYTES, b"\0")
        self._arguments.append(arguments)

    def __call__(self) -> None:
        records = (ctypes.c_char * len(self._records)).from_buffer(self._records)
        count, threads = ctypes.c_int64(len(self._arguments)), ctypes.c_int64(torch.get_num_threads())
        if self._library.fp8spec_run(records, count, threads):
            raise MemoryError("the CPU kernels ran out of memory")


@cache
def _describe(library: ctypes.CDLL, kernel: str) -> tuple[int | None, int]:
    entry = ctypes.cast(library[f"fp8spec_{kernel}"], ctypes.c_void_p).value
    return entry, ctypes.c_int64.in_dll(library, f"fp8spec_{kernel}_fields").value


def _flatten(values: tuple[Any, ...]) -> list[int | float]:
    fields: list[int | float] = []
    for value in values:
        if isinstance(value, int | float):
            fields.append(value)
        elif isinstance(value, Tensor):
            assert value.is_contiguous()
            fields.append(value.data_ptr())
        else:
            fields += [0] if value is None else _flatten(_fields(value))
    return fields


def _fields(v: _Bundle) -> tuple[Any, ...]:
    """In the order of the structs in kernels/cpu/tables.h."""
    match v:
        case Weight():
            matrix = v.values, v.outputs, v.inputs, v.scales, v.bias
            return *matrix, float(v.input_scale or 0), v.experts, v.format.code, v.input_mean
        case Activations():
            return v.values, v.scales
        case Attention():
            shape = v.heads, v.kv_heads, v.head_size, v.page_size
            cache = v.cache[0], v.cache[-1], v.cache.itemsize == 1, float(v.k_scale), float(v.v_scale)
            qk_norm = v.q_norm_weight, v.k_norm_weight, float(v.eps)
            scores = v.fp8_products, float(v.score_scale), v.key_balance, v.causal
            return *shape, v.rotary, *cache, v.window, *qk_norm, *scores, v.v_norm, v.sinks, v.gated, v.rotary_key
        case DeltaRule():
            weights = v.taps, v.rates, v.time_bias, v.norm_weight, float(v.eps)
            return v.key_heads, v.value_heads, *weights, v.states, v.held, v.pending, v.recent, v.channels, v.line
        case Items():
            return v.table, v.count
        case Router():
            choice = v.choice_bias, v.groups, v.top_groups
            return v.weight, v.top_k, v.renormalize, v.recent, *choice, v.share_scales, v.experts
        case Routes():
            return v.shares, v.pairs, v.starts, *v.shares.shape
        case DraftPass():
            return tuple(vars(v).values())
        case HeadExtras():
            width = 0 if v.block_logits is None else v.block_logits.shape[2]
            return v.token_ids, v.block_logits, v.confidence_bias, float(v.cap), width
        case Batch():
            return v.shape.rows, v.draft, v.spans, v.tokens, v.samples
        case State():
            return *vars(v).values(), v.tokens.shape[1], v.pages.shape[1], v.masks.shape[1], v.logprobs.shape[1]
