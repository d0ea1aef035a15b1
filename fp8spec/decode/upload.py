"""Writing a plan into the device's tables."""

import numpy as np
from torch import Tensor

from fp8spec.decode.streams import HostStream
from fp8spec.kernels.tensors import State
from fp8spec.plan import Ban, Knob, Row, Slot
from fp8spec.request import SamplingParams
from fp8spec.scheduler.sequence import Plan, Sequence


class Uploader:
    def __init__(self, state: State, stream: HostStream, page_size: int) -> None:
        self.state, self.stream, self.page_size = state, stream, page_size

    def plan(self, plan: Plan, padded_rows: int) -> None:
        for sequence in plan.admitted:
            self._admit(sequence)
        if plan.new_pages:
            slots, indices, pages = self.stream.send(np.array(plan.new_pages, np.int32)).T
            self.state.pages[slots, indices] = pages
        table, proposal = np.zeros((padded_rows, Row.WIDTH), np.int32), 0
        lines = []
        for row in plan.rows:
            lines.append((row.sequence.slot, row.feed, row.samples, row.draft_feed, row.drafts, proposal))
            proposal += row.drafts
        if lines:
            table[: len(lines), : Row.PROPOSAL + 1] = lines
        self._write(self.state.rows, table)
        if any(row.drafts for row in plan.rows):
            self._write(
                self.state.policy, np.zeros(self.state.policy.shape, np.float32) if plan.policy is None else plan.policy
            )

    def masks(self, sequence: Sequence, drafts: list[int]) -> None:
        """Allowed ids at every index of the run, and the grammar's masks as far as `drafts` reach."""
        masks = np.full(self.state.masks.shape[1:], -1, np.int32)
        if sequence.request.constraint:
            sequence.request.constraint.fill_masks(drafts, masks)
        if ids := sequence.request.params.allowed_token_ids:
            allowed = np.zeros(32 * masks.shape[1], bool)
            allowed[list(ids)] = True
            masks &= np.packbits(allowed, bitorder="little").view(np.int32)
        self._write(self.state.masks[sequence.slot], masks)

    def _admit(self, sequence: Sequence) -> None:
        state, slot, request, params = self.state, sequence.slot, sequence.request, sequence.request.params
        bias = params.logit_bias or {}
        ints = np.zeros(Slot.WIDTH, np.int64)
        ints[Slot.LENGTH], ints[Slot.PROMPT], ints[Slot.LIMIT] = (
            len(sequence.tokens),
            len(request.prompt),
            sequence.limit,
        )
        ints[Slot.CACHED], ints[Slot.DRAFT_CACHED] = sequence.cached, sequence.draft_pages * self.page_size
        ints[Slot.SEED_HIGH], ints[Slot.SEED_LOW] = divmod(sequence.seed, 2**32)
        ints[Slot.STORED] = sequence.stored
        ints[Slot.TOP_K] = params.top_k if 0 < params.top_k < state.logits.shape[1] else 0
        ints[Slot.LOGPROBS] = max(-1 if top is None else top for top in (params.logprobs, params.prompt_logprobs))
        ints[Slot.BIASES], ints[Slot.BANS] = len(bias), len(sequence.bans)
        ints[Slot.MASKED] = bool(request.constraint or params.allowed_token_ids)
        self._write(state.slots[slot], ints.astype(np.int32))
        self._write(state.knobs[slot], _knobs(params))
        self._write(state.tokens[slot], np.array(sequence.tokens, np.int32))
        if bias:
            self._write(state.bias_ids[slot], np.array(list(bias), np.int32))
            self._write(state.bias_values[slot], np.clip(list(bias.values()), -100, 100).astype(np.float32))
        if sequence.bans:
            bans = np.full((len(sequence.bans), Ban.WIDTH), -1, np.int32)
            for line, (token, until, prefix) in zip(bans, sequence.bans, strict=True):
                line[: Ban.PREFIX + len(prefix)] = token, until, *reversed(prefix)
            self._write(state.bans[slot], bans)
        if params.allowed_token_ids:
            self.masks(sequence, [])

    def _write(self, tensor: Tensor, array: np.ndarray) -> None:
        tensor[: len(array)].copy_(self.stream.send(array))


def _knobs(params: SamplingParams) -> np.ndarray:
    knobs = np.zeros(Knob.WIDTH, np.float32)
    knobs[Knob.TEMPERATURE], knobs[Knob.MIN_P] = min(params.temperature, 1e6), params.min_p
    knobs[Knob.TOP_P], knobs[Knob.REPETITION] = max(params.top_p, 1e-30), params.repetition_penalty
    knobs[Knob.FREQUENCY], knobs[Knob.PRESENCE] = params.frequency_penalty, params.presence_penalty
    return knobs
