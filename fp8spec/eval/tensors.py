"""A checkpoint's tensors as transformers' text model takes them. Each is read when it is indexed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from fp8spec.models.blocks.moe import TRANSFORMERS_STACKS
from fp8spec.models.checkpoint import Checkpoint, is_transposed, read_json
from fp8spec.models.published import is_multimodal, text_name
from fp8spec.models.spec import ModelSpec


@dataclass(frozen=True)
class _Converted:
    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


@contextmanager
def unread_tensors(folder: Path, spec: ModelSpec) -> Iterator[dict[str, Any]]:
    """transformers would map the files, which then stay resident to the end."""
    multimodal = is_multimodal(read_json(folder / "config.json"))
    with ExitStack() as files:
        tensors: dict[str, Any] = {}
        for path in sorted(set(Checkpoint(folder).files.values())):
            file = files.enter_context(safe_open(path, "pt", backend="pread"))
            for stored in file.keys():  # noqa: SIM118 (no dict)
                if (name := text_name(stored) if multimodal else stored) and not spec.is_mtp(name):
                    tensors[name] = file.get_slice(stored)
        for name in list(tensors):
            stack = name.removesuffix("_blocks")
            if not stack.endswith(TRANSFORMERS_STACKS):
                continue
            if stack != name:
                tensors[stack] = _Converted(partial(_from_mxfp4, tensors.pop(name), tensors.pop(f"{stack}_scales")))
            elif multimodal and is_transposed(tensors[name].get_shape(), name.endswith("down_proj"), spec.hidden):
                tensors[name] = _Converted(partial(_transposed, tensors[name]))
        yield tensors


def _from_mxfp4(blocks: Any, scales: Any) -> Tensor:
    return convert_moe_packed_tensors(blocks[...], scales[...], dtype=torch.bfloat16)


def _transposed(stack: Any) -> Tensor:
    return stack[...].mT.contiguous()
