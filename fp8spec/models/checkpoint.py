"""Finding a Hugging Face checkpoint, and reading its files."""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp8spec.errors import Fp8SpecError, one_line
from fp8spec.kernels.formats import BLOCK
from fp8spec.models import mxfp4
from fp8spec.models.blocks.moe import TRANSFORMERS_STACKS, MoeNames
from fp8spec.models.families import FAMILIES
from fp8spec.models.heads.detect import head_method
from fp8spec.models.hub import download
from fp8spec.models.published import is_multimodal, text_config, text_name
from fp8spec.utils.arithmetic import ceil_div
from fp8spec.utils.documents import read_text

DRAFT = "draft"  # the subfolder of a draft model that comes with its target
RECORD = "fp8spec.json"  # `fp8spec quantize` writes it
STATISTICS = "fp8spec.statistics"  # other engines would take a file named *.safetensors for weights
TIKTOKEN = "tiktoken.model"
_SINGLE_FILE = "model.safetensors"
_PICKLE = "pytorch_model.bin"  # the first EAGLE-3 heads were published in no other form
_INDEX = "model.safetensors.index.json"
# A model whose repository has one of these would answer differently without it.
_NEEDED_FILES = ["config.json", "generation_config.json", "adapter_config.json", "tokenizer.json"]
_NEEDED_FILES += ["tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*", TIKTOKEN, STATISTICS]
# No pattern starts with a star, which would also match in subfolders such as Llama's `original`.
_SMALL_FILES = [*_NEEDED_FILES, _INDEX, RECORD, "hf_quant_config.json", "params.json", "chat_template.json"]
_SMALL_FILES += ["mask_embedding.pt"]
_SMALL_FILES += ["tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"]
_SMALL_FILES += ["README.md", "LICENSE*", "NOTICE*", "USE_POLICY*"]
# Opening a shard parses its header, which lists thousands of tensors in an MoE model. But while it is open, all
# that was read from it stays resident. So it is closed after this many bytes.
_BYTES_BEFORE_REOPENING = 32 << 20
_LAYER = r"((?:model|mtp)\.layers\.\d+)\.(?:\w+\.)?"  # and any block within it
# What may follow the name of a stack of experts, and what each expert's part of that tensor is called.
_STACKED = {"": "weight", "_bias": "bias", "_scale_inv": "weight_scale_inv"}
_STACKED |= {"_blocks": mxfp4.BLOCKS, "_scales": mxfp4.SCALES}


def locate(model: str, revision: str | None = None, weights: bool = True) -> Path:
    """The folder of `model`, which is a folder or a hub name. Without `weights`, only small files are downloaded."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise Fp8SpecError(f"{model} is a file; give the checkpoint's folder")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise Fp8SpecError(f"model folder {model} does not exist")
    folder = download(model, revision, _SMALL_FILES + [f"{DRAFT}/{name}" for name in _SMALL_FILES], _NEEDED_FILES)
    if weights:
        _download_weights(model, folder, "")
    return folder


def locate_draft(model: str, revision: str | None = None) -> Path:
    """The folder of the draft that comes with `model`, with its weights."""
    folder = locate(model, revision, weights=False)
    if not Path(model).expanduser().is_dir():
        _download_weights(model, folder, f"{DRAFT}/")
    return folder / DRAFT


def _download_weights(model: str, snapshot: Path, prefix: str) -> None:
    def fetch(names: list[str]) -> None:
        patterns = [glob.escape(prefix + name) for name in names if not (folder / name).exists()]
        if patterns:
            commit = snapshot.name  # so that the weights belong to the config, even if the branch moves
            download(model, commit, patterns, patterns, bar=True)

    folder = snapshot / prefix
    fetch([_named_weights(folder) or _SINGLE_FILE])
    fetch(_shards(folder)[0])
    if head_method(_config(folder)) and not weight_files(folder)[0].exists():
        fetch([_PICKLE])


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in _shards(folder)[0]]


def listed_tensors(folder: Path) -> set[str] | None:
    """Their names, if they can be known without a download."""
    shards, weight_map = _shards(folder)
    if weight_map:
        return {name for stored in weight_map if (name := text_name(stored))}
    return set(Checkpoint(folder).files) if (folder / shards[0]).exists() else None


def settings_files(folder: Path) -> list[Path]:
    """The files beside the weights that decide a model's answers. The record decides its KV scales' margin."""
    patterns = [*_NEEDED_FILES, _INDEX, RECORD]
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def read_json(path: Path, object_pairs_hook: Callable[[list[tuple[str, Any]]], Any] | None = None) -> dict[str, Any]:
    if not path.exists():
        message = f"{path.parent} has no {path.name}, so it is not a Hugging Face checkpoint"
        raise missing_file(path.parent, path.name, message)
    try:
        content = json.loads(read_text(path), object_pairs_hook=object_pairs_hook)
    except ValueError as error:
        raise Fp8SpecError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise Fp8SpecError(f"{path} must hold a JSON object")
    return content


def read_record(folder: Path | None) -> dict[str, Any]:
    """How `fp8spec quantize` made the checkpoint. It is empty for any other model."""
    return read_json(folder / RECORD) if folder and (folder / RECORD).exists() else {}


def missing_file(folder: Path, what: str, message: str) -> Fp8SpecError:
    """The error for a folder that lacks `what`. It says `message`, unless the folder is in Mistral's own format."""
    if (folder / "params.json").exists():
        message = (
            f"{folder} is in Mistral's or Meta's own format (params.json), and lacks {what}. fp8spec reads only "
            "the Hugging Face files, whatever the format flags say; use a copy of the model that has them"
        )
    return Fp8SpecError(message)


