"""The 16-bit model's files: which they are, what of them is copied, and that none changes during the job."""

import codecs
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from fp8spec.errors import Fp8SpecError
from fp8spec.models.checkpoint import Checkpoint, locate
from fp8spec.models.config import read_config
from fp8spec.models.hashing import Stamps, file_sha256, stamp, stamps
from fp8spec.models.spec import ModelSpec
from fp8spec.text.tokenizer import Tokenizer
from fp8spec.utils.arithmetic import ceil_div
from fp8spec.utils.progress import progress

log = logging.getLogger(__name__)

_TOKENIZER = ["tokenizer*", "vocab*", "merges.txt", "*tokens*.json", "*.model"]
_TEMPLATES = ["chat_template*", "additional_chat_templates/*"]
_COPIED = [*_TOKENIZER, *_TEMPLATES, "generation_config.json", "README.md", "LICENSE*", "NOTICE*", "USE_POLICY*"]
# The first is a path of whoever saved the model, and the second names a file that the checkpoint will not have.
_STALE_KEYS = ("_name_or_path", "transformers_weights")
_MEGABYTE = 10**6


class SourceModel:
    """Making one reads only small files."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = locate(name, weights=False)
        self.revision = None if Path(name).expanduser().is_dir() else self.folder.name  # the hub's commit
        self._weights: list[Path] = []
        self._stamps: Stamps = {}
        copied = sorted({path for pattern in _COPIED for path in self.folder.glob(pattern) if path.is_file()})
        self._watch([self.folder / "config.json", *copied])

        config = read_config(self.folder)
        quantization = config.get("quantization_config")
        if quantization and not (isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"):
            raise Fp8SpecError(f"{name} is already quantized; give the 16-bit model that it was made from")
        self.config = {key: value for key, value in config.items() if key not in _STALE_KEYS}
        # Other engines take a BOM for content.
        self.small_files = {self._name(path): path.read_bytes().removeprefix(codecs.BOM_UTF8) for path in copied}

    @cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.read(self.folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def fetch_weights(self) -> None:
        if self.revision:
            log.info("fetching the weights of %s, unless they are cached", self.name)
            locate(self.name, self.revision)
        self._weights = sorted(set(Checkpoint(self.folder).files.values()))
        self._watch([*self._weights, self.folder / "model.safetensors.index.json"])

    @cached_property
    def weight_hashes(self) -> dict[str, str]:
        """The SHA-256 of each file of weights, as the hub shows it."""
        hashes = {}
        with self.unchanged():
            sizes = {path: ceil_div(path.stat().st_size, _MEGABYTE) for path in self._weights}
            with progress("Reading the weights", sum(sizes.values()), "MB") as advance:
                for path, size in sizes.items():
                    hashes[self._name(path)] = file_sha256(path)
                    advance(size)
        return hashes

    def check_unchanged(self) -> None:
        for path, before in self._stamps.items():
            if stamp(path) != before:
                raise Fp8SpecError(
                    f"{path} changed while it was being quantized, so nothing is published; "
                    "run the command again once the model is complete"
                )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A file that is overwritten meanwhile can cause any error. Then the change is the error to report."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise
        self.check_unchanged()

    def _watch(self, paths: Iterable[Path]) -> None:
        self._stamps |= stamps(paths)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.folder))
