"""The baseline's decoding loop.

transformers' own pads every prompt, copies the whole KV cache at each step, and decodes finished rows to the end.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    DynamicLayer,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.masking_utils import sdpa_mask

from fp8spec.eval.jobs import Generate, shared_start
from fp8spec.models.hf import attend
from fp8spec.request import SamplingParams
from fp8spec.text.tokenizer import Tokenizer
from fp8spec.utils.products import FastLinears

_ONE_QUERY = "fp8spec_one_query"  # transformers finds an attention function by its name


@dataclass
class _Row:
    job: Generate
    first: int  # the column at which its prompt starts. All prompts end at the same one.
    generator: torch.Generator
    output: list[int] = field(default_factory=list)


@dataclass
class _Region:
    """The part of the cache that the next pass reads. It writes to the columns that follow."""

    rows: slice
    first: int
    end: int


class _Layer(DynamicLayer):
    """K and V in buffers that are allocated once."""

    keys: Tensor
    values: Tensor

    def __init__(self, rows: int, columns: int, region: _Region) -> None:
        super().__init__()
        self._size, self._region = (rows, columns), region

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if not self.is_initialized:  # only now is the layer's device known
            rows, columns = self._size
            self.keys, self.values = (x.new_zeros(rows, x.shape[1], columns, x.shape[3]) for x in (k, v))
            self.is_initialized = True
        region = self._region
        written = slice(region.end, region.end + k.shape[2])
        self.keys[region.rows, :, written], self.values[region.rows, :, written] = k, v
        read = slice(region.first, written.stop)
        return self.keys[region.rows, :, read], self.values[region.rows, :, read]

    def get_seq_length(self) -> int:
        return self._region.end - self._region.first


class _Batch:
    """Rows that decode together. Row i of the cache is that of `rows[i]`."""

    def __init__(self, model: Any, jobs: Sequence[Generate]) -> None:
        self._model, self._device = model, model.device
        self._width = max(len(job.ids) for job in jobs)
        self.rows = [
            _Row(job, self._width - len(job.ids), torch.Generator(self._device).manual_seed(job.seed)) for job in jobs
        ]
        self._region = _Region(slice(0), 0, 0)
        columns = self._width + jobs[0].max_tokens
        self._layers = [_Layer(len(jobs), columns, self._region) for _ in range(model.config.num_hidden_layers)]
        self._cache = Cache(layers=list(self._layers))

    def read_prompts(self) -> Tensor:
        """Each row's last hidden state. They are read one by one, less the start shared with the one before."""
        states = []
        for index, row in enumerate(self.rows):
            before = self.rows[index - 1]
            shared = shared_start(before.job.ids, row.job.ids[:-1]) if index else 0
            if shared:
                self._copy(index - 1, before.first, index, row.first, shared)
            states.append(self._pass([row.job.ids[shared:]], slice(index, index + 1), row.first, row.first + shared))
        return torch.cat(states)

    def step(self) -> Tensor:
        """Each row's hidden state after its newest token."""
        firsts = torch.tensor([row.first for row in self.rows], device=self._device)[:, None]
        first, end = min(row.first for row in self.rows), self._width + len(self.rows[0].output) - 1
        mask = torch.arange(first, end + 1, device=self._device) >= firsts
        ids = [row.output[-1:] for row in self.rows]
        with _attention(self._model.config, _ONE_QUERY):
            return self._pass(ids, slice(len(ids)), first, end, attention_mask=mask, position_ids=end - firsts)

    def drop(self, index: int) -> None:
        """The last row takes its place."""
        last = self.rows.pop()
        if index < len(self.rows):
            self.rows[index] = last
            self._copy(len(self.rows), last.first, index, last.first, len(last.job.ids) + len(last.output))

    def _pass(self, ids: Sequence[Sequence[int]], rows: slice, first: int, end: int, **inputs: Tensor) -> Tensor:
        self._region.rows, self._region.first, self._region.end = rows, first, end
        tokens = torch.tensor(ids, device=self._device)
        with FastLinears():
            output = self._model.base_model(tokens, past_key_values=self._cache, use_cache=True, **inputs)
        return output.last_hidden_state[:, -1].clone()  # a view would keep the whole prompt's states

    def _copy(self, from_row: int, from_column: int, row: int, column: int, count: int) -> None:
        for buffer in (each for layer in self._layers for each in (layer.keys, layer.values)):
            buffer[row, :, column : column + count] = buffer[from_row, :, from_column : from_column + count]


