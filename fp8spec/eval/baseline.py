"""The side to compare with: jobs run through transformers, which shares no kernel, cache or loader with the engine."""

import copy
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig
from transformers.utils import logging as transformers_logging

from fp8spec.errors import Fp8SpecError
from fp8spec.eval.footprint import LINES, Footprint, Workload, devices
from fp8spec.eval.generation import generate
from fp8spec.eval.jobs import Generate, Job, Score, shared_start
from fp8spec.eval.tensors import unread_tensors
from fp8spec.models.checkpoint import read_json
from fp8spec.models.config import read_config, transformers_config
from fp8spec.models.spec import ModelSpec
from fp8spec.text.tokenizer import Tokenizer
from fp8spec.utils.products import FastLinears

log = logging.getLogger(__name__)
_PACK = 512  # tokens of short jobs that share a pass
_FULLEST_PACK = 4096  # its mask, and the time of its attention, grow with the square
_NO_READING_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"


class Baseline:
    """The weights are loaded when they are first needed, which is never if every result is cached."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        vocab: int,
        overrides: Mapping[str, Any] | None = None,
        workload: Workload | None = None,
    ) -> None:
        """`overrides` are the engine's `hf_overrides`: both sides must be the same model."""
        self.folder, self.tokenizer, self.vocab, self.overrides = folder, tokenizer, vocab, dict(overrides or {})
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # Most CPUs have no BF16 instructions, and emulate them many times more slowly.
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self._workload = workload or Workload()

    @cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.read(self.folder, self.overrides)

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint.of(
            transformers_config(read_config(self.folder, self.overrides)), self.spec, self.dtype, self._workload
        )

    def check_could_fit(self) -> None:
        """It needs no weights, so it can refuse before they are fetched."""
        self.footprint.plan(sum(device.total for device in devices(self.device)))

    @cached_property
    def _free_memory(self) -> int:
        """Before the weights are loaded."""
        return sum(device.free for device in devices(self.device))

    @cached_property
    def model(self) -> Any:
        log.info("%s; loading it", self.footprint.plan(self._free_memory))
        config = read_config(self.folder, self.overrides)
        architecture = transformers_config(config)
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(architecture)]
        with _without_loading_bar(), _without_reading_ahead(), unread_tensors(self.folder, self.spec) as tensors:
            model, found = model_class.from_pretrained(
                None,
                state_dict=tensors,
                config=architecture,
                # The task sets the sampling options, so only the end tokens are the model's.
                generation_config=GenerationConfig(eos_token_id=self._end_tokens(config)),
                dtype=self.dtype,
                device_map="auto" if self.device.type == "cuda" else None,
                output_loading_info=True,
            )
        if found["missing_keys"]:  # transformers would fill them with noise
            raise Fp8SpecError(f"the baseline {self.folder} lacks the tensor {min(found['missing_keys'])}")
        return model.eval().requires_grad_(False)

    def _end_tokens(self, config: dict[str, Any]) -> int | list[int] | None:
        path = self.folder / "generation_config.json"
        from_file = read_json(path).get("eos_token_id") if path.exists() else None
        return config.get("eos_token_id") if from_file is None or "eos_token_id" in self.overrides else from_file

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
        """Each job with its result, as it finishes."""
        for pack in self._packs([job for job in jobs if isinstance(job, Score)]):
            yield from self._score(pack)
        alike: dict[Generate, list[Generate]] = {}
        for job in jobs:
            if isinstance(job, Generate):
                alike.setdefault(replace(job, ids=(), seed=0), []).append(job)
        for group in alike.values():
            yield from self._generate(group)

    def _packs(self, jobs: list[Score]) -> Iterator[list[Score]]:
        """The jobs that share a pass. One that is mostly read already may overfill it, as a question's choices do."""
        # A pack's mask knows no window, and a recurrence knows no mask.
        window = 0 if self.spec.recurrent else min(mixer.window or _FULLEST_PACK for mixer in self.spec.attentions)
        pack: list[Score] = []
        size = longest = 0
        for job in jobs:
            shared = shared_start(pack[-1].ids, job.ids) if pack else 0
            new = len(job.ids) - shared
            longest = max(longest, len(job.ids))
            if pack and (size + new > (_FULLEST_PACK if shared > new else _PACK) or longest > window):
                yield pack
                pack, size, new, longest = [], 0, len(job.ids), len(job.ids)
            pack.append(job)
            size += new
        if pack:
            yield pack

    def hidden(self, ids: Sequence[int], **inputs: Any) -> Tensor:
        tokens = torch.tensor([ids], device=self.model.device)
        with FastLinears():
            return self.model.base_model(tokens, use_cache=False, **inputs).last_hidden_state[0]

    def head(self, hidden: Tensor) -> Iterator[Tensor]:
        """Logits, a few lines at a time."""
        head = _without_body(self.model)
        for lines in hidden.split(LINES):
            with FastLinears():
                # By the class, since a model that is spread over GPUs has a `forward` that is bound to the whole.
                logits = type(head).forward(head, inputs_embeds=lines[None]).logits
            yield logits[0, :, : self.vocab].float()

    def logits(self, ids: Sequence[int], at: Sequence[int] | None = None) -> Iterator[Tensor]:
        """The logits that predict `ids[1:]`, or only those `at` some positions."""
        hidden = self.hidden(ids[:-1])
        return self.head(hidden if at is None else hidden[list(at)])

    def _score(self, jobs: list[Score]) -> Iterator[tuple[Job, Any]]:
        """One pass over the jobs' prefix tree, so that a question is read once for all of its choices."""
        nodes: dict[tuple[int, int], int] = {}  # by parent and token
        paths = []
        for job in jobs:
            path = [-1]
            for token in job.ids[:-1]:
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
            paths.append(path[1:])
        inputs = {}
        if len(jobs) > 1:
            sees = torch.eye(len(nodes), dtype=torch.bool)
            for (parent, _), node in nodes.items():
                if parent >= 0:
                    sees[node] |= sees[parent]
            mask = torch.zeros(sees.shape, dtype=self.dtype).masked_fill(~sees, -torch.inf)
            inputs = {"attention_mask": mask[None, None], "position_ids": sees.sum(1)[None] - 1}
        hidden = self.hidden([token for _, token in nodes], **{k: v.to(self.model.device) for k, v in inputs.items()})
        lines = [node for job, path in zip(jobs, paths, strict=True) for node in path[job.start - 1 :]]
        wanted = torch.tensor([token for job in jobs for token in job.ids[job.start :]])
        logprobs, greedy = [], []
        for logits, tokens in zip(self.head(hidden[lines]), wanted.split(LINES), strict=True):
            logprobs += logits.log_softmax(1).gather(1, tokens.to(logits.device)[:, None])[:, 0].tolist()
            greedy += (logits.argmax(1).cpu() == tokens).tolist()
        at = 0
        for job in jobs:
            part = slice(at, at := at + len(job.ids) - job.start)
            yield job, [sum(logprobs[part]), all(greedy[part])]

    def _generate(self, jobs: list[Generate]) -> Iterator[tuple[Job, Any]]:
        """Prompts of like length decode together, so that little of the cache is padding."""
        model, alone = self.model, self.spec.recurrent
        waiting = sorted(jobs, key=lambda job: len(job.ids), reverse=True)
        while waiting:
            rows = 1 if alone else self.footprint.rows(len(waiting[0].ids) + waiting[0].max_tokens, self._free_memory)
            yield from generate(model, self.head, self.tokenizer, waiting[:rows], own_cache=alone)
            del waiting[:rows]


