"""The memory plan: what goes on the device, worked out before anything is allocated."""

import gc
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fp8spec.config import EngineConfig
from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.allocate import ALIGNMENT
from fp8spec.layout import Limits
from fp8spec.models.setup import ModelSetup
from fp8spec.startup.pools import PageCounts, Pools

GIB = 2**30
STATES = "recurrent states"  # their name in the plan
# Of one device. An MI250X is two, and an MI300X in CPX mode is eight.
GPU_GIB: dict[str, float] = {
    "mi210": 64,
    "mi250x": 64,
    "mi300a": 128,
    "mi300x": 192,
    "mi300x-cpx": 24,
    "mi325x": 256,
    "mi350x": 288,
    "mi355x": 288,
}
GPU_GIB |= {"h100": 79.2, "h200": 139.8}
_CPU_KV_BYTES = 2 * GIB  # by default; a host's memory is not ours alone
_CORPUS_BYTES_PER_TOKEN = 70
_LEAST_CONTEXT = 512  # below this, a pool is a mistake unless max_model_len asks for it


@dataclass(frozen=True)
class Device:
    name: str
    gpu: bool
    total: int
    free: int

    @staticmethod
    def named(name: str) -> "Device":
        if name.lower() not in GPU_GIB:
            raise Fp8SpecError(f"unknown GPU {name!r}; use one of {', '.join(GPU_GIB)}")
        size = int(GPU_GIB[name.lower()] * GIB)
        return Device(name.upper(), gpu=True, total=size, free=size)

    @staticmethod
    def measure(device: torch.device) -> "Device":
        if device.type != "cuda":
            return Device._host()
        gc.collect()
        torch.cuda.empty_cache()  # or what an earlier engine left in torch's cache counts as used
        free, total = torch.cuda.mem_get_info(device)
        if torch.cuda.get_device_properties(device).is_integrated:  # an MI300A's memory is the host's too
            free = min(free, Device._host().free)
        return Device(torch.cuda.get_device_name(device), gpu=True, total=total, free=free)

    @staticmethod
    def _host() -> "Device":
        free = total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        meminfo = Path("/proc/meminfo")
        if meminfo.exists():
            available_kib = meminfo.read_text().split("MemAvailable:")[1].split()[0]
            free = 1024 * int(available_kib)
        container = Path("/sys/fs/cgroup/memory.max")
        limit = container.read_text().strip() if container.exists() else "max"
        if limit.isdigit():
            total = min(total, int(limit))
        return Device("CPU", gpu=False, total=total, free=min(free, total))

    def usable(self, config: EngineConfig) -> int:
        return min(int(self.total * config.gpu_memory_utilization), self.free)

    def for_one_of(self, ranks: int) -> "Device":
        """Each rank has a GPU of its own, but they share a host's memory."""
        return self if self.gpu else replace(self, total=self.total // ranks, free=self.free // ranks)


@dataclass(frozen=True)
class MemoryPlan:
    device: Device
    parts: dict[str, int]  # bytes
    pages: int  # in each pool
    page_size: int
    ranks: int  # each has this same plan
    window_pages: int = 0

    @property
    def tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def check_fits(self, other: Device) -> None:
        """The plan is made for rank 0's GPU. Another kind would also round the draft's sums differently."""
        if other.name != self.device.name:
            raise Fp8SpecError(f"its GPU is a {other.name}, but all ranks need the same kind, {self.device.name}")
        if other.free < self.total:
            raise Fp8SpecError(
                f"its GPU has {_size(other.free)} free, but each rank needs {_size(self.total)}; "
                "lower --gpu-memory-utilization"
            )

    def __str__(self) -> str:
        each = f"each of {self.ranks} ranks on " if self.ranks > 1 else ""
        lines = [f"memory plan for {each}{self.device.name} ({_size(self.device.total)}):"]
        lines += [f"  {name:<18}{_size(size):>12}" for name, size in (self.parts | {"total": self.total}).items()]
        lines.append(f"  each KV pool holds {self.tokens:,} tokens, in pages of {self.page_size}")
        if self.window_pages:
            lines.append(f"  the window pool holds {self.window_pages * self.page_size:,} tokens")
        return "\n".join(lines)


def plan_memory(
    config: EngineConfig,
    device: Device,
    models: dict[str, ModelSetup],
    overhead: dict[str, int],
    limits: Limits,
) -> MemoryPlan:
    """Give the KV pools what weights and `overhead` leave, split so that they hold equally many tokens."""
    page_size = limits.page_size
    weights = {f"{role} weights": model.weight_bytes for role, model in models.items()}
    fixed = sum((weights | overhead).values()) + ALIGNMENT * len(models)
    token_bytes, window_bytes = (
        sum(m.kv_bytes_per_token for m in models.values()),
        models["target"].window_bytes_per_token,
    )
    pools = Pools(page_size * token_bytes, page_size * window_bytes, limits)
    needed = pools.for_requests(1, config.max_model_len or min(limits.max_len, _LEAST_CONTEXT))
    budget = device.free
    if config.num_gpu_blocks_override:
        remedy = "--num-gpu-blocks-override"
        pages = config.num_gpu_blocks_override
        counts = PageCounts(pages, max(pages, needed.window) if window_bytes else 0)
    elif config.kv_cache_memory_bytes:
        remedy = "--kv-cache-memory-bytes"
        counts = pools.within(config.kv_cache_memory_bytes, needed)
    else:
        remedy = "--gpu-memory-utilization"
        budget = device.usable(config)
        spare = max(budget - fixed, 0)
        if device.gpu:
            counts = pools.within(spare, needed)
        else:
            counts = pools.within(min(spare, max(_CPU_KV_BYTES, pools.nbytes(needed))), needed)
            usable = pools.for_requests(limits.sequences, limits.max_len).full
            counts = PageCounts(min(counts.full, usable), min(counts.window, max(usable, needed.window)))
    kv_bytes = max(pools.nbytes(counts), pools.nbytes(needed))
    total = fixed + kv_bytes
    if total > budget:
        terms = weights | overhead | {"KV": kv_bytes}
        sums = " + ".join(f"{name} {_size(size)}" for name, size in terms.items())
        advice = f"change {remedy}, or lower --max-model-len"
        if total - overhead.get(STATES, 0) <= budget:
            advice = f"lower --max-num-seqs, or change {remedy}"
        elif fixed > budget and device.gpu:  # a shorter context would not help
            advice = f"divide the model among more GPUs with --tensor-parallel-size, or change {remedy}"
        if fixed - overhead.get(STATES, 0) > device.total:
            advice = "divide the model among GPUs with --tensor-parallel-size"
            if not (models["target"].round_weights or models["target"].spec.quantization.quantized):
                advice = f"use an FP8 or INT8 checkpoint, or {advice}"
        raise Fp8SpecError(
            f"too little memory: {sums} = {_size(total)}, but only {_size(budget)} of the {device.name}'s "
            f"{_size(device.total)} may be used; {advice}"
        )
    given = config.kv_cache_memory_bytes if remedy == "--kv-cache-memory-bytes" else None
    if counts.full < needed.full or pools.nbytes(needed) > (given or total):
        each = pools.nbytes(needed) // (needed.full * page_size)
        raise Fp8SpecError(
            f"too little memory for KV: {needed.full * page_size} tokens at {each} bytes each need "
            f"{_size(pools.nbytes(needed))}, but the pools get {_size(given or pools.nbytes(counts))}; "
            f"raise {remedy}, or lower --max-model-len"
        )
    sizes = {f"{role} KV pool": counts.full * page_size * model.kv_bytes_per_token for role, model in models.items()}
    sizes |= {"window pool": counts.window * pools.window_bytes} if window_bytes else {}
    parts = weights | sizes | overhead
    return MemoryPlan(device, parts, counts.full, page_size, config.tensor_parallel_size, counts.window)


def check_corpus_fits(tokens: int) -> None:
    """Earlier outputs are kept on the host, so they are no part of the device's plan."""
    needed, host = tokens * _CORPUS_BYTES_PER_TOKEN, Device.measure(torch.device("cpu"))
    if needed > host.free:
        raise Fp8SpecError(
            f"a corpus of {tokens:,} tokens needs {_size(needed)}, but the host has {_size(host.free)} free; "
            "lower suffix_decoding_corpus_tokens"
        )


def _size(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / 2**20:.1f} MiB"
