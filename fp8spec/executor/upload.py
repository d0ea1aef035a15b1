"""Turning a plan into writes to the device's tables."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fp8spec.executor.streams import HostStream
from fp8spec.kernels.tensors import State
from fp8spec.layout import EXCERPT, Ban, Row, Sampling, Slot
from fp8spec.request import SamplingParams
from fp8spec.scheduler.sequence import Sequence, StepPlan

# The device works in float32, so values are held within what it can divide by and compare.
_MAX_TEMPERATURE = 1e6
_MIN_TOP_P = 1e-30
_MAX_BIAS = 100  # as in OpenAI's API


class Write(NamedTuple):
    """Plain data, so that other ranks can repeat it."""

    table: str  # a field of `State`
    array: np.ndarray  # the start of the table; for the tables of pages, triples of slot, index and page
    slot: int | None = None  # with one, the table is that slot's part

    def apply(self, state: State, stream: HostStream) -> None:
        table = getattr(state, self.table)
        values = stream.send(self.array)
        if self.table in ("pages", "window_pages"):
            slots, indices, pages = values.T
            table[slots, indices] = pages
            return
        if self.slot is not None:
            table = table[self.slot]
        table[: len(values)].copy_(values)


class Uploader:
    def __init__(self, state: State) -> None:
        self.state = state

    def plan(self, plan: StepPlan, padded_rows: int) -> Iterator[Write]:
        for sequence in plan.admitted:
            yield from self._admit(sequence)
        if plan.new_pages:
            yield Write("pages", np.array(plan.new_pages, np.int32))
        if plan.new_window_pages:
            yield Write("window_pages", np.array(plan.new_window_pages, np.int32))
        yield Write("rows", _row_table(plan, padded_rows))
        if any(row.most_drafts for row in plan.rows):
            yield Write("policy", plan.policy)
        if excerpts := {index: row.excerpt for index, row in enumerate(plan.rows) if row.excerpt}:
            table = np.zeros((max(excerpts) + 1, EXCERPT), np.int32)
            for index, excerpt in excerpts.items():
                table[index, : len(excerpt)] = excerpt
            yield Write("excerpts", table)

    def masks(self, sequence: Sequence, drafts: list[int]) -> Write:
        """Allowed ids at every index of the run, and the grammar's masks as far as `drafts` reach."""
        masks = np.full(self.state.masks.shape[1:], -1, np.int32)
        if sequence.request.constraint:
            sequence.request.constraint.fill_masks(drafts, masks)
        if ids := sequence.request.params.allowed_token_ids:
            allowed = np.zeros(32 * masks.shape[1], bool)
            allowed[list(ids)] = True
            masks &= np.packbits(allowed, bitorder="little").view(np.int32)
        return Write("masks", masks, sequence.slot)

    def _admit(self, sequence: Sequence) -> Iterator[Write]:
        slot = sequence.slot
        params = sequence.request.params
        yield Write("slots", self._slot_columns(sequence), slot)
        yield Write("sampling_options", _sampling_options(params), slot)
        yield Write("tokens", np.array(sequence.tokens, np.int32), slot)
        if params.logit_bias:
            biases = np.clip(list(params.logit_bias.values()), -_MAX_BIAS, _MAX_BIAS)
            yield Write("bias_ids", np.array(list(params.logit_bias), np.int32), slot)
            yield Write("bias_values", biases.astype(np.float32), slot)
        if sequence.bans:
            bans = np.full((len(sequence.bans), Ban.WIDTH), -1, np.int32)
            for ban, (token, until, prefix) in zip(bans, sequence.bans, strict=True):
                ban[: Ban.PREFIX + len(prefix)] = token, until, *reversed(prefix)
            yield Write("bans", bans, slot)
        if params.allowed_token_ids:
            yield self.masks(sequence, [])

    def _slot_columns(self, sequence: Sequence) -> np.ndarray:
        request = sequence.request
        params = request.params
        vocab = self.state.logits.shape[1]
        columns = np.zeros(Slot.WIDTH, np.int64)  # wide, since each half of the seed is unsigned
        columns[Slot.LENGTH] = len(sequence.tokens)
        columns[Slot.PROMPT] = len(request.prompt)
        columns[Slot.LIMIT] = sequence.limit
        columns[Slot.CACHED] = sequence.kv_length
        columns[Slot.DRAFT_CACHED] = sequence.draft_kv_length
        columns[Slot.SEED_HIGH], columns[Slot.SEED_LOW] = divmod(sequence.seed, 2**32)
        columns[Slot.NEEDS_LOGITS] = sequence.needs_logits
        columns[Slot.TOP_K] = params.top_k if 0 < params.top_k < vocab else 0
        columns[Slot.LOGPROBS] = max(-1 if top is None else top for top in (params.logprobs, params.prompt_logprobs))
        columns[Slot.BIASES] = len(params.logit_bias or ())
        columns[Slot.BANS] = len(sequence.bans)
        columns[Slot.MASKED] = bool(request.constraint or params.allowed_token_ids)
        return columns.astype(np.int32)


def _row_table(plan: StepPlan, padded_rows: int) -> np.ndarray:
    rows = []
    first_proposal = 0
    for row in plan.rows:
        drafting = row.draft_feed, row.drafts, first_proposal, row.copies, len(row.excerpt or ())
        rows.append((row.sequence.slot, row.feed, row.samples, *drafting))
        first_proposal += row.drafts
    table = np.zeros((padded_rows, Row.WIDTH), np.int32)
    if rows:
        table[: len(rows), : Row.PROPOSED] = rows
    return table


def _sampling_options(params: SamplingParams) -> np.ndarray:
    columns = np.zeros(Sampling.WIDTH, np.float32)
    columns[Sampling.TEMPERATURE] = min(params.temperature, _MAX_TEMPERATURE)
    columns[Sampling.TOP_P] = max(params.top_p, _MIN_TOP_P)
    columns[Sampling.MIN_P] = params.min_p
    columns[Sampling.REPETITION] = params.repetition_penalty
    columns[Sampling.FREQUENCY] = params.frequency_penalty
    columns[Sampling.PRESENCE] = params.presence_penalty
    return columns
