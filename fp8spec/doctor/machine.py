"""Whether this machine can run the GPU kernels, and if not, what to do about it."""

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.advice import serving_device, why_int8_is_faster
from fp8spec.kernels.cpu import backend as cpu
from fp8spec.kernels.gpu import compute_units, gpu_target, why_no_gpu

TRITON_RELEASES = ("3.6", "3.7", "3.8", "3.9")
SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED_MEMORY = 512 << 20  # Docker gives 64 MiB
_FEWEST_UNITS = {"gfx942": 228, "gfx950": 256}  # of a whole MI300A, and a whole MI350X


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    remedy: str | None = None  # present exactly when the check failed
    skipped: bool = False


def examine(backend: str) -> Iterator[Finding]:
    """What a back end needs, in the order in which it needs it."""
    build = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    yield Finding("torch", f"{torch.__version__}, built for {build or 'the CPU only'}")
    if backend in ("auto", "triton") and torch.cuda.is_available():
        yield _architecture()
        yield from examine_compiler()
        yield _c_compiler()
        if torch.cuda.device_count() > 1:
            yield _shared_memory()
        if target := serving_device():
            yield _faster_scheme(target)
    elif backend in ("auto", "triton") and (missing := _missing_gpu(wanted=backend == "triton")):
        yield missing
    elif backend != "reference":
        isas = cpu.available_isas()
        yield Finding("CPU kernels", ", ".join(isas) or "missing", None if isas else cpu.NOT_BUILT)
        if isas:
            yield _faster_scheme("cpu")


def examine_compiler() -> Iterator[Finding]:
    """What compiling a kernel needs, with or without a GPU."""
    remedy = f"use Triton {TRITON_RELEASES[0]} to {TRITON_RELEASES[-1]}: a GPU build of torch 2.11 or later brings one"
    try:
        import triton
    except ImportError as error:
        yield Finding("Triton", str(error), f"{remedy}; with no GPU, run `pip install triton`")
        return
    release = ".".join(triton.__version__.split(".")[:2])
    yield Finding("Triton", triton.__version__, None if release in TRITON_RELEASES else remedy)
    if triton.knobs.runtime.interpret:
        yield Finding("Triton", "its interpreter is switched on, so nothing is compiled", "unset TRITON_INTERPRET")
    yield _cache(Path(triton.knobs.cache.dir))


def _architecture() -> Finding:
    try:
        target, units = gpu_target(), compute_units()
    except Fp8SpecError as error:
        variable = "HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"
        return Finding("GPU", str(error), f"if the host also has an Instinct or an H100, choose it with {variable}")
    part = "; a partition, or a smaller part" if units < _FEWEST_UNITS.get(target, 0) else ""
    return Finding("GPU", f"{torch.cuda.get_device_name()} ({target}), {units} compute units{part}")


def _faster_scheme(device: str) -> Finding:
    why = why_int8_is_faster(device)
    return Finding("faster scheme", f"`quantize --scheme int8`: {why}" if why else "neither: FP8 and INT8 are native")


def _shared_memory() -> Finding:
    """RCCL keeps segments there."""
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    remedy = "tensor parallelism needs more: start the container with `--shm-size 1g`, or give it a single GPU"
    return Finding("shared memory", f"{free >> 20:,} MiB free", remedy if free < _LEAST_SHARED_MEMORY else None)


def _missing_gpu(wanted: bool) -> Finding | None:
    if obstacle := why_no_gpu():
        return Finding("GPU", obstacle.cause, obstacle.remedy)
    remedy = "use `--backend cpu`, or `--target gfx942` to compile the GPU kernels without running them"
    return Finding("GPU", "this host has none", remedy) if wanted else None


def _cache(folder: Path) -> Finding:
    """Only a real write tells: permission bits say nothing of a read-only mount or a full disk."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        remedy = "set TRITON_CACHE_DIR to a folder that is writable, and that outlives the container"
        return Finding("kernel cache", f"cannot write to {folder}: {error.strerror}", remedy)
    return Finding("kernel cache", str(folder))


def _c_compiler() -> Finding:
    """Triton builds its launcher on first use, which fails in slim images."""
    found = next(filter(None, map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])), None)
    if found and not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Finding("C compiler", f"{found}, but no Python.h", "install Python's headers (python3-dev)")
    return Finding("C compiler", found or "missing", None if found else "install gcc and Python's headers, or set CC")