class _Alone:
    """One row, on transformers' own cache. A recurrent state has no columns to share or to pad."""

    def __init__(self, model: Any, job: Generate) -> None:
        self._model, self._cache = model, None
        self.rows = [_Row(job, 0, torch.Generator(model.device).manual_seed(job.seed))]

    def read_prompts(self) -> Tensor:
        return self._pass(self.rows[0].job.ids)

    def step(self) -> Tensor:
        return self._pass(self.rows[0].output[-1:])

    def drop(self, index: int) -> None:
        self.rows.pop(index)

    def _pass(self, ids: Sequence[int]) -> Tensor:
        tokens = torch.tensor([ids], device=self._model.device)
        with FastLinears():
            output = self._model.base_model(tokens, past_key_values=self._cache, use_cache=True)
        self._cache = output.past_key_values
        return output.last_hidden_state[:, -1].clone()


def generate(
    model: Any,
    head: Callable[[Tensor], Iterator[Tensor]],
    tokenizer: Tokenizer,
    jobs: Sequence[Generate],
    own_cache: bool = False,
) -> Iterator[tuple[Generate, str]]:
    """Each job with its text, as it finishes. They may differ only in their ids and seeds. `own_cache` takes one."""
    eos = model.generation_config.eos_token_id
    ends = {*(eos if isinstance(eos, list) else [eos]), tokenizer.hf.eos_token_id, *jobs[0].stop_ids}
    params = SamplingParams(**dict(jobs[0].sampling))
    batch = _Alone(model, *jobs) if own_cache else _Batch(model, jobs)
    hidden = batch.read_prompts()
    while True:
        logits = torch.cat(list(head(hidden)))
        tokens = torch.cat([_pick(line[None], row, params) for line, row in zip(logits, batch.rows, strict=True)])
        for row, token in zip(batch.rows, tokens.tolist(), strict=True):
            row.output.append(token)
        for index in reversed(range(len(batch.rows))):
            job, output = batch.rows[index].job, batch.rows[index].output
            has_ended = output[-1] in ends
            text = job.text(output[:-1] if has_ended else output, tokenizer)
            if has_ended or len(output) == job.max_tokens or job.has_stopped(text):
                batch.drop(index)
                yield job, text
        if not batch.rows:
            return
        hidden = batch.step()


def _pick(logits: Tensor, row: _Row, params: SamplingParams) -> Tensor:
    logits = _penalized(logits, row, params)
    if not params.temperature:
        return logits.argmax(1)
    warpers: list[Any] = [TopKLogitsWarper(params.top_k)] if params.top_k > 0 else []
    warpers += [TopPLogitsWarper(params.top_p)] if params.top_p < 1 else []
    warpers += [MinPLogitsWarper(params.min_p)] if params.min_p else []
    logits = logits / params.temperature
    for warper in warpers:
        logits = warper(None, logits)
    return torch.multinomial(logits.softmax(1).to(row.generator.device), 1, generator=row.generator)[0]


def _penalized(logits: Tensor, row: _Row, params: SamplingParams) -> Tensor:
    """vLLM's penalties. transformers has only the one for repetition."""
    if (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) == (1, 0, 0):
        return logits
    in_prompt, in_output = (
        torch.tensor(ids, dtype=torch.long, device=logits.device).bincount(minlength=logits.shape[1])
        for ids in (row.job.ids, row.output)
    )
    lowered = torch.where(logits > 0, logits / params.repetition_penalty, logits * params.repetition_penalty)
    logits = torch.where(in_prompt + in_output > 0, lowered, logits)
    return logits - params.frequency_penalty * in_output - params.presence_penalty * (in_output > 0)


def _attend_one_query(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scaling: float,
    s_aux: Tensor | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    """The heads that share K and V attend as positions would. Under a mask, transformers copies those for each head."""
    if s_aux is not None:
        return attend(module, q, k, v, mask, scaling=scaling, s_aux=s_aux)
    rows, heads, _, size = q.shape
    grouped = q.reshape(rows, k.shape[1], -1, size)
    output = torch.nn.functional.scaled_dot_product_attention(grouped, k, v, mask, scale=scaling)
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(_ONE_QUERY, _attend_one_query)
AttentionMaskInterface.register(_ONE_QUERY, sdpa_mask)


@contextmanager
def _attention(config: Any, name: str) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before