def _config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    return read_json(path) if path.exists() else {}


def _named_weights(folder: Path) -> str | None:
    """A config may name its weights' file or index."""
    name = _config(folder).get("transformers_weights")
    return name and _inside(folder / "config.json", name)


def _shards(folder: Path) -> tuple[list[str], dict[str, str]]:
    """The files of weights that transformers would read, and the one to which the index assigns each tensor."""
    sharded = (folder / _INDEX).exists() and not (folder / _SINGLE_FILE).exists()
    pickled = not (folder / _SINGLE_FILE).exists() and head_method(_config(folder)) and (folder / _PICKLE).exists()
    entry = _named_weights(folder) or (_INDEX if sharded else _PICKLE if pickled else _SINGLE_FILE)
    if not entry.endswith(".json"):
        return [entry], {}
    weight_map = read_json(folder / entry).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise Fp8SpecError(f"{folder / entry} has no weight_map, which gives the file of each tensor")
    return sorted({_inside(folder / entry, name) for name in weight_map.values()}), weight_map


def _inside(listing: Path, name: Any) -> str:
    if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
        raise Fp8SpecError(f"{listing} names {name!r}, which is not a file in its folder")
    return name


@dataclass(frozen=True)
class _Place:
    path: Path
    name: str  # in the file
    part: tuple[int, slice] | None = None  # an expert and its rows, in a tensor that stacks all experts
    transposed: bool = False  # each expert's matrix is [inputs, outputs]


