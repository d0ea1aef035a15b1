"""The file of what calibration measured to make rounding lose less: input means and factors, and key balances.

Inputs are rounded less their mean, and a bias of the weights times the mean makes up for it. Keys are multiplied by
their balance, and queries divided by it. The weights hold no trace of either, so an engine that ignores this file
computes the same model. The factors of `smoothing` are in the weights already, and only `eval` reads them.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.models.checkpoint import RECORD, STATISTICS, read_record

VERSION = "1"
INPUT_MEAN = ".input_mean"  # after the first module of a matrix: [inputs], unrotated
INPUT_FACTOR = ".input_factor"  # likewise: what the source's inputs are divided by. The mean is of the result.
KEY_BALANCE = (
    ".key_balance"  # after the module that gives K: [kv_heads, head_size], for keys after RoPE, in `Rope.order`
)
_VERSION_KEY = "fp8spec_statistics_version"


def pack_statistics(tensors: Mapping[str, Tensor]) -> bytes:
    """The file's content."""
    copies = {name: tensor.to("cpu", torch.float32, copy=True).contiguous() for name, tensor in tensors.items()}
    return save(copies, {_VERSION_KEY: VERSION})


def read_statistics(folder: Path) -> dict[str, Tensor]:
    """What `pack_statistics` was given. A checkpoint that never had the file has none."""
    path = folder / STATISTICS
    if not path.exists() and not path.is_symlink():  # a broken link is a file that was lost
        if read_record(folder).get("statistics"):
            raise Fp8SpecError(
                f"{folder} lacks {STATISTICS}, which its {RECORD} names. The model loses more accuracy without it, "
                "so copy that file too"
            )
        return {}
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY)
            if version != VERSION:
                raise Fp8SpecError(
                    f"{path} has format version {version}, but this fp8spec reads version {VERSION}; "
                    "upgrade fp8spec, or quantize the model again"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (no dict)
    except (SafetensorError, OSError) as error:
        raise Fp8SpecError(f"{path} is damaged ({error}); download or copy it again") from error
    for name, tensor in tensors.items():
        if tensor.dtype != torch.float32:
            raise Fp8SpecError(f"{path}: {name} is {tensor.dtype}, not float32")
        if not tensor.isfinite().all():
            raise Fp8SpecError(f"{path}: {name} holds NaN or infinity; the file is damaged")
        is_divisor = name.endswith((KEY_BALANCE, INPUT_FACTOR))
        if is_divisor and not (tensor >= torch.finfo(torch.float32).tiny).all():
            raise Fp8SpecError(f"{path}: {name} must be positive")
    return tensors


def modules_with(suffix: str, tensors: Mapping[str, Tensor]) -> set[str]:
    return {name.removesuffix(suffix) for name in tensors if name.endswith(suffix)}
