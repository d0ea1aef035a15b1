"""Choosing a back end for this machine."""

import logging
import os

import torch

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels import cpu
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def gpu_target() -> str:
    """The Triton target of the current GPU. It is read from the device, never from what torch was built for."""
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    target = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    if target not in ("gfx942", "gfx950", "sm_90"):
        raise Fp8SpecError(
            f"{properties.name} ({target}) is not supported: the kernels need the FP8 matrix instructions of "
            "gfx942, gfx950 or sm_90. Use --backend cpu to run without the GPU"
        )
    return target


def select_kernels(backend: str = "auto", dtype: str = "auto") -> Kernels:
    if dtype == "float32":
        if backend not in ("auto", "reference"):
            raise Fp8SpecError(f"dtype float32 needs the reference back end, not {backend}")
        return ReferenceKernels(dtype=torch.float32)
    if backend == "triton" or (backend == "auto" and torch.cuda.is_available()):
        return _triton()
    if backend == "reference":
        return ReferenceKernels()
    if backend == "auto" and os.path.exists("/dev/kfd"):
        log.warning("this host has an AMD GPU that torch %s cannot use; `fp8spec doctor` says why", torch.__version__)
    if backend == "auto" and not cpu.available_isas():
        log.warning("%s. Falling back on the reference back end, which is very slow", cpu.NOT_BUILT)
        return ReferenceKernels()
    return cpu.CpuKernels()


def _triton() -> Kernels:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not interpreted and not torch.cuda.is_available():
        raise Fp8SpecError("the triton back end needs a GPU, and torch sees none; run `fp8spec doctor`")
    try:
        from fp8spec.kernels.triton import TritonKernels
    except ModuleNotFoundError as error:
        raise Fp8SpecError(f"the triton back end needs the Triton that a GPU build of torch brings: {error}") from error
    if interpreted:
        log.warning("TRITON_INTERPRET is set; without tests/triton/shim.py, the interpreter gets FP8 and BF16 wrong")
        return TritonKernels("gfx942", "cpu")
    return TritonKernels(gpu_target(), torch.device("cuda", torch.cuda.current_device()))