def workload(passages: Iterable[int], jobs: Sequence[Job]) -> Workload:
    """It takes the length of each passage."""
    passes = [*passages, *(len(job.ids) for job in jobs)]
    packed = min(sum(len(job.ids) for job in jobs if isinstance(job, Score)), _FULLEST_PACK)
    generations = [len(job.ids) + job.max_tokens for job in jobs if isinstance(job, Generate)]
    return Workload(max([packed, *passes]), max(generations, default=0))


class _OnlyStates(SimpleNamespace):
    def __getattr__(self, name: str) -> None:
        """Each family's head passes on other fields of its body's output."""


class _NoLayers(nn.Module):
    def forward(self, inputs_embeds: Tensor, **_: Any) -> _OnlyStates:
        return _OnlyStates(last_hidden_state=inputs_embeds)


def _without_body(model: Any) -> Any:
    """The model from its last hidden states on. That is more than the LM head in families that scale their logits."""
    head = copy.copy(model)
    head._modules = model._modules | {model.base_model_prefix: _NoLayers()}
    return head


@contextmanager
def _without_loading_bar() -> Iterator[None]:
    """transformers redraws its bar for each tensor, which floods a log."""
    was_enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers_logging.enable_progress_bar()


@contextmanager
def _without_reading_ahead() -> Iterator[None]:
    """transformers' threads read experts faster than it stacks them, so it would hold most of an MoE model twice."""
    before = os.environ.get(_NO_READING_AHEAD)
    os.environ[_NO_READING_AHEAD] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NO_READING_AHEAD]
        else:
            os.environ[_NO_READING_AHEAD] = before
