"""Finding a Hugging Face checkpoint, and reading its files."""

import json
import sys
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp8spec.errors import Fp8SpecError

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "LICENSE*", "NOTICE*"]
# Opening a shard parses its header, which lists thousands of a mixture's tensors. But while it is open, all that was
# read from it stays resident. So it is kept for this many bytes.
_KEPT_OPEN = 32 << 20


def locate(model: str, revision: str | None = None, weights: bool = True) -> Path:
    """The folder of `model`, which is a folder or a hub name. Without `weights`, only small files are downloaded."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise Fp8SpecError(f"{model} is a file; give the checkpoint's folder")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise Fp8SpecError(f"model folder {model} does not exist")
    patterns = _SMALL_FILES + (["model*.safetensors", "draft/model*.safetensors"] if weights else [])
    try:
        with nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its own, httpx's and the system's errors
        cause = str(error).strip().partition("\n")[0]
        raise Fp8SpecError(f"model {model!r} is not a folder, and the hub did not provide it: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Fp8SpecError(f"{path.parent} has no {path.name}, so it is not a Hugging Face checkpoint") from None
    except (OSError, ValueError) as error:
        raise Fp8SpecError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise Fp8SpecError(f"{path} must hold a JSON object")
    return content


class Checkpoint:
    """The tensors in a folder's safetensors files, read one at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open: dict[Path, Any] = {}  # at most one shard
        self._bytes_read = 0  # since it was opened

    @cached_property
    def files(self) -> dict[str, Path]:
        """The file of each tensor. Reading this checks every shard's header and length."""
        index = self.folder / "model.safetensors.index.json"
        names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
        files = {}
        for path in sorted(self.folder / name for name in names):
            if not path.exists():
                raise Fp8SpecError(f"{path} is missing; fp8spec reads weights in safetensors format")
            try:
                with safe_open(path, "pt") as shard:
                    files.update(dict.fromkeys(shard.keys(), path))
            except (SafetensorError, OSError) as error:
                raise Fp8SpecError(f"{path} is damaged ({error}); download or copy it again") from error
        return files

    def read(self, name: str) -> Tensor:
        """The tensor maps its file, so its memory is given back soon after it is dropped."""
        if name not in self.files:
            raise Fp8SpecError(f"{self.folder} lacks the tensor {name}")
        if (path := self.files[name]) not in self._open:
            self._open, self._bytes_read = {path: safe_open(path, "pt")}, 0
        tensor = self._open[path].get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _KEPT_OPEN:
            self._open = {}
        return tensor
