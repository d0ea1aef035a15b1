"""The whole job: check everything, quantize each model a layer at a time, and publish the result."""

import hashlib
import json
import logging
from fnmatch import fnmatchcase
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from fp8spec import __version__
from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import INT8_ROTATED
from fp8spec.kernels.support import REFERENCE, TRITON
from fp8spec.models.blocks.latent import LatentSpec
from fp8spec.models.blocks.moe import MoeSpec
from fp8spec.models.checkpoint import DRAFT, RECORD, STATISTICS
from fp8spec.models.heads.detect import head_method
from fp8spec.models.hf import Experts
from fp8spec.models.loading import check_loads
from fp8spec.models.spec import ModelSpec
from fp8spec.models.statistics import pack_statistics
from fp8spec.quantize.head import HeadJob
from fp8spec.quantize.network import EMBEDDING, Network, is_finite
from fp8spec.quantize.recipe import Recipe
from fp8spec.quantize.samples import calibration_samples
from fp8spec.quantize.source import SourceModel
from fp8spec.quantize.staging import Progress, Stage, check_output, staging
from fp8spec.startup.checks import check_sizes
from fp8spec.text.calibration import BUILT_IN
from fp8spec.text.tokenizer import Tokenizer, check_draft_has_tokenizer, check_same_tokens
from fp8spec.utils.documents import read_text
from fp8spec.utils.progress import progress

log = logging.getLogger(__name__)

RECORD_VERSION = 2
_LIBRARIES = ("amd-quark", "torch", "transformers")


def quantize(model: str, output: Path, recipe: Recipe, draft: str | None = None) -> dict[str, tuple[int, int]]:
    """Write the checkpoint. Returns the bytes of weights before and after, for "target" and for "draft"."""
    output = output.expanduser().resolve()
    check_output(output)
    # Whatever is refused before the jobs are made costs no download of weights.
    sources = {"target": SourceModel(model)}
    second, head = SourceModel(draft) if draft is not None else None, None
    if second and head_method(second.config):
        head = HeadJob(second, sources["target"], recipe)
    elif second:
        sources["draft"] = second
    for source in sources.values():
        check_sizes(source.name, source.spec, TRITON)
    if "draft" in sources:
        check_draft_has_tokenizer(sources["draft"].folder)
        check_same_tokens(sources["target"].tokenizer, sources["draft"].tokenizer)
    samples = {role: calibration_samples(each.tokenizer, recipe, each.spec.max_len) for role, each in sources.items()}
    jobs = [_Job(role, source, recipe, samples[role]) for role, source in sources.items()]
    sizes = {job.role: job.sizes() for job in jobs}
    if head:
        head.fetch_weights()
        sizes["draft"] = head.sizes()
    for pattern in recipe.exclude:
        if not any(fnmatchcase(name, pattern) for job in jobs for name in job.network.linears + job.unquantized):
            example = jobs[0].network.linears[-1]
            raise Fp8SpecError(f"the exclude pattern {pattern!r} matches no linear layer; names look like {example}")

    inputs = {f"{job.role}'s {name}": value for job in jobs for name, value in job.inputs().items()}
    inputs |= {"scheme": recipe.scheme, "rounding": recipe.rounding, "kv_headroom": recipe.kv_headroom}
    inputs |= {f"the version of {name}": value for name, value in _software().items()}
    if head:  # so that a resumed job keeps no other head's files
        inputs |= {"the head's weights": head.source.weight_hashes}
    with staging(output, inputs, sum(job.disk_needed() for job in jobs) + (sizes["draft"][1] if head else 0)) as work:
        checks = []
        for job in jobs:
            stage = Stage(work, DRAFT if job.role == "draft" else "")
            with job.source.unchanged():
                job.run(stage)
            checks.append(partial(check_loads, stage.folder))
        if head:
            stage = Stage(work, DRAFT)
            with head.source.unchanged():
                stage.write("config.json", _json(head.run(stage)))
            for name, copied in head.source.small_files.items():
                stage.write(name, copied)
            checks.append(partial(head.check_loads, stage.folder))
        log.info("checking that the result loads")
        for check in checks:
            try:
                check()
            except Fp8SpecError as error:
                raise Fp8SpecError(f"nothing is published, because the result would not load: {error}") from error
    return sizes