class Checkpoint:
    """The tensors in a folder's safetensors files, read one at a time.

    They go by their usual names, in whichever of the layouts that transformers loads they were saved.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open: dict[Path, Callable[[str], Tensor]] = {}  # at most one shard
        self._bytes_read = 0  # since it was opened

    @cached_property
    def files(self) -> dict[str, Path]:
        """The file of each tensor. Reading this checks every shard's header and length."""
        return {name: place.path for name, place in self._places.items()}

    def stored_name(self, name: str) -> str:
        return self._places[name].name

    def read(self, name: str) -> Tensor:
        """The tensor maps its file, so its memory is given back soon after it is dropped."""
        if name not in self._places:
            raise Fp8SpecError(f"{self.folder} lacks the tensor {name}")
        place = self._places[name]
        if place.path not in self._open:
            self._open = {place.path: _reader(place.path)}
            self._bytes_read = 0
        tensor = self._open[place.path](place.name)
        if place.transposed:
            tensor = tensor.mT
        if place.part:
            tensor = tensor[place.part]
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _BYTES_BEFORE_REOPENING:
            self._open = {}
        return tensor

    @cached_property
    def _places(self) -> dict[str, _Place]:
        published = _config(self.folder)
        config = text_config(published)
        family = FAMILIES.get(config.get("model_type", ""))
        moe_names = family.moe_names if family else None
        places: dict[str, _Place] = {}
        for stored, (path, shape) in self._stored().items():
            name = text_name(stored) if is_multimodal(published) else stored
            if name is None or name.startswith("v_head."):  # RLHF leaves that behind, and generating never reads it
                continue
            name = name.replace("midlayer.", "layers.0.")  # EAGLE-3's only layer
            name = f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name
            place = _Place(path, stored)
            if moe_names is None:
                places[name] = place
            else:
                parts = _unstack(name, place, shape, moe_names, config.get("hidden_size"))
                places |= parts or {moe_names.rename_router(name): place}
        if config.get("tie_word_embeddings") and "model.embed_tokens.weight" not in places:
            # Of two names for one tensor, safetensors' `save_model` keeps the first in the alphabet.
            places = {name.replace("lm_head.", "model.embed_tokens."): place for name, place in places.items()}
        return places

    def _stored(self) -> dict[str, tuple[Path, list[int]]]:
        """The file and shape of each tensor, by its stored name. Of two copies, the index chooses."""
        shards, weight_map = _shards(self.folder)
        copies: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for shard in shards:
            for name, shape in self._header(shard).items():
                copies[name][shard] = shape
        stored = {}
        for name, shapes in copies.items():
            chosen = next(iter(shapes)) if len(shapes) == 1 else weight_map.get(name)
            if chosen not in shapes:
                raise Fp8SpecError(f"{self.folder}: {name} is in {' and '.join(shapes)}, and the index names neither")
            stored[name] = self.folder / chosen, shapes[chosen]
        return stored

    def _header(self, shard: str) -> dict[str, list[int]]:
        path = self.folder / shard
        if not path.exists() and shard == _SINGLE_FILE:
            raise missing_file(self.folder, shard, f"{path} is missing; fp8spec reads weights in safetensors format")
        if not path.exists():
            raise Fp8SpecError(f"{path} is missing; download or copy it again")
        if shard == _PICKLE:
            return {name: list(tensor.shape) for name, tensor in _unpickle(path).items()}
        try:
            with safe_open(path, "pt") as file:
                return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (no dict)
        except (SafetensorError, OSError) as error:
            raise Fp8SpecError(f"{path} is damaged ({error}); download or copy it again") from error


def _reader(path: Path) -> Callable[[str], Tensor]:
    return _unpickle(path).__getitem__ if path.name == _PICKLE else safe_open(path, "pt").get_tensor


def _unpickle(path: Path) -> dict[str, Tensor]:
    """torch refuses a file that would run code."""
    try:
        return {name: tensor.detach() for name, tensor in torch.load(path, "cpu", weights_only=True, mmap=True).items()}
    except Exception as error:  # pickle's, zipfile's and torch's own
        raise Fp8SpecError(f"{path} is damaged, or holds more than tensors ({one_line(error)})") from error


def _unstack(name: str, place: _Place, shape: list[int], names: MoeNames, hidden: int | None) -> dict[str, _Place]:
    """The place of each expert's part, in a tensor that stacks a layer's experts. Any other tensor has none."""
    stacks = "|".join(map(re.escape, (*names.stacks, *TRANSFORMERS_STACKS)))
    match = re.fullmatch(f"{_LAYER}({stacks})({'|'.join(_STACKED)})", name)
    if match is None or len(shape) < (2 if match[3] else 3):
        return {}
    layer, stack, suffix = match.groups()
    is_down = stack in (names.stacks[1], TRANSFORMERS_STACKS[1])
    transposed = not suffix and (names.interleaved or is_transposed(shape, is_down, hidden))
    if suffix == "_scale_inv" and len(shape) == 3:  # a scale for each block, laid out as the weights are
        transposed = is_transposed(shape, is_down, hidden and ceil_div(hidden, BLOCK))
    half, (gate, up, down) = shape[2 if transposed else 1] // 2, names.roles
    if is_down:
        roles = {down: slice(None)}
    elif names.interleaved:
        roles = {gate: slice(0, None, 2), up: slice(1, None, 2)}
    else:
        roles = {gate: slice(half), up: slice(half, None)}
    return {
        names.within(layer, f"experts.{expert}.{role}.{_STACKED[suffix]}"): replace(
            place, part=(expert, rows), transposed=transposed
        )
        for role, rows in roles.items()
        for expert in range(shape[0])
    }


def is_transposed(shape: list[int], is_down: bool, hidden: int | None) -> bool:
    """Whether a stack of experts is [experts, inputs, outputs], as Qwen3-VL's are published."""
    usual, other = (shape[1], shape[2]) if is_down else (shape[2], shape[1])
    return usual != hidden == other