class _Job:
    """One model. Its shards are the embedding, each decoder layer, and the final norm with the head."""

    def __init__(self, role: str, source: SourceModel, recipe: Recipe, samples: list[list[int]]) -> None:
        self.role, self.source, self.recipe, self.samples = role, source, recipe, samples
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        source.fetch_weights()
        with source.unchanged():
            self.network = Network(source.folder)
            names = [*self.network.shapes, *self.network.mtp_tensors]
            self.tensor_bytes = {name: self.network.read(name, meta=True).nbytes for name in names}
            self.source_bytes = sum(self.network.checkpoint.read(name).nbytes for name in self.network.checkpoint.files)
        excluded = recipe.excluded(self.network.linears, _fused_groups(self.network.spec))
        self.unquantized = ["lm_head", *self.network.never_quantized, *excluded]
        self.quantized = set(self.network.linears) - set(self.unquantized)
        self.tokens = sum(map(len, samples))
        if recipe.scheme == "int8":
            widths = {self.network.shapes[f"{name}.weight"][1] for name in self.quantized}
            REFERENCE.check(source.name, matrices=[(INT8_ROTATED, width) for width in sorted(widths)])

    def inputs(self) -> dict[str, Any]:
        """What decides the shards. It goes by content, so that a job resumes under any name and from any path."""
        return {
            "weights": self.source.weight_hashes,
            "config.json": _digest(self.source.config),
            "calibration tokens": _digest(self.samples),
            "excluded layers": self.unquantized,
        }

    def sizes(self) -> tuple[int, int]:
        rounded = {f"{name}.weight": self.network.shapes[f"{name}.weight"].numel() for name in self.quantized}
        return self.source_bytes, sum((self.tensor_bytes | rounded).values())

    def disk_needed(self) -> int:
        """The weights with a hundredth for scales, the small files, and two saves of the hidden states."""
        states = 4 * self.network.config.hidden_size * self.tokens
        return int(1.01 * self.sizes()[1]) + sum(map(len, self.source.small_files.values())) + 2 * states

    @torch.no_grad()
    def run(self, stage: Stage) -> None:
        depth = self.network.depth
        log.info(
            "%s: %s, %s rounding, %d layers, %d calibration tokens, on %s",
            *(self.source.name, self.recipe.scheme, self.recipe.rounding, depth, self.tokens, self.device),
        )
        state = self._start(stage)
        outer = [name for name in self.network.shapes if name != EMBEDDING and not name.startswith("model.layers.")]
        self._copy_tensors(stage, 0, [EMBEDDING])
        self._copy_tensors(stage, depth + 1, outer + self.network.mtp_tensors)
        _import_quark()
        with progress(f"Quantizing the {self.role}", depth, "layers", state.layers) as advance:
            for index in range(state.layers, depth):
                self._run_layer(index, state, stage)
                self.source.check_unchanged()  # before the layer counts as finished
                stage.save_progress(state)
                advance(1)
        if state.unreached:
            log.info("calibration never reached %d experts, which %s lists", len(state.unreached), RECORD)
        self._write_small_files(stage, state)

    def _start(self, stage: Stage) -> Progress:
        """Only the last layer's output is saved. So to make a lost layer again, calibration starts from the first."""
        saved = stage.resume()
        if saved and all(self._shard(index + 1) in stage.shards for index in range(saved.layers)):
            log.info("resuming after layer %d of %d", saved.layers, self.network.depth)
            return saved
        return Progress(0, self.network.embed(self.samples), [], {})

    def _run_layer(self, index: int, state: Progress, stage: Stage) -> None:
        """Move `state` past a layer, and write the layer's shard unless an earlier run did."""
        from fp8spec.quantize.layer import LayerQuantizer

        prefix, shard = f"model.layers.{index}", self._shard(index + 1)
        spec = self.network.spec.layers[index]
        layer = self.network.load_layer(index, self.device)
        linears = self.network.linears_of(layer, prefix)
        rounded = {name: linear for name, linear in linears.items() if name in self.quantized}
        quantizer = LayerQuantizer(spec, self.recipe, rounded, self.device, exact=self.network.in_mxfp4)
        if isinstance(spec.mixer, LatentSpec):
            quantizer.watch_latents(linears[spec.mixer.expanding_module])
        for hidden in state.states:
            hidden.copy_(self.network.run_layer(index, layer, hidden.to(self.device), quantizer.observe_attention))
            if not is_finite(hidden):
                raise Fp8SpecError(f"{prefix} of {self.source.name} gives NaN or infinity on the calibration data")
        if isinstance(spec.feed_forward, MoeSpec):
            experts = next(module for module in layer.modules() if isinstance(module, Experts))
            state.unreached += [spec.feed_forward.expert_module(expert) for expert in sorted(experts.unreached)]
        state.statistics |= quantizer.statistics()
        state.layers = index + 1
        if shard not in stage.shards:
            tensors = quantizer.export(self.network.read, self.network.spec.multipliers.gain_offset)
            kept = [name for name in self.network.shapes if name.startswith(f"{prefix}.") and name not in tensors]
            stage.write_tensors(shard, tensors | self._read(kept))

    def _copy_tensors(self, stage: Stage, shard: int, names: list[str]) -> None:
        if self._shard(shard) in stage.shards:
            return
        tensors = self._read(names)
        for name, tensor in tensors.items():
            if not is_finite(tensor):
                raise Fp8SpecError(f"{name} in {self.source.folder} holds NaN or infinity")
        stage.write_tensors(self._shard(shard), tensors)

    def _read(self, names: list[str]) -> dict[str, Tensor]:
        return {name: self.network.read(name).contiguous() for name in names}

    def _shard(self, index: int) -> str:
        return f"model-{index + 1:05d}-of-{self.network.depth + 2:05d}.safetensors"

    def _write_small_files(self, stage: Stage, state: Progress) -> None:
        from fp8spec.quantize.quark import quantization_config

        quantization = quantization_config(self.recipe, self.unquantized)
        documents = {
            "config.json": self.source.config | {"quantization_config": quantization},
            "model.safetensors.index.json": stage.index(),
            RECORD: self._record(state.unreached),
        }
        for name, content in documents.items():
            stage.write(name, _json(content))
        stage.write(STATISTICS, pack_statistics(state.statistics))
        for name, copied in self.source.small_files.items():
            stage.write(name, copied)
        if _is_misread(stage.folder, self.source.tokenizer):
            settings = json.loads(self.source.small_files.get("tokenizer_config.json", b"{}"))
            stage.write("tokenizer_config.json", _json(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))

    def _record(self, unreached: list[str]) -> dict[str, Any]:
        return {
            "version": RECORD_VERSION,
            "source": self.source.name if self.source.revision else None,
            "revision": self.source.revision,
            "source_sha256": self.source.weight_hashes,
            "recipe": self.recipe.as_document(),
            "calibration": {"samples": len(self.samples), "tokens": self.tokens, "sha256": _digest(self.samples)},
            "statistics": STATISTICS,
            "unreached_experts": unreached,
            "software": _software(),
        }


def _fused_groups(spec: ModelSpec) -> list[set[str]]:
    """The linears that a server multiplies in one kernel, which therefore need one format."""
    groups = []
    for layer in spec.layers:
        matrices = layer.matrices.values()
        groups += [set(matrix.modules) for matrix in matrices if not matrix.top_k]
        # vLLM runs all of a layer's experts as one module.
        groups.append({module for matrix in matrices if matrix.top_k for module in matrix.modules})
    return groups


def _is_misread(folder: Path, tokenizer: Tokenizer) -> bool:
    """Whether transformers, and so vLLM, would give other ids than the folder's tokenizer.json does.

    Some models name a tokenizer class that ignores most of that file. transformers corrects this by hub name, which
    a copy has lost.
    """
    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError:  # it asks for the model's own code, and so misreads nothing in silence
        return False
    sample = read_text(BUILT_IN)
    return theirs.encode(sample, verbose=False) != tokenizer.encode(sample)


def _json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _import_quark() -> None:
    """It takes seconds. So it comes after bad input is refused, and before the time of a layer is measured."""
    import fp8spec.quantize.quark  # noqa: F401


def _software() -> dict[str, str]:
    return {"fp8spec": __version__} | {name: version(name) for name in _LIBRARIES}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
